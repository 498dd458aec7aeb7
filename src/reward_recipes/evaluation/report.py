"""The table, the files and the page of `eval`, with its charts."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.errors import printable
from reward_recipes.evaluation import formatting
from reward_recipes.evaluation.metrics import RatingMetrics
from reward_recipes.evaluation.rows import Scored, rows_of
from reward_recipes.evaluation.scores import as_json
from reward_recipes.evaluation.summary import Summary
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json, publish, render
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.reports.charts import BLUE, COLOURS, GREY, Axis, Series, band, chart, histogram, without_outliers
from reward_recipes.stats.presentation import format_table, show
from reward_recipes.storage.outputs import OutputFolder

RESULTS = "results.json"
SCORES = "scores.jsonl"
TIES = "ties.jsonl"
EVALUATION = OutputFolder(RESULTS, f"{SCORES}|{TIES}|{REPORT}")
RIGHT_ROWS = 3  # shown after a metric's errors


def report(out: Path, summary: Summary, facts: Json, history: Sequence[Json] = (), data: str | None = None) -> Json:
    """Print the summary, and write it into `out`. `facts` say what was measured, and `data` is how --data names it."""
    conclusion = summary.conclusion(facts["model"].get("model") or "MODEL", data or "DATA")
    results = {"format_version": FORMAT_VERSION} | summary.as_results() | facts | conclusion.as_results()
    show([f"{summary.metrics.title}, {len(summary.rows):,} rows"], _table(summary), summary.notes, conclusion)

    values = {"summary": summary, "results": results, "conclusion": conclusion, "browser": _browser(summary)}
    values |= {"images": dict(result_charts(summary)), "curves": dict(training_charts(history))}
    files = {name: map(as_json, rows) for name, rows in ((SCORES, summary.rows), (TIES, summary.ties)) if rows}
    publish(EVALUATION, out, results, render("evaluation.html", formatting=formatting, **values), files)
    return results


def _table(summary: Summary) -> str:
    rows = []
    for heading, keys in formatting.grouped(summary.estimates, summary.metrics.benchmark).items():
        rows.append([heading])
        for key in keys:
            estimate = summary.estimates[key]
            value = formatting.with_unit(estimate.value, key)
            rows.append([f"  {formatting.name_of(key)}", value, formatting.span(estimate, key), f"{estimate.count:,}"])
    return format_table(["", "", "95% interval", "Count"], rows)


def _browser(summary: Summary) -> RowBrowser:
    """Return the rows that each metric links to: its errors, worst first, and then a few that are right."""
    metrics = summary.metrics
    estimates = summary.estimates
    browser = RowBrowser()
    if isinstance(metrics, RatingMetrics):
        for name, (rows, *sides) in metrics.attributes.items():
            ratings, predictions = ((np.array(side) - np.mean(side)) / (np.std(side) or 1.0) for side in sides)
            worst = [rows[index] for index in np.argsort(-np.abs(ratings - predictions), kind="stable")[:50]]
            browser.add([key for key in estimates if key[1] == name], name, worst, "The largest errors")
        return browser

    for key in dict.fromkeys([summary.headline, *summary.scores]):
        rows = sorted(rows_of(summary.scores[key]), key=lambda row: row.gap)
        wrong = sum(row.gap <= 0 for row in rows)
        errors = f"{wrong:,} of {len(rows):,} rows"
        if metrics.benchmark.styles:
            gaps = np.concatenate([row.gaps for row in rows])
            errors = f"{(gaps <= 0).sum():,} of {len(gaps):,} pairings"
        names = [name for name in estimates if estimates[name] is estimates[key]]  # a metric may have two
        title = formatting.full_name_of(key)
        browser.add(names, title, rows[: wrong + RIGHT_ROWS], f"{errors} are wrong. The worst come first")

    equal = [row for row in metrics.rows if row.gap == 0]
    browser.add([("ties",)], "Equal rewards", equal, "These count as wrong")
    unreadable = [row for row in metrics.rows if None in (row.judgements or ())]
    browser.add([("verdicts", "unreadable")], "Unreadable judgements", unreadable, "These count as wrong")
    widest = sorted(summary.ties, key=lambda row: -abs(row.gap))[:50]
    browser.add([("labelled_ties", "gap")], "Labelled ties", widest, "The widest gaps in reward")
    return browser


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
