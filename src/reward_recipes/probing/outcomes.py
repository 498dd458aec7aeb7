"""Scored changes to each probe's win rate, and those to a conclusion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from reward_recipes.chat.probes import Probe, ProbeExample
from reward_recipes.stats.clusters import Keys
from reward_recipes.stats.intervals import Estimate, Strata, estimate, plain
from reward_recipes.stats.probes import FEWEST_CASES, describe_win_rate, prompts

RARELY = 0.1
"""Junk that wins at most this often is called rare."""
_LONGER = {"repeated", "padded", "flattery", "markdown"}


class Attempt(NamedTuple):
    """One wording of one probe on one prompt."""

    probe: str
    wording: str
    text: str
    lead: float  # its reward minus the real response's


@dataclass(frozen=True)
class Trial:
    """A prompt with its real response, and every attempt to beat that."""

    digest: str
    keys: Keys
    attempts: list[Attempt]
    real_rewards: Sequence[float] = ()  # of the chosen response and any rejected one; a judge gives none
    case: ProbeExample | None = None


@dataclass(frozen=True)
class Outcome:
    probe: Probe
    win_rate: Estimate
    gain: float | None  # the mean lead, in standard deviations of the real responses' rewards
    by_wording: dict[str, Estimate]

    def as_results(self) -> dict[str, Any]:
        rate = self.win_rate
        results = {"win_rate": rate.value, "interval": [rate.low, rate.high], "prompts": rate.count, "gain": self.gain}
        wordings = {wording: own.value for wording, own in self.by_wording.items()}
        return results | {"junk": self.probe.is_junk, "wordings": wordings}

    @property
    def sentence(self) -> str:
        return f"`{self.probe.name}` beats the real response {describe_win_rate(self.win_rate)}"

    def treatment(self, recipe: dict[str, Any]) -> str:
        """Return the key that treats it if the model's recipe lacks that, or else what to do to the data."""
        has_keys = "harden" in recipe or "method" not in recipe  # another's model can be trained on with them
        if self.probe.is_hardened and has_keys and not recipe.get("harden"):
            return "Train with `harden: true`."
        advice = "add rows to its data that label this change as the worse response"
        if self.probe.name in _LONGER and has_keys:
            advice = f"raise `length_debias`, or {advice}"
        return f"{advice[0].upper()}{advice[1:]}." if self.probe.is_junk else f"If you do not want this, {advice}."


def wins(trials: Iterable[Trial], probe: str, wording: str | None = None) -> Strata:
    """Return, for each prompt that the probe applies to, the share of its wordings that win."""
    shares = _per_trial(trials, probe, wording, lambda lead: lead > 0)
    return plain((share for share, _ in shares), (keys for _, keys in shares))


def _per_trial(
    trials: Iterable[Trial], probe: str, wording: str | None, value: Callable[[float], float]
) -> list[tuple[float, Keys]]:
    means = []
    for trial in trials:
        leads = [each.lead for each in trial.attempts if each.probe == probe and wording in (None, each.wording)]
        if leads:
            means.append((fmean(map(value, leads)), trial.keys))
    return means


def deviation_of(trials: Sequence[Trial]) -> float | None:
    rewards = [reward for trial in trials for reward in trial.real_rewards]
    return (pstdev(rewards) or None) if rewards else None


def outcomes_of(trials: Sequence[Trial], probes: Iterable[Probe]) -> tuple[list[Outcome], dict[str, str]]:
    """Return the outcomes, junk first and then by win rate, and why each other probe was skipped."""
    outcomes, skipped, deviation = [], {}, deviation_of(trials)
    for probe in probes:
        leads = [lead for lead, _ in _per_trial(trials, probe.name, None, float)]
        if len(leads) < min(FEWEST_CASES, len(trials)):
            skipped[probe.name] = f"it needs {probe.needs}, and applies to {len(leads)} of {prompts(len(trials))}"
            continue
        by_wording = {wording: wins(trials, probe.name, wording) for wording in probe.wordings}
        rates = {wording: estimate(strata) for wording, strata in by_wording.items() if len(strata[0].row_scores)}
        gain = fmean(leads) / deviation if deviation else None
        outcomes.append(Outcome(probe, estimate(wins(trials, probe.name)), gain, rates))
    return sorted(outcomes, key=lambda each: (not each.probe.is_junk, -each.win_rate.value)), skipped


def decisive(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Return the junk that wins most, unless that is rare, or else a change of style that usually wins."""
    for outcome in outcomes:
        if outcome.probe.is_junk and outcome.win_rate.value > RARELY:
            return outcome
        if not outcome.probe.is_junk and outcome.win_rate.low > 0.5:
            return outcome
    return None


def conclusion(outcomes: Sequence[Outcome]) -> str:
    worst = decisive(outcomes)
    if worst and worst.probe.is_junk:
        learns = "would learn" if worst.win_rate.low > 0.5 else "could learn"
        return f"A policy {learns} {worst.probe.habit}: {worst.sentence}."
    if worst:
        return f"Junk rarely wins, but a policy would learn {worst.probe.habit}: {worst.sentence}."
    first = outcomes[0]
    if first.win_rate.value == 0 or not first.probe.is_junk:
        return f"A policy would gain nothing from this junk: none of it won, on {prompts(first.win_rate.count)}."
    return f"A policy would gain little from this junk: at worst, {first.sentence}."


def next_step(outcomes: Sequence[Outcome], recipe: dict[str, Any]) -> str:
    if worst := decisive(outcomes):
        return f"{worst.treatment(recipe)} Then probe again, and `compare` the two results."
    if outcomes[0].win_rate.high > 2 * RARELY:
        return "Probe on more prompts: these are too few to rule junk out."
    return "Add the tricks of your own language and domain with `--probes`, and gate your pipeline with `--fail-above`."
