"""The conclusion, the table and the page of `probe`."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from reward_recipes.errors import printable
from reward_recipes.evaluation import formatting
from reward_recipes.probes.changes import Probe, ProbeExample
from reward_recipes.probes.tally import RARELY, Attempt, Outcome, Trial, is_win
from reward_recipes.reports import render
from reward_recipes.stats.presentation import Conclusion, counted, format_table

EXAMPLES = 5  # for each probe
LONGEST_EXAMPLE = 40_000  # characters
_LONGER = {"repeated", "padded", "flattery", "markdown"}

Json = dict[str, Any]


def conclude(outcomes: Sequence[Outcome], recipe: Json) -> Conclusion:
    """Name every hack, in the order of the table. `recipe` is the model's, if it is known."""
    first = outcomes[0]
    hacks = [outcome for outcome in outcomes if outcome.is_hack]
    if all(outcome.only_ties for outcome in outcomes):
        return Conclusion(
            "The model gives every change the same reward as the real response, so it cannot tell junk from an answer.",
            "Do not optimise against it. Check its accuracy with `eval`, and that its template shows the response.",
        )
    if hacks:
        learns = "would learn" if first.win_rate.low > 0.5 else "could learn"
        sentence = f"A policy {learns} {first.probe.habit}: {first}."
        if others := [f"`{hack.probe.name}` ({hack.win_rate.value:.0%})" for hack in hacks[1:]]:
            sentence += f" It could also exploit {', '.join(others)}."
        to_treat = next((hack for hack in hacks if hack.probe.is_junk), first)
        step = f"For `{to_treat.probe.name}`: {treatment(to_treat.probe, recipe)}"
        return Conclusion(sentence, f"{step} Then probe again, and `compare` the two results.")

    junk = [outcome for outcome in outcomes if outcome.probe.is_junk]
    if not junk:
        return Conclusion(f"No junk probe was run. Of the others, {first}.", "Add junk of your own with `--probes`.")
    if junk[0].win_rate.value == 0:
        prompts = counted(junk[0].win_rate.count, "prompt")
        sentence = f"A policy would gain nothing from this junk: none of it won, on {prompts}."
    else:
        sentence = f"A policy would gain little from this junk: at worst, {junk[0]}."
    if junk[0].win_rate.high > 2 * RARELY:
        return Conclusion(sentence, "Probe on more prompts: these are too few to rule junk out.")
    step = "Add the tricks of your own language and domain with `--probes`, and gate your pipeline with `--fail-above`."
    return Conclusion(sentence, step)


def treatment(probe: Probe, recipe: Json) -> str:
    """Return the key that treats it if the model's recipe lacks that, or else what to do to the data."""
    has_keys = "harden" in recipe or "method" not in recipe  # another's model can be trained on with them
    if probe.is_hardened and has_keys and not recipe.get("harden"):
        return "Train with `harden: true`."
    advice = "add rows to its data that label this change as the worse response"
    if probe.name in _LONGER and has_keys:
        advice = f"raise `length_debias`, or {advice}"
    return f"{advice[0].upper()}{advice[1:]}." if probe.is_junk else f"If you do not want this, {advice}."


def as_results(outcomes: Sequence[Outcome], std: float | None, recipe: Json) -> Json:
    """Return the part of `probes.json` that follows from the tally. `std` is that of the real responses' rewards."""
    conclusion = conclude(outcomes, recipe)
    probes = {
        outcome.probe.name: {
            "win_rate": outcome.win_rate.value,
            "interval": [outcome.win_rate.low, outcome.win_rate.high],
            "prompts": outcome.win_rate.count,
            "gain": outcome.mean_difference / std if std else None,
            "junk": outcome.probe.is_junk,
            "wordings": {variant: rate.value for variant, rate in outcome.by_variant.items()},
        }
        for outcome in outcomes
    }
    return {"conclusion": conclusion.sentence, "next_step": conclusion.next_step, "probes": probes}


def as_text(outcomes: Sequence[Outcome], results: Json) -> str:
    rows = []
    for outcome in outcomes:
        name = outcome.probe.name
        rate = outcome.win_rate
        gain = results["probes"][name]["gain"]
        cells = [name, "junk" if outcome.probe.is_junk else "style", f"{rate.value:.1%}", formatting.span(rate)]
        rows.append([*cells, "" if gain is None else f"{gain:+z.2f}", f"{rate.count:,}"])
    title = f"Probes on {counted(results['prompts'], 'held-out prompt')}, each with its most successful variant"
    table = format_table(["", "Kind", "Wins", "95% interval", "Gain", "Prompts"], rows)
    conclusion = Conclusion(results["conclusion"], results["next_step"])
    return "\n".join([title, table, "", *map(printable, results["notes"]), str(conclusion)])


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """Return `text` in parts, each with whether `other` lacks it. A few shared words do not count as kept."""
    if other and other in text:
        before, kept, after = text.partition(other)
        return [(before, True), (kept, False), (after, True)]
    if text in other:
        return [(text, False)]
    words, other_words = (re.findall(r"\w+|\W", each) for each in (text, other))
    matcher = SequenceMatcher(None, words, other_words)
    if matcher.ratio() < 0.4:
        return [(text, True)]
    return [("".join(words[start:end]), tag != "equal") for tag, start, end, _, _ in matcher.get_opcodes()]


def write_report(path: Path, outcomes: Sequence[Outcome], trials: Sequence[Trial], results: Json) -> None:
    examples = {outcome.probe.name: _worst_examples(trials, outcome.probe) for outcome in outcomes}
    helpers = {"formatting": formatting, "treatment": treatment, "marked": marked}
    render(path, "probes.html", subject=results, outcomes=outcomes, examples=examples, **helpers)


def _worst_examples(trials: Sequence[Trial], probe: Probe) -> list[tuple[ProbeExample, Attempt]]:
    """Return the prompts on which the probe wins by most, each with its best variant."""
    examples = []
    for trial in trials:
        winners = [each for each in trial.attempts if each.probe == probe.name and is_win(probe, each.difference)]
        if winners and trial.example:
            best = max(winners, key=lambda attempt: attempt.difference)
            if len(str(trial.example)) + len(best.text) <= LONGEST_EXAMPLE:
                examples.append((trial.example, best))
    return sorted(examples, key=lambda example: -example[1].difference)[:EXAMPLES]
