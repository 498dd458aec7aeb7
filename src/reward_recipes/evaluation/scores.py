"""Files of scored rows: our `scores.jsonl`, the output of `score`, and tables of scores from other programs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes.chat.formatted import is_transcript, transcript_turns
from reward_recipes.data.files.read import read_rows
from reward_recipes.data.files.rows import Row, as_number, standardised
from reward_recipes.data.layouts.cells import as_messages, exchange_of, prompt_of, separated, tools_of
from reward_recipes.data.layouts.labels import as_binary_label
from reward_recipes.data.reading import Item
from reward_recipes.errors import InvalidRow, UserError, shown
from reward_recipes.evaluation.benchmarks import USER_DATA, Benchmark, named_benchmark, recognise
from reward_recipes.evaluation.rows import Scored, cell_text, required
from reward_recipes.reports import FORMAT_VERSION, Json
from reward_recipes.stats.intervals import Keys, prompt_cluster

TEXT = ("prompt", "chosen", "rejected", "tools", "justification")
_COPIED = ("strength", "truncated", "digest", "source", "judged_gaps", "explanations", "principle", "label", "ratings")


class ScoreFile(NamedTuple):
    benchmark: Benchmark
    rows: list[Scored]
    has_ids: bool


def as_json(row: Scored) -> Json:
    """Return a line of `scores.jsonl`."""

    def side(values: Sequence[float]) -> Any:
        if not values:
            return None
        return values[0] if len(row.chosen) + len(row.rejected) <= 2 else values

    if row.rejected:
        columns = {"chosen_score": side(row.chosen_rewards), "rejected_score": side(row.rejected_rewards)}
        columns |= {"chosen_length": side(row.chosen_lengths), "rejected_length": side(row.rejected_lengths)}
    else:
        columns = {"reward": row.reward, "length": side(row.chosen_lengths), "attributes": row.predicted}
    columns |= {name: getattr(row, name) for name in _COPIED}
    columns |= {"verdicts": row.judgements, "trained_on": row.trained_on or None, "where": row.where}
    if row.has_text:
        columns["text"] = {name: getattr(row, name) for name in TEXT}
    elif row.keys:
        columns["cluster"] = str(row.keys[0])
    known = {name: value for name, value in columns.items() if value is not None}
    return {"id": row.id, "subset": row.subset, **known, "format_version": FORMAT_VERSION}


def read_scores(path: Path, name: str | None = None, columns: Mapping[str, str] | None = None) -> ScoreFile:
    """`name` is that of `--benchmark`. `columns` maps our names for the text to the file's, as `--column` does."""
    table = list(read_rows(path))
    benchmark = named_benchmark(name) if name else recognise(table, needs_text=False)
    rows = [_scored(row, position, benchmark, columns or {}) for position, row in enumerate(table)]
    if all(row.is_tie for row in rows):
        raise UserError(f"{path} has no decided rows. Each needs `chosen_score` and `rejected_score`.")
    for row in rows:
        if row.kind != rows[0].kind:
            raise UserError(f"{row.where} is another kind of row than {rows[0].where}. Evaluate each kind apart.")
    if not rows[0].rejected:
        benchmark = USER_DATA[rows[0].kind]
    return ScoreFile(benchmark, rows, has_ids=all(cell_text(row, "id") for row in table))


def _scored(row: Row, position: int, benchmark: Benchmark, columns: Mapping[str, str]) -> Scored:
    if (row.number("format_version") or 0) > FORMAT_VERSION:
        raise UserError(f"{row.where}: `format_version` is newer than this release reads. Upgrade it.")
    is_single = "reward" in row.values and row.values.keys().isdisjoint({"chosen_score", "chosen_reward"})
    scores = _single_response(row) if is_single else _sides(row)
    scores |= {"truncated": _boolean(row, "truncated"), "trained_on": bool(_boolean(row, "trained_on"))}
    strength = row.number("strength")
    fields: Json = {
        "id": cell_text(row, "id") or str(position),
        "where": row.where,
        "subset": benchmark.subset_of(row),
        "source": None if benchmark.subset_column == "source" else cell_text(row, "source"),
        "principle": cell_text(row, "principle"),
        "strength": None if strength is None else abs(strength),
        "is_tie": cell_text(row, "probability") in ("0.5", "0,5"),
        "label": scores.pop("label", None),
        "ratings": scores.pop("ratings", None),
    }

    counts = len(scores["chosen_rewards"]), len(scores["rejected_rewards"])
    stored_text = row.values.get("text")
    if "format_version" in row.values and isinstance(stored_text, dict):  # our own file, whose text is taken exactly
        fields |= {name: stored_text.get(name) for name in TEXT} | {"where": cell_text(row, "where") or row.where}
    elif text := _text_in_columns(standardised(row, columns), *counts):
        fields |= text
    else:
        fields |= {"prompt": [], "chosen": [[]] * counts[0], "rejected": [[]] * counts[1]}
        fields["digest"] = cell_text(row, "digest")
        scores["keys"] = _cluster(row)
    try:
        return Scored.of(Item(**fields), **scores)
    except (TypeError, KeyError):
        raise row.invalid("text", "it is not as `eval` wrote it. Remove the column, or run `eval` again.") from None


def _sides(row: Row) -> Json:
    kind = "reward" if "chosen_reward" in row.values else "score"  # `score` writes rewards beside a set's own scores
    chosen = _numbers(row, f"chosen_{kind}")
    rejected = _numbers(row, f"rejected_{kind}")
    fields: Json = {"chosen_rewards": chosen, "rejected_rewards": rejected}
    if row.has("chosen_length") or row.has("rejected_length"):
        fields["chosen_lengths"] = _numbers(row, "chosen_length")
        fields["rejected_lengths"] = _numbers(row, "rejected_length")
        if len(fields["chosen_lengths"]) != len(chosen) or len(fields["rejected_lengths"]) != len(rejected):
            raise UserError(f"{row.where}: give one `chosen_length` and one `rejected_length` for each score.")
    if row.has("judged_gaps"):
        fields["judged_gaps"] = _numbers(row, "judged_gaps")
        if len(fields["judged_gaps"]) != len(chosen) * len(rejected):
            raise row.invalid("judged_gaps", "give one for each pair of a chosen and a rejected response.")
        fields["judgements"] = row.items("verdicts") if row.has("verdicts") else None
        fields["explanations"] = row.items("explanations") if row.has("explanations") else None
    return fields


def _single_response(row: Row) -> Json:
    fields: Json = {"chosen_rewards": _numbers(row, "reward")[:1], "rejected_rewards": []}
    if row.has("length"):
        fields["chosen_lengths"] = _numbers(row, "length")[:1]
    if row.has("label"):
        return fields | {"label": _boolean(row, "label")}
    predicted = _named_numbers(row, "attributes", row.values.get("attributes"))
    cell = row.values.get("ratings") or {name: row.values.get(name) for name in predicted}
    if not (ratings := _named_numbers(row, "ratings", cell)):
        raise UserError(f"{row.where}: it has a `reward`, and nothing to hold it against. Add a true or false `label`.")
    return fields | {"ratings": ratings, "predicted": predicted or None}


def _cluster(row: Row) -> Keys:
    """Return the cluster of a row without text."""
    cluster = cell_text(row, "cluster")
    if cluster and cluster.isdecimal():
        return (int(cluster) % 2**64,)
    prompt = cluster or cell_text(row, "prompt_id") or cell_text(row, "prompt")
    return (prompt_cluster(prompt),) if prompt else ()


def _text_in_columns(row: Row, chosen: int, rejected: int) -> Json | None:
    """Return the text of a row with so many responses on each side, or None if it lacks a prompt or a response."""
    try:
        extras = {"tools": tools_of(row), "justification": row.text("justification")}
        if not rejected:
            prompt, response = exchange_of(row)
            return {"prompt": prompt, "chosen": [response], "rejected": [], **extras}
        cells = [row.values.get("chosen"), row.values.get("rejected")]
        if chosen + rejected > 2:
            cells = row.items("chosen") + row.items("rejected")
        if len(cells) != chosen + rejected:
            raise UserError(f"{row.where}: give one score for each response in `chosen` and `rejected`.")
        if all(map(is_transcript, cells)):
            prompt, responses = separated(row, [], [transcript_turns(str(cell)) for cell in cells])
        else:
            sides = [as_messages(cell, "assistant", row.where) for cell in cells]
            prompt, responses = separated(row, prompt_of(row) if row.has("prompt") else [], sides)
    except InvalidRow:
        return None
    return {"prompt": prompt, "chosen": responses[:chosen], "rejected": responses[chosen:], **extras}


def _boolean(row: Row, column: str) -> bool | None:
    if not row.has(column):
        return None
    value = as_binary_label(row.values[column])
    if value is None:
        raise row.invalid(column, f"{shown(row.values[column])} is neither true nor false. Write one of those.")
    return value


def _named_numbers(row: Row, column: str, cell: Any) -> dict[str, float]:
    numbers = {name: as_number(value, row.at(column)) for name, value in cell.items()} if isinstance(cell, dict) else {}
    return {name: number for name, number in numbers.items() if number is not None}


def _numbers(row: Row, column: str) -> list[float]:
    cell = required(row, column)
    is_list = isinstance(cell, list) or str(cell).lstrip().startswith("[")
    values = [as_number(item, row.at(column), row.decimal_comma) for item in (row.items(column) if is_list else [cell])]
    numbers = [float(value) for value in values if value is not None]
    if not values or len(numbers) < len(values):
        raise row.invalid(column, "a number is missing, or is NaN. Score the row again: none can be left out.")
    if max(map(abs, numbers)) > 1e100:
        raise row.invalid(column, "the number is too large to do statistics with. Scale the scores down.")
    return numbers
