"""What RL pays for a response: the model's reward for the whole text, or less than any response that has one.

A response that spells out further turns is read as a longer conversation, and one that is too long is read in part.
A policy would learn to exploit either, so neither is ever rewarded.
"""

from collections.abc import Hashable, Sequence

from reward_recipes.scoring.protocols import Score

PENALTY = 1.0
FLOOR = -100.0
"""The pay of an unreadable response that has no others to be ranked below. Reward models stay far above it."""


def penalize_invalid(scores: Sequence[Score], groups: Sequence[Hashable] | None = None) -> list[float]:
    """Return each response's reward, or if the model could not read it whole, its group's worst reward less 1.

    `groups` names the group of each response: the samples that RL compares, which are those of one prompt. Leave it
    out where a group's other samples may be scored elsewhere.
    """
    rewards = [score.reward if score.is_valid else None for score in scores]
    return fill_invalid(rewards, groups)


def fill_invalid(rewards: Sequence[float | None], groups: Sequence[Hashable] | None = None) -> list[float]:
    """Replace each None with its group's lowest reward minus 1."""
    floor = min([FLOOR, *(reward - PENALTY for reward in rewards if reward is not None)])
    if groups is None:
        return [floor if reward is None else reward for reward in rewards]
    unpaid: dict[Hashable, float] = {}
    for reward, group in zip(rewards, groups, strict=True):
        if reward is not None:
            unpaid[group] = min(reward - PENALTY, unpaid.get(group, reward))
    return [
        unpaid.get(group, floor) if reward is None else reward for reward, group in zip(rewards, groups, strict=True)
    ]
