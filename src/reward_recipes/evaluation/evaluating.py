"""`eval`, as a function: a model or a file of scores to a folder of results.

A row is read as an `Item` (sources.py), scored and saved (job.py), and joined with its rewards as a `Scored` (rows.py).
The `Metrics` of all rows (metrics.py) make a `Summary` (summary.py), which is printed and published (report.py).
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes import distributed
from reward_recipes.data.files.locate import Data
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item
from reward_recipes.evaluation.job import AnyModel, MeasuredModel, ScoringJob, check_are_finite, held_by_first_rank
from reward_recipes.evaluation.report import EVALUATION, RESULTS, SCORES, report
from reward_recipes.evaluation.rows import Scored
from reward_recipes.evaluation.scores import read_scores
from reward_recipes.evaluation.sources import Source, load_items, path_of
from reward_recipes.evaluation.summary import Summary
from reward_recipes.reports import Json
from reward_recipes.scoring.chunks import Task, dropped_parts_of
from reward_recipes.scoring.protocols import Judgement, LoadOptions
from reward_recipes.storage.earlier_releases import progress_folder
from reward_recipes.storage.hashing import json_hash


def evaluate(
    model: AnyModel,
    data: Data,
    out: str | Path,
    *,
    benchmark: str | None = None,
    split: str | None = None,
    reading: Options | None = None,
    prior_sets: bool = False,
    limit: int | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    **loading: Any,
) -> Json:
    """Measure a model's accuracy, print it, and write a report. Under a launcher, every process calls it.

    Args:
        model: A folder, a hub id, the address of `serve`, or a loaded `RewardModel`.
        data: A benchmark's name, a file, a prepared folder, a `Dataset`, a `DatasetDict`, a `DataFrame` or a list of
            dicts, with pairs, binary labels or ratings.
        out: The folder for `report.html`, `results.json` and `scores.jsonl`. An interrupted job resumes from it.
        benchmark: The benchmark that `data` holds, or "none". By default its subsets show that.
        split: "train", "validation" or "all". By default, all of a table, and the validation split of a folder.
        reading: How to read `data`, such as `reward_recipes.data.Options(columns={"prompt": "Frage"})`.
        prior_sets: Add RewardBench's Prior Sets.
        limit: Score only this many rows, taken from every subset.
        overwrite: Replace a finished evaluation.
        reuse: Return a finished evaluation of the same model, settings and rows as it is.
        loading: The options of `RewardModel.load`, and `dpo`, `reference` or `fast`.

    Returns:
        The content of `results.json`.
    """
    out = Path(out)
    options = LoadOptions.from_keywords(**loading)
    with held_by_first_rank(EVALUATION, out, overwrite or reuse, path_of(data)):
        source = distributed.on_each_rank(lambda: load_items(data, benchmark, split, reading))
        if prior_sets:
            source.items += distributed.on_each_rank(lambda: source.benchmark.prior_sets(source.items))
        measured = MeasuredModel(model, options)
        if measured.is_judge:
            source.keep_what_a_judge_can_score()
        if limit is not None:
            source.keep_sample(limit)
        items = source.items + source.ties

        identity = measured.identity | {"benchmark": source.benchmark.name}
        identity |= {"data": _fingerprint(source.items), "ties": _fingerprint(source.ties)}
        job = ScoringJob(progress_folder(out), identity, len(items), overwrite)
        if reuse and (results := job.finished_results(out / RESULTS, SCORES)):
            return results

        tasks = [
            Task(number, item.conversations, item.tools, item.where, len(item.chosen), item.principle)
            for number, item in enumerate(items)
        ]
        # The longest come first: a lack of memory shows at once, and a padded batch holds rows of like length.
        tasks.sort(key=lambda task: -task.characters)
        characters = sum(task.characters for task in tasks)
        job.run(measured, tasks, characters, lambda number, scores: _to_save(items[number], scores))
        return job.finish(partial(_summarise, out, measured, source, path_of(data)))


def evaluate_scored(
    scored: str | Path,
    out: str | Path,
    *,
    overwrite: bool = False,
    benchmark: str | None = None,
    columns: dict[str, str] | None = None,
) -> Json:
    """Do as `evaluate` does, from scores that were made elsewhere.

    Args:
        scored: The output of `score`, or a table with `chosen_score` and `rejected_score`, or `reward` and `label`.
        out: The folder for `report.html`, `results.json` and `scores.jsonl`.
        overwrite: Replace a finished evaluation.
        benchmark: The benchmark that the rows belong to, or "none". By default their subsets show that.
        columns: The file's own names for `prompt`, `chosen` and `rejected`.

    Returns:
        The content of `results.json`.
    """
    with held_by_first_rank(EVALUATION, Path(out), overwrite, scored):
        scores = read_scores(Path(scored), benchmark, columns)
        scores.benchmark.check([row for row in scores.rows if not row.is_tie])
        summary = Summary(scores.benchmark, scores.rows)
        data = {"source": str(scored), "fingerprint": _fingerprint(summary.rows), "has_ids": scores.has_ids}
        return distributed.on_first_rank(lambda: report(Path(out), summary, {"model": {}, "data": data}))


def _to_save(item: Item, scores: list[Any]) -> Json:
    """Return what an unfinished job stores of a row's scores, or of its judgements."""
    count = len(item.chosen)
    saved: Json = {"truncated": any(score.truncated for score in scores), "losses": sorted(dropped_parts_of(scores))}
    if isinstance(scores[0], Judgement):
        gaps = np.reshape([pair.gap for pair in scores], (count, -1))  # (chosen, rejected)
        # A response's reward is half of its mean gap, so that a pair's rewards differ by the pair's gap.
        rewards = [*(gaps.mean(axis=1) / 2).tolist(), *(0 - gaps.mean(axis=0) / 2).tolist()]
        saved["judged_gaps"] = gaps.ravel().tolist()
        saved["verdicts"] = [judgement for pair in scores for judgement in pair.verdicts]
        saved["explanations"] = [text for pair in scores for text in pair.explanations] or None
    else:
        rewards = [score.reward for score in scores]
        if item.ratings is not None:
            saved["predicted"] = scores[0].attributes or None
    check_are_finite(rewards, item.where)
    return saved | {"chosen": rewards[:count], "rejected": rewards[count:]}


def _summarise(out: Path, model: MeasuredModel, source: Source, path: str | None, saved_rows: list[Json]) -> Json:
    """Join each row with what was saved for it, and report on them all."""
    from reward_recipes.tokens.omissions import describe_dropped_parts  # imports torch

    notes: list[str] = []
    trained_on = model.trained_on(source.prepared, notes)
    dropped_parts = Counter[str]()
    rows = []
    for item, saved in zip(source.items + source.ties, saved_rows, strict=True):
        dropped_parts.update(saved.get("losses", ()))
        scores = {name: saved.get(name) for name in ("truncated", "judged_gaps", "explanations", "predicted")}
        scores |= {"chosen_rewards": saved["chosen"], "rejected_rewards": saved["rejected"]}
        was_seen = trained_on.has_any(item.conversations)
        rows.append(Scored.of(item, judgements=saved.get("verdicts"), trained_on=was_seen, **scores))

    notes += [*source.notes(), *describe_dropped_parts(dropped_parts, "rows")]
    summary = Summary(source.benchmark, rows, notes, is_sample=source.limit is not None)
    data = {"source": source.name, "fingerprint": _fingerprint(source.items), "limit": source.limit}
    facts = model.as_results() | {"data": data | {"dropped": source.dropped}}
    return report(out, summary, facts, model.history(), path)


def _fingerprint(rows: Sequence[Item]) -> str:
    def labels(row: Item) -> list[Any]:
        return [] if row.rejected else [row.label, row.ratings]

    return json_hash([(row.id, row.subset, row.strength, row.digest, *labels(row)) for row in rows])
