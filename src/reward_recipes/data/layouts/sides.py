"""The prompt and the responses of a row that compares several, however the row divides the text among its columns."""

import os
import re
from dataclasses import replace
from typing import Any

from reward_recipes.chat.formatted import is_transcript, transcript_turns
from reward_recipes.chat.spellings import Message
from reward_recipes.data.files.columns import standard_name
from reward_recipes.data.files.rows import Row, parsed
from reward_recipes.data.layouts.cells import (
    as_messages,
    no_such_columns,
    prompt_of,
    separated,
    with_system,
)
from reward_recipes.data.layouts.examples import Example
from reward_recipes.data.layouts.options import Options
from reward_recipes.errors import InvalidRow, UserError

MAX_RESPONSES = 256  # to one prompt: the pairs grow with the square

Sides = list[list[Message]]


def read_sides(row: Row, base: Example, cells: dict[str, Any], options: Options) -> tuple[Example, Sides]:
    """Return the example with its prompt, and the responses in `cells`, which maps each column to its value."""
    prompt = prompt_of(row) if row.has("prompt") else []
    are_transcripts = all(map(is_transcript, cells.values()))
    if are_transcripts and (not prompt or all(cell.startswith("\n") for cell in cells.values())):
        sides = [transcript_turns(cell) for cell in cells.values()]
        if any(side[:-1] != sides[0][:-1] for side in sides):
            return replace(base, dropped="transcripts differ before the last turn"), sides
    else:
        sides = [as_messages(cell, "assistant", row.at(name)) for name, cell in cells.items()]
    if not prompt and all(side[0]["role"] == "assistant" for side in sides):
        if row.values.get("prompt") is not None:
            return replace(base, dropped="empty prompt"), sides
        if "prompt" in row.values:
            raise row.invalid("prompt", "the value is missing. Give text or a list of messages.")
        if "chosen" in cells and all(isinstance(cell, str) for cell in cells.values()):
            prompt, sides = _split_shared_beginning(row, list(cells.values()), options)
    prompt, sides = separated(row, prompt, sides)
    _check_one_response_each(row, sides)
    return replace(base, record={"prompt": prompt, **base.record}), sides


def listed_responses(row: Row) -> dict[str, Any]:
    """Return the cells of a `responses` list by their places. An object that wraps a response gives its text."""
    items = row.items("responses")
    if len(items) > MAX_RESPONSES:
        raise row.invalid("responses", f"there are over {MAX_RESPONSES}. Spread them over several rows.")
    header = row.header("responses")
    return {f"{header}[{index}]": response_in(item) for index, item in enumerate(items)}


def alternatives(cell: Any) -> list[Any]:
    """Return the responses on one side of a pair: those of a list of texts or of conversations, or else the cell."""
    if not isinstance(cell, list) or not cell:
        return [cell]
    items = [parsed(item) for item in cell]  # Parquet may hold each message as JSON text.
    has_messages = any(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)
    return [cell] if has_messages else list(map(response_in, cell))


def response_in(item: Any) -> Any:
    if isinstance(item, dict) and "role" not in item:
        for key in ("response", "text", "content", "completion", "answer", "output"):
            if key in item:
                return item[key]
    return item


def _check_one_response_each(row: Row, sides: Sides) -> None:
    roles = [[turn["role"] for turn in side if not turn.get("tool_calls")] for side in sides]
    are_lists = any(1 < len(side) == spoken.count("assistant") for side, spoken in zip(sides, roles, strict=True))
    if are_lists and any(side[:-1] != sides[0][:-1] for side in sides):
        raise InvalidRow(
            f"{row.where}: a side holds several assistant messages, which may be one response or several. Join them, "
            "or give several responses as a list of texts."
        )
    turn = row.values.get("turn")
    if isinstance(turn, int) and "user" in roles[0] and turn <= roles[0].count("user"):
        fix = "Cut them after that turn."
        raise UserError(f"{row.at('turn')}: the vote seems to be on turn {turn}, and the conversations go on. {fix}")


def _split_shared_beginning(row: Row, texts: list[str], options: Options) -> tuple[list[Message], Sides]:
    """Split two texts that both begin with the prompt, as TRL allows, at the last white space that they share."""
    others = [value for name, value in row.values.items() if standard_name(name) != name]
    if "prompt" not in options.columns and any(isinstance(value, str) for value in others):
        # Two answers often share their first words, so a prompt under an unknown name would go unnoticed.
        raise no_such_columns(row, "a `prompt`")
    if all(re.match(r'\s*[{\[]\s*["{\[]', text) for text in texts):
        raise InvalidRow(f"{row.where}: there is no `prompt`, and the responses are JSON in an unknown form.")
    shared = re.match(r".*\s", os.path.commonprefix(texts), re.DOTALL)  # noqa: RUF071 (by character)
    if not shared or not shared[0].strip():
        raise no_such_columns(row, "a `prompt`, or responses that both begin with it")
    prompt = with_system(row, [{"role": "user", "content": shared[0].rstrip()}])
    return prompt, [[{"role": "assistant", "content": text[shared.end() :]}] for text in texts]
