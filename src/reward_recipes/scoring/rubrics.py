"""Rubrics: weighted criteria, each of which is put to the model as a principle. It does not import torch."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, TypeAdapter, ValidationError

from reward_recipes.errors import UserError, describe_validation_error

MAX_CRITERIA = 64
MAX_CRITERION_CHARACTERS = 2000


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
