"""`score`: rows of a file to the same rows, in order, with their rewards. It reads them three times, and holds none."""

import hashlib
import json
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes import distributed
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item, ItemReader
from reward_recipes.errors import UserError, warn
from reward_recipes.evaluation.job import MeasuredModel, ScoringJob
from reward_recipes.reports import Json
from reward_recipes.scoring.chunks import Task, dropped_parts_of
from reward_recipes.scoring.protocols import Judgement, LoadOptions
from reward_recipes.storage.outputs import check_apart, staged_file


class Survey(NamedTuple):
    characters: int
    fingerprint: str
    has_pairs: bool
    is_list: bytearray  # for each row, whether it holds unlabelled responses, which get a list of rewards


def score_file(
    model: str, file: Path, out: Path, loading: LoadOptions, reading: Options, split: str, pairs: bool, overwrite: bool
) -> None:
    """Write JSON Lines, or resume, and print a summary. Every process calls it."""
    distributed.join_scoring_ranks()
    rows = distributed.on_each_rank(lambda: ItemReader(file, split, reading, "pairs" if pairs else None))
    rows.is_quiet = distributed.rank() > 0
    if out.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz") and distributed.rank() == 0:
        warn(f"{out} will hold plain JSON Lines, whatever its name. End the name in .jsonl for other programs.")
    prepared = rows.source.prepared
    check_apart(out, *(prepared.iterdir() if prepared else rows.source.files))
    with ExitStack() as stack:
        stage = distributed.on_first_rank(lambda: stack.enter_context(staged_file(out, overwrite)))
        survey = distributed.on_first_rank(lambda: _survey(rows))  # a bad row is found before the model loads
        if not survey.is_list:
            fix = "Give it rows of `prompt` and `response`, or pairs" if split == "all" else "Leave out --split"
            raise UserError(f"{file} has no rows to score. {fix}.")
        measured = MeasuredModel(model, loading)
        if measured.is_judge and not survey.has_pairs:
            raise UserError(f"{model} compares two responses, and gives no reward for one alone. Give it pairs.")
        identity = measured.identity | {"data": survey.fingerprint}
        job = ScoringJob(out.with_name(f".{out.name}.unfinished"), identity, len(survey.is_list), overwrite)
        tasks = (_task(number, row) for number, row in enumerate(rows))
        job.run(measured, tasks, survey.characters, lambda n, scores: _reward_columns(survey.is_list[n], scores))
        summary = distributed.on_first_rank(lambda: _write(rows, job, stage, measured))
    if distributed.rank() == 0:
        shutil.rmtree(job.folder)
        print(f"Scored {job.rows} rows into {out}.", *summary, sep="\n")


def with_columns(row: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Return the row with the `added` columns. One that it already has is kept, as `previous_NAME`."""
    displaced = {f"previous_{name}": row[name] for name in added if name in row}
    return (with_columns(row, displaced) if displaced else row) | added


def _task(number: int, row: Item) -> Task:
    return Task(number, row.conversations, row.tools, row.where, len(row.chosen), row.principle, row.rubric)


def _shown(row: Item) -> bytes:
    questions = filter(None, [row.principle, row.rubric])
    return json.dumps([row.conversations, row.tools, *questions], default=str).encode()


def _survey(rows: ItemReader) -> Survey:
    characters = 0
    digest = hashlib.sha256()
    has_pairs = True
    is_list = bytearray()
    for number, row in enumerate(rows):
        characters += _task(number, row).characters
        digest.update(_shown(row))
        has_pairs &= bool(row.rejected)
        is_list.append(row.is_list)
    return Survey(characters, digest.hexdigest(), has_pairs, is_list)


def _reward_columns(is_list: int, scores: list[Any]) -> Json:
    flags: Json = {"truncated": any(score.truncated for score in scores)}
    if dropped_parts := dropped_parts_of(scores):
        flags["losses"] = dropped_parts
    if isinstance(pair := scores[0], Judgement):
        columns = {"verdict": pair.verdicts[0] if len(set(pair.verdicts)) == 1 else None, "verdicts": pair.verdicts}
        explanations: Json = dict(zip(("explanation", "explanation_swapped"), pair.explanations, strict=False))
        return columns | (explanations or {"log_odds": pair.leads}) | flags
    fields = [name for name in ("reward", "attributes", "criteria") if name == "reward" or getattr(scores[0], name)]
    if is_list:
        names = {"reward": "rewards"}
        return {names.get(name, name): [getattr(score, name) for score in scores] for name in fields} | flags
    sides = dict(zip(("chosen_", "rejected_") if len(scores) == 2 else ("",), scores, strict=True))
    return {side + name: getattr(score, name) for name in fields for side, score in sides.items()} | flags


def _write(rows: ItemReader, job: ScoringJob, stage: Path, measured: MeasuredModel) -> list[str]:
    """Join the rows with their saved rewards, and return lines that sum them up."""
    from reward_recipes.tokens.omissions import describe_dropped_parts  # imports torch

    notes: list[str] = []
    trained_on = measured.trained_on(rows.source.prepared, notes)
    saved = job.saved_rows()
    digest = hashlib.sha256()
    counts = Counter(trained_on=0)
    dropped_parts = Counter[str]()
    with stage.open("w", encoding="utf-8") as lines:
        for row in rows:
            digest.update(_shown(row))
            added = next(saved, {})
            was_seen = trained_on.has_any(row.conversations)
            if was_seen or "trained_on" in row.columns:  # the row's own column is another model's
                added["trained_on"] = was_seen
            lines.write(json.dumps(with_columns(row.columns, added), ensure_ascii=False, default=str) + "\n")
            counts.update(trained_on=was_seen, truncated=added.get("truncated", 0))
            counts.update(undecided=added.get("verdict", "") is None)
            if row.rejected and not was_seen:
                is_right = added.get("chosen_reward", 0) > added.get("rejected_reward", 0)
                counts.update(pairs=1, right=is_right or added.get("verdict") == "chosen")
            dropped_parts.update(added.get("losses", ()))
    if digest.hexdigest() != job.identity["data"]:
        shutil.rmtree(job.folder)
        raise UserError(f"{rows.source.name} changed while it was being scored. Run this again once it is complete.")

    if counts["trained_on"]:
        notes.append(f"The model was trained on {counts['trained_on']} of them, which are marked `trained_on`.")
    if pairs := counts["pairs"]:
        among = f"the other {pairs}" if counts["trained_on"] else "them"
        notes.append(f"The model prefers the chosen response in {counts['right'] / pairs:.1%} of {among}.")
    if counts["undecided"]:
        notes.append(f"{counts['undecided']} have no verdict, because the two orders disagree or one cannot be read.")
    if counts["truncated"]:
        notes.append(f"{counts['truncated']} were cut to {job.identity['max_length']} tokens.")
    return [*notes, *describe_dropped_parts(dropped_parts, "rows")]
