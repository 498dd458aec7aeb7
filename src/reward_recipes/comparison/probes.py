"""Results of `probe`, paired on the prompts that they share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reward_recipes.comparison.table import Comparison, Entry, labels_of
from reward_recipes.errors import UserError
from reward_recipes.evaluation.job import FORMAT_VERSION
from reward_recipes.evaluation.probing import RESULTS, read_trials
from reward_recipes.evaluation.rows import Key
from reward_recipes.probes.changes import Probe
from reward_recipes.probes.tally import Outcome, Trial, tally
from reward_recipes.storage.outputs import read_versioned

WORST: Key = ("worst_junk",)
"""A model is as easy to hack as its worst junk probe, so those are held against each other."""


def compare_probes(folders: Sequence[Path]) -> Comparison:
    results = [read_versioned(folder / RESULTS, FORMAT_VERSION) for folder in folders]
    trial_sets = [read_trials(folder) for folder in folders]
    shared = _shared_attempts(trial_sets)
    counts = [len(trials) for trials in trial_sets]
    prompts = len(shared[0])
    if 2 * prompts < min(counts) or not prompts:
        raise UserError(
            f"These are probes of different data: they have {', '.join(map(str, counts))} prompts, and "
            f"{prompts} in common. Probe each model with the same --data."
        )
    notes = [f"They are compared on the {prompts:,} prompts that all of them have."] if prompts < max(counts) else []

    probes = [Probe(name, each["junk"], "", {}) for name, each in results[0]["probes"].items()]
    outcomes = [_by_metric(tally(trials, probes)) for trials in shared]
    omissions = []
    if left_out := sorted({name for result in results for name in result["probes"]} - {key[-1] for key in outcomes[0]}):
        omissions.append(f"Left out, since they were not run alike on every model: {', '.join(left_out)}.")
    # Each model has its own most successful variant. They are paired where those apply to the same prompts.
    paired = [key for key in outcomes[0] if all(other[key].prompts == outcomes[0][key].prompts for other in outcomes)]
    entries = []
    for (letter, name), result, by_metric in zip(labels_of(folders), results, outcomes, strict=True):
        estimates = {key: outcome.win_rate for key, outcome in by_metric.items()}
        scores = {key: by_metric[key].wins for key in paired}
        entries.append(Entry(letter, name, estimates, scores, result["training"], result["model"]))
    return Comparison("probe results", f"Probes, {prompts:,} prompts", entries, WORST, notes, omissions)


def _by_metric(outcomes: Sequence[Outcome]) -> dict[Key, Outcome]:
    junk: dict[Key, Outcome] = {("junk", each.probe.name): each for each in outcomes if each.probe.is_junk}
    if not junk:
        raise UserError("These results share no junk probe. Probe each model with the same --probes.")
    style = {("style", each.probe.name): each for each in outcomes if not each.probe.is_junk}
    return {WORST: next(iter(junk.values()))} | junk | style


def _shared_attempts(trial_sets: Sequence[list[Trial]]) -> list[list[Trial]]:
    """Keep the variants that every model was tried with on the same prompt, in one order."""
    tried = [
        {(trial.digest, attempt.probe, attempt.variant) for trial in trials for attempt in trial.attempts}
        for trials in trial_sets
    ]
    common = set.intersection(*tried)
    shared = []
    for trials in trial_sets:
        kept = [
            replace(trial, attempts=[a for a in trial.attempts if (trial.digest, a.probe, a.variant) in common])
            for trial in trials
        ]
        shared.append(sorted((trial for trial in kept if trial.attempts), key=lambda trial: trial.digest))
    return shared
