"""`score`: rows of a file to the same rows, in order, with their rewards. It reads them three times, and holds none."""

import hashlib
import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes import distributed
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item, ItemReader
from reward_recipes.errors import UserError, warn
from reward_recipes.evaluation.job import Json, MeasuredModel, ScoringJob
from reward_recipes.scoring.chunks import Task, dropped_parts_of
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import Judgement, PairJudge
from reward_recipes.storage.outputs import check_apart, staged_file


class Survey(NamedTuple):
    rows: int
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
        if not survey.rows:
            fix = "Give it rows of `prompt` and `response`, or pairs" if split == "all" else "Leave out --split"
            raise UserError(f"{file} has no rows to score. {fix}.")
        measured = distributed.on_each_rank(lambda: MeasuredModel.load(model, loading))
        if isinstance(measured.scorer, PairJudge) and not survey.has_pairs:
            raise UserError(
                f"{model} judges pairs, and gives no reward to one response. Give it `chosen` and `rejected`."
            )
        identity = measured.identity() | {"data": survey.fingerprint}
        job = ScoringJob(out.with_name(f".{out.name}.unfinished"), identity, survey.rows, overwrite)
        tasks = (_task(number, row) for number, row in enumerate(rows))
        job.run(measured.scorer, tasks, survey.characters, lambda n, scores: _reward_columns(survey.is_list[n], scores))
        summary = distributed.on_first_rank(lambda: _write(rows, survey, job, stage, measured))
    if distributed.rank() == 0:
        job.remove()
        print(f"Scored {survey.rows} rows into {out}.", *summary, sep="\n")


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
    return Survey(len(is_list), characters, digest.hexdigest(), has_pairs, is_list)


def _reward_columns(is_list: int, scores: list[Any]) -> Json:
    flags: Json = {"truncated": any(score.truncated for score in scores)}
    if dropped_parts := dropped_parts_of(scores):
        flags["losses"] = dropped_parts
    if isinstance(scores[0], Judgement):
        return _judgement_columns(scores[0]) | flags
    fields = [name for name in ("reward", "attributes", "criteria") if name == "reward" or getattr(scores[0], name)]
    if is_list:
        names = {"reward": "rewards"}
        return {names.get(name, name): [getattr(score, name) for score in scores] for name in fields} | flags
    sides = dict(zip(("chosen_", "rejected_") if len(scores) == 2 else ("",), scores, strict=True))
    return {side + name: getattr(score, name) for name in fields for side, score in sides.items()} | flags


def _judgement_columns(pair: Judgement) -> Json:
    agreed = pair.verdicts[0] if len(set(pair.verdicts)) == 1 else None
    columns = {"verdict": agreed, "verdicts": pair.verdicts}
    if pair.explanations:
        return columns | {"explanation": pair.explanations[0], "explanation_swapped": pair.explanations[1]}
    return columns | {"log_odds": pair.leads}


def _write(rows: ItemReader, survey: Survey, job: ScoringJob, stage: Path, measured: MeasuredModel) -> list[str]:
    """Join the rows with their saved rewards, and return lines that sum them up."""
    from reward_recipes.tokens.omissions import describe_dropped_parts  # imports torch

    notes: list[str] = []
    trained_on = measured.trained_on(rows.source.prepared, notes)
    saved = job.saved_rows()
    digest = hashlib.sha256()
    counts = Counter[str]()
    dropped_parts = Counter[str]()
    with stage.open("w", encoding="utf-8") as lines:
        for row in rows:
            digest.update(_shown(row))
            added = next(saved, {})
            if trained_on.has_any(row.conversations):
                added["trained_on"] = True
            elif "trained_on" in row.columns:  # another model's
                added["trained_on"] = False
            lines.write(json.dumps(with_columns(row.columns, added), ensure_ascii=False, default=str) + "\n")
            counts.update(_outcomes(added))
            dropped_parts.update(added.get("losses", ()))
    if digest.hexdigest() != survey.fingerprint:
        job.remove()
        raise UserError(f"{rows.source.name} changed while it was being scored. Run this again once it is complete.")

    if counts["trained_on"]:
        notes.append(f"The model was trained on {counts['trained_on']} of them, which are marked `trained_on`.")
    if counts["unseen pairs"]:
        among = f"the other {counts['unseen pairs']}" if counts["trained_on"] else "them"
        notes.append(
            f"The model prefers the chosen response in {counts['right'] / counts['unseen pairs']:.1%} of {among}."
        )
    if counts["undecided"]:
        notes.append(f"{counts['undecided']} have no verdict, because the two orders disagree or one cannot be read.")
    if counts["truncated"]:
        notes.append(f"{counts['truncated']} were cut to {job.identity['max_length']} tokens.")
    return [*notes, *describe_dropped_parts(dropped_parts, "rows")]


def _outcomes(added: Json) -> list[str]:
    """Return the names under which a scored row is counted."""
    is_pair = "chosen_reward" in added or "verdict" in added
    is_right = added.get("verdict") == "chosen" or added.get("chosen_reward", 0) > added.get("rejected_reward", 0)
    is_unseen = not added.get("trained_on")
    flags = {"trained_on": not is_unseen, "unseen pairs": is_pair and is_unseen, "right": is_right and is_unseen}
    flags |= {"undecided": "verdict" in added and added["verdict"] is None, "truncated": added.get("truncated", False)}
    return [name for name, applies in flags.items() if applies]
