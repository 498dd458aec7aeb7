"""The reward that RL gets: the model's reward for the whole response, or less than any response that has one.

A response that spells out further turns is read as a longer conversation. One that is too long, or that the template
cuts, is read in part. A policy would learn to exploit any of these, so they are invalid, and rank last.
"""

import math
from collections.abc import Hashable, Sequence

from reward_recipes.scoring.protocols import Rubric, Score, lowest_reward

PENALTY = 1.0


def penalize_invalid(
    scores: Sequence[Score],
    low_reward: float,
    rubrics: Sequence[Rubric | None] | None = None,
    groups: Sequence[Hashable] | None = None,
) -> list[float]:
    """Return each response's reward, or for an invalid one its group's lowest valid reward minus 1.

    Args:
        low_reward: The scorer's `low_reward`, for an invalid response whose group is unknown or has no valid one.
        rubrics: What each response was graded by, if anything. A rubric's rewards have a scale of their own.
        groups: The group of each response: the samples that RL compares, which are those of one prompt. Leave it out
            where a group's other samples may be scored elsewhere.
    """
    rewards = [score.reward if score.is_valid else None for score in scores]
    floors = [lowest_reward(rubric) - PENALTY if rubric else low_reward for rubric in rubrics or [None] * len(scores)]
    if groups is not None:
        return fill_invalid(rewards, groups, floors)
    below_all = min((reward - PENALTY for reward in rewards if reward is not None), default=math.inf)
    return [min(floor, below_all) if reward is None else reward for reward, floor in zip(rewards, floors, strict=True)]


def fill_invalid(rewards: Sequence[float | None], groups: Sequence[Hashable], floors: Sequence[float]) -> list[float]:
    """Replace each None with its group's lowest reward minus 1, or with its floor if the group has no reward."""
    penalized: dict[Hashable, float] = {}
    for reward, group in zip(rewards, groups, strict=True):
        if reward is not None:
            penalized[group] = min(reward - PENALTY, penalized.get(group, reward))
    return [
        penalized.get(group, floor) if reward is None else reward
        for reward, group, floor in zip(rewards, groups, floors, strict=True)
    ]
