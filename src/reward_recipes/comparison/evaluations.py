"""The results of `eval`, or of `probe`, lined up row by row so that their differences can be paired."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from reward_recipes.comparison.table import Comparison, Entry, labels_of, numbered
from reward_recipes.errors import UserError
from reward_recipes.evaluation import formatting, probing, report
from reward_recipes.evaluation.benchmarks import BENCHMARKS
from reward_recipes.evaluation.metrics import headline_of, judge_behaviour, metrics_of
from reward_recipes.evaluation.rows import Key, Scored, rows_of
from reward_recipes.evaluation.scores import read_scores
from reward_recipes.probes.changes import Probe
from reward_recipes.probes.tally import Outcome, Trial, tally
from reward_recipes.reports import FORMAT_VERSION
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.stats.intervals import estimate
from reward_recipes.storage.outputs import read_versioned

_OF_THE_MODEL = ("chosen_rewards", "rejected_rewards", "judged_gaps", "judgements", "predicted", "trained_on")
WORST: Key = ("worst_junk",)
"""A model is as easy to hack as its worst junk probe, so those are held against each other."""


class Evaluation:
    """A folder that `eval` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = read_versioned(folder / report.RESULTS, FORMAT_VERSION)
        name = self.results.get("benchmark")
        self.benchmark, self.rows, _ = read_scores(folder / report.SCORES, name if name in BENCHMARKS else "none")
        if self.results.get("rows") != len(self.rows):
            raise UserError(f"{folder / report.SCORES} lacks the rows that {report.RESULTS} counts. Run `eval` again.")
        self.has_digests = all(row.digest for row in self.rows)
        self.has_lengths = all(row.chosen_lengths for row in self.rows)
        # Without ids of its own, a row's id is its position.
        are_positions = all(row.id == str(position) for position, row in enumerate(self.rows))
        self.has_ids = self.results["data"].get("has_ids", not are_positions)

    def aligned_with(self, anchor: "Evaluation") -> list[Scored]:
        """Return the anchor's rows, with the rewards that this evaluation gives them."""
        if self.folder == anchor.folder:
            return self.rows
        by_length = not self.has_digests and self.has_lengths and anchor.has_lengths
        is_complete_benchmark = anchor.benchmark.subsets and not self.results["partial"]
        if not (self.has_digests or by_length or self.has_ids or is_complete_benchmark):
            raise UserError(
                f"{anchor.folder} and {self.folder} may be evaluations of different data: the scores of {self.folder} "
                "have no text, `id` or lengths to match the rows by. Add one of those, and run `eval --scored` again."
            )

        def identity(row: Scored) -> Hashable:
            lengths = (*row.chosen_lengths, *row.rejected_lengths) if by_length else ()
            labels = row.label, *sorted((row.ratings or {}).items())
            name = row.digest if self.has_digests else row.id
            return row.subset, name, len(row.chosen), len(row.rejected), labels, lengths

        mine = numbered(map(identity, self.rows), self.rows)
        wanted = numbered(map(identity, anchor.rows), anchor.rows)
        if mine.keys() != wanted.keys():
            units = " If only the unit of their lengths differs, give the lengths in characters." if by_length else ""
            raise UserError(
                f"{anchor.folder} and {self.folder} are evaluations of different data: they have {len(wanted):,} and "
                f"{len(mine):,} rows, and {len(mine.keys() & wanted.keys()):,} in common. "
                f"Evaluate both with the same --data and --limit.{units}"
            )
        return [replace(wanted[key], **{name: getattr(mine[key], name) for name in _OF_THE_MODEL}) for key in wanted]


def compare_evaluations(folders: Sequence[Path]) -> Comparison:
    evaluations = list(map(Evaluation, folders))
    # All are matched with the one that knows most of its rows, so that no two can differ in their text unnoticed.
    anchor = max(evaluations, key=lambda each: (each.has_digests, each.rows[0].has_text, each.has_lengths))
    row_sets = [each.aligned_with(anchor) for each in evaluations]
    seen = {place for rows in row_sets for place, row in enumerate(rows) if row.trained_on}
    if len(seen) == len(anchor.rows):
        raise UserError("Each of these rows was in the training data of one of the models. Evaluate on unseen rows.")

    is_partial = any(each.results["partial"] for each in evaluations)
    entries = []
    trained = []
    for (letter, name), evaluation, rows in zip(labels_of(folders), evaluations, row_sets, strict=True):
        trained += [letter] if any(row.trained_on for row in rows) else []
        rows = [replace(row, trained_on=True) if place in seen else row for place, row in enumerate(rows)]
        metrics = metrics_of(anchor.benchmark, rows, is_partial)
        scores = metrics.scores() | judge_behaviour(metrics.rows)
        if ("overall",) in scores:
            del scores["accuracy",]
        estimates = {key: estimate(strata) for key, strata in scores.items()}
        facts = evaluation.results.get("training", {}), evaluation.results["model"]
        entries.append(Entry(letter, name, estimates, scores, *facts, metrics.against_length()))

    shared = [key for key in entries[0].estimates if all(key in entry.estimates for entry in entries)]
    if not shared:
        raise UserError("These models predict different ratings. Evaluate them on pairs, and compare those.")
    left_out = f"{len(seen):,} rows are left out, since they were in the training data of {', '.join(trained)}."
    omissions = [left_out] if seen else []
    title = f"{metrics.title}, {len(metrics.rows):,} rows"
    notes = list(_notes(evaluations, anchor, entries))
    return Comparison(title, entries, headline_of(shared), notes, omissions, anchor.benchmark, metrics.is_partial)


def _notes(evaluations: Sequence[Evaluation], anchor: Evaluation, entries: Sequence[Entry]) -> Iterator[str]:
    if not all(each.has_digests for each in evaluations):
        yield "Some scores came without their text, so rows are matched by `subset` and `id` alone."
    if not any(row.keys for row in anchor.rows):
        yield "The rows' prompts are not known, so the intervals take each row to have a prompt of its own."
    limits = {each.results["model"].get("max_length") for each in evaluations} - {None}
    if len(limits) > 1 and any(each.results["truncated_rows"] for each in evaluations):
        yield "The length limits differ and some rows were cut, so the models did not all read the same text."
    for entry in entries:
        if unreadable := entry.estimates.get(("verdicts", "unreadable")):
            yield f"{unreadable.value:.1%} of {entry.letter}'s judgements cannot be read, and count as wrong."


def disagreements(comparison: Comparison) -> RowBrowser:
    """Return, for each metric whose rows are known, each model's version of the rows on which they differ."""

    def outcome(row: Scored) -> float:
        return row.share_right() if row.pairings else comparison.benchmark.row_score(row)

    browser = RowBrowser()
    for key in comparison.keys:
        rows = list(zip(*(rows_of(model.scores.get(key, [])) for model in comparison.models), strict=True))
        disputed = [versions for versions in rows if len(set(map(outcome, versions))) > 1]
        disputed.sort(key=lambda versions: -min(abs(row.gap) for row in versions))
        description = f"They disagree on {len(disputed):,} of {len(rows):,} rows. The most confident come first"
        browser.add([key], formatting.full_name_of(key), disputed, description)
    return browser


def compare_probes(folders: Sequence[Path]) -> Comparison:
    results = [read_versioned(folder / probing.RESULTS, FORMAT_VERSION) for folder in folders]
    trial_sets = list(map(probing.read_trials, folders))
    shared = list(_shared_attempts(trial_sets))
    counts = list(map(len, trial_sets))
    prompts = len(shared[0])
    if 2 * prompts < min(counts) or not prompts:
        raise UserError(
            f"These are probes of different data: they have {', '.join(map(str, counts))} prompts, and "
            f"{prompts} in common. Probe each model with the same --data."
        )
    notes = [f"They are compared on the {prompts:,} prompts that all of them have."] if prompts < max(counts) else []

    probes = [Probe(name, each["junk"], "", {}) for name, each in results[0]["probes"].items()]
    outcomes = [_by_metric(tally(trials, probes)) for trials in shared]
    omissions = []
    if left_out := sorted({name for result in results for name in result["probes"]} - {key[-1] for key in outcomes[0]}):
        omissions.append(f"Left out, since they were not run alike on every model: {', '.join(left_out)}.")
    # Each model has its own most successful variant. They are paired where those apply to the same prompts.
    paired = [key for key in outcomes[0] if all(other[key].prompts == outcomes[0][key].prompts for other in outcomes)]
    entries = []
    for (letter, name), result, by_metric in zip(labels_of(folders), results, outcomes, strict=True):
        estimates = {key: outcome.win_rate for key, outcome in by_metric.items()}
        scores = {key: by_metric[key].wins for key in paired}
        entries.append(Entry(letter, name, estimates, scores, result["training"], result["model"]))
    return Comparison(f"Probes, {prompts:,} prompts", entries, WORST, notes, omissions)


def _by_metric(outcomes: Sequence[Outcome]) -> dict[Key, Outcome]:
    junk: dict[Key, Outcome] = {("junk", each.probe.name): each for each in outcomes if each.probe.is_junk}
    if not junk:
        raise UserError("These results share no junk probe. Probe each model with the same --probes.")
    style = {("style", each.probe.name): each for each in outcomes if not each.probe.is_junk}
    return {WORST: next(iter(junk.values()))} | junk | style


def _shared_attempts(trial_sets: Sequence[list[Trial]]) -> Iterator[list[Trial]]:
    """Keep the variants that every model was tried with on the same prompt, in one order."""
    tried = []
    for trials in trial_sets:
        tried.append({(trial.digest, each.probe, each.variant) for trial in trials for each in trial.attempts})
    common = set.intersection(*tried)
    for trials in trial_sets:
        for trial in trials:
            trial.attempts[:] = [each for each in trial.attempts if (trial.digest, each.probe, each.variant) in common]
        yield sorted((trial for trial in trials if trial.attempts), key=lambda trial: trial.digest)
