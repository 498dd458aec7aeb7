"""What the best of N samples is worth, for every N, from one pool a prompt: the exact mean over the pool's subsets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reward_recipes.best_of_n.pool import Pool
from reward_recipes.stats.intervals import Estimate, student_mean

PICKERS = {"A": "reward", "B": "against"}
"""The letter of each model that picks, and the column that holds its rewards."""
ByN = dict[int, np.ndarray]
"""For each N, one value for each prompt."""


@dataclass(frozen=True)
class Curves:
    """Every N is measured on the same prompts."""

    pools: list[Pool]  # of those prompts, each with the candidates that every model has scored
    points: list[dict[str, Any]]  # the table, with a row for each N
    win_rates: dict[str, ByN]  # by letter; empty without a referee


def measure_curves(pools: Sequence[Pool], columns: Sequence[str]) -> Curves:
    """Return the curves for the scores in `columns`: `reward`, and perhaps `against` and `referee`."""
    pools = [pool.scored_by(columns) for pool in pools]
    sizes = [len(pool.candidates) for pool in pools if len(pool.candidates) > 1]
    if not sizes:
        return Curves([], [], {})
    opponents = int("referee" in columns)  # the sample that the pick meets is not among the N
    # Small pools cut the curve short, and leaving them out costs prompts. Keep the most prompts times doublings.
    smallest = max(sorted(set(sizes)), key=lambda size: sum(s >= size for s in sizes) * math.log(size - opponents))
    pools = [pool for pool in pools if len(pool.candidates) >= smallest]
    largest = smallest - opponents
    counts = sorted({largest, *(2**power for power in range(largest.bit_length()))})

    scores = {column: [pool.scores(column) for pool in pools] for column in columns}
    pickers = {letter: scores[column] for letter, column in PICKERS.items() if column in columns}
    points = []
    win_rates: dict[str, ByN] = {}
    for n in counts:
        point: dict[str, Any] = {"n": n, "kl_bound": kl_bound(n)}
        for letter, rewards in pickers.items():
            point[letter] = {"own_gain": _gain(rewards, rewards, n).value}
            if "referee" in columns:
                rates = np.round([win_rate(*both, n) for both in zip(rewards, scores["referee"], strict=True)], 12)
                win_rates.setdefault(letter, {})[n] = rates
                gain = _gain(rewards, scores["referee"], n)
                point[letter]["referee_gain"] = gain.value
                point[letter]["referee_gain_interval"] = [gain.low, gain.high] if len(pools) > 1 else None
                point[letter]["win_rate"] = student_mean(rates, 0, 1).as_results()
        if "B" in win_rates:
            point["B_minus_A"] = student_mean(win_rates["B"][n] - win_rates["A"][n], -1, 1).as_results()
        points.append(point)
    return Curves(pools, points, win_rates)


def kl_bound(n: int) -> float:
    """Return an upper bound, in nats, on best-of-n's KL divergence from the policy that it samples."""
    return math.log(n) - (n - 1) / n


def value_of_pick(rewards: np.ndarray, values: np.ndarray, n: int) -> float:
    """Return the mean of `values` at the sample that has the highest reward among n."""
    below = (rewards < rewards[:, None]).sum(axis=1)
    up_to = (rewards <= rewards[:, None]).sum(axis=1)
    return float(_pick_probability(below, up_to, len(rewards), n) @ values)


def win_rate(rewards: np.ndarray, referee: np.ndarray, n: int) -> float:
    """Return how often `referee` puts the pick above one further sample, with a tie as half.

    That opponent is kept out of the n, or the pick could meet itself. So n stays below the size of the pool.
    """
    is_lower = rewards < rewards[:, None]  # [pick, opponent]
    is_not_higher = rewards <= rewards[:, None]
    below = is_lower.sum(axis=1, keepdims=True) - is_lower
    up_to = is_not_higher.sum(axis=1, keepdims=True) - is_not_higher
    others = ~np.eye(len(rewards), dtype=bool)
    wins = (np.sign(referee[:, None] - referee) + 1) / 2
    return float(_pick_probability(below[others], up_to[others], len(rewards) - 1, n) @ wins[others] / len(rewards))


def _pick_probability(below: np.ndarray, up_to: np.ndarray, size: int, n: int) -> np.ndarray:
    """Return each sample's probability of winning a random subset of n; ties share it."""
    subsets = math.comb(size, n)
    all_within = np.array([math.comb(count, n) / subsets for count in range(size + 1)])
    return (all_within[up_to] - all_within[below]) / (up_to - below)


def _gain(rewards: list[np.ndarray], scores: list[np.ndarray], n: int) -> Estimate:
    """Return how far the pick's score is above an average sample's, in standard deviations within a pool."""
    std = float(np.mean([values.var(ddof=1) for values in scores])) ** 0.5 or 1.0
    gains = [value_of_pick(pool, values - values.mean(), n) for pool, values in zip(rewards, scores, strict=True)]
    rounded = np.round(gains, 12) + 0.0  # or N = 1 could show a gain of -0.00
    return student_mean(rounded / std, -math.inf, math.inf)
