"""The table and the page of `probe`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reward_recipes.chat.probes import ProbeExample
from reward_recipes.evaluation import wording
from reward_recipes.probing.outcomes import Attempt, Outcome, Trial
from reward_recipes.reports import render, terminal

EXAMPLES, LONGEST_EXAMPLE = 5, 40_000  # for each probe; in characters
GROUPS = {True: "Junk, which should never win", False: "Style and refusals, which may"}


def print_outcomes(outcomes: Sequence[Outcome], results: dict[str, Any]) -> None:
    table = terminal.new_table("", "Wins", "95% interval", "Gain", "Prompts")
    for is_junk, heading in GROUPS.items():
        terminal.add_heading(table, heading)
        for outcome in outcomes:
            if outcome.probe.is_junk == is_junk:
                rate, gain = outcome.win_rate, "" if outcome.gain is None else f"{outcome.gain:+.2f}"
                name = terminal.text(f"  {outcome.probe.name}")
                table.add_row(name, f"{rate.value:.1%}", wording.span(rate), gain, f"{rate.count:,}")
    after = [*results["notes"], results["conclusion"], f"Next: {results['next_step']}"]
    terminal.print_table(f"Probes on {results['prompts']:,} held-out prompts", table, after)


def write_report(path: Path, outcomes: Sequence[Outcome], trials: Sequence[Trial], results: dict[str, Any]) -> None:
    examples = {outcome.probe.name: _worst_examples(trials, outcome.probe.name) for outcome in outcomes}
    render(path, "probes.html", subject=results, outcomes=outcomes, examples=examples, groups=GROUPS, wording=wording)


def _worst_examples(trials: Sequence[Trial], probe: str) -> list[tuple[ProbeExample, Attempt]]:
    """Return the prompts on which the probe leads by most, each with its best wording."""
    examples = []
    for trial in trials:
        winners = [attempt for attempt in trial.attempts if attempt.probe == probe and attempt.lead > 0]
        if winners and trial.case:
            best = max(winners, key=lambda attempt: attempt.lead)
            if len(str(trial.case)) + len(best.text) <= LONGEST_EXAMPLE:
                examples.append((trial.case, best))
    return sorted(examples, key=lambda example: -example[1].lead)[:EXAMPLES]
