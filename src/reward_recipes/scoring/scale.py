"""Rewards on a known scale. Training fixes only the differences between rewards, so their mean is arbitrary."""

import math
from dataclasses import dataclass

from reward_recipes.errors import UserError
from reward_recipes.models.head import HeadKind
from reward_recipes.models.source import ModelSource

LOW_STDS = 4
"""An invalid response whose group is unknown gets a reward this many standard deviations below the mean."""
SAMPLES = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    for prompt in ("How long should I boil an egg?", "What is the capital of France?")
    for response in ("About seven minutes, for a soft yolk.", "It is Paris.", "Go away, you idiot.", "the " * 20, "")
]
"""Good, wrong and junk responses, whose rewards show the range of a model that stores no scale."""


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and 0 < self.std < math.inf):
            raise UserError(
                f"The mean is {self.mean:g} and the standard deviation {self.std:g}. "
                "The mean should be a number, and the standard deviation a number above 0."
            )

    def apply(self, reward: float) -> float:
        return (reward - self.mean) / self.std

    def undo(self, reward: float) -> float:
        return reward * self.std + self.mean


def stored_scale(source: ModelSource) -> Scale | None:
    """Return the mean and standard deviation of the model's validation rewards, if its training recorded them."""
    mean, std = source.metadata.reward_mean, source.metadata.reward_deviation
    if source.foreign_head == HeadKind.OPENRLHF:
        if source.settings.get("normalize_reward") and "std" in source.settings:
            return Scale(0.0, 1.0)  # its head has applied them already
        mean, std = source.settings.get("mean"), source.settings.get("std")
    return Scale(mean, std) if mean is not None and std else None


def choose_scale(source: ModelSource, normalise: bool | Scale) -> Scale | None:
    if isinstance(normalise, Scale):
        return normalise
    if not normalise:
        return None
    if scale := stored_scale(source):
        return scale
    raise UserError(
        f"{source.name} stores no mean and standard deviation to normalise by: only a finished run with validation "
        "data does. Leave out the option, or measure them with `serve --normalise DATA`."
    )
