"""What the readers of pairs, ratings and binary labels produce, and what they have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from reward_recipes.chat.messages import copy_key
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.cells import tools_of
from reward_recipes.data.layouts.votes import TIE
from reward_recipes.storage.hashing import json_hash

Record = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A pair, a rating or a binary label, or why there is none. One row can give several, and several rows one.

    A tie has the reason `TIE` and a whole record, with its responses as `chosen` and `rejected` in the source's order.
    """

    rows: Sequence[int]  # the rows behind it, numbered across all sources
    record: Record = field(default_factory=dict)
    dropped: str | None = None
    split: str | None = None
    position: int | None = None  # where the winner stood in the source, from 1
    votes: Sequence[float] = ()
    where: str = ""
    original: Record | None = None  # the row as it was read

    @property
    def is_tie(self) -> bool:
        return self.dropped == TIE


def context_key(record: Record) -> tuple[bytes, str]:
    """Return what is equal for the rows that answer one prompt with the same tools."""
    return copy_key(record["prompt"]), json_hash(record.get("tools"))


def extras(row: Row) -> Record:
    """Return the optional fields that travel with an example."""
    reasons = [row.text("justification"), row.text("preference_elaboration")]
    fields = {
        "id": row.text("id"),
        "subset": row.text("subset"),
        "justification": " ".join(filter(None, reasons)),
        "provenance": row.text("provenance"),
        "tools": tools_of(row),
    }
    return {name: value for name, value in fields.items() if value}


def weight_of(row: Row) -> Record:
    """Return the row's `weight` as a field of its record, if it has one."""
    weight = row.number("weight")
    if weight is None:
        return {}
    if weight < 0:
        raise row.invalid("weight", f"{weight} is negative. Give how much the row counts in the loss, such as 1.")
    return {"weight": float(weight)}
