"""What every scorer takes and gives: its options for loading, rubrics, and scores. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, runtime_checkable

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, TypeAdapter, ValidationError

from reward_recipes.chat.messages import INVALID_FLAGS, Conversation, ToolsList
from reward_recipes.errors import UserError, describe_validation_error, suggestion

if TYPE_CHECKING:
    from reward_recipes.scoring.scale import Scale
MAX_CRITERIA = 64
MAX_CRITERION_CHARACTERS = 2000


@dataclass(frozen=True)
class LoadOptions:
    """`RewardModel.load` explains them, apart from the last three, which are for models without a reward head."""

    dtype: str = "auto"
    device: str = "auto"
    max_length: int | None = None
    packing: bool | str = "auto"
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    chat_template: str | None = None
    trust_remote_code: bool = False
    reward_logit: int | None = None
    principle: str | None = None
    normalise: "bool | Scale" = False
    dpo: bool = False  # score a language model by its implicit reward
    reference: str | Path | None = None  # the model that DPO started from, which implies `dpo`
    fast: bool = False  # read a justifier's odds, and generate nothing

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "LoadOptions":
        """Return the options that a public function was given, and refuse a name that is not one of them."""
        names = vars(DEFAULT_OPTIONS)
        for name in keywords:
            if name not in names:
                raise UserError(f"There is no option `{name}`.{suggestion(name, names)}")
        return cls(**keywords)

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(DEFAULT_OPTIONS, name)}

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if one of these options is set, or without `names` if any is. `reason` follows the flag's name."""
        for name in self.changed():
            if name in names or not names:
                raise UserError(f"--{name.replace('_', '-')} {reason}")


DEFAULT_OPTIONS = LoadOptions()


class Criterion(BaseModel, extra="forbid", frozen=True):
    criterion: Annotated[str, StringConstraints(pattern=r"\S", max_length=MAX_CRITERION_CHARACTERS)]
    weight: Annotated[float, Field(strict=True, ge=-1e6, le=1e6)] = 1.0  # below 0 for what a response should not do


def _check_weights(criteria: list[Criterion]) -> list[Criterion]:
    if criteria and not any(criterion.weight > 0 for criterion in criteria):
        raise ValueError("no criterion has a `weight` above 0. Add one")
    return criteria


Rubric = Annotated[list[Criterion], Field(max_length=MAX_CRITERIA, fail_fast=True), AfterValidator(_check_weights)]
_RUBRICS = TypeAdapter(list[Rubric | None])


def parse_rubrics(rubrics: Sequence[Any]) -> list[Rubric | None]:
    """Check a rubric for each conversation, where None or an empty list stands for no rubric."""
    try:
        return _RUBRICS.validate_python(rubrics)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise UserError(
            describe_validation_error(problem | {"loc": ("rubrics", *problem["loc"])})
            + f' A rubric is a list of up to {MAX_CRITERIA} entries like {{"criterion": "It is polite", "weight": 2}}.'
        ) from None


def weighted_reward(rubric: Rubric, probabilities: Sequence[float]) -> float:
    """Return the expected weight of the criteria that are met, as a share of the positive weights."""
    met = sum(criterion.weight * probability for criterion, probability in zip(rubric, probabilities, strict=True))
    return met / sum(criterion.weight for criterion in rubric if criterion.weight > 0)


def lowest_reward(rubric: Rubric) -> float:
    return weighted_reward(rubric, [criterion.weight < 0 for criterion in rubric])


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
