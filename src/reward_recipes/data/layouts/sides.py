"""The prompt and the responses of a row that compares several, and the pairs that a label makes of them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from reward_recipes.chat.formatted import is_transcript, transcript_turns
from reward_recipes.chat.messages import Message
from reward_recipes.data.files.rows import Row, numbered, parsed, standard_name
from reward_recipes.data.layouts import cells
from reward_recipes.data.layouts.labels import Label, difference
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.row_reader import Example
from reward_recipes.data.layouts.votes import TIE, combine_votes
from reward_recipes.errors import InvalidRow, UserError

MAX_RESPONSES = 256  # to one prompt: the pairs grow with the square

Sides = list[list[Message]]


@dataclass
class Comparison:
    """Responses to one prompt."""

    base: Example  # with the prompt and all else that their pairs share, or the reason why they make none
    sides: Sides

    def pair(self, label: Label, first: int = 0, second: int = 1) -> Example:
        """Return the pair or the tie that `label` makes of the responses in these two places."""
        if self.base.dropped or label.signed is None:
            return replace(self.base, dropped=self.base.dropped or label.why_none)
        is_tie = label.signed == 0 or label.probability == 0.5
        winner, loser = (first, second) if is_tie or label.signed < 0 else (second, first)
        record = {"prompt": self.base.record["prompt"], "chosen": self.sides[winner], "rejected": self.sides[loser]}
        record |= self.base.record
        if is_tie:
            kept = {name: value for name, value in record.items() if name not in ("strength", "margin")}
            return replace(self.base, record=kept | {"probability": 0.5}, dropped=TIE)
        if label.graded:
            record |= {"strength": abs(label.signed), "margin": record.get("margin", float(abs(label.signed)))}
        if label.probability is not None and label.probability < 1:
            record["probability"] = float(label.probability)
        return replace(self.base, record=record, position=winner + 1)

    def by_marks(self, marks: Sequence[float | None], are_ranks: bool) -> Iterator[Example]:
        """Yield each response against each other. A gap in scores is a strength; a gap in ranks is not."""
        for (first, one), (second, other) in combinations(enumerate(marks), 2):
            if one is None or other is None:
                yield self.pair(Label(None))
            elif are_ranks:
                yield self.pair(Label(difference(one, other)), first, second)
            else:
                yield self.pair(Label(difference(other, one), graded=True), first, second)

    def by_winner(self, best: int | None) -> list[Example]:
        """Pair the winner with each of the others. Those are not compared among themselves."""
        if best is None:
            return [self.pair(Label(None))]
        return [self.pair(Label(-1), best, other) for other in range(len(self.sides)) if other != best]

    def by_votes(self, votes: list[float], graded: bool) -> Example:
        outcome = combine_votes(votes, graded)
        label = Label(outcome.strength, graded, outcome.probability)
        if outcome.dropped and outcome.dropped != TIE:
            label = Label(None, why_none=outcome.dropped)
        return replace(self.pair(label), votes=votes)


def read_comparison(row: Row, responses: dict[str, Any], options: Options) -> Comparison:
    """Read the row's prompt, and the `responses`, which are its cells under the names of their columns."""
    record = cells.extras(row) | cells.weight_of(row)
    prompt = cells.prompt_of(row) if row.has("prompt") else []
    are_transcripts = all(map(is_transcript, responses.values()))
    if are_transcripts and (not prompt or all(cell.startswith("\n") for cell in responses.values())):
        sides = [transcript_turns(cell) for cell in responses.values()]
        if any(side[:-1] != sides[0][:-1] for side in sides):
            return Comparison(Example.of(row, record, "transcripts differ before the last turn"), sides)
    else:
        sides = [cells.as_messages(cell, "assistant", row.at(name)) for name, cell in responses.items()]
    if not prompt and all(side[0]["role"] == "assistant" for side in sides):
        if row.values.get("prompt") is not None:
            return Comparison(Example.of(row, record, "empty prompt"), sides)
        if "prompt" in row.values:
            raise row.invalid("prompt", "the value is missing. Give text or a list of messages.")
        if "chosen" in responses and all(isinstance(cell, str) for cell in responses.values()):
            prompt, sides = _split_shared_beginning(row, list(responses.values()), options)
    prompt, sides = cells.separated(row, prompt, sides)
    _check_one_response_each(row, sides)
    return Comparison(Example.of(row, {"prompt": prompt, **record}), sides)


def response_cells(row: Row) -> dict[str, Any]:
    """Return the items of `responses` by their places, or else the numbered responses by their columns."""
    if "responses" not in row.values:
        return {name: row.values[name] for name in numbered(row, "response")}
    items = row.items("responses")
    if len(items) > MAX_RESPONSES:
        raise row.invalid("responses", f"there are over {MAX_RESPONSES}. Spread them over several rows.")
    return {f"{row.header('responses')}[{index}]": response_in(item) for index, item in enumerate(items)}


def alternatives(cell: Any) -> list[Any]:
    """Return the responses on one side of a pair: those of a list of texts or of conversations, or else the cell."""
    if not isinstance(cell, list) or not cell or any(cells.is_message(parsed(item)) for item in cell):
        return [cell]
    return list(map(response_in, cell))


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
        fix = "If they are one response, join them. Otherwise give them as a list of texts."
        raise InvalidRow(f"{row.where}: a side holds several assistant messages. {fix}")
    turn = row.values.get("turn")
    if isinstance(turn, int) and "user" in roles[0] and turn <= roles[0].count("user"):
        fix = "Cut them after that turn."
        raise UserError(f"{row.at('turn')}: the vote seems to be on turn {turn}, and the conversations go on. {fix}")


def _split_shared_beginning(row: Row, texts: list[str], options: Options) -> tuple[list[Message], Sides]:
    """Split two texts that both begin with the prompt, as TRL allows, at the last white space that they share."""
    others = [value for name, value in row.values.items() if standard_name(name) != name]
    if "prompt" not in options.columns and any(isinstance(value, str) for value in others):
        # Two answers often share their first words, so a prompt under an unknown name would go unnoticed.
        raise cells.no_such_columns(row, "a `prompt`")
    if all(re.match(r'\s*[{\[]\s*["{\[]', text) for text in texts):
        raise InvalidRow(f"{row.where}: there is no `prompt`, and the responses are JSON in an unknown form.")
    shared = re.match(r".*\s", os.path.commonprefix(texts), re.DOTALL)  # noqa: RUF071 (by character)
    if not shared or not shared[0].strip():
        raise cells.no_such_columns(row, "a `prompt`, or responses that both begin with it")
    prompt = cells.with_system(row, [{"role": "user", "content": shared[0].rstrip()}])
    return prompt, [[{"role": "assistant", "content": text[shared.end() :]}] for text in texts]
