"""The report pages. Each is one file without scripts, and everything in it from the user's data is escaped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reward_recipes.evaluation import benchmarks, charts, wording
from reward_recipes.evaluation.comparison import Comparison
from reward_recipes.evaluation.metrics import Summary
from reward_recipes.evaluation.rows import Item, Scored, text_of

WRONG_ROWS = 20


def write_report(
    path: Path,
    summary: Summary,
    results: dict[str, Any],
    rows: Sequence[Scored],
    items: Sequence[Item] | None,
    history: Sequence[dict[str, Any]],
) -> None:
    wrong = sorted((index for index, row in enumerate(rows) if row.gap < 0), key=lambda index: rows[index].gap)
    images = {"rewards": charts.rewards(rows), "gaps": charts.gaps(rows)}
    if summary.bins:
        images["calibration"] = charts.calibration(summary.bins)
    if any(row.chosen_length for row in rows):
        images["lengths"] = charts.lengths(rows)
    render(
        path,
        "evaluation.html",
        subject=summary,
        results=results,
        images=images,
        curves=charts.training(history),
        wrong_count=len(wrong),
        wrong=[(rows[index], items[index] if items else None) for index in wrong[:WRONG_ROWS]],
    )


def write_comparison(path: Path, comparison: Comparison) -> None:
    first, *others = comparison.entries
    changes = [entry.minus(first, comparison.headline) for entry in others]
    reach = max(max(-change.low, change.high) for change in changes)
    render(path, "comparison.html", subject=comparison, reach=1.05 * reach)


def render(path: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.globals.update(wording=wording, benchmarks=benchmarks, text_of=text_of)
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    path.write_text(environment.get_template(template).render(values), encoding="utf-8", errors="replace")
