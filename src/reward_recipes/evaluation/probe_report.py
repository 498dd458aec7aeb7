"""The conclusion, the table, the files and the page of `probe`."""

import json
import re
import shlex
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from statistics import pstdev

from reward_recipes.errors import UserError
from reward_recipes.evaluation import formatting
from reward_recipes.probes.changes import PROBES, Attempt, Probe, ProbeExample
from reward_recipes.probes.tally import RARELY, Outcome, Trial, is_win, tally
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json, publish, render
from reward_recipes.stats.presentation import Conclusion, counted, format_table, show
from reward_recipes.storage.outputs import OutputFolder

RESULTS = "probes.json"
TRIALS = "trials.jsonl"
PROBED = OutputFolder(RESULTS, f"{TRIALS}|{REPORT}")
EXAMPLES = 5  # for each probe
LONGEST_EXAMPLE = 40_000  # characters
_ATTEMPT_COLUMNS = ("probe", "wording", "text", "lead")  # how `trials.jsonl` names the fields of an `Attempt`


def report(out: Path, trials: Sequence[Trial], probes: Sequence[Probe], facts: Json) -> Json:
    """Tally the trials, print the result, and write it into `out`. `facts` say what was measured."""
    outcomes = tally(trials, probes)
    if not outcomes:
        raise UserError(f"No probe applies to the responses of {facts['data']['source']}. Name other data.")
    std = pstdev([reward for trial in trials for reward in trial.real_rewards] or [0.0]) or None
    results = {"format_version": FORMAT_VERSION} | as_results(outcomes, std, facts) | facts
    results |= {"prompts": len(trials), "deviation": std, "skipped": {}}
    for probe in probes:
        if probe.name not in results["probes"]:
            applies = sum(any(attempt.probe == probe.name for attempt in trial.attempts) for trial in trials)
            reason = f"it needs {probe.needs}, and applies to {applies} of {counted(len(trials), 'prompt')}"
            results["skipped"][probe.name] = reason
            results["notes"].append(f"Skipped `{probe.name}`: {reason}.")

    conclusion = conclude(outcomes, facts)
    examples = {outcome.probe.name: _worst_examples(trials, outcome.probe) for outcome in outcomes}
    values = {"outcomes": outcomes, "examples": examples, "treatment": treatment, "marked": marked}
    page = render("probes.html", results=results, conclusion=conclusion, formatting=formatting, **values)
    title = f"Probes on {counted(len(trials), 'held-out prompt')}, each with its most successful variant"
    show([title], _table(outcomes, results), results["notes"], conclusion)
    publish(PROBED, out, results, page, {TRIALS: map(_as_json, trials)})
    return results


def conclude(outcomes: Sequence[Outcome], facts: Json) -> Conclusion:
    """Name every hack, in the order of the table. `facts` say what was measured."""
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
        step = f"For `{to_treat.probe.name}`: {treatment(to_treat.probe, facts)}"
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


def treatment(probe: Probe, facts: Json) -> str:
    """Return the command that treats junk in a model with a reward head, or else what to do to the data."""
    model = facts["model"]
    if not probe.is_junk or "verdict" in model or "reference" in model:
        return "If you do not want this, add rows to its data that label this change as the worse response."
    data = facts["training"].get("dataset", "DATA")
    command = f"reward-recipes harden {shlex.quote(str(model.get('model', 'MODEL')))} --data {shlex.quote(str(data))}"
    if probe is not PROBES.get(probe.name):
        return f"Run `{command} --out DIR --junk FILE`, with your file of probes."
    return f"Run `{command} --out DIR`. If it is hardened already, add `--junk FILE` with junk like the examples."


def as_results(outcomes: Sequence[Outcome], std: float | None, facts: Json) -> Json:
    """Return the part of `probes.json` that follows from the tally. `std` is that of the real responses' rewards."""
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
    return conclude(outcomes, facts).as_results() | {"probes": probes}


def _table(outcomes: Sequence[Outcome], results: Json) -> str:
    rows = []
    for outcome in outcomes:
        name = outcome.probe.name
        rate = outcome.win_rate
        gain = results["probes"][name]["gain"]
        cells = [name, "junk" if outcome.probe.is_junk else "style", f"{rate.value:.1%}", formatting.span(rate)]
        rows.append([*cells, "" if gain is None else f"{gain:+z.2f}", f"{rate.count:,}"])
    return format_table(["", "Kind", "Wins", "95% interval", "Gain", "Prompts"], rows)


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


def _as_json(trial: Trial) -> Json:
    assert trial.example is not None
    row: Json = {"digest": trial.digest, "keys": [f"{key:x}" for key in trial.keys]}
    row |= {name: getattr(trial.example, name) for name in ("where", "prompt", "response")}
    row["attempts"] = [dict(zip(_ATTEMPT_COLUMNS, attempt, strict=True)) for attempt in trial.attempts]
    return row


def read_trials(folder: Path) -> list[Trial]:
    trials = []
    try:
        for row in map(json.loads, (folder / TRIALS).read_bytes().splitlines()):
            attempts = [Attempt(*(attempt[name] for name in _ATTEMPT_COLUMNS)) for attempt in row["attempts"]]
            trials.append(Trial(row["digest"], tuple(int(key, 16) for key in row["keys"]), attempts))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / TRIALS} is missing or damaged. Run `probe` again with --overwrite.") from None
    return trials
