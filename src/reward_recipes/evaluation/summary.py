"""Scored rows to every metric of an evaluation, and those to its conclusion and the content of `results.json`."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from reward_recipes.errors import UserError
from reward_recipes.evaluation.benchmarks.base import Benchmark
from reward_recipes.evaluation.formatting import full_name_of, noun_of, span, subject_of
from reward_recipes.evaluation.metrics import headline_of, metrics_of, tie_metrics
from reward_recipes.evaluation.rows import Key, Scored, mean_over
from reward_recipes.stats.agreement import Bin, calibrate
from reward_recipes.stats.intervals import estimate
from reward_recipes.stats.presentation import Conclusion, counted

FEWEST_ROWS = 5
"""A subset with fewer rows than this is never called the weakest."""


class Summary:
    def __init__(
        self, benchmark: Benchmark, scored: Sequence[Scored], notes: Sequence[str] = (), is_sample: bool = False
    ) -> None:
        self.rows = [row for row in scored if not row.is_tie]
        self.ties = [row for row in scored if row.is_tie]
        self.seen = [row for row in self.rows if row.trained_on]
        missing = benchmark.missing(self.rows)
        self.metrics = metrics = metrics_of(benchmark, self.rows, is_sample or bool(missing))
        self.against_length = None if metrics.rows[0].trained_on else metrics.against_length()

        self.scores = metrics.scores()
        if not self.scores:
            raise UserError("The rows all have the same ratings, so nothing can be measured. Add others.")
        has_accuracy = ("accuracy",) in self.scores
        if has_accuracy and len(metrics.rows) < len(self.rows):
            self.scores["trained_on_accuracy",] = mean_over(self.seen, benchmark.row_score)
        self.estimates = {key: estimate(strata) for key, strata in self.scores.items()}
        self.headline = headline_of(self.estimates)

        self.estimates |= metrics.diagnostics() | benchmark.extra_metrics(self.estimates)
        if unseen_ties := [row for row in self.ties if not row.trained_on]:
            self.estimates |= tie_metrics(unseen_ties, metrics.rows)
        self.bins: list[Bin] = []
        if has_accuracy and len(metrics.rows) > 1 and not self.rows[0].judged_gaps:
            self.bins, error, loss = calibrate([row.gaps for row in metrics.rows], [row.keys for row in metrics.rows])
            self.estimates |= {("calibration", "expected_error"): error, ("calibration", "log_loss"): loss}
        self.notes = [*notes, *self._notes(missing)]

    @cached_property
    def weakest(self) -> Key | None:
        """The lowest subset, or else source or principle, if it has enough rows and is lower than another."""
        for table in ("subsets", "by_source", "by_principle"):
            keys = [key for key in self.estimates if key[0] == table and key[2:] in ((), ("accuracy",))]
            values = {key: self.estimates[key].value for key in keys if self.estimates[key].count >= FEWEST_ROWS}
            if values and min(values.values()) < min(max(values.values()), 1):
                return min(values, key=values.__getitem__)
        return None

    def conclusion(self, model: str, data: str) -> Conclusion:
        """Say whether the model beats length. The next step's command names `model` and `data`."""
        headline = self.estimates[self.headline]
        if len(self.seen) == len(self.rows):
            return Conclusion(
                f"No conclusion: the model was trained on all {len(self.rows):,} of these rows, so its "
                f"{headline.value:.1%} says nothing about new ones.",
                "Evaluate it on rows that it has not seen, such as the validation split of its prepared folder.",
            )
        if self.against_length:
            sentence = self.against_length.sentence(subject_of(self.headline, "the model"))
        else:
            sentence = f"{full_name_of(self.headline)} is {headline.value:.1%} (95% interval {span(headline)})."
        if key := self.weakest:
            sentence += f" Its weakest {noun_of(key)} is {_quoted(key[1])}, at {self.estimates[key].value:.1%}"
            sentence += " accuracy." if self.headline == ("auc",) else "."
        return Conclusion(sentence, self._next_step(model, data))

    def _next_step(self, model: str, data: str) -> str:
        length = self.against_length
        if not self.metrics.with_lengths:
            return "Add each row's text, or `chosen_length` and `rejected_length`, to learn whether this beats length."
        if length is None:
            return "Add rows with the other label: with one label alone, there is nothing to tell apart."
        if length.low <= 0 and length.high > 0.05:
            return "Evaluate it on more rows: these are too few to settle the question."

        errors = f"its errors on {_quoted(self.weakest[1])}" if self.weakest else "its errors"
        is_perfect = self.estimates.get(("accuracy",), self.estimates[self.headline]).value >= 1
        if length.low <= 0 and is_perfect:
            return "Evaluate it on harder rows: length alone gets nearly all of these right too."
        if length.low <= 0:
            return f"Do not optimise against it yet. Read {errors}, then train on more or cleaner data."
        command = shlex.join(["reward-recipes", "probe", model, "--data", data, "--out", "outputs/probes"])
        start = "See" if is_perfect else f"Read {errors}, then see"
        return f"{start} whether a policy could hack it: `{command}`"

    def _notes(self, missing: list[str]) -> Iterator[str]:
        total = len(self.rows)
        unseen = len(self.metrics.rows)
        if unseen < total:
            yield (
                f"The model was trained on {len(self.seen):,} of the {total:,} rows, which are left out. "
                f"The metrics and the conclusion rest on the other {unseen:,}."
            )
        if missing:
            more = f"; and {len(missing) - 3} more subsets differ" if len(missing) > 3 else ""
            yield f"Partial, so there is no overall score: {'; '.join(missing[:3])}{more}."
        if 0 < (without := unseen - len(self.metrics.with_lengths)) < unseen:
            yield f"The comparison with length leaves out {counted(without, 'row')} with neither text nor lengths."
        unreadable = self.estimates.get(("verdicts", "unreadable"))
        if unreadable and unreadable.value > 0.1:
            yield f"{unreadable.value:.0%} of the judgements cannot be read, and count as wrong. Try --fast."
        if truncated := sum(bool(row.truncated) for row in self.rows):
            how = "shortened" if self.rows[0].judged_gaps else "cut from the left"
            yield f"{truncated:,} of {total:,} rows were over the length limit, and were {how}."

    def as_results(self) -> dict[str, Any]:
        truncated = [row.truncated for row in self.rows if row.truncated is not None]
        results = {
            "benchmark": self.metrics.benchmark.name,
            "partial": self.metrics.is_partial,
            "rows": len(self.rows),
            "truncated_rows": sum(truncated) if truncated else None,
            "trained_on_rows": len(self.seen),
            **_nested({key: each.value for key, each in self.estimates.items()}),
        }
        if self.against_length:
            results["against_length"] = self.against_length.as_results(subject_of(self.headline, "the model"))
        return results | {
            "notes": self.notes,
            "intervals": _nested({key: [each.low, each.high] for key, each in self.estimates.items()}),
            "counts": _nested({key: each.count for key, each in self.estimates.items()}),
            "calibration_bins": list(map(asdict, self.bins)),
        }


def _quoted(name: str) -> str:
    return f'"{name}"' if " " in name else name


def _nested(flat: dict[Key, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        table = nested
        for name in key[:-1]:
            table = table.setdefault(name, {})
        table[key[-1]] = value
    return nested
