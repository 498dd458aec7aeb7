"""What every scorer takes and gives. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

Conversation = Sequence[dict[str, Any]]
Tools = Sequence[dict[str, Any]] | None
ToolsList = Sequence[Tools] | None  # an entry for each conversation


@dataclass(frozen=True)
class Score:
    reward: float
    tokens: int  # length of the whole conversation, before any cut
    truncated: bool  # whether it was cut from the left to fit the length limit
    attributes: dict[str, float] = field(default_factory=dict)  # a regression model's ratings, each on its own scale
    losses: list[str] = field(default_factory=list)  # parts that the template left out, and `turn markers` if faked


class Scorer(Protocol):
    def score_in_detail(self, conversations: Sequence[Conversation], tools: ToolsList = None) -> list[Score]:
        """Return one score per conversation, in order. Shared prefixes are found and computed once."""

    def describe(self) -> dict[str, Any]:
        """Return what a score depends on: the model, its fingerprint, dtype, length limit, template and so on."""


def with_response(prompt: Conversation, text: str) -> list[dict[str, Any]]:
    return [*prompt, {"role": "assistant", "content": text}]
