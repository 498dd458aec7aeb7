"""The charts of an evaluation's report. They hold none of the user's text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from reward_recipes.evaluation.calibration import Bin
from reward_recipes.evaluation.rows import Scored
from reward_recipes.reports import BLUE, GREY, ORANGE, as_image, new_axes


def rewards(rows: Sequence[Scored]) -> str:
    axes = new_axes("Reward", "Share of responses")
    sides = [np.concatenate([getattr(row, side) for row in rows]) for side in ("chosen", "rejected")]
    edges = _edges(np.concatenate(sides))
    for values, name, colour in zip(sides, ("chosen", "rejected"), (BLUE, ORANGE), strict=True):
        axes.stairs(np.histogram(values, edges)[0] / len(values), edges, fill=True, alpha=0.5, color=colour, label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return as_image(axes)


def gaps(rows: Sequence[Scored]) -> str:
    axes, values = new_axes("Chosen minus rejected", "Rows"), np.array([row.gap for row in rows])
    reach = max(float(np.abs(values).max()), 1e-6)
    edges = np.linspace(-reach, reach, 41)
    groups, names = [values[values > 0], values[values < 0], values[values == 0]], ["right", "wrong", "tied"]
    axes.hist(groups, edges.tolist(), histtype="stepfilled", stacked=True, color=[BLUE, ORANGE, GREY], label=names)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    return as_image(axes)


def calibration(bins: Sequence[Bin]) -> str:
    axes = new_axes("Confidence, σ(|d|)", "Share right")
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, linewidth=1, label="calibrated")
    shares = [point.accuracy for point in bins]
    errors = [[share.value - share.low for share in shares], [share.high - share.value for share in shares]]
    confidences, values = [point.confidence for point in bins], [share.value for share in shares]
    axes.errorbar(confidences, values, errors, fmt="o-", color=BLUE, capsize=3, label="measured")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return as_image(axes)


def lengths(rows: Sequence[Scored]) -> str:
    axes = new_axes("Response length in characters", "Reward")
    known = [row for row in rows if row.chosen_length]
    for side, colour in (("chosen", BLUE), ("rejected", ORANGE)):
        x, y = (np.concatenate([getattr(row, name) for row in known]) for name in (f"{side}_length", side))
        # Thousands of points would make up most of the file as vectors.
        opacity = float(np.clip(12 / len(x) ** 0.5, 0.1, 0.7))
        axes.scatter(np.maximum(x, 1), y, s=9, alpha=opacity, color=colour, linewidths=0, rasterized=True)
        axes.scatter([], [], s=20, color=colour, label=side)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(LogFormatter())
    axes.xaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
    return as_image(axes)


def training(history: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Return charts by title, for whichever series the Trainer logged."""
    logged = sorted({name for entry in history for name in entry})
    names = [name for name in logged if name.startswith("eval_accuracy_source_")][:4]
    names = names or [name for name in logged if name.startswith("eval_accuracy_strength_")]
    parts = {name: name.removeprefix("eval_accuracy_").replace("_", " ", 1).replace("$", r"\$") for name in names}
    panels = {
        "Loss": {"loss": "training", "eval_loss": "validation"},
        "Validation accuracy": {"eval_accuracy": "all", **parts},
        "Gradient norm": {"grad_norm": "before clipping"},
    }
    images = {}
    for title, series in panels.items():
        lines = {
            name: [(entry["step"], entry[key]) for entry in history if "step" in entry and _finite(entry.get(key))]
            for key, name in series.items()
        }
        if any(lines.values()):
            axes = new_axes("Step", title)
            axes.set_prop_cycle(color=[BLUE, ORANGE, "#2a8c5a", "#8a56b8", GREY])
            for name, line in lines.items():
                if line:
                    axes.plot(*zip(*line, strict=True), marker="o" if len(line) < 30 else "", markersize=4, label=name)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            if title == "Validation accuracy":
                axes.set_ylim(0, 1.03)
                axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            images[title] = as_image(axes)
    return images


def _finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _edges(values: np.ndarray) -> np.ndarray:
    """Return a histogram's edges, with a margin that keeps them apart when every reward is the same."""
    margin = 1e-6 * max(float(np.abs(values).max()), 1.0)
    return np.linspace(values.min() - margin, values.max() + margin, int(np.clip(len(values) ** 0.5, 9, 41)))
