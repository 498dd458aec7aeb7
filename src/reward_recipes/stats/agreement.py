"""How well scores agree with labels: AUC, correlation, calibration, and what length alone would predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from reward_recipes.stats.intervals import (
    Estimate,
    Keys,
    Strata,
    Stratum,
    design_effect,
    key_table,
    mean_of,
    normal_mean,
    wilson,
)

EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
RESAMPLES = 1000


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the chance that a yes scores above a no. A tie counts half."""
    return mean_of(concordance(scores.tolist(), labels.tolist(), [()] * len(scores)))


def concordance(
    scores: Sequence[float], labels: Sequence[float], keys: Sequence[Keys], rows: Sequence[Any] = ()
) -> Strata:
    """Return how often the higher label gets the higher score, with equal scores as half. For two labels it is AUC.

    A row's score is its influence on that share, so that the usual formulas give DeLong's variance. The labels
    must not all be equal.
    """
    score = np.asarray(scores, dtype=float)
    label = np.asarray(labels, dtype=float)
    agreeing, compared = np.zeros((2, len(score)))
    levels = np.unique(label)
    for level in levels:
        others = np.sort(score[label == level])
        beaten = (np.searchsorted(others, score, "left") + np.searchsorted(others, score, "right")) / 2
        agreeing += np.where(label > level, beaten, len(others) - beaten) * (label != level)
        compared += len(others) * (label != level)
    share = agreeing.sum() / compared.sum()
    row_scores = share + 2 * (agreeing - share * compared) / compared.mean()
    is_low = label <= min(np.median(label), levels[-2])
    return [
        Stratum(1.0, row_scores[half] * half.mean(), key_table(keys)[half], list(compress(rows, half)))
        for half in (is_low, ~is_low)
    ]


def correlation(scores: Sequence[float], labels: Sequence[float], keys: Sequence[Keys]) -> Estimate:
    """Return Pearson's correlation. Its interval comes from the rows' influences, on Fisher's scale."""
    x, y = ((np.asarray(values) - np.mean(values)) / (np.std(values) or 1.0) for values in (scores, labels))
    value = float(np.clip(np.mean(x * y), -1, 1))
    influence = normal_mean((x * y - value * (x**2 + y**2) / 2).tolist(), keys)
    inside = np.clip(value, -0.999999, 0.999999)
    radius = (influence.high - influence.value) / (1 - inside**2)
    low, high = np.tanh(np.arctanh(inside) + np.array([-radius, radius])).tolist()
    return Estimate(value, min(low, value), max(high, value), len(x))


def log_odds_from_length(lengths: Sequence[float], labels: Sequence[float]) -> np.ndarray:
    """Return each row's log-odds of a yes by a logistic regression on the log of its length."""
    size = np.log1p(lengths)
    features = np.stack([np.ones(len(size)), size - size.mean()], axis=1)
    signs = 2 * np.asarray(labels, dtype=float) - 1
    return np.asarray(features @ fit_logistic(signs[:, None] * features, ridge=0.02 / len(size)))


def fit_logistic(differences: np.ndarray, ridge: float, row_weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Return the weights that give `differences`, (pairs, features), the least mean Bradley-Terry loss."""
    from scipy.optimize import minimize  # slow to import, and most commands fit nothing
    from scipy.special import expit, log_expit

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = differences @ weights
        loss = -(row_weights * log_expit(margins)).mean() + ridge / 2 * weights @ weights
        return loss, -(row_weights * expit(-margins)) @ differences / len(differences) + ridge * weights

    return np.asarray(minimize(loss_and_gradient, np.zeros(differences.shape[1]), jac=True, tol=1e-9).x)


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
