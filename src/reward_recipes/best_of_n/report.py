"""The table and the page of a best-of-N run, with its charts and the responses behind each number."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.ticker import PercentFormatter

from reward_recipes.best_of_n.curves import PICKERS, Curves, kl_bound
from reward_recipes.best_of_n.pool import Candidate, Pool
from reward_recipes.chat.spellings import Message
from reward_recipes.reports import render, render_macro
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.reports.charts import BLUE, GREY, ORANGE, as_image, new_axes
from reward_recipes.stats.intervals import Estimate
from reward_recipes.stats.presentation import format_table

COLOURS = {"A": BLUE, "B": ORANGE}
MOST_PROMPTS = 200  # in one view
Points = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    prompt: list[Message]
    sides: dict[str, Candidate]  # by their headings
    difference: float | None = None  # how far the referee puts the first side above the second


def win_rate_table(curves: Curves) -> str:
    def cell(interval: dict[str, float], form: str) -> str:
        estimate = Estimate(**interval, count=len(curves.pools))
        return f"{estimate.value:{form}} ({estimate.span(form)})"

    rows = []
    for point in curves.points:
        row = {"N": str(point["n"]), "KL bound": f"{point['kl_bound']:.2f}"}
        row |= {f"Win rate of {letter}": cell(point[letter]["win_rate"], ".1%") for letter in curves.win_rates}
        if "B_minus_A" in point:
            row["B minus A"] = cell(point["B_minus_A"], "+.1%")
        rows.append(row)
    return format_table(list(rows[0]), [list(row.values()) for row in rows])


def write_report(path: Path, results: dict[str, Any], pools: Sequence[Pool], curves: Curves) -> None:
    images = {}
    if curves.points:
        images["gains"] = _gains_chart(curves.points)
    if curves.win_rates:
        images["wins"] = _wins_chart(curves.points)
    browser = _browser(pools, curves)
    render(path, "best_of_n.html", subject=results, points=curves.points, images=images, browser=browser)


def _browser(pools: Sequence[Pool], curves: Curves) -> RowBrowser:
    browser = RowBrowser(partial(render_macro, "best_of_n_row.html", "example"), "pool.jsonl")

    def add(key: Any, title: str, examples: list[Example], description: str) -> None:
        if len(examples) > MOST_PROMPTS:
            description += f". These are {MOST_PROMPTS} of {len(examples):,}, drawn at random"
            examples = random.Random(0).sample(examples, MOST_PROMPTS)
        browser.add([key], title, sorted(examples, key=lambda example: example.difference or 0), description)

    if curves.win_rates:
        examples = [_winner_and_favourite(pool) for pool in curves.pools]
        add("winners", "Winners", examples, "each winner beside the referee's favourite of the rest, the worst first")
    else:
        examples = [_winner_and_loser(pool) for pool in pools if pool.candidates]
        add("winners", "Winners", examples, "each winner beside the response with the lowest reward")
    set_aside = [Example(pool.prompt, {"Set aside": candidate}) for pool in pools for candidate in pool.set_aside]
    add(
        "set aside",
        "Set aside",
        set_aside,
        "responses that spell out turn markers, or are too long for the reward model",
    )

    rng = random.Random(0)
    draws = [rng.sample(pool.candidates, len(pool.candidates)) for pool in curves.pools]
    for point in curves.points[1:]:
        n = point["n"]
        picks = {
            letter: [_best(draw[:n], name) for draw in draws] for letter, name in PICKERS.items() if letter in point
        }
        for letter in picks:
            # The referee's opponent is a further sample. Without a referee, there may be none left.
            others = [draw[n if curves.win_rates else 0] for draw in draws]
            examples = _side_by_side(curves, {f"{letter}'s best of {n}": picks[letter], "One sample": others})
            add((letter, n), f"{letter}'s best of {n}", examples, f"one draw of {n} responses for each prompt")
        if "B_minus_A" in point:
            examples = _side_by_side(curves, {"B's pick": picks["B"], "A's pick": picks["A"]})
            add(("B_minus_A", n), f"Where A and B differ at N = {n}", examples, f"one draw of {n} for each prompt")
    return browser


def _best(candidates: list[Candidate], name: str) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.facts[name])


def _side_by_side(curves: Curves, columns: dict[str, list[Candidate]]) -> list[Example]:
    examples = []
    for pool, first, second in zip(curves.pools, *columns.values(), strict=True):
        if first is not second:
            difference = first.facts["referee"] - second.facts["referee"] if curves.win_rates else None
            examples.append(Example(pool.prompt, dict(zip(columns, (first, second), strict=True)), difference))
    return examples


def _winner_and_favourite(pool: Pool) -> Example:
    winner, *rest = pool.ranked()
    favourite = _best(rest, "referee")
    difference = winner.facts["referee"] - favourite.facts["referee"]
    return Example(pool.prompt, {"Winner": winner, "The referee's favourite of the rest": favourite}, difference)


def _winner_and_loser(pool: Pool) -> Example:
    winner, *rest = pool.ranked()
    return Example(pool.prompt, {"Winner": winner, "Lowest reward": rest[-1]} if rest else {"Winner": winner})


def _gains_chart(points: Points) -> str:
    axes = new_axes("KL bound, in nats", "Gain, in standard deviations")
    bounds = [point["kl_bound"] for point in points]
    for letter in sorted(COLOURS.keys() & points[0].keys()):
        series = [point[letter] for point in points]
        colour = COLOURS[letter]
        axes.plot(bounds, [each["own_gain"] for each in series], "--", color=colour, label=f"{letter}: own")
        if "referee_gain" in series[0]:
            gains = [each["referee_gain"] for each in series]
            axes.plot(bounds, gains, "o-", color=colour, markersize=4, label=f"{letter}: referee")
        if series[0].get("referee_gain_interval"):
            low, high = zip(*(each["referee_gain_interval"] for each in series), strict=True)
            axes.fill_between(bounds, low, high, color=colour, alpha=0.15, linewidth=0)
    return as_image(axes)


def _wins_chart(points: Points) -> str:
    axes = new_axes("N, and below it the KL bound in nats", "Win rate against one sample")
    axes.axhline(0.5, color=GREY, linewidth=1, linestyle=":")
    counts = [point["n"] for point in points]
    for letter in sorted(COLOURS.keys() & points[0].keys()):
        value, low, high = ([point[letter]["win_rate"][key] for point in points] for key in ("value", "low", "high"))
        axes.plot(counts, value, "o-", color=COLOURS[letter], markersize=4, label=f"picked by {letter}")
        axes.fill_between(counts, low, high, color=COLOURS[letter], alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    ticks = [n for n in counts if n == counts[-1] or n < 0.7 * counts[-1]]  # the last two may be too close
    axes.set_xticks(ticks, [f"{n}\n{kl_bound(n):.2f}" for n in ticks])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return as_image(axes)
