"""The table and the page of `eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.errors import printable
from reward_recipes.evaluation import formatting
from reward_recipes.evaluation.metrics import Attribute, Metrics, Pairings, RatingMetrics
from reward_recipes.evaluation.rows import Key, Scored
from reward_recipes.evaluation.summary import Summary
from reward_recipes.reports import render, render_macro
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.stats.presentation import format_table

RIGHT_ROWS = 3  # shown after a metric's errors


def title_of(metrics: Metrics, rows: int) -> str:
    return f"{metrics.benchmark.title}{' (partial)' if metrics.is_partial else ''}, {rows:,} rows"


def as_text(summary: Summary) -> str:
    rows = []
    for heading, keys in formatting.grouped(summary.estimates, summary.metrics.benchmark).items():
        rows.append([heading])
        for key in keys:
            estimate = summary.estimates[key]
            value = formatting.with_unit(estimate.value, key)
            rows.append([f"  {formatting.name_of(key)}", value, formatting.span(estimate, key), f"{estimate.count:,}"])
    table = format_table(["", "", "95% interval", "Count"], rows)
    return "\n".join([title_of(summary.metrics, len(summary.rows)), table, "", *map(printable, summary.notes)])


def write_report(path: Path, summary: Summary, results: dict[str, Any], history: Sequence[dict[str, Any]]) -> None:
    from reward_recipes.reports import charts  # Matplotlib is slow to import, and `compare` draws nothing

    render(
        path,
        "evaluation.html",
        subject=summary,
        results=results,
        formatting=formatting,
        browser=_browser(summary),
        images=_charts(summary),
        curves=charts.training(history),
    )


def _charts(summary: Summary) -> dict[str, str]:
    from reward_recipes.reports import charts

    metrics = summary.metrics
    rows = metrics.rows
    if rows[0].judged_gaps:
        return {}
    if isinstance(metrics, RatingMetrics):
        attribute = metrics.attributes[summary.headline[1]]
        return {"ratings": charts.ratings(attribute.ratings, attribute.predictions)}

    images = {"rewards": charts.rewards(_sides(rows, "rewards"))}
    if metrics.benchmark.styles:
        images["gaps"] = charts.gaps([gap for row in rows for gap in row.gaps], "Pairings")
    elif rows[0].rejected:
        images["gaps"] = charts.gaps([row.gap for row in rows], "Rows")
    if summary.bins:
        images["calibration"] = charts.calibration(summary.bins)
    if known := metrics.with_lengths:
        images["lengths"] = charts.lengths(_sides(known, "lengths"), _sides(known, "rewards"))
    return images


def _sides(rows: Sequence[Scored], field: str) -> dict[str, list[float]]:
    """Return the `rewards` or the `lengths` of the good responses and of the bad ones."""
    if rows[0].rejected:
        return {side: [x for row in rows for x in getattr(row, f"{side}_{field}")] for side in ("chosen", "rejected")}
    labels = {"yes": True, "no": False}
    return {name: [getattr(row, f"chosen_{field}")[0] for row in rows if row.label is labels[name]] for name in labels}


def _browser(summary: Summary) -> RowBrowser:
    """Return the rows that each metric links to: its errors, worst first, and then a few that are right."""
    metrics = summary.metrics
    benchmark = metrics.benchmark
    browser = RowBrowser(lambda part: render_macro("rows.html", "scored_row", part, benchmark, formatting))
    shared: dict[Pairings, Pairings] = {}  # the page holds each once, however many metrics count it

    def add(keys: list[Key], title: str, parts: Sequence[Pairings], description: str) -> None:
        browser.add(keys, title, [shared.setdefault(part, part) for part in parts], description)

    def complete(rows: Sequence[Scored]) -> list[Pairings]:
        return [Pairings(row, tuple(range(len(row.gaps)))) for row in rows]

    if isinstance(metrics, RatingMetrics):
        for name, attribute in metrics.attributes.items():
            keys = [key for key in summary.estimates if key[1] == name]
            add(keys, name, complete(_by_rating_error(attribute)[:50]), "the largest errors")
        return browser

    unreadable = [row for row in metrics.rows if None in (row.judgements or ())]
    special: dict[Key, tuple[list[Scored], str]] = {
        ("ties",): ([row for row in metrics.rows if row.gap == 0], "equal rewards"),
        ("verdicts", "unreadable"): (unreadable, "unreadable judgements"),
        ("labelled_ties", "gap"): (sorted(summary.ties, key=lambda row: -abs(row.gap))[:50], "the widest gaps"),
        ("trained_on_accuracy",): ([row for row in summary.rows if row.trained_on][:20], "the first of them"),
    }
    for key in dict.fromkeys([summary.headline, *summary.estimates]):
        if key in special or not formatting.counts_right_answers(key):
            continue
        parts = sorted(metrics.behind(key), key=lambda part: part.gap)
        wrong = [part for part in parts if part.gap <= 0]
        if benchmark.styles:
            gaps = [gap for part in parts for gap in part.gaps]
            errors = f"{sum(gap <= 0 for gap in gaps):,} of {len(gaps):,} pairings"
        else:
            errors = f"{len(wrong):,} of {len(parts):,} rows"
        add(
            [key],
            formatting.full_name_of(key),
            parts[: len(wrong) + RIGHT_ROWS],
            f"{errors} are wrong. The worst come first",
        )
    for key, (rows, description) in special.items():
        if key in summary.estimates:
            add([key], formatting.name_of(key), complete(rows), description)
    return browser


def _by_rating_error(attribute: Attribute) -> list[Scored]:
    """Return the rows whose prediction is furthest from their rating first, with both in standard deviations."""
    sides = np.array([attribute.ratings, attribute.predictions], dtype=float)
    ratings, predictions = ((side - side.mean()) / (side.std() or 1.0) for side in sides)
    return [attribute.rows[index] for index in np.argsort(-np.abs(ratings - predictions), kind="stable")]
