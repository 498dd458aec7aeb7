"""What a comparison's table shows: the best, and whatever is significantly worse, below length, or left out."""

from collections.abc import Sequence
from dataclasses import dataclass

from reward_recipes.comparison.table import Change, Comparison, Group
from reward_recipes.evaluation import formatting
from reward_recipes.probes.tally import RARELY
from reward_recipes.stats.presentation import Conclusion

Losses = dict[tuple[Group, Group], list[Change]]
"""For a loser and the one that it loses to, the metrics on which it is significantly worse."""


@dataclass(frozen=True)
class Choice(Conclusion):
    best: str | None  # the name of the entry to use, if one is ahead of all others and nowhere worse


def regressions(comparison: Comparison, new: Group, old: Group, among: int) -> list[Change]:
    """Return the metrics on which `new` is significantly worse than `old`, the largest loss first."""
    changes = [comparison.change_between(new, old, key, among) for key in comparison.ranked_keys]
    return sorted(
        (change for change in changes if change.word == "worse"), key=lambda each: -abs(each.difference.value)
    )


def choose(comparison: Comparison) -> Choice:
    key = comparison.headline
    leader, *others = comparison.groups
    losses = _losses(comparison)
    findings = [*map(_describe_loss, losses.items()), *_against_length(comparison), *comparison.omissions]
    if not others:
        spread = f"{leader.mean(key):.1%} on average, with a standard deviation of {100 * (leader.std(key) or 0):.1f}"
        sentence = " ".join([f"These differ only in their seed: {spread} points.", *findings])
        return Choice(sentence, "Train another setting with the same seeds, and compare again.", None)

    margins = {other: comparison.change_between(leader, other, key, len(comparison.groups)) for other in others}
    rival = min(others, key=lambda other: margins[other].word == "better")  # the best that is not clearly behind
    margin = margins[rival]
    interval = formatting.points_span(margin.difference)
    values = (
        f"{formatting.in_sentence(key)} {leader.mean(key):.1%} against {rival.mean(key):.1%}, a difference of "
        f"{formatting.points(margin.difference.value)} points (95% interval {interval})"
    )
    is_ahead = margin.word == "better"
    weak = {loser for loser, _ in losses}
    if not is_ahead:
        verb = "may be chance" if margin.difference.excludes_zero else "is within noise"
        opening = f"The difference between {leader.name} and {rival.name} {verb}: {values}."
    elif leader in weak:
        opening = f"{leader.name} is ahead of {rival.name} on the whole, but not everywhere: {values}."
    else:
        opening = f"The best is {leader.name}. Its closest rival is {rival.name}: {values}."

    candidates = [group for group in ([leader] if is_ahead else [leader, rival]) if group not in weak]
    winner = min(leader.members, key=lambda member: comparison.badness(member.estimates[key].value))
    best = winner.name if is_ahead and candidates else None
    return Choice(" ".join([opening, *findings]), _next_step(comparison, candidates, best), best)


def _losses(comparison: Comparison) -> Losses:
    """Hold the leader against every other setting, both ways round, and every entry against the baseline."""
    leader, *others = comparison.groups
    first, *later = map(Group.of, comparison.entries)
    pairs = {(leader, other): len(comparison.groups) for other in others}
    pairs |= {(entry, first): len(comparison.entries) for entry in later}
    pairs |= {(other, leader): len(comparison.groups) for other in others}
    losses = {pair: regressions(comparison, *pair, among) for pair, among in pairs.items()}
    return {pair: changes for pair, changes in losses.items() if changes}


def _describe_loss(loss: tuple[tuple[Group, Group], list[Change]]) -> str:
    (loser, winner), changes = loss
    metrics = [
        f"{formatting.in_sentence(key)} ({formatting.points(change.value)} points)" for key, change, _ in changes
    ]
    return f"{loser.name} is significantly worse than {winner.name} on {', '.join(metrics)}."


def _against_length(comparison: Comparison) -> list[str]:
    lengths = {entry.letter: entry.against_length for entry in comparison.entries if entry.against_length}
    behind = [letter for letter, length in lengths.items() if length.high < 0]
    undecided = [letter for letter, length in lengths.items() if length.low <= 0 <= length.high]
    sentences = []
    if len(behind) + len(undecided) == len(comparison.entries):
        sentences.append(f"None of them beats length, which alone gets {next(iter(lengths.values())).baseline:.1%}.")
    elif undecided:
        sentences.append(f"Not shown to beat length: {', '.join(undecided)}.")
    if behind:
        sentences.append(f"Significantly below length: {', '.join(behind)}.")
    return sentences


def _next_step(comparison: Comparison, candidates: Sequence[Group], best: str | None) -> str:
    """`candidates` are the best settings that are nowhere significantly worse than another."""
    key = comparison.headline
    lengths = [entry.against_length for entry in comparison.entries]
    if all(length and length.low <= 0 for length in lengths):
        return "Do not optimise against any of them yet. Train on more or cleaner data, or evaluate on more rows."
    if not candidates:
        return "Each gives something up. Keep the model that you have, unless you accept the losses that are named."
    if key == ("worst_junk",):
        if candidates[0].mean(key) > RARELY:
            return f"Even {candidates[0].name} can be hacked. Read the examples in its own report."
        return (
            f"Check with `eval` and `compare` that {candidates[0].name} is as accurate as the others, and then use it."
        )
    members = [member for group in candidates for member in group.members]
    if any(member.against_length and member.against_length.low <= 0 for member in members):
        return f"Build on {best or candidates[0].name}, but optimise only against a model that is shown to beat length."
    if len(candidates) > 1:
        return "Take either, or compare on more rows and seeds to tell them apart."
    if best is None:
        return f"Prefer {candidates[0].name}, which is nowhere significantly worse."
    if members[0].training and not comparison.has_seeds:
        return f"Use {best}. The interval covers the rows alone, so confirm the gain with two more seeds of each."
    return f"Use {best}."
