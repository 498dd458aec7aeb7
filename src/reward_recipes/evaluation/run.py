"""`eval`, as a function."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes import distributed
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.prepared import is_prepared, read_manifest
from reward_recipes.data.trained_on import TrainedOn
from reward_recipes.errors import UserError
from reward_recipes.evaluation import report, wording
from reward_recipes.evaluation.benchmarks import named_benchmark, own_rows, recognise
from reward_recipes.evaluation.job import Json, ScoringJob, reusable
from reward_recipes.evaluation.model import AnyModel, MeasuredModel
from reward_recipes.evaluation.rows import Item, Scored
from reward_recipes.evaluation.scores import read_scores, write_scores
from reward_recipes.evaluation.sources import Source, load_items, sample
from reward_recipes.evaluation.summary import Summary, summarise
from reward_recipes.scoring.chunks import Task, lost_kinds
from reward_recipes.scoring.protocols import Judgement, PairJudge
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.outputs import OutputFolder, write_versioned

RESULTS, SCORES, TIES, REPORT = "results.json", "scores.jsonl", "ties.jsonl", "report.html"
FORMAT_VERSION = 1
EVALUATION = OutputFolder(RESULTS, f"{SCORES}|{TIES}|{REPORT}")
_SAVED = ("chosen", "rejected", "truncated", "losses", "judged_gaps", "verdicts", "explanations", "predicted")


def evaluate(
    model: AnyModel,
    data: str | Path,
    out: str | Path,
    *,
    dpo: bool = False,
    reference: str | Path | None = None,
    prior_sets: bool = False,
    limit: int | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    benchmark: str | None = None,
    split: str | None = None,
    reading: Options | None = None,
    fast: bool = False,
    **loading: Any,
) -> Json:
    """Score `data`, fill `out`, print the table, and return the content of `results.json`. Every rank calls it.

    `reading` says how to read a file, and `loading` goes to `RewardModel.load`. With `reuse`, a finished evaluation
    of the same model, settings and rows is returned as it is. One that differs needs `overwrite`.
    """
    out, notes = Path(out), list[str]()
    loading |= {"fast": True} if fast else {}
    distributed.join_scoring_ranks()
    with ExitStack() as stack:
        distributed.on_first_rank(
            lambda: stack.enter_context(EVALUATION.claimed(out, overwrite or reuse, [Path(data)]))
        )
        whole = distributed.on_each_rank(lambda: load_items(str(data), benchmark, split, reading))
        if prior_sets:
            whole.items.extend(distributed.on_each_rank(lambda: whole.benchmark.prior_sets(whole.items)))
        measured = distributed.on_each_rank(lambda: MeasuredModel.open(model, dpo, reference, loading))
        if isinstance(measured.scorer, PairJudge):
            whole = _for_a_judge(whole, data)
        rules, items, ties, dropped = whole
        if limit is not None:
            items, ties = sample(rules, items, limit), sample(rules, ties, limit)
        is_sample = len(items) < len(whole.items)

        identity = measured.identity() | {"data": _fingerprint(items)}
        if reuse:
            wanted = identity | {"benchmark": rules.name}
            if finished := distributed.on_first_rank(
                lambda: reusable(out / RESULTS, (SCORES, REPORT), wanted, overwrite)
            ):
                return finished
        job = ScoringJob(_progress_folder(out), identity | {"ties": _fingerprint(ties)}, len(items + ties), overwrite)
        _score(job, measured, items + ties)

        def finish() -> Json:
            from reward_recipes.tokens.omissions import describe_losses  # imports torch

            scored = _saved_rows(job, items + ties, measured.trained_on(data, notes))
            rows, scored_ties = scored[: len(items)], scored[len(items) :]
            notes.extend(_notes_on_data(data, whole, len(items)))
            notes.extend(describe_losses(Counter(kind for row in rows for kind in row.losses), "rows"))
            history, settings = measured.history(notes), measured.settings()
            source = {"source": str(data), "fingerprint": identity["data"], "limit": limit if is_sample else None}
            facts: Json = {"model": measured.scorer.describe(), "data": source | {"dropped": dropped}}
            facts |= {"weight_files": measured.weight_files} | ({"training": settings} if settings else {})
            results = _write(out, summarise(rules, rows, notes, is_sample, scored_ties), facts, history)
            job.remove()
            return results

        return distributed.on_first_rank(finish)


def evaluate_scored(
    scored: str | Path,
    out: str | Path,
    *,
    overwrite: bool = False,
    benchmark: str | None = None,
    columns: dict[str, str] | None = None,
) -> Json:
    """Do as `evaluate` does, from a file of scores made elsewhere. `columns` names those of its text, if it has any."""

    def work() -> Json:
        rows, ties, has_ids = read_scores(Path(scored), columns)
        if not rows[0].rejected:
            rules = own_rows(rows[0])
        else:
            rules = named_benchmark(benchmark) if benchmark else recognise(row.subset for row in rows)
        rules.check(rows)
        facts = {"model": {}, "data": {"source": str(scored), "fingerprint": _fingerprint(rows), "has_ids": has_ids}}
        summary = summarise(rules, rows, [], False, ties)
        with EVALUATION.claimed(Path(out), overwrite, [Path(scored)]):
            return _write(Path(out), summary, facts, [])

    distributed.join_scoring_ranks()
    return distributed.on_first_rank(work)


def _for_a_judge(source: Source, data: str | Path) -> Source:
    """Keep the rows that verdicts on pairs of responses are enough to score."""
    suited = [item for item in source.items if item.rejected and source.benchmark.suits_a_judge(item)]
    if not suited:
        raise UserError(f"The rows of {data} need rewards, and this model gives verdicts. Name other data.")
    unsuited = len(source.items) - len(suited)
    dropped = source.dropped | ({"need rewards, not verdicts": unsuited} if unsuited else {})
    return Source(source.benchmark, suited, [], dropped)


def _fingerprint(rows: Sequence[Item] | Sequence[Scored]) -> str:
    def labels(row: Item | Scored) -> list[Any]:
        return [] if row.rejected else [row.label, row.ratings]

    return json_hash([(row.id, row.subset, row.strength, row.digest, *labels(row)) for row in rows])


def _progress_folder(out: Path) -> Path:
    """Return the folder for progress: inside the output, unless an earlier release began one beside it."""
    beside = Path(f"{out.resolve()}.unfinished")
    return beside if (beside / "run.json").is_file() else out / ".unfinished"


def _score(job: ScoringJob, measured: MeasuredModel, items: Sequence[Item]) -> None:
    tasks = [
        Task(number, item.conversations, item.tools, item.where, len(item.chosen), principle=item.principle)
        for number, item in enumerate(items)
    ]
    # The longest come first: a lack of memory shows at once, and a padded batch holds rows of like length.
    tasks.sort(key=lambda task: -task.characters)
    characters = sum(task.characters for task in tasks)
    job.run(measured.scorer, tasks, characters, lambda number, scores: _fields_to_save(items[number], scores))


def _fields_to_save(item: Item, scores: Sequence[Any]) -> Json:
    fields: Json = {"truncated": any(score.truncated for score in scores), "losses": sorted(lost_kinds(scores))}
    count = len(item.chosen)
    if isinstance(scores[0], Judgement):
        gaps = np.reshape([pair.gap for pair in scores], (count, -1))  # (chosen, rejected)
        # A response's reward is half of its mean lead, so that a pair's rewards differ by the pair's gap.
        rewards = [*(gaps.mean(axis=1) / 2).tolist(), *(0 - gaps.mean(axis=0) / 2).tolist()]
        fields["judged_gaps"] = gaps.ravel().tolist()
        fields["verdicts"] = [verdict for pair in scores for verdict in pair.verdicts]
        fields["explanations"] = [text for pair in scores for text in pair.explanations] or None
    else:
        rewards = [score.reward for score in scores]
        fields["predicted"] = (scores[0].attributes or None) if item.ratings is not None else None
    check_are_finite(rewards, item.where)
    return fields | {"chosen": rewards[:count], "rejected": rewards[count:]}


def check_are_finite(rewards: Sequence[float], where: str) -> None:
    if not all(map(math.isfinite, rewards)):
        fix = "Try --dtype float32; if that does not help, its weights are damaged."
        raise UserError(f"{where}: the model's rewards are {list(rewards)}. {fix}")


def _saved_rows(job: ScoringJob, items: Sequence[Item], trained_on: TrainedOn) -> list[Scored]:
    rows = []
    for item, saved in zip(items, job.saved_rows(), strict=True):
        row = Scored(**item.facts(), **{name: saved[name] for name in _SAVED if name in saved})
        rows.append(replace(row, trained_on=trained_on.has_any(item.conversations)))
    return rows


def _notes_on_data(data: str | Path, whole: Source, scored: int) -> list[str]:
    notes = []
    if scored < len(whole.items):
        notes.append(f"A sample of {scored:,} of {len(whole.items):,} rows, spread over the subsets.")
    if is_prepared(Path(data)):
        notes.append(f"The rows were prepared from {read_manifest(Path(data)).get('source')}.")
    if whole.dropped:
        reasons = ", ".join(f"{count:,} ({reason})" for reason, count in whole.dropped.items())
        notes.append(f"Rows left out of the score: {reasons}.")
    return notes


def _write(out: Path, summary: Summary, facts: Json, history: Sequence[Json]) -> Json:
    results = {"format_version": FORMAT_VERSION, **summary.as_results(), **facts}
    results |= {"conclusion": wording.conclusion(summary), "next_step": wording.next_step(summary, results)}
    with EVALUATION.staged(out) as stage:
        write_scores(stage / SCORES, summary.all_rows)
        if summary.ties:
            write_scores(stage / TIES, summary.ties)
        write_versioned(stage / RESULTS, FORMAT_VERSION, results)
        report.write_report(stage / REPORT, summary, results, history)
    report.print_summary(summary, results)
    print(f"Report: {out / REPORT}")
    return results
