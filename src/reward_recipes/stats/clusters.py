"""How much rows that share a prompt or a response widen an interval.

The six pairs of a ranking of four are not six independent rows: one misjudged response spoils three of them. The
variance is therefore estimated with multiway clustering (Cameron, Gelbach and Miller, 2011), where two rows may be
correlated if they have a key in common. Unlike plain clusters, that also serves a set with a single prompt.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

Keys = tuple[int, ...]
"""Hashes of a row's prompt and of up to two responses. It is empty if they are not known."""
MAX_KEYS = 3
LARGEST_RANKING = 120  # the pairs of 16 responses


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
