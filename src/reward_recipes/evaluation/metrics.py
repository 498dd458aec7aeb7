"""The metrics of scored rows, with a class each for pairs, binary labels and ratings."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from reward_recipes.evaluation.benchmarks.base import Benchmark
from reward_recipes.evaluation.rows import Key, Scored, group_rows, mean_over
from reward_recipes.stats.agreement import concordance, correlation, log_odds_from_length
from reward_recipes.stats.intervals import Estimate, Strata, estimate, normal_mean, plain
from reward_recipes.stats.length import AgainstLength
from reward_recipes.stats.strengths import strength_bins

MOST_PRINCIPLES = 20
FEWEST_ROWS = 10
"""Of a set with over `MOST_PRINCIPLES`, a principle with fewer rows than this gets no metrics of its own."""

Estimates = dict[Key, Estimate]


@dataclass(frozen=True)
class Metrics:
    """What the kinds of data have in common. The data alone says which rows count towards a metric."""

    benchmark: Benchmark
    rows: Sequence[Scored]
    is_partial: bool = False

    @property
    def title(self) -> str:
        return self.benchmark.title + " (partial)" * self.is_partial

    def scores(self) -> dict[Key, Strata]:
        """Return the row scores behind each metric for which more is better."""
        benchmark = self.benchmark
        subsets = benchmark.subset_scores(self.rows)
        scores = benchmark.partial_scores(self.rows) if self.is_partial else benchmark.leaderboard(subsets, self.rows)
        scores["accuracy",] = mean_over(self.rows, benchmark.row_score)
        scores |= {("subsets", name): strata for name, strata in subsets.items()}
        for source, members in group_rows(self.rows, lambda row: row.source).items():
            scores["by_source", source] = mean_over(members, benchmark.row_score)
        for name, strengths in strength_bins(row.strength for row in self.rows).items():
            members = [row for row in self.rows if row.strength in strengths]
            scores["by_strength", name] = mean_over(members, benchmark.row_score)
        for principle, members in _by_principle(self.rows).items():
            scores["by_principle", principle, "accuracy"] = mean_over(members, benchmark.row_score)
        return scores

    def diagnostics(self) -> Estimates:
        """Return the metrics that describe the model or the data, and do not rank models."""
        raise NotImplementedError

    def against_length(self) -> AgainstLength | None:
        """Compare the headline metric with that of a rule of length, on the rows whose lengths are known."""
        raise NotImplementedError

    @cached_property
    def with_lengths(self) -> list[Scored]:
        return [row for row in self.rows if row.chosen_lengths]


class PairMetrics(Metrics):
    def scores(self) -> dict[Key, Strata]:
        scores = super().scores()
        for name, is_counted in (("chosen_shorter", operator.lt), ("chosen_longer", operator.gt)):
            members = []
            for row in self.with_lengths:
                lengths = product(row.chosen_lengths, row.rejected_lengths)
                if pairings := [place for place, pair in enumerate(lengths) if is_counted(*pair)]:
                    members.append(row.only(pairings))
            if members:
                scores["length_bias", name] = mean_over(members, Scored.share_right)
        return scores

    def diagnostics(self) -> Estimates:
        scores = judge_behaviour(self.rows)
        scores["ties",] = mean_over(self.rows, lambda row: row.gap == 0)
        if self.with_lengths:
            scores["length_bias", "longer_answer_baseline"] = mean_over(self._by_length(1), self.benchmark.row_score)
        return {key: estimate(strata) for key, strata in scores.items()}

    def against_length(self) -> AgainstLength | None:
        if not self.with_lengths:
            return None
        longer, shorter, guessing = (self._headline(self._by_length(direction)) for direction in (1, -1, 0))
        return AgainstLength.of(self._headline(self.with_lengths), longer, shorter, guessing)

    def _headline(self, rows: Sequence[Scored]) -> Strata:
        benchmark = self.benchmark
        is_complete = not self.is_partial and len(rows) == len(self.rows)
        leaderboard = benchmark.leaderboard(benchmark.subset_scores(rows), rows) if is_complete else {}
        return leaderboard.get(("overall",)) or mean_over(rows, benchmark.row_score)

    def _by_length(self, direction: int) -> list[Scored]:
        """Return the rows as a rule scores them that prefers the longer response (1), the shorter (-1) or neither."""
        return [
            replace(
                row,
                chosen_rewards=[direction * length for length in row.chosen_lengths],
                rejected_rewards=[direction * length for length in row.rejected_lengths],
                judged_gaps=None,
                tie_score=0.5,
            )
            for row in self.with_lengths
        ]


class BinaryMetrics(Metrics):
    def scores(self) -> dict[Key, Strata]:
        scores = super().scores()
        scores["auc",] = _auc(self.rows, [row.reward for row in self.rows])
        for name, members in _by_principle(self.rows).items():
            scores["by_principle", name, "auc"] = _auc(members, [row.reward for row in members])
        return {key: strata for key, strata in scores.items() if strata}

    def diagnostics(self) -> Estimates:
        """Return what length alone achieves, over all rows and for each principle."""
        rows = self.with_lengths
        if not rows:
            return {}
        keys = [row.keys for row in rows]
        gaps = self._length_log_odds() * np.array([1 if row.label else -1 for row in rows])
        estimates: Estimates = {
            ("length_baseline", "accuracy"): estimate(plain((np.sign(gaps) + 1) / 2, keys)),
            ("length_baseline", "log_loss"): normal_mean(np.logaddexp(0, -gaps).tolist(), keys, least=0.0),
        }
        groups: dict[Key, list[Scored]] = {("length_baseline", "auc"): rows}
        groups |= {("by_principle", name, "length_auc"): members for name, members in _by_principle(rows).items()}
        for key, members in groups.items():
            length = replace(self, rows=members).against_length()
            if length and length.baseline_estimate:
                estimates[key] = length.baseline_estimate
        return estimates

    def against_length(self) -> AgainstLength | None:
        """Where principles differ in their share of yes, a model that knew only that would beat plain length."""
        rows = self.with_lengths
        model = _auc(rows, [row.reward for row in rows])
        if not model:
            return None
        longer, shorter = (_auc(rows, _lengths(rows, direction)) for direction in (1, -1))
        fitted = _auc(rows, self._length_log_odds().tolist())
        return replace(AgainstLength.of(model, longer, shorter, fitted), third_rule="principle")

    def _length_log_odds(self) -> np.ndarray:
        """Return the log-odds of a yes from a fit on length, apart for each principle that has enough rows."""
        rows = self.with_lengths
        counts = Counter(row.principle for row in rows)
        groups = np.array([row.principle or "" if counts[row.principle] >= 3 * FEWEST_ROWS else "" for row in rows])
        lengths = np.array(_lengths(rows))
        labels = np.array([bool(row.label) for row in rows])
        log_odds = np.zeros(len(rows))
        for group in set(groups):
            members = groups == group
            log_odds[members] = log_odds_from_length(lengths[members].tolist(), labels[members].tolist())
        return log_odds


class Attribute(NamedTuple):
    """The rows that rate one attribute. A regression model predicts the rating, and any other model gives a reward."""

    rows: list[Scored]
    ratings: list[float]
    predictions: list[float]

    def concordance(self, scores: Sequence[float]) -> Strata:
        return concordance(scores, self.ratings, [row.keys for row in self.rows])

    def against_length(self) -> AgainstLength:
        longer, shorter = (self.concordance(_lengths(self.rows, direction)) for direction in (1, -1))
        return AgainstLength.of(self.concordance(self.predictions), longer, shorter)


class RatingMetrics(Metrics):
    @cached_property
    def attributes(self) -> dict[str, Attribute]:
        """The attributes whose ratings differ. Of a regression model, only those that it predicts."""
        rated = dict.fromkeys(name for row in self.rows for name in row.ratings or ())
        predicted = [name for name in rated if any(name in (row.predicted or ()) for row in self.rows)]
        attributes = {}
        for name in predicted or rated:
            members = [row for row in self.rows if name in (row.ratings or ())]
            ratings = [(row.ratings or {})[name] for row in members]
            predictions = [(row.predicted or {}).get(name, row.reward) for row in members]
            if len(set(ratings)) > 1:
                attributes[name] = Attribute(members, ratings, predictions)
        return attributes

    def scores(self) -> dict[Key, Strata]:
        return {
            ("by_attribute", name, "concordance"): attribute.concordance(attribute.predictions)
            for name, attribute in self.attributes.items()
        }

    def diagnostics(self) -> Estimates:
        estimates: Estimates = {}
        for name, attribute in self.attributes.items():
            rows, ratings, predictions = attribute
            keys = [row.keys for row in rows]
            table = ("by_attribute", name)
            has_lengths = all(row.chosen_lengths for row in rows)
            if has_lengths and (baseline := attribute.against_length().baseline_estimate):
                estimates[*table, "length_concordance"] = baseline
            estimates[*table, "correlation"] = correlation(predictions, ratings, keys)
            if has_lengths:
                estimates[*table, "length_correlation"] = correlation(np.log1p(_lengths(rows)).tolist(), ratings, keys)
            if name in (rows[0].predicted or ()):
                error = normal_mean((np.subtract(predictions, ratings) ** 2).tolist(), keys, least=0.0)
                estimates[*table, "rmse"] = Estimate(error.value**0.5, error.low**0.5, error.high**0.5, error.count)
        return estimates

    def against_length(self) -> AgainstLength | None:
        attributes = replace(self, rows=self.with_lengths).attributes
        return next(iter(attributes.values())).against_length() if attributes else None


def metrics_of(benchmark: Benchmark, rows: Sequence[Scored], is_partial: bool) -> Metrics:
    """Return the metrics of the rows that the model was not trained on, or of all if it was trained on all."""
    unseen = [row for row in rows if not row.trained_on] or rows
    if benchmark.subsets and len(unseen) < len(rows):
        is_partial |= benchmark.subset_scores(unseen).keys() != benchmark.subset_scores(rows).keys()
    kind = {"pairs": PairMetrics, "binary": BinaryMetrics, "ratings": RatingMetrics}[rows[0].kind]
    return kind(benchmark, unseen, is_partial)


def headline_of(metrics: Iterable[Key]) -> Key:
    """Return the metric on which the conclusion rests."""
    metrics = list(metrics)
    preferred: list[Key] = [("overall",), ("auc",), ("accuracy",)]
    return next(key for key in [*preferred, *metrics] if key in metrics)


def judge_behaviour(rows: Sequence[Scored]) -> dict[Key, Strata]:
    """Return how a judge behaves. Its judgements alternate: with the chosen response first, and with it second."""
    shares = defaultdict(list)
    judged = [row for row in rows if len(row.judgements or ()) > 1]
    for row in judged:
        judgements = row.judgements or []
        pairs = list(zip(judgements[::2], judgements[1::2], strict=False))
        shares["order_agreement"].append(fmean(one is not None and one == two for one, two in pairs))
        shares["unreadable"].append(judgements.count(None) / len(judgements))
        shares["first_position"].append(fmean((one == "chosen") + (two == "rejected") for one, two in pairs) / 2)
    return {("verdicts", name): plain(values, [row.keys for row in judged]) for name, values in shares.items()}


def tie_metrics(ties: Sequence[Scored], decided: Sequence[Scored]) -> Estimates:
    """Return how far apart the rewards of a labelled tie are, beside those of a decided pair."""
    tie_gaps, decided_gaps = ([abs(row.gap) for row in rows] for rows in (ties, decided))
    tie_keys, decided_keys = ([row.keys for row in rows] for rows in (ties, decided))
    closer = concordance(tie_gaps + decided_gaps, [0] * len(ties) + [1] * len(decided), tie_keys + decided_keys)
    return {
        ("labelled_ties", "gap"): normal_mean(tie_gaps, tie_keys, least=0.0),
        ("labelled_ties", "decided_gap"): normal_mean(decided_gaps, decided_keys, least=0.0),
        ("labelled_ties", "closer"): estimate(closer),
    }


def _by_principle(rows: Sequence[Scored]) -> dict[str, list[Scored]]:
    counts = Counter(row.principle for row in rows if row.principle)
    fewest = FEWEST_ROWS if len(counts) > MOST_PRINCIPLES else 1
    names = [name for name, count in counts.most_common(MOST_PRINCIPLES) if count >= fewest]
    return {name: [row for row in rows if row.principle == name] for name in names}


def _auc(rows: Sequence[Scored], scores: Sequence[float]) -> Strata:
    """It is empty if the rows all have the same label."""
    labels = [float(bool(row.label)) for row in rows]
    return concordance(scores, labels, [row.keys for row in rows], rows) if len(set(labels)) == 2 else []


def _lengths(rows: Sequence[Scored], direction: int = 1) -> list[float]:
    return [direction * row.chosen_lengths[0] for row in rows]
