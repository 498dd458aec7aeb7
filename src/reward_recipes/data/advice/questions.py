"""The question of what a column's labels mean, and a user's own rows as the example for each answer."""

import os
import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any, NamedTuple

from reward_recipes.chat.messages import text_of
from reward_recipes.data.files.columns import numbered
from reward_recipes.data.files.rows import Row, display_name, is_blank, parsed
from reward_recipes.data.layouts.examples import Example, Record
from reward_recipes.data.layouts.labels import EITHER_SIGN, WORDS, UnknownLabelError, normalize_label, vote_cells
from reward_recipes.data.layouts.options import Options, Suggestion
from reward_recipes.data.layouts.sides import response_in
from reward_recipes.data.layouts.votes import NEITHER
from reward_recipes.errors import shown

MAX_LABELS = 12
MAX_PROMPTS = 50  # among which an example is looked for
_OPPOSITES = {"0": "1", "true": "false", "false": "true", "yes": "no", "no": "yes"}


class Answer(NamedTuple):
    options: Options
    meanings: list[str]  # what the user says of the data by choosing these options
    examples: list[Example]  # the sample, as they read it


def label_values(error: UnknownLabelError, rows: Sequence[Row]) -> dict[str, Row]:
    """Return each value of the column in question, as it can be typed, with the first row that has it."""
    first_seen: dict[str, tuple[str, Row]] = {}
    for row in rows:
        cells = [cell for _, cell in vote_cells(row)] if error.are_votes else [row.values.get(error.column)]
        for cell in (cell for cell in cells if not is_blank(cell)):
            word = normalize_label(cell, row.decimal_comma)
            first_seen.setdefault(word, (word if _is_number(word) else display_name(str(cell)), row))
    return dict(first_seen[word] for word in sorted(first_seen))


def label_readings(error: UnknownLabelError, values: Sequence[str]) -> list[Suggestion]:
    """Return every way to read these values, where there are only a few."""
    if error.responses > 2:  # The winner is a place.
        countings = [[str(place) for place in range(first, first + error.responses)] for first in (0, 1)]
        fitting = [labels for labels in countings if set(values) <= set(labels)]
        return [Suggestion(f"the first response is number {labels[0]}", {"labels": labels}) for labels in fitting]
    sides = list(values)
    if error.responses == 2:
        sides = [value for value in values if _known_sign(value) not in (0, NEITHER)]
    if len(sides) == 1 and normalize_label(sides[0]) in _OPPOSITES:  # as at the top of a sorted file
        sides.append(_OPPOSITES[normalize_label(sides[0])])
    if len(sides) == 2 or sides == ["1"]:
        orders = list(permutations(sides)) if len(sides) == 2 else [("1", "2"), ("0", "1")]
        meaning = "marks a good response" if error.responses == 1 else "means that the first response wins"
        return [Suggestion(f"{shown(labels[0])} {meaning}", {"labels": labels}) for labels in orders]
    if error.responses == 1 or not all(map(_is_number, sides)):
        return []
    if any(value.startswith("-") for value in sides):
        return EITHER_SIGN
    if all(0 <= float(value) <= 1 for value in sides) and not error.are_votes:
        share = {"columns": {"probability": error.header}}
        return [Suggestion(suggestion.meaning, suggestion.changes | share) for suggestion in EITHER_SIGN]
    return []


def label_table(values: dict[str, Row]) -> tuple[list[str], list[str]]:
    """Return an example of each value, and the option `labels` with a blank for each that is not a known word."""
    if not 2 <= len(values) <= MAX_LABELS or any("," in value for value in values):
        return [], []
    lines = ["Only you can say what the labels mean. An example of each, with the first response and the second:"]
    for value, row in values.items():
        cells = parsed(row.values.get("responses")) or [row.values[name] for name in numbered(row, "response")]
        lines.append(f"  {shown(value)}: {' and '.join(shown(response_in(cell)) for cell in cells)}")
    lines.append(f"Replace each N by a strength: negative if the first wins, 0 for a tie, and {NEITHER} for no vote.")
    return lines, [f"{value}={'N' if _known_sign(value) is None else _known_sign(value)}" for value in values]


def _known_sign(value: str) -> int | None:
    if _is_number(value):
        return NEITHER if float(value) == NEITHER else None
    return WORDS.get(normalize_label(value))


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?(e-\d+)?", word))


def conditions(answers: Sequence[Answer]) -> tuple[str, list[str]]:
    """Return the question, and the condition for each answer, with an example on which they disagree if any does."""
    question = "Only you can say what is right."
    claims = [""] * len(answers)
    for prompt in (example.record["prompt"] for example in answers[0].examples[:MAX_PROMPTS]):
        stated = [
            _claim([each.record for each in answer.examples if each.record["prompt"] == prompt]) for answer in answers
        ]
        if all(stated) and len(set(stated)) > 1:
            question += f" The example is from the prompt {shown(text_of(prompt[-1:]))}."
            claims = stated
            break
    parts = [filter(None, [claim, *answer.meanings]) for claim, answer in zip(claims, answers, strict=True)]
    return question, [f"If {', and '.join(part)}:" for part in parts]


def _claim(records: list[Record]) -> str:
    if not records:
        return ""
    if "chosen" in records[0]:
        return _is_better(records[0]["chosen"], records[0]["rejected"])
    if isinstance(records[0].get("label"), bool):
        quality = "good" if records[0]["label"] else "bad"
        return f"{shown(text_of(records[0]['response'], readable=True))} is a {quality} response"
    ratings = [name for name, value in records[0].items() if isinstance(value, int | float)]
    if len(ratings) != 1 or len({record[ratings[0]] for record in records}) < 2:
        return ""
    records.sort(key=lambda record: record[ratings[0]])
    return _is_better(records[-1]["response"], records[0]["response"])


def _is_better(*responses: Any) -> str:
    texts = [text_of(response, readable=True) for response in responses]
    shared = len(os.path.commonprefix(texts))  # noqa: RUF071 (by character)
    if shared >= 40:  # which would be all that the message has room for
        texts = [f"...{text[shared - 15 :]}" for text in texts]
    return f"{shown(texts[0])} is better than {shown(texts[1])}"
