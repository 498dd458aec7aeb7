"""What every scorer takes and gives. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from reward_recipes.chat.messages import Conversation, ToolsList
from reward_recipes.chat.reasoning import INVALID_FLAGS
from reward_recipes.errors import UserError


@dataclass(frozen=True)
class Score:
    reward: float
    tokens: int  # length of the whole conversation, before any cut
    truncated: bool  # whether it was cut from the left to fit the length limit
    attributes: dict[str, float] = field(default_factory=dict)  # a regression model's ratings, each on its own scale
    losses: list[str] = field(default_factory=list)  # parts that the template left out, and any `INVALID_FLAGS`
    criteria: list[float] = field(default_factory=list)  # the probability that it meets each criterion of its rubric

    @property
    def is_valid(self) -> bool:
        """Whether the model read all of the text, and read the response as one response. RL rewards no other."""
        return not self.truncated and not any(flag in self.losses for flag in INVALID_FLAGS)


Principles = Sequence[str | None] | None  # an entry for each conversation; None asks about the model's default
Rubrics = Sequence[Sequence[Any] | None] | None  # likewise; each is a list of {"criterion": TEXT, "weight": NUMBER}


def one_for_each(conversations: Sequence[Any], values: Sequence[Any] | None, name: str) -> Sequence[Any]:
    """Return an optional argument that has an entry for each conversation, or else a None for each."""
    if not values:
        return [None] * len(conversations)
    if isinstance(values, str | dict) or len(values) != len(conversations):
        raise UserError(f"`{name}` should be a list with an entry for each of the {len(conversations)} conversations.")
    return values


class Scorer(Protocol):
    def score_in_detail(
        self,
        conversations: Sequence[Conversation],
        tools: ToolsList = None,
        principles: Principles = None,
        rubrics: Rubrics = None,
        row_sizes: Sequence[int] | None = None,
    ) -> list[Score]:
        """Return one score per conversation, in order. Shared prefixes are found and computed once.

        Args:
            principles: Only for a scorer whose description has a `principle`.
            rubrics: Likewise.
            row_sizes: How many consecutive conversations answer each prompt of a data set. An implicit reward starts
                where they part, as DPO's training does. Other rewards do not depend on it.
        """

    def describe(self) -> dict[str, Any]:
        """Return what a score depends on: the model, its fingerprint, dtype, length limit, template and so on."""


@dataclass(frozen=True)
class Judgement:
    """What a judge says of a chosen and a rejected response, when they come in that order and then in the other."""

    leads: tuple[float | None, float | None]  # above 0 if it names the chosen one; None if it cannot be read
    explanations: tuple[str, ...] = ()  # all that it wrote, unless it wrote nothing
    truncated: bool = False
    losses: list[str] = field(default_factory=list)

    @property
    def verdicts(self) -> list[str | None]:
        names = {True: "chosen", False: "rejected"}
        return [names[lead > 0] if lead else None for lead in self.leads]

    @property
    def gap(self) -> float:
        """The mean lead, or 0 if only one order names the chosen response. An unreadable answer counts as wrong."""
        first, second = (lead or -1.0 for lead in self.leads)
        return (first + second) / 2 if first * second > 0 else 0.0


@runtime_checkable
class PairJudge(Protocol):
    def judge(self, pairs: Sequence[tuple[Conversation, Conversation]], tools: ToolsList = None) -> list[Judgement]:
        """Return one judgement for each chosen and rejected conversation."""

    def describe(self) -> dict[str, Any]:
        """Return what a judgement depends on."""
