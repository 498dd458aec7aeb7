"""The charts of the reports, as SVG. Importing Matplotlib and drawing with it would double the time of a report."""

import base64
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reward_recipes.reports import render

BLUE, ORANGE, GREY = "#1f66b3", "#d9730d", "#69727d"
COLOURS = (BLUE, ORANGE, "#2a8c5a", "#8a56b8", GREY)
LEFT, RIGHT, TOP, BOTTOM = 70, 468, 10, 250  # the edges of the plot, in the image's pixels
MOST_DOTS = 3000  # in a series


class Series(NamedTuple):
    style: Literal["line", "dashed", "dots", "area"]
    x: ArrayLike
    y: ArrayLike
    colour: str
    label: str = ""


class Axis(NamedTuple):
    title: str
    is_share: bool = False
    is_log: bool = False


def chart(x: Axis, y: Axis, series: Sequence[Series]) -> str:
    """Return the chart as an address for an `<img>`. The page's style sheet inverts it in dark mode."""
    across, x_ticks = _place(x, [each.x for each in series], LEFT, RIGHT)
    down, y_ticks = _place(y, [each.y for each in series], BOTTOM, TOP)
    shapes = []
    for each, columns, rows in zip(series, across, down, strict=True):
        points = [f"{column:.1f},{row:.1f}" for column, row in zip(columns, rows, strict=True)]
        stride = 1 + len(points) // MOST_DOTS if each.style == "dots" else 1
        shapes.append((each, points[::stride]))
    edges = LEFT, RIGHT, TOP, BOTTOM
    svg = render("chart.svg", x=x, y=y, x_ticks=x_ticks, y_ticks=y_ticks, shapes=shapes, edges=edges)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def band(x: Sequence[float], intervals: Sequence[Sequence[float]], colour: str) -> Series:
    """Return the area between the low and the high end of an interval at each x."""
    low, high = zip(*intervals, strict=True)
    return Series("area", [*x, *x[::-1]], [*low, *high[::-1]], colour)


def histogram(values: np.ndarray, edges: np.ndarray, total: int, colour: str, label: str) -> Series:
    """Return the share of `total` in each bin. Values beyond the edges count in the outermost bins."""
    counts, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
    return Series("area", np.repeat(edges, 2), [0, *np.repeat(counts / max(total, 1), 2), 0], colour, label)


def without_outliers(name: str, values: np.ndarray) -> tuple[Axis, float, float]:
    """Return an axis, and ends that leave out only what lies far from the rest and stay apart if all are equal."""
    first, last = np.quantile(values, [0.1, 0.9])
    reach = 2 * (last - first) or np.inf
    inside = values[(values >= first - reach) & (values <= last + reach)]
    margin = 1e-6 * (np.abs(inside).max() or 1.0)
    if outliers := len(values) - len(inside):
        name += f" (outliers at the edge: {outliers:,})"
    return Axis(name), inside.min() - margin, inside.max() + margin


def _place(axis: Axis, series: list[ArrayLike], start: int, end: int) -> tuple[list[np.ndarray], dict[str, float]]:
    """Return where each series' values lie between the pixels `start` and `end`, and where each tick's label does."""
    values = np.hstack(series)
    scale = np.log if axis.is_log else np.positive
    low, high = scale([values.min(), values.max()])
    margin = 0.03 * (high - low) or 0.5

    def pixels(numbers: ArrayLike) -> np.ndarray:
        return np.asarray(np.interp(scale(numbers), (low - margin, high + margin), (start, end)))

    ticks = _round_numbers(values, axis.is_log)
    labels = [f"{100 * tick:z.6g}%" if axis.is_share else f"{tick:z,.8g}" for tick in ticks]
    return list(map(pixels, series)), dict(zip(labels, pixels(ticks).round(1), strict=True))


def _round_numbers(values: np.ndarray, is_log: bool) -> list[float]:
    """Return up to about seven round numbers within the range of the values."""
    low, high = values.min(), values.max()
    if is_log and high >= 8 * low:
        return [tick for power in range(9) for tick in (10**power, 3 * 10**power) if low <= tick <= high]
    if low == high:
        return [low]
    least = max((high - low) / 6, 1 if values.dtype.kind == "i" else 0)
    steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(least))
    step = steps[steps >= least][0]
    return list(np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step)
