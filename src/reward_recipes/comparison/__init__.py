"""`compare`: evaluations, probe results or training runs side by side, ending in a choice."""

from collections.abc import Sequence
from pathlib import Path

from reward_recipes.comparison.evaluations import compare_evaluations, compare_probes, disagreements
from reward_recipes.comparison.runs import RUN, compare_runs
from reward_recipes.comparison.table import Comparison, choose
from reward_recipes.errors import UserError
from reward_recipes.evaluation import formatting, probing, report
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json, publish, render
from reward_recipes.stats.presentation import Conclusion, format_table, show
from reward_recipes.storage.outputs import OutputFolder

COMPARED = OutputFolder("comparison.json", REPORT)
MOST_SUBSETS = 6  # With more, the terminal shows only those that differ significantly.
# The file that marks a folder -> what such folders are called, and the function that compares them.
_KINDS = {
    report.RESULTS: ("evaluations", compare_evaluations),
    probing.RESULTS: ("probe results", compare_probes),
    RUN: ("runs", compare_runs),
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
    kind, read = _KINDS[_marker_of(paths[0])]
    for folder in paths:
        if (other := _KINDS[_marker_of(folder)][0]) != kind:
            raise UserError(f"{paths[0]} and {folder} cannot be compared: one holds {kind}, and the other {other}.")

    comparison = read(paths)
    conclusion = choose(comparison)
    results = {"format_version": FORMAT_VERSION, "kind": kind, **conclusion.as_results(), "best": conclusion.best}
    results |= _as_results(comparison)
    if fail_if_worse:
        old, new = comparison.entries
        results["failed"] = ["/".join(change.key) for change in comparison.regressions(new, old)]
    _show(comparison, conclusion)
    if out is not None:
        values = {"comparison": comparison, "browser": disagreements(comparison), "formatting": formatting}
        page = render("comparison.html", results=results, conclusion=conclusion, **values)
        with COMPARED.claimed(Path(out), overwrite, paths):
            publish(COMPARED, Path(out), results, page, {})
    return results


def _marker_of(folder: Path) -> str:
    for marker in _KINDS:
        if (folder / marker).is_file():
            return marker
    raise UserError(f"{folder} has no {' or '.join(_KINDS)}. Name the --out of `eval` or `probe`, or a run's folder.")


def _as_results(comparison: Comparison) -> Json:
    evaluations = []
    for model in comparison.models:
        metrics: Json = {"/".join(key): {"value": estimate.value} for key, estimate in model.estimates.items()}
        for key in comparison.keys:
            difference = comparison.change(model, comparison.models[0], key).difference
            metrics["/".join(key)] |= {
                "difference": difference.value,
                "interval": [difference.low, difference.high],
                "within_noise": not difference.excludes_zero,
            }
        length = {"against_length": model.against_length.as_results()} if model.against_length else {}
        evaluations.append({"name": model.name, "figures": metrics, **length})
    groups = [
        {
            "name": setting.name,
            "members": [seed.name for seed in setting.seeds],
            "mean": setting.estimates[comparison.headline].value,
            "deviation": setting.std(comparison.headline),
        }
        for setting in comparison.best_first(comparison.settings)
    ]
    return {
        "benchmark": comparison.benchmark.name,
        "partial": comparison.partial,
        "notes": [*comparison.omissions, *comparison.notes],
        "evaluations": evaluations,
        "groups": groups,
        "differing_settings": comparison.differing_settings,
    }


def _show(comparison: Comparison, conclusion: Conclusion) -> None:
    heading = [comparison.description, *(f"{model.letter}  {model.name}" for model in comparison.models)]
    heading += ["Settings that differ:"] if comparison.differing_settings else []
    for name, values in comparison.differing_settings.items():
        shown = (f"{model.letter} {value}" for model, value in zip(comparison.models, values, strict=True))
        heading.append(f"  {name}: {', '.join(shown)}")

    rows = []
    baseline = comparison.entries[0]
    has_many_subsets = sum(key[0] == "subsets" for key in comparison.keys) > MOST_SUBSETS
    for key in comparison.keys:
        is_detail = key[0] == "length_bias" or (key[0] == "subsets" and has_many_subsets)
        if is_detail and not comparison.differ_on([key]):
            continue
        name = formatting.in_sentence(key) if key in comparison.ranked_keys else formatting.full_name_of(key)
        name = name.removeprefix("the ")
        rows.append([name[0].upper() + name[1:]])
        for entry in comparison.entries:
            estimate = entry.estimates[key]
            rows.append([f"  {entry.letter}", formatting.number(estimate.value), formatting.span(estimate)])
            if entry is not baseline:
                change = comparison.change(entry, baseline, key)
                difference = change.difference
                rows[-1] += [formatting.points(difference.value), formatting.points_span(difference), change.word]
    table = format_table(["", "%", "95% interval", f"Minus {baseline.letter}", "95% interval", ""], rows)

    notes = [*comparison.notes, *comparison.length_sentences]
    for setting in comparison.best_first(comparison.settings):
        std = setting.std(comparison.headline)
        spread = "with one seed" if std is None else f"± {100 * std:.1f} over {len(setting.seeds)} seeds"
        notes.append(f"{setting.estimates[comparison.headline].value:.1%} {spread}: {setting.name}")
    show([*heading, ""], table, notes, conclusion)
