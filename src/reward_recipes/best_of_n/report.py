"""The table and the page of a best-of-N run, with its charts and the responses behind each number."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from reward_recipes.best_of_n.curves import PICKERS, Curves
from reward_recipes.best_of_n.pool import Candidate, Pool
from reward_recipes.reports import Json, render
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.reports.charts import COLOURS, GREY, Axis, Series, band, chart
from reward_recipes.stats.presentation import Conclusion, format_table

MOST_PROMPTS = 200  # in one view


@dataclass(frozen=True, eq=False)
class Example:
    pool: Pool
    sides: dict[str, Candidate]  # by their headings
    difference: float | None  # how far the referee puts the first side above the second


def win_rate_table(curves: Curves) -> str:
    if not curves.win_rates:
        return ""
    rows = []
    for point in curves.points:
        row = {"N": str(point["n"]), "KL bound": f"{point['kl_bound']:.2f}"}
        for letter in curves.win_rates:
            row[f"Win rate of {letter}"] = "{value:.1%} ({low:.1%} to {high:.1%})".format(**point[letter]["win_rate"])
        if "B_minus_A" in point:
            row["B minus A"] = "{value:+.1%} ({low:+.1%} to {high:+.1%})".format(**point["B_minus_A"])
        rows.append(row)
    return format_table(list(rows[0]), [list(row.values()) for row in rows])


def page(results: Json, conclusion: Conclusion, pools: Sequence[Pool], curves: Curves) -> str:
    images = _charts(curves) if curves.points else {}
    browser = _browser(pools, curves)
    return render("best_of_n.html", results=results, conclusion=conclusion, images=images, browser=browser)


def _browser(pools: Sequence[Pool], curves: Curves) -> RowBrowser:
    browser = RowBrowser()

    def add(key: object, title: str, examples: list[Example], description: str) -> None:
        if len(examples) > MOST_PROMPTS:
            description += f". These are {MOST_PROMPTS} of {len(examples):,}, drawn at random"
            examples = random.Random(0).sample(examples, MOST_PROMPTS)
        browser.add([key], title, sorted(examples, key=lambda example: example.difference or 0), description)

    def side_by_side(columns: dict[str, list[Candidate]]) -> list[Example]:
        examples = []
        for pool, first, second in zip(curves.pools, *columns.values(), strict=True):
            if first is not second:
                difference = first.facts["referee"] - second.facts["referee"] if curves.win_rates else None
                examples.append(Example(pool, dict(zip(columns, (first, second), strict=True)), difference))
        return examples

    if curves.win_rates:
        rivals = {"The referee's favourite of the rest": [_best(pool.ranked()[1:], "referee") for pool in curves.pools]}
        examples = side_by_side({"Winner": [pool.ranked()[0] for pool in curves.pools]} | rivals)
        add("winners", "Winners", examples, "Each winner beside the referee's favourite of the rest, the worst first")
    else:
        ends = [(pool, pool.ranked()[0], pool.ranked()[-1]) for pool in pools if pool.candidates]
        examples = [Example(pool, {"Winner": best, "Lowest reward": worst}, None) for pool, best, worst in ends]
        add("winners", "Winners", examples, "Each winner beside the response with the lowest reward")
    examples = [Example(pool, {"Set aside": candidate}, None) for pool in pools for candidate in pool.set_aside]
    add("set aside", "Set aside", examples, "These spell out turn markers, or are too long for the reward model")

    rng = random.Random(0)
    draws = [rng.sample(pool.candidates, len(pool.candidates)) for pool in curves.pools]
    for point in curves.points[1:]:
        n = point["n"]
        description = f"One draw of {n} responses for each prompt"
        # The referee's opponent is a further sample. Without a referee, there may be none left.
        others = [draw[n if curves.win_rates else 0] for draw in draws]
        picks = {letter: [_best(draw[:n], PICKERS[letter]) for draw in draws] for letter in PICKERS if letter in point}
        for letter in picks:
            title = f"{letter}'s best of {n}"
            add((letter, n), title, side_by_side({title: picks[letter], "One sample": others}), description)
        if "B_minus_A" in point:
            examples = side_by_side({"B's pick": picks["B"], "A's pick": picks["A"]})
            add(("B_minus_A", n), f"Where A and B differ at N = {n}", examples, description)
    return browser


def _best(candidates: list[Candidate], column: str) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.facts[column])


def _charts(curves: Curves) -> dict[str, str]:
    bounds = [point["kl_bound"] for point in curves.points]
    gains = []
    wins = [Series("dashed", [0, bounds[-1]], [0.5, 0.5], GREY)]
    for letter, colour in zip(sorted(PICKERS.keys() & curves.points[0].keys()), COLOURS, strict=False):
        points = [point[letter] for point in curves.points]
        gains.append(Series("dashed", bounds, [point["own_gain"] for point in points], colour, f"{letter}: own"))
        if curves.win_rates:
            rates = [point["win_rate"] for point in points]
            wins.append(band(bounds, [(rate["low"], rate["high"]) for rate in rates], colour))
            wins.append(Series("line", bounds, [rate["value"] for rate in rates], colour, f"picked by {letter}"))
            gains.append(band(bounds, [point["referee_gain_interval"] or (0, 0) for point in points], colour))
            by_referee = [point["referee_gain"] for point in points]
            gains.append(Series("line", bounds, by_referee, colour, f"{letter}: referee"))
    across = Axis(f"KL bound in nats, from N = 1 to N = {curves.points[-1]['n']}")
    images = {"gains": chart(across, Axis("Gain, in standard deviations"), gains)}
    if curves.win_rates:
        images["wins"] = chart(across, Axis("Win rate against one sample", is_share=True), wins)
    return images
