"""Confidence intervals. Every metric is a weighted sum of means of row scores, so one pair of formulas serves all.

An interval misses the truth with probability `error`. To allow for several looks at the data, divide `ERROR` by them.

The six pairs of a ranking of four are not six independent rows: one misjudged response spoils three of them. The
variance is therefore estimated with multiway clustering (Cameron, Gelbach and Miller, 2011), where two rows may be
correlated if they have a key in common. Unlike plain clusters, that also serves a set with a single prompt.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import NormalDist
from typing import Any

import numpy as np

Keys = tuple[int, ...]
"""Hashes of a row's prompt and of up to two responses. It is empty if they are not known."""
MAX_KEYS = 3
LARGEST_RANKING = 120  # the pairs of 16 responses
ERROR = 0.05


def key_of(value: str | bytes) -> int:
    data = value.encode(errors="replace") if isinstance(value, str) else value
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")


def prompt_cluster(text: str) -> int:
    return key_of(f"prompt {text}")


def t_quantile(freedom: float, probability: float) -> float:
    from scipy.special import stdtrit  # slow to import, and independent rows do not need it

    return float(stdtrit(freedom, probability))


def key_table(rows: Iterable[Keys]) -> np.ndarray:
    """Return the rows' distinct keys as an array of (rows, MAX_KEYS), padded with 0."""
    distinct = (list(dict.fromkeys(keys))[:MAX_KEYS] for keys in rows)
    padded = [keys + [0] * (MAX_KEYS - len(keys)) for keys in distinct]
    return np.array(padded, dtype=np.uint64).reshape(-1, MAX_KEYS)


def design_effect(residuals: np.ndarray, keys: np.ndarray) -> float:
    """Return the factor by which the variance of the residuals' sum exceeds that of independent rows.

    It is at least 1, and includes Korn and Graubard's (1998) allowance for a small number of clusters.
    """
    rows = len(residuals)
    groupings = _groupings(_without_constants(keys))
    linked_pairs = _sum_over_linked_pairs(np.ones(rows), groupings)
    if linked_pairs <= rows:
        return 1.0
    clusters = max(rows**2 / linked_pairs, 2.0)  # the number of equal clusters that would link as many pairs
    independent = float(residuals @ residuals) * rows / (rows - 1)
    clustered = _sum_over_linked_pairs(residuals, groupings) * clusters / (clusters - 1)

    # A few residuals that differ from the rest say little about the correlation, so the estimate starts from the
    # worst case, in which a cluster is worth one row. That start weighs a quarter of one such residual.
    worst = rows / clusters
    largest = float(np.abs(residuals).max())
    if largest < 1e-12:
        effect = worst
    else:
        prior = largest**2 / 4
        effect = (clustered + prior * worst) / (independent + prior)
    few_clusters = (t_quantile(clusters - 1, 0.975) / t_quantile(rows - 1, 0.975)) ** 2
    return float(max(effect, 1.0) * few_clusters)


def _without_constants(keys: np.ndarray) -> np.ndarray:
    """Drop the keys that are part of the task rather than of the sample, such as the one prompt of ETHICS.

    Those are the keys of every row, and those of over a quarter of the rows, if that is more than a ranking has.
    """
    _, positions, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_constant = (counts == len(keys)) | (counts > max(len(keys) / 4, LARGEST_RANKING))
    return np.where(is_constant[positions].reshape(keys.shape), np.uint64(0), keys)


def _groupings(keys: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for sets of one, two and three keys, the rows that have such a set and a number for each set."""
    unique_key = np.random.default_rng(0).integers(1, 2**63, len(keys), dtype=np.uint64)
    keys = keys.copy()
    has_none = ~keys.any(axis=1)
    keys[has_none, 0] = unique_key[has_none]  # every row is linked to itself
    groupings = []
    for size in range(1, MAX_KEYS + 1):
        sets = np.concatenate([keys[:, list(columns)] for columns in combinations(range(MAX_KEYS), size)])
        owners = np.arange(len(sets)) % len(keys)
        is_complete = sets.all(axis=1)
        _, numbers = np.unique(sets[is_complete].sum(axis=1), return_inverse=True)  # a sum ignores the keys' order
        groupings.append((owners[is_complete], numbers))
    return groupings


def _sum_over_linked_pairs(values: np.ndarray, groupings: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the sum of values[i] * values[j] over all rows i and j that share a key, by inclusion and exclusion."""
    total = 0.0
    for index, (owners, numbers) in enumerate(groupings):
        total += (-1) ** index * float((np.bincount(numbers, values[owners]) ** 2).sum())
    return total


@dataclass(frozen=True)
class Estimate:
    """A value with its confidence interval, and the number of rows behind it."""

    value: float
    low: float
    high: float
    count: int

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def span(self, form: str = ".1%") -> str:
        """Return the interval as "55.0% to 67.1%", or with the `form` "+.1%" as "-1.0% to +7.1%"."""
        return f"{self.low:{form}} to {self.high:{form}}"

    def as_results(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high}


@dataclass(frozen=True)
class Stratum:
    """One score for each row, the rows' cluster keys, and the share of the metric that their mean makes up."""

    weight: float
    row_scores: np.ndarray
    keys: np.ndarray
    rows: Sequence[Any] = ()  # what was scored, for a report to show


Strata = list[Stratum]


def plain(row_scores: Iterable[float], keys: Iterable[Keys] | None = None, rows: Sequence[Any] = ()) -> Strata:
    """Return the mean of the row scores as a metric. Without `keys`, the rows are independent."""
    values = np.fromiter(row_scores, dtype=float)
    table = np.zeros((len(values), MAX_KEYS), np.uint64) if keys is None else key_table(keys)
    return [Stratum(1.0, values, table, rows)]


def weighted(parts: Iterable[tuple[float, Strata]]) -> Strata:
    """Return the weighted mean of metrics that share no row."""
    parts = list(parts)
    total = sum(weight for weight, _ in parts)
    return [replace(part, weight=part.weight * weight / total) for weight, strata in parts for part in strata]


def mean_of(strata: Strata) -> float:
    return float(sum(part.weight * part.row_scores.mean() for part in strata))


def _design_effect(strata: Strata) -> float:
    residuals = [part.weight * (part.row_scores - part.row_scores.mean()) / len(part.row_scores) for part in strata]
    return design_effect(np.concatenate(residuals), np.concatenate([part.keys for part in strata]))


def z_for(error: float) -> float:
    return NormalDist().inv_cdf(1 - error / 2)


def wilson(value: float, count: float, error: float = ERROR) -> tuple[float, float]:
    z = z_for(error)
    # RewardBench 2's Ties score can stray 0.01 outside [0, 1].
    share = min(max(value, 0.0), 1.0)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    radius = z * (share * (1 - share) / count + z**2 / (4 * count**2)) ** 0.5 / (1 + z**2 / count)
    return min(max(centre - radius, 0.0), value), max(min(centre + radius, 1.0), value)


def estimate(strata: Strata, error: float = ERROR) -> Estimate:
    """Return Wilson's interval, at the size of a simple sample that would be as precise."""
    value = mean_of(strata)
    variance = float(sum(part.weight**2 * part.row_scores.var() / len(part.row_scores) for part in strata))
    if len(strata) > 1 and variance > 1e-12 and 0 < value < 1:
        size = value * (1 - value) / variance
    else:
        size = 1 / sum(part.weight**2 / len(part.row_scores) for part in strata)
    low, high = wilson(value, size / _design_effect(strata), error)
    return Estimate(value, low, high, sum(len(part.row_scores) for part in strata))


def paired_difference(first: Strata, second: Strata, error: float = ERROR) -> Estimate:
    """Return `second` minus `first` on the same rows: Bonett and Price's interval.

    It adds one pseudo-count to each kind of disagreement, so that a few of them cannot pass for a real difference.
    """
    changes = [
        replace(one, row_scores=other.row_scores - one.row_scores) for one, other in zip(first, second, strict=True)
    ]
    effect = _design_effect(changes)
    pseudo_counts = 2 / len(changes)
    value = mean_of(changes)
    centre = variance = 0.0
    for part in changes:
        size = len(part.row_scores) / effect + pseudo_counts
        mean = part.row_scores.sum() / effect / size
        mean_square = ((part.row_scores**2).sum() / effect + pseudo_counts) / size
        centre += part.weight * mean
        variance += part.weight**2 * (mean_square - mean**2) / size
    radius = z_for(error) * variance**0.5
    low = min(max(centre - radius, -1.0), value)
    high = max(min(centre + radius, 1.0), value)
    return Estimate(float(value), float(low), float(high), sum(len(part.row_scores) for part in first))


def unpaired_difference(first: Estimate, second: Estimate, error: float = ERROR) -> Estimate:
    """Return `second` minus `first` on different rows, from their 95% intervals: Newcombe's interval."""
    scale = z_for(error) / z_for(ERROR)
    value = second.value - first.value
    below = scale * np.hypot(second.value - second.low, first.high - first.value)
    above = scale * np.hypot(second.high - second.value, first.value - first.low)
    return Estimate(value, float(value - below), float(value + above), first.count + second.count)


def normal_mean(values: Sequence[float], keys: Iterable[Keys] | None = None, least: float = -np.inf) -> Estimate:
    """Return the normal interval for the mean of values that are not shares, and are never under `least`."""
    mean, count = float(np.mean(values)), len(values)
    variance = np.var(values, ddof=1) * _design_effect(plain(values, keys)) if count > 1 else 0.0
    radius = float(z_for(ERROR) * (variance / count) ** 0.5)
    return Estimate(mean, max(mean - radius, least), mean + radius, count)


def student_mean(values: np.ndarray, lowest: float, highest: float, error: float = ERROR) -> Estimate:
    """Return Student's interval for the mean of independent values, clipped to the range that they can take."""
    mean = float(np.mean(values))
    count = len(values)
    if count < 2:
        return Estimate(mean, lowest, highest, count)
    radius = float(t_quantile(count - 1, 1 - error / 2) * np.std(values, ddof=1) / count**0.5)
    return Estimate(mean, max(mean - radius, lowest), min(mean + radius, highest), count)
