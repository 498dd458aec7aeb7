"""The losses of Bradley-Terry and of DPO. Reading a recipe needs their names, so torch is imported only when they run.

A loss takes r(chosen) - r(rejected) and the margin, which is never normalised, and returns one value for each pair.
All three tensors are (pairs,).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

RIDGE = 0.01
"""Keeps fitted weights finite when they separate the pairs perfectly."""


def regular_loss(difference: Tensor, margin: Tensor) -> Tensor:
    from torch.nn.functional import logsigmoid

    return -logsigmoid(difference)


def margin_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return regular_loss(difference - margin, margin)


def scaled_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return margin * regular_loss(difference, margin)


class PairTarget(NamedTuple):
    """A pair's `target`. Each is NaN where the data does not have it."""

    margin: float
    probability: float  # that the chosen response is preferred
    weight: float


class Loss(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    needs_margin: bool


LOSSES = {
    "regular": Loss(regular_loss, needs_margin=False),
    "margin": Loss(margin_loss, needs_margin=True),
    "scaled": Loss(scaled_loss, needs_margin=True),
}


def pair_losses(name: str, difference: Tensor, targets: Tensor) -> Tensor:
    """Return each pair's loss. `targets` is (pairs, 3), with the fields of `PairTarget`.

    The loss is the expected one, if the chosen response is preferred with its probability. A pair without a margin,
    such as a tie, takes the regular loss.
    """
    margin, probability, weight = targets.unbind(dim=1)
    probability = probability.nan_to_num(1)

    def loss(difference: Tensor) -> Tensor:
        with_margin = LOSSES[name].function(difference, margin.nan_to_num(0))
        return regular_loss(difference, margin).where(margin.isnan(), with_margin)

    return weight.nan_to_num(1) * (probability * loss(difference) + (1 - probability) * loss(-difference))
