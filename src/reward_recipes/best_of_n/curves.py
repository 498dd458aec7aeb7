"""Scored pools to curves against N, and the curves to charts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from reward_recipes.best_of_n.estimate import kl_bound, mean_over_prompts, value_of_pick, win_rate
from reward_recipes.best_of_n.pool import Pool
from reward_recipes.reports import BLUE, GREY, ORANGE, as_image, new_axes

CHOOSERS = {"reward": ("A", BLUE), "against": ("B", ORANGE)}
Table = dict[str, np.ndarray]
"""One prompt's values under each model's name."""


def curves(pools: Sequence[Pool], names: Sequence[str]) -> dict[str, Any]:
    """Return the curves against N for the scores in `names`. Every N is measured on the same prompts."""
    rows = [
        [candidate.facts for candidate in pool.candidates if all(candidate.facts[n] is not None for n in names)]
        for pool in pools
    ]
    sizes = sorted(len(facts) for facts in rows if len(facts) > 1)
    if not sizes:
        return {"prompts": 0, "points": []}
    size = sizes[len(sizes) // 10]  # a few small pools are left out, rather than cut the curve short
    pools_kept = [facts for facts in rows if len(facts) >= size]
    tables = [{name: np.array([row[name] for row in facts], float) for name in names} for facts in pools_kept]
    spread = {name: float(np.mean([table[name].var(ddof=1) for table in tables])) ** 0.5 or 1.0 for name in names}
    last = size - ("referee" in names)
    counts = sorted({*(2**power for power in range(last.bit_length())), last})
    return {"prompts": len(tables), "points": [_point(tables, spread, n) for n in counts]}


def _point(tables: Sequence[Table], spread: dict[str, float], n: int) -> dict[str, Any]:
    def gain(chooser: str, by: str) -> float:
        gains = [value_of_pick(table[chooser], table[by] - table[by].mean(), n) for table in tables]
        return round(float(np.mean(gains)) / spread[by], 12) + 0.0

    point: dict[str, Any] = {"n": n, "kl_bound": kl_bound(n)}
    wins = {}
    for chooser, (letter, _) in CHOOSERS.items():
        if chooser in spread:
            point[letter] = {"own_gain": gain(chooser, chooser)}
        if chooser in spread and "referee" in spread:
            wins[letter] = np.array([win_rate(table[chooser], table["referee"], n) for table in tables]).round(12)
            point[letter]["referee_gain"] = gain(chooser, "referee")
            point[letter]["win_rate"] = mean_over_prompts(wins[letter], 0, 1)
    return point | ({"B_minus_A": mean_over_prompts(wins["B"] - wins["A"], -1, 1)} if len(wins) == 2 else {})


def charts(points: Sequence[dict[str, Any]]) -> dict[str, str]:
    present = [(letter, colour) for letter, colour in CHOOSERS.values() if letter in points[0]]
    counts, bounds = ([point[name] for point in points] for name in ("n", "kl_bound"))
    gains = new_axes("KL bound, in nats", "Gain, in standard deviations")
    for letter, colour in present:
        for name, style, label in (("own_gain", "--", "own"), ("referee_gain", "o-", "referee")):
            if name in points[0][letter]:
                values = [point[letter][name] for point in points]
                gains.plot(bounds, values, style, color=colour, markersize=4, label=f"{letter}: {label}")
    if "win_rate" not in points[0]["A"]:
        return {"gains": as_image(gains)}

    wins = new_axes("N, and below it the KL bound in nats", "Win rate against one sample")
    wins.set_position((0.155, 0.2, 0.825, 0.69))
    wins.axhline(0.5, color=GREY, linewidth=1, linestyle=":")
    for letter, colour in present:
        value, low, high = ([point[letter]["win_rate"][key] for point in points] for key in ("value", "low", "high"))
        wins.plot(counts, value, "o-", color=colour, markersize=4, label=f"picked by {letter}")
        wins.fill_between(counts, low, high, color=colour, alpha=0.15, linewidth=0)
    wins.set_xscale("log", base=2)
    ticks = [n for n in counts if n == counts[-1] or n < 0.7 * counts[-1]]
    wins.set_xticks(ticks, [f"{n}\n{kl_bound(n):.2f}" for n in ticks])
    wins.minorticks_off()
    wins.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return {"wins": as_image(wins), "gains": as_image(gains)}
