"""The table, the files and the page of `eval`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reward_recipes.evaluation import formatting
from reward_recipes.evaluation.charts import result_charts, training_charts
from reward_recipes.evaluation.metrics import RatingMetrics
from reward_recipes.evaluation.rows import rows_of
from reward_recipes.evaluation.scores import as_json
from reward_recipes.evaluation.summary import Summary
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json, publish, render
from reward_recipes.reports.browser import RowBrowser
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
