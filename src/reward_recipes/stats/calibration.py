"""Whether σ(d) is the chance of being right, where d is the chosen reward minus the rejected."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from reward_recipes.stats.clusters import Keys, design_effect, key_table
from reward_recipes.stats.intervals import Estimate, normal_mean, wilson

EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
RESAMPLES = 1000


@dataclass(frozen=True)
class Bin:
    start: float
    end: float
    confidence: float
    accuracy: Estimate


class Calibration(NamedTuple):
    bins: list[Bin]
    expected_error: Estimate
    log_loss: Estimate


def calibrate(gaps: Sequence[Sequence[float]], keys: Sequence[Keys]) -> Calibration:
    """Take each row's reward differences, one for each of its pairs. A row's pairs share the weight of one row."""
    sizes = np.array([len(pairs) for pairs in gaps])
    gap = np.concatenate(gaps)
    owner = np.repeat(np.arange(len(gaps)), sizes)
    # A tie claims an even chance, and is half right here: calling it wrong would show as a false overconfidence.
    confidence = 1 / (1 + np.exp(-np.abs(gap)))
    correct = (np.sign(gap) + 1) / 2
    mass, claimed, earned = np.zeros((3, len(gaps), len(EDGES) - 1))
    for table, values in ((mass, np.ones_like(confidence)), (claimed, confidence), (earned, correct)):
        np.add.at(table, (owner, np.digitize(confidence, EDGES[1:-1])), values / sizes[owner])

    bins = []
    clusters = key_table(keys)
    for index, (start, end) in enumerate(pairwise(EDGES)):
        members = mass[:, index] > 0
        if members.any():
            total = mass[:, index].sum()
            count = int(members.sum())
            share = float(earned[:, index].sum() / total)
            effect = design_effect((earned[:, index] - share * mass[:, index])[members], clusters[members])
            accuracy = Estimate(share, *wilson(share, count / effect), count)
            bins.append(Bin(start, end, float(claimed[:, index].sum() / total), accuracy))
    losses = np.bincount(owner, np.logaddexp(0, -gap)) / sizes
    return Calibration(bins, _expected_error(claimed - earned, clusters), normal_mean(losses.tolist(), keys, least=0.0))


def _expected_error(excess: np.ndarray, clusters: np.ndarray) -> Estimate:
    """Return the expected calibration error, from each row's excess of confidence in each bin.

    The error is biased upwards, so its own bootstrap would never reach zero. It is off by at most the summed errors
    of the bins, and that sum is what is resampled.
    """
    count = len(excess)
    rng = np.random.default_rng(0)
    mean = excess.mean(axis=0)
    draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    errors = [np.abs(times_drawn @ excess / count - mean).sum() for times_drawn in draws]
    effect = design_effect((excess - mean).sum(axis=1), clusters)
    value = float(np.abs(mean).sum())
    radius = float(np.quantile(errors, 0.95)) * effect**0.5
    return Estimate(value, max(value - radius, 0.0), min(value + radius, 1.0), count)
