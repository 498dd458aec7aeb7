"""The charts of the reports. They hold none of the user's text."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from reward_recipes.stats.calibration import Bin

BLUE, ORANGE, GREY = "#1f66b3", "#d9730d", "#69727d"

Sides = Mapping[str, Sequence[float]]
"""A value for each good response and for each bad one, under the names of the two kinds."""


def new_axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.2), layout="constrained").add_subplot()
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e9ed")
    return axes


def as_image(axes: Axes) -> str:
    """Return the chart as an address for an `<img>`. The page's style sheet inverts it in dark mode."""
    labels = axes.get_legend_handles_labels()[1]
    if labels:
        columns = max(1, 48 // (max(map(len, labels)) + 6))
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize=9)
    figure = axes.get_figure(root=True)
    buffer = io.BytesIO()
    assert figure is not None
    figure.savefig(buffer, format="svg", dpi=200, transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def rewards(sides: Sides) -> str:
    low, high = _range_without_outliers(everything := np.concatenate(list(sides.values())))
    axes = new_axes(_axis_name("Reward", everything, low, high), "Share of responses")
    edges = np.linspace(low, high, int(np.clip(len(everything) ** 0.5, 9, 41)))
    for (name, values), colour in zip(sides.items(), (BLUE, ORANGE), strict=True):
        shares = np.histogram(np.clip(values, low, high), edges)[0] / max(len(values), 1)
        axes.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return as_image(axes)


def gaps(differences: Sequence[float], unit: str) -> str:
    values = np.array(differences)
    reach = max(map(abs, _range_without_outliers(values)))
    axes = new_axes(_axis_name("Chosen minus rejected", values, -reach, reach), unit)
    values = np.clip(values, -reach, reach)
    edges = np.linspace(-reach, reach, 41)
    groups = [values[values > 0], values[values < 0], values[values == 0]]
    names = ["right", "wrong", "tied"]
    axes.hist(groups, edges.tolist(), histtype="stepfilled", stacked=True, color=[BLUE, ORANGE, GREY], label=names)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    return as_image(axes)


def calibration(bins: Sequence[Bin]) -> str:
    axes = new_axes("Confidence, σ(|d|)", "Share right")
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, linewidth=1, label="calibrated")
    shares = [point.accuracy for point in bins]
    errors = [[share.value - share.low for share in shares], [share.high - share.value for share in shares]]
    confidences = [point.confidence for point in bins]
    values = [share.value for share in shares]
    axes.errorbar(confidences, values, errors, fmt="o-", color=BLUE, capsize=3, label="measured")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return as_image(axes)


def ratings(labelled: Sequence[float], predicted: Sequence[float]) -> str:
    low, high = _range_without_outliers(np.array(predicted))
    axes = new_axes("Rating", _axis_name("Prediction", np.array(predicted), low, high))
    _scatter(axes, labelled, np.clip(predicted, low, high), BLUE)
    return as_image(axes)


def lengths(characters: Sides, sides: Sides) -> str:
    low, high = _range_without_outliers(everything := np.concatenate(list(sides.values())))
    axes = new_axes("Response length in characters", _axis_name("Reward", everything, low, high))
    for (name, values), colour in zip(sides.items(), (BLUE, ORANGE), strict=True):
        _scatter(axes, np.maximum(characters[name], 1), np.clip(values, low, high), colour)
        axes.scatter([], [], s=20, color=colour, label=name)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(LogFormatter())
    axes.xaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
    return as_image(axes)


def training(history: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Return charts by title, for whichever series the Trainer logged."""
    logged = sorted({name for entry in history for name in entry})
    names = [name for name in logged if name.startswith("eval_accuracy_source_")][:4]
    names = names or [name for name in logged if name.startswith("eval_accuracy_strength_")]
    parts = {name: name.removeprefix("eval_accuracy_").replace("_", " ", 1)[:40].replace("$", r"\$") for name in names}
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


def _scatter(axes: Any, x: Any, y: Any, colour: str) -> None:
    opacity = float(np.clip(12 / max(len(x), 1) ** 0.5, 0.1, 0.7))
    # Thousands of points would make up most of the file as vectors.
    axes.scatter(x, y, s=9, alpha=opacity, color=colour, linewidths=0, rasterized=True)


def _range_without_outliers(values: np.ndarray) -> tuple[float, float]:
    """Return ends that leave out only what lies far from the rest, and that stay apart if all values are equal."""
    first, last = np.quantile(values, [0.1, 0.9])
    reach = 2 * (last - first) or np.inf
    inside = values[(values >= first - reach) & (values <= last + reach)]
    margin = 1e-6 * (float(np.abs(inside).max()) or 1.0)
    return float(inside.min() - margin), float(inside.max() + margin)


def _axis_name(name: str, values: np.ndarray, low: float, high: float) -> str:
    outliers = int(((values < low) | (values > high)).sum())
    return f"{name} (outliers at the edge: {outliers:,})" if outliers else name
