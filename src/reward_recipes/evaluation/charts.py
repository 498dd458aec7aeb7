"""The charts in the report of `eval`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reward_recipes.errors import printable
from reward_recipes.evaluation.metrics import RatingMetrics
from reward_recipes.evaluation.rows import Scored
from reward_recipes.evaluation.summary import Summary
from reward_recipes.reports.charts import BLUE, COLOURS, GREY, Axis, Series, band, chart, histogram, without_outliers


def result_charts(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield the name and the image of each chart that suits the rows. A judge gives no rewards to draw."""
    metrics = summary.metrics
    rows = metrics.rows
    if rows[0].judged_gaps:
        return
    if isinstance(metrics, RatingMetrics):
        _, ratings, predictions = metrics.attributes[summary.headline[1]]
        axis, low, high = without_outliers("Prediction", np.array(predictions))
        yield "ratings", chart(Axis("Rating"), axis, [Series("dots", ratings, np.clip(predictions, low, high), BLUE)])
        return

    rewards = _by_side(rows, "rewards")
    every_reward = np.concatenate(list(rewards.values()))
    axis, low, high = without_outliers("Reward", every_reward)
    edges = np.linspace(low, high, int(np.clip(len(every_reward) ** 0.5, 9, 41)))
    colours = dict(zip(rewards, COLOURS, strict=False))
    areas = [histogram(values, edges, len(values), colours[side], side) for side, values in rewards.items()]
    yield "rewards", chart(axis, Axis("Share of responses", is_share=True), areas)

    if known := metrics.with_lengths:
        lengths = _by_side(known, "lengths")
        dots = [
            Series("dots", np.maximum(lengths[side], 1), np.clip(values, low, high), colours[side], side)
            for side, values in _by_side(known, "rewards").items()
        ]
        yield "lengths", chart(Axis("Response length in characters", is_log=True), axis, dots)

    if rows[0].rejected:
        gaps = np.concatenate([row.gaps if metrics.benchmark.styles else [row.gap] for row in rows])
        axis, low, high = without_outliers("Chosen minus rejected", gaps)
        edges = np.linspace(-1, 1, 41) * max(-low, high)
        kinds = [("right", gaps > 0, BLUE), ("wrong", gaps < 0, COLOURS[1]), ("tied", gaps == 0, GREY)]
        areas = [histogram(gaps[members], edges, len(gaps), colour, name) for name, members, colour in kinds]
        yield "gaps", chart(axis, Axis("Share of pairs", is_share=True), areas)

    if bins := summary.bins:
        confidences = [each.confidence for each in bins]
        series = [
            Series("dashed", [0.5, 1], [0.5, 1], GREY, "calibrated"),
            band(confidences, [(each.accuracy.low, each.accuracy.high) for each in bins], BLUE),
            Series("line", confidences, [each.accuracy.value for each in bins], BLUE, "measured"),
        ]
        yield "calibration", chart(Axis("Confidence", is_share=True), Axis("Share right", is_share=True), series)


def _by_side(rows: Sequence[Scored], field: str) -> dict[str, np.ndarray]:
    """Return the `rewards` or the `lengths` of the good responses and of the bad ones."""
    chosen = np.concatenate([getattr(row, f"chosen_{field}") for row in rows])
    if rows[0].rejected:
        return {"chosen": chosen, "rejected": np.concatenate([getattr(row, f"rejected_{field}") for row in rows])}
    labels = np.array([row.label for row in rows])
    return {"yes": chosen[labels], "no": chosen[~labels]}


def training_charts(history: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield the title and the image of a chart for whichever series the Trainer logged."""
    logged = sorted({name for entry in history for name in entry})
    parts = [name for name in logged if name.startswith("eval_accuracy_source_")]
    parts = parts or [name for name in logged if name.startswith("eval_accuracy_strength_")]
    labels = {name: printable(name.removeprefix("eval_accuracy_").replace("_", " ", 1)[:40]) for name in parts}
    panels = {
        Axis("Loss"): {"loss": "training", "eval_loss": "validation"},
        Axis("Validation accuracy", is_share=True): {"eval_accuracy": "all", **labels},
        Axis("Gradient norm"): {"grad_norm": "before clipping"},
    }
    for axis, names in panels.items():
        series = []
        for name, colour in zip(names, COLOURS, strict=False):
            points = {entry["step"]: entry[name] for entry in history if "step" in entry and _finite(entry.get(name))}
            if points:
                series.append(Series("line", list(points), list(points.values()), colour, names[name]))
        if series:
            yield axis.title, chart(Axis("Step"), axis, series)


def _finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
