"""What a best-of-N run reports: its table, the conclusion that follows from that, and its page."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from reward_recipes.best_of_n.curves import PICKERS, ByN, Curves
from reward_recipes.best_of_n.pool import Candidate, Pool
from reward_recipes.reports import Json, render
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.reports.charts import COLOURS, GREY, Axis, Series, band, chart
from reward_recipes.stats.intervals import ERROR, student_mean
from reward_recipes.stats.presentation import Conclusion, format_table

FEWEST_PROMPTS = 8  # for an interval to be trusted
MOST_PROMPTS = 200  # in one view


class Advantage:
    """The values of N at which the table's interval for a difference in win rate lies above zero.

    Each N is a chance of error, so the advantage is significant only if one interval also allows for their number.
    """

    def __init__(self, differences: ByN) -> None:
        self.estimates = {n: student_mean(values, -1, 1) for n, values in differences.items()}
        self.counts = [n for n, estimate in self.estimates.items() if estimate.low > 0]
        self.best_n = max(self.counts or self.estimates, key=lambda n: self.estimates[n].value)
        error = ERROR / len(differences)
        self.is_significant = any(student_mean(values, -1, 1, error).low > 0 for values in differences.values())

    def claim(self, subject: str, relation: str, evidence: str = "") -> str:
        *first, last = map(str, self.counts)
        where = f"at N = {', '.join(first)} and {last}" if first else f"at N = {last}"
        end = f"{where}: {evidence}." if evidence else f"{where}."
        if self.is_significant:
            return f"{subject} are {relation} {end}"
        return f"{subject} may be {relation} {end} With {len(self.estimates)} values of N tried, that could be chance."


def conclude(curves: Curves, models: dict[str, str]) -> Conclusion:
    """Return the opening of the report. `models` has the name of A, and perhaps of B. The `best` N is for A."""
    if not curves.points:
        sentence = "No prompt has two scored responses, so there was no choice."
        return Conclusion(sentence, "Give more responses, or raise `-n`.")
    largest = curves.points[-1]
    if not curves.win_rates:
        return Conclusion(
            f"The best of {largest['n']} gains {largest['A']['own_gain']:.2f} standard deviations of the model's own "
            "reward. Every model gains by its own measure, so only a referee can say whether the gain is real.",
            "Add `--referee MODEL` or `--judge CONFIG` and `--overwrite`. The stored samples are used again.",
        )
    if largest["n"] == 1:
        return Conclusion(
            "The pools are too small for a win rate, which takes two responses to pick from and a third to compare.",
            "Give each prompt three responses or more.",
        )
    rates = {letter: {n: by_n[n] for n in by_n if n > 1} for letter, by_n in curves.win_rates.items()}
    if len(curves.pools) < FEWEST_PROMPTS:
        return Conclusion(
            f"Too few prompts ({len(curves.pools)}) to trust the intervals: {_outcome(rates['A'], largest['n'])}.",
            f"Run it on at least {FEWEST_PROMPTS} prompts, and better on 200.",
        )
    return _compare(rates, models) if "B" in rates else _against_one_sample(rates["A"])


def _against_one_sample(rates: ByN, letter: str = "") -> Conclusion:
    """With a `letter`, the model is one of two, and its win rates are left to the table."""
    subject = f"{letter}'s picks" if letter else "The picks"
    gain = Advantage({n: rates[n] - 0.5 for n in rates})
    loss = Advantage({n: 0.5 - rates[n] for n in rates})
    best = gain.best_n
    largest = max(rates)
    below_best = Advantage({n: rates[best] - rates[n] for n in rates})
    is_past_peak = gain.is_significant and below_best.is_significant and largest in below_best.counts

    sentences = [
        advantage.claim(subject, f"{relation} than one sample", "" if letter else _outcome(rates, advantage.best_n))
        for advantage, relation in ((loss, "worse"), (gain, "better"))
        if advantage.counts
    ] or [f"{subject} are within noise of one sample at every N."]
    if is_past_peak:
        sentences.append(f"The win rate falls past N = {best}.")
    if letter != "B" and (largest in loss.counts or is_past_peak):
        rival = "one sample" if largest in loss.counts else f"the best of {best}"
        sentences.append(f"winners.jsonl holds the best of each whole pool, so expect it to be worse than {rival}.")
    sentence = " ".join(sentences)

    if loss.is_significant and not gain.is_significant:
        step = "Do not use these picks, and do not run RL on this model. `reward-recipes probe` shows what it rewards."
        return Conclusion(sentence, step, 1, False)
    if not gain.is_significant:
        return Conclusion(sentence, "Run it on more prompts.", best, False)
    cheapest = min(n for n in gain.counts if n not in below_best.counts)
    if is_past_peak or largest in loss.counts:
        step = f"Use N = {best}: run again with `-n {best}`, or with {best} responses to each prompt."
    elif cheapest < best:
        step = f"Use N = {best}, or N = {cheapest}, which costs less and is within noise of it."
    elif best == largest:
        step = f"Use N = {best}. The curve is still rising, so more responses to each prompt may gain more."
    else:
        step = f"Use N = {best}. No larger N is shown to gain more."
    return Conclusion(sentence, step, best, True)


def _compare(rates: dict[str, ByN], models: dict[str, str]) -> Conclusion:
    """Name the model that picks better, and then say what each gains over one sample."""
    alone = {letter: _against_one_sample(rates[letter], letter) for letter in "AB"}
    claims = {}
    merit = {}  # a gain over one sample comes first, and then the highest win rate of a model that beats the other
    for letter, other in ("AB", "BA"):
        advantage = Advantage({n: rates[letter][n] - rates[other][n] for n in rates[letter]})
        peak = max(values.mean() for values in rates[letter].values())
        merit[letter] = (alone[letter].is_real, peak if advantage.is_significant else 0)
        if advantage.counts:
            evidence = f"the win rate is up to {100 * advantage.estimates[advantage.best_n].value:.1f} points higher"
            claims[letter] = advantage.claim(
                f"The picks of {letter} ({models[letter]})", f"better than {other}'s", evidence
            )
    winner, loser = sorted(merit, key=merit.__getitem__, reverse=True)
    comparison = [claims[letter] for letter in (winner, loser) if letter in claims]
    comparison = comparison or ["A's and B's picks are within noise of each other at every N."]

    step = alone[winner].next_step
    if alone[winner].is_real:
        step = f"Take {winner} ({models[winner]}). {step}"
        if winner == "B":
            step += " winners.jsonl holds A's picks, so run again with B as the model."
    sentence = " ".join([*comparison, alone[winner].sentence, alone[loser].sentence])
    return Conclusion(sentence, step, alone["A"].best, alone["A"].is_real)


def _outcome(rates: ByN, n: int) -> str:
    rate = student_mean(rates[n], 0, 1)
    return f"the referee prefers the best of {n} to one sample {rate.value:.1%} of the time ({rate.span()})"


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
