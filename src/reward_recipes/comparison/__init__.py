"""`compare`: evaluations, probe results or training runs side by side, ending in a choice."""

from collections.abc import Sequence
from pathlib import Path

from reward_recipes.comparison.conclusion import Choice, choose, regressions
from reward_recipes.comparison.evaluations import compare_evaluations
from reward_recipes.comparison.probes import compare_probes
from reward_recipes.comparison.runs import RUN, compare_runs
from reward_recipes.comparison.table import Comparison, Entry, Group, Json
from reward_recipes.errors import UserError, printable
from reward_recipes.evaluation import evaluating, formatting, probing
from reward_recipes.evaluation.job import REPORT
from reward_recipes.evaluation.rows import Key
from reward_recipes.reports import render
from reward_recipes.stats.presentation import format_table
from reward_recipes.storage.outputs import OutputFolder, write_versioned

FORMAT_VERSION = 1
COMPARED = OutputFolder("comparison.json", REPORT)
MOST_SUBSETS = 6  # With more, the terminal shows only those that differ significantly.
# The file that marks a folder -> the command that wrote it, and the function that compares such folders.
_KINDS = {
    evaluating.RESULTS: ("eval", compare_evaluations),
    probing.RESULTS: ("probe", compare_probes),
    RUN: ("train", compare_runs),
}


def compare(
    folders: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    fail_if_worse: bool = False,
    overwrite: bool = False,
) -> Json:
    """Print models side by side, and name the best and whatever is significantly worse.

    Args:
        folders: Two or more outputs of `train`, of `evaluate` or of `probe`. The first is the baseline.
        out: A folder for `report.html` and `comparison.json`.
        fail_if_worse: For two folders, the old model's and the new one's. The result's `failed` then lists the metrics
            on which the new one is significantly worse, allowing for their number.
        overwrite: Replace a finished comparison.

    Returns:
        The content of `comparison.json`.
    """
    paths = [Path(folder) for folder in folders]
    if len(paths) < 2:
        raise UserError("Name two or more folders that `train`, `eval` or `probe` wrote. The first is the baseline.")
    if fail_if_worse and len(paths) > 2:
        raise UserError(f"--fail-if-worse takes two folders, the old model's and the new one's, and got {len(paths)}.")
    command, read = _KINDS[_marker_of(paths[0])]
    for folder in paths:
        if (other := _KINDS[_marker_of(folder)][0]) != command:
            raise UserError(f"{paths[0]} was written by `{command}`, and {folder} by `{other}`. Compare one kind.")

    comparison = read(paths)
    choice = choose(comparison)
    results = _as_results(comparison, choice)
    if fail_if_worse:
        old, new = map(Group.of, comparison.entries)
        results["failed"] = ["/".join(change.key) for change in regressions(comparison, new, old, among=2)]
    print(_as_text(comparison), choice, sep="\n")
    if out is not None:
        with COMPARED.writing(Path(out), overwrite, paths) as stage:
            write_versioned(stage / COMPARED.marker, FORMAT_VERSION, results)
            render(stage / REPORT, "comparison.html", subject=comparison, choice=choice, formatting=formatting)
        print(f"Report: {Path(out) / REPORT}")
    return results


def _marker_of(folder: Path) -> str:
    for marker in _KINDS:
        if (folder / marker).is_file():
            return marker
    names = f"{evaluating.RESULTS}, {probing.RESULTS} or {RUN}"
    raise UserError(f"{folder} has no {names}. Name the --out of `eval` or `probe`, or a run's `output_dir`.")


def _as_results(comparison: Comparison, choice: Choice) -> Json:
    evaluations = []
    for entry in comparison.entries:
        changes = [comparison.change(entry, comparison.entries[0], key) for key in comparison.keys]
        metrics: dict[Key, Json] = {key: {"value": estimate.value} for key, estimate in entry.estimates.items()}
        for key, difference, _ in changes:
            metrics[key] |= {"difference": difference.value, "interval": [difference.low, difference.high]}
            metrics[key]["within_noise"] = not difference.excludes_zero
        results: Json = {"name": entry.name, "figures": {"/".join(key): values for key, values in metrics.items()}}
        for word in ("better", "worse"):
            results[word] = ["/".join(change.key) for change in changes if change.word == word]
        if entry.against_length:
            results["against_length"] = entry.against_length.as_results()
        evaluations.append(results)
    groups = [
        {
            "name": group.name,
            "members": [member.name for member in group.members],
            "mean": group.mean(comparison.headline),
            "deviation": group.std(comparison.headline),
        }
        for group in comparison.groups
    ]
    return {
        "format_version": FORMAT_VERSION,
        "kind": comparison.kind,
        "conclusion": choice.sentence,
        "next_step": choice.next_step,
        "best": choice.best,
        "benchmark": comparison.benchmark.name,
        "partial": comparison.partial,
        "notes": comparison.omissions + comparison.notes,
        "evaluations": evaluations,
        "groups": groups if comparison.has_seeds else [],
        "differing_settings": comparison.differing_settings,
    }


def _as_text(comparison: Comparison) -> str:
    entries = comparison.entries
    before = [comparison.description, *(f"{entry.letter}  {entry.name}" for entry in entries)]
    if settings := comparison.differing_settings:
        before.append("Settings that differ:")
        for setting, values in settings.items():
            shown = (f"{entry.letter} {value}" for entry, value in zip(entries, values, strict=True))
            before.append(f"  {setting}: {', '.join(shown)}")

    rows = []
    has_many_subsets = sum(key[0] == "subsets" for key in comparison.keys) > MOST_SUBSETS
    for key in comparison.keys:
        is_detail = key[0] == "length_bias" or (key[0] == "subsets" and has_many_subsets)
        if not is_detail or comparison.differ_on([key]):
            name = formatting.in_sentence(key) if key in comparison.ranked_keys else formatting.full_name_of(key)
            name = name.removeprefix("the ")
            rows += [[name[0].upper() + name[1:]], *(_cells(comparison, entry, key) for entry in entries)]
    table = format_table(["", "%", "95% interval", "Minus A", "95% interval", ""], rows)

    after = [*comparison.notes, *comparison.length_sentences]
    for group in comparison.groups if comparison.has_seeds else ():
        std = group.std(comparison.headline)
        spread = "with one seed" if std is None else f"± {100 * std:.1f} over {len(group.members)} seeds"
        after.append(f"{group.mean(comparison.headline):.1%} {spread}: {group.name}")
    return "\n".join([*map(printable, before), "", table, "", *map(printable, after)])


def _cells(comparison: Comparison, entry: Entry, key: Key) -> list[str]:
    cells = [f"  {entry.letter}", formatting.number(entry.estimates[key].value), formatting.span(entry.estimates[key])]
    if entry is comparison.entries[0]:
        return cells
    change = comparison.change(entry, comparison.entries[0], key)
    return [*cells, formatting.points(change.difference.value), formatting.points_span(change.difference), change.word]
