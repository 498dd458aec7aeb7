"""`eval`, as a function: a model or a file of scores to a folder of results."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes import distributed
from reward_recipes.data.files.memory import Data
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.prepared import read_manifest
from reward_recipes.data.reading import Item
from reward_recipes.errors import UserError
from reward_recipes.evaluation import report
from reward_recipes.evaluation.job import REPORT, AnyModel, Json, MeasuredModel, check_are_finite, measure, publish
from reward_recipes.evaluation.rows import Scored
from reward_recipes.evaluation.scores import read_scores, write_scores
from reward_recipes.evaluation.sources import Source, load_items, path_of, sample
from reward_recipes.evaluation.summary import Summary, summarise
from reward_recipes.scoring.chunks import Task, dropped_parts_of
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import Judgement, PairJudge
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.outputs import OutputFolder

RESULTS = "results.json"
SCORES = "scores.jsonl"
TIES = "ties.jsonl"
EVALUATION = OutputFolder(RESULTS, f"{SCORES}|{TIES}|{REPORT}")
# What an unfinished job stores of a row, and the field of `Scored` for each.
_SAVED = {
    "chosen": "chosen_rewards",
    "rejected": "rejected_rewards",
    "losses": "dropped_parts",
    "verdicts": "judgements",
    **{name: name for name in ("truncated", "judged_gaps", "explanations", "predicted")},
}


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
    options = LoadOptions.from_keywords(**loading)

    def start() -> Evaluation:
        source = load_items(data, benchmark, split, reading)
        if prior_sets:
            source.items.extend(source.benchmark.prior_sets(source.items))
        return Evaluation(MeasuredModel.load(model, options), source, limit, path_of(data))

    return measure(start, EVALUATION, Path(out), data, overwrite, reuse)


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

    def work() -> Json:
        scores = read_scores(Path(scored), benchmark, columns)
        decided = [row for row in scores.rows if not row.is_tie]
        scores.benchmark.check(decided)
        summary = summarise(scores.benchmark, scores.rows, [], is_sample=False)
        data = {"source": str(scored), "fingerprint": _fingerprint(decided), "has_ids": scores.has_ids}
        with EVALUATION.claimed(Path(out), overwrite, [Path(scored)]):
            return publish(EVALUATION, Path(out), lambda stage: _write(stage, summary, {"model": {}, "data": data}))

    distributed.join_scoring_ranks()
    return distributed.on_first_rank(work)


class Evaluation:
    """The `Measurement` of `eval`."""

    rows_file = SCORES

    def __init__(self, model: MeasuredModel, source: Source, limit: int | None, path: str | None) -> None:
        if isinstance(model.scorer, PairJudge):
            source = _for_a_judge(source)
        decided = [item for item in source.items if not item.is_tie]
        ties = [item for item in source.items if item.is_tie]
        self.model = model
        self.source = source
        self.path = path
        self.notes = []
        self.limit = limit if limit is not None and limit < len(decided) else None
        if limit is not None:
            available = len(decided)
            decided = sample(source.benchmark, decided, limit)
            ties = sample(source.benchmark, ties, limit)
            if self.limit:
                self.notes.append(f"A sample of {len(decided):,} of {available:,} rows, spread over the subsets.")
        self.items = decided + ties
        self.identity = {"data": _fingerprint(decided), "ties": _fingerprint(ties), "benchmark": source.benchmark.name}
        tasks = [
            Task(number, item.conversations, item.tools, item.where, len(item.chosen), item.principle)
            for number, item in enumerate(self.items)
        ]
        # The longest come first: a lack of memory shows at once, and a padded batch holds rows of like length.
        self.tasks = sorted(tasks, key=lambda task: -task.characters)

    def fields_to_save(self, number: int, scores: list[Any]) -> Json:
        item = self.items[number]
        count = len(item.chosen)
        fields: Json = {"truncated": any(score.truncated for score in scores)}
        fields["losses"] = sorted(dropped_parts_of(scores))
        if isinstance(scores[0], Judgement):
            gaps = np.reshape([pair.gap for pair in scores], (count, -1))  # (chosen, rejected)
            # A response's reward is half of its mean gap, so that a pair's rewards differ by the pair's gap.
            rewards = [*(gaps.mean(axis=1) / 2).tolist(), *(0 - gaps.mean(axis=0) / 2).tolist()]
            fields["judged_gaps"] = gaps.ravel().tolist()
            fields["verdicts"] = [judgement for pair in scores for judgement in pair.verdicts]
            fields["explanations"] = [text for pair in scores for text in pair.explanations] or None
        else:
            rewards = [score.reward for score in scores]
            if item.ratings is not None:
                fields["predicted"] = scores[0].attributes or None
        check_are_finite(rewards, item.where)
        return fields | {"chosen": rewards[:count], "rejected": rewards[count:]}

    def write(self, folder: Path, saved: list[Json]) -> tuple[Json, str]:
        from reward_recipes.tokens.omissions import describe_dropped_parts  # imports torch

        model = self.model
        source = self.source
        notes: list[str] = []
        trained_on = model.trained_on(source.prepared, notes)
        rows = []
        for item, fields in zip(self.items, saved, strict=True):
            scores = {_SAVED[name]: value for name, value in fields.items() if name in _SAVED}
            rows.append(Scored.of(item, trained_on=trained_on.has_any(item.conversations), **scores))

        notes += self.notes
        if source.prepared:
            notes.append(f"The rows were prepared from {read_manifest(source.prepared).get('source')}.")
        if source.dropped:
            reasons = ", ".join(f"{count:,} ({reason})" for reason, count in source.dropped.items())
            notes.append(f"Rows left out of the score: {reasons}.")
        notes += describe_dropped_parts(Counter(kind for row in rows for kind in row.dropped_parts), "rows")
        history = model.history(notes)

        data = {"source": source.name, "fingerprint": self.identity["data"], "limit": self.limit}
        facts: Json = {"model": model.scorer.describe(), "data": data | {"dropped": source.dropped}}
        facts["weight_files"] = model.weight_files
        if settings := model.settings():
            facts["training"] = settings
        summary = summarise(source.benchmark, rows, notes, is_sample=self.limit is not None)
        return _write(folder, summary, facts, history, self.path)


def _for_a_judge(source: Source) -> Source:
    """Keep the rows that judgements of pairs of responses are enough to score."""
    decided = [item for item in source.items if not item.is_tie]
    suited = [item for item in decided if item.rejected and source.benchmark.suits_a_judge(item)]
    if not suited:
        raise UserError(f"The rows of {source.name} need rewards, and this model judges pairs. Name other data.")
    unsuited = {"need rewards, not verdicts": len(decided) - len(suited)} if len(suited) < len(decided) else {}
    return source._replace(items=suited, dropped=source.dropped | unsuited)


def _fingerprint(rows: Sequence[Item]) -> str:
    def labels(row: Item) -> list[Any]:
        return [] if row.rejected else [row.label, row.ratings]

    return json_hash([(row.id, row.subset, row.strength, row.digest, *labels(row)) for row in rows])


def _write(
    folder: Path, summary: Summary, facts: Json, history: Sequence[Json] = (), data_path: str | None = None
) -> tuple[Json, str]:
    conclusion = summary.conclusion(facts["model"].get("model"), data_path)
    results = summary.as_results() | facts | {"conclusion": conclusion.sentence, "next_step": conclusion.next_step}
    write_scores(folder / SCORES, summary.rows)
    if summary.ties:
        write_scores(folder / TIES, summary.ties)
    report.write_report(folder / REPORT, summary, results, history)
    return results, f"{report.as_text(summary)}\n{conclusion}"
