"""Evaluations of the same rows, lined up row by row so that their differences can be paired."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes.comparison.table import Comparison, Entry, Json, labels_of
from reward_recipes.errors import UserError
from reward_recipes.evaluation import formatting
from reward_recipes.evaluation.benchmarks import BENCHMARKS, Benchmark
from reward_recipes.evaluation.evaluating import RESULTS, SCORES
from reward_recipes.evaluation.job import FORMAT_VERSION
from reward_recipes.evaluation.metrics import Metrics, Pairings, headline_of, judge_behaviour, metrics_of
from reward_recipes.evaluation.report import title_of
from reward_recipes.evaluation.rows import Scored
from reward_recipes.evaluation.scores import TEXT, read_scores
from reward_recipes.evaluation.sources import load_items
from reward_recipes.reports import render_macro
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.stats.intervals import estimate
from reward_recipes.storage.outputs import read_versioned

_OF_THE_MODEL = ("chosen_rewards", "rejected_rewards", "judged_gaps", "judgements", "predicted", "trained_on")
_SAME_DATA = "Evaluate both with the same --data and --limit."


class Evaluation(NamedTuple):
    folder: Path
    results: Json
    benchmark: Benchmark
    rows: list[Scored]

    @property
    def has_digests(self) -> bool:
        return all(row.digest for row in self.rows)

    @property
    def has_lengths(self) -> bool:
        return all(row.chosen_lengths for row in self.rows)

    @property
    def has_ids(self) -> bool:
        """Whether its scores came with ids. Without them, a row's id is its position."""
        are_positions = all(row.id == str(position) for position, row in enumerate(self.rows))
        return bool(self.results["data"].get("has_ids", not are_positions))


def compare_evaluations(folders: Sequence[Path]) -> Comparison:
    evaluations = [_read(folder) for folder in folders]
    # All are matched with the one that knows most of its rows, so that no two can differ in their text unnoticed.
    anchor = max(evaluations, key=lambda each: (each.has_digests, each.rows[0].has_text, each.has_lengths))
    anchor = anchor._replace(rows=_with_text(anchor))
    benchmark = anchor.benchmark
    row_sets = [_aligned(each, anchor) for each in evaluations]
    labels = labels_of(folders)

    is_seen = [any(row.trained_on for row in same) for same in zip(*row_sets, strict=True)]
    if all(is_seen):
        raise UserError(
            "Each of these rows was in the training data of one of the models. Evaluate them on unseen rows."
        )
    omissions = []
    if any(is_seen):
        letters = [
            letter for (letter, _), rows in zip(labels, row_sets, strict=True) if any(r.trained_on for r in rows)
        ]
        omissions.append(
            f"{sum(is_seen):,} rows are left out, since they were in the training data of {', '.join(letters)}."
        )
        row_sets = [
            [replace(row, trained_on=seen) for row, seen in zip(rows, is_seen, strict=True)] for rows in row_sets
        ]
    is_partial = any(each.results["partial"] for each in evaluations)
    metrics = [metrics_of(benchmark, rows, is_partial) for rows in row_sets]
    entries = [
        _entry(*label, each.results, of_model)
        for label, each, of_model in zip(labels, evaluations, metrics, strict=True)
    ]

    shared = [key for key in entries[0].estimates if all(key in entry.estimates for entry in entries)]
    if not shared:
        raise UserError("These models predict different ratings. Evaluate them on pairs, and compare those.")
    comparison = Comparison(
        "evaluations",
        title_of(metrics[0], len(metrics[0].rows)),
        entries,
        headline_of(shared),
        _notes(evaluations, anchor, entries),
        omissions,
        benchmark,
        metrics[0].is_partial,
    )
    return replace(comparison, browser=_disagreements(comparison, metrics))


def _read(folder: Path) -> Evaluation:
    results = read_versioned(folder / RESULTS, FORMAT_VERSION)
    scores = read_scores(folder / SCORES, results["benchmark"] if results.get("benchmark") in BENCHMARKS else "none")
    if results.get("rows") != len(scores.rows):
        raise UserError(f"{folder / SCORES} does not have the rows that {RESULTS} counts. Run `eval` again.")
    return Evaluation(folder, results, scores.benchmark, scores.rows)


def _with_text(evaluation: Evaluation) -> list[Scored]:
    """Releases up to 51d7d28 stored only a digest of each row's text, which is looked up in the data."""
    source = evaluation.results["data"]["source"]
    if evaluation.has_digests and not evaluation.rows[0].has_text and Path(source).exists():
        with suppress(UserError, KeyError):
            items = {item.digest: item for item in load_items(source).items}
            texts = [{name: getattr(items[row.digest], name) for name in TEXT} for row in evaluation.rows]
            return [
                Scored.of(replace(row, **text), **_rewards(row))
                for row, text in zip(evaluation.rows, texts, strict=True)
            ]
    return evaluation.rows


def _rewards(row: Scored) -> Json:
    return {name: getattr(row, name) for name in _OF_THE_MODEL}


def _notes(evaluations: Sequence[Evaluation], anchor: Evaluation, entries: Sequence[Entry]) -> list[str]:
    notes = []
    if not all(each.has_digests for each in evaluations):
        notes.append("Some scores came without their text, so rows are matched by `subset` and `id` alone.")
    if not any(row.keys for row in anchor.rows):
        notes.append("The rows' prompts are not known, so the intervals take each row to have a prompt of its own.")
    limits = {each.results["model"].get("max_length") for each in evaluations} - {None}
    if len(limits) > 1 and any(each.results["truncated_rows"] for each in evaluations):
        notes.append("The length limits differ and some rows were cut, so the models did not all read the same text.")
    for entry in entries:
        if unreadable := entry.estimates.get(("verdicts", "unreadable")):
            notes.append(f"{unreadable.value:.1%} of {entry.letter}'s judgements cannot be read, and count as wrong.")
    return notes


def _aligned(evaluation: Evaluation, anchor: Evaluation) -> list[Scored]:
    """Return the anchor's rows, with the rewards that `evaluation` gives them."""
    both = f"{anchor.folder} and {evaluation.folder}"
    by_text = evaluation.has_digests
    by_length = not by_text and evaluation.has_lengths and anchor.has_lengths
    is_complete = bool(anchor.benchmark.subsets) and not evaluation.results["partial"]
    if evaluation.folder != anchor.folder and not (by_text or by_length or evaluation.has_ids or is_complete):
        raise UserError(
            f"{both} may be evaluations of different data: the scores of {evaluation.folder} have no text, `id` or "
            "lengths to match the rows by. Add one of those to the file, and run `eval --scored` again."
        )
    keyed, wanted = (_keyed(each.rows, by_text, by_length) for each in (evaluation, anchor))
    if keyed.keys() != wanted.keys():
        units = " If only the unit of their lengths differs, give the lengths in characters." if by_length else ""
        raise UserError(
            f"{both} are evaluations of different data: they have {len(wanted):,} and {len(keyed):,} rows, and "
            f"{len(keyed.keys() & wanted.keys()):,} in common. {_SAME_DATA}{units}"
        )
    return [replace(row, **_rewards(keyed[key])) for key, row in wanted.items()]


def _keyed(rows: list[Scored], by_text: bool, by_length: bool) -> dict[tuple[Any, ...], Scored]:
    occurrences: Counter[tuple[Any, ...]] = Counter()
    keyed = {}
    for row in rows:
        lengths = [*row.chosen_lengths, *row.rejected_lengths] if by_length else []
        labels = row.label, *sorted((row.ratings or {}).items())
        key = (row.subset, row.digest if by_text else row.id, len(row.chosen), len(row.rejected), *labels, *lengths)
        occurrences[key] += 1
        keyed[*key, occurrences[key]] = row
    return keyed


def _entry(letter: str, name: str, results: Json, metrics: Metrics) -> Entry:
    scores = metrics.scores() | judge_behaviour(metrics.rows)
    if ("overall",) in scores:
        del scores["accuracy",]
    estimates = {key: estimate(strata) for key, strata in scores.items()}
    return Entry(
        letter, name, estimates, scores, results.get("training", {}), results["model"], metrics.against_length()
    )


def _disagreements(comparison: Comparison, metrics: Sequence[Metrics]) -> RowBrowser | None:
    """Return, for each metric, the rows on whose pairings the entries do not all earn the same."""
    if metrics[0].rows[0].kind == "ratings":
        return None
    benchmark = comparison.benchmark
    letters = [entry.letter for entry in comparison.entries]
    same_rows = {same[0]: same for same in zip(*(each.rows for each in metrics), strict=True)}

    def versions(part: Pairings) -> list[Pairings]:
        return [Pairings(row, part.positions) for row in same_rows[part.row]]

    def outcome(part: Pairings) -> float:
        is_complete = len(part.positions) == len(part.row.gaps)
        return benchmark.row_score(part.row) if is_complete else part.row.share_right(part.positions)

    def as_html(part: Pairings) -> Any:
        return render_macro("rows.html", "disputed_row", letters, versions(part), benchmark, formatting)

    browser = RowBrowser(as_html)
    shared: dict[Pairings, Pairings] = {}  # the page holds each once, however many metrics count it
    for key in filter(formatting.counts_right_answers, comparison.keys):
        parts = metrics[0].behind(key)
        disputed = [shared.setdefault(part, part) for part in parts if len(set(map(outcome, versions(part)))) > 1]
        disputed.sort(key=lambda part: -min(abs(version.gap) for version in versions(part)))
        description = f"They disagree on {len(disputed):,} of {len(parts):,} rows. The most confident come first"
        browser.add([key], formatting.full_name_of(key), disputed, description)
    return browser
