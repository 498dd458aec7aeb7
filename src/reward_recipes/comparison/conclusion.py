"""What a comparison's table shows: the best, and whatever is significantly worse, below length, or left out."""

from collections.abc import Sequence
from dataclasses import dataclass

from reward_recipes.comparison.table import Change, Comparison, Group
from reward_recipes.evaluation import formatting
from reward_recipes.probes.tally import RARELY
from reward_recipes.stats.presentation import Conclusion


@dataclass(frozen=True)
class Choice(Conclusion):
    best: str | None  # the name of the entry to use, if one is ahead of all others and nowhere worse


def regressions(comparison: Comparison, new: Group, old: Group, among: int) -> list[Change]:
    """Return the metrics on which `new` is significantly worse than `old`, in the order of the table."""
    changes = [comparison.change_between(new, old, key, among) for key in comparison.ranked_keys]
    return [change for change in changes if change.word == "worse"]


def choose(comparison: Comparison) -> Choice:
    """Hold every entry against the baseline, as the table does, and the leading setting against every other."""
    key = comparison.headline
    leader, *others = comparison.groups
    among = len(comparison.groups)
    margins = {other: comparison.change_between(leader, other, key, among) for other in others}
    behind = [other for other in others if margins[other].word == "better"]
    rivals = [other for other in others if other not in behind]

    first, *later = map(Group.of, comparison.entries)
    pairs = {(entry, first): len(comparison.entries) for entry in later}
    pairs |= {(leader, other): among for other in others}
    pairs |= {(rival, leader): among for rival in rivals[:1]}
    losses = {pair: changes for pair, count in pairs.items() if (changes := regressions(comparison, *pair, count))}
    findings = [_describe_loss(*pair, changes) for pair, changes in losses.items()]
    if rivals and behind:
        findings.append(f"Significantly behind {leader}: {'; '.join(map(str, behind))}.")
    findings += [*_against_length(comparison), *comparison.omissions]
    if not others:
        spread = f"{leader.mean(key):.1%} on average, with a standard deviation of {100 * (leader.std(key) or 0):.1f}"
        sentence = " ".join([f"These differ only in their seed: {spread} points.", *findings])
        return Choice(sentence, "Train another setting with the same seeds, and compare again.", None)

    rival = (rivals or others)[0]
    margin = margins[rival].difference
    values = (
        f"{formatting.in_sentence(key)} is {leader.mean(key):.1%} against {rival.mean(key):.1%}, a difference of "
        f"{formatting.points(margin.value)} points (95% interval {formatting.points_span(margin)})"
    )
    losers = {loser for loser, _ in losses}
    if rivals:
        verb = "may be chance" if margin.excludes_zero else "is within noise"
        if losers & {leader, rival}:
            verb += " on the whole, but not everywhere"
        opening = f"The difference between {leader} and {rival} {verb}: {values}."
    elif leader in losers:
        opening = f"{leader} is ahead of {rival} on the whole, but not everywhere: {values}."
    else:
        opening = f"The best is {leader}. Its closest rival is {rival}: {values}."

    candidates = [group for group in (leader, *rivals[:1]) if group not in losers]
    winner = min(leader.members, key=lambda member: comparison.badness(member.estimates[key].value))
    best = winner.name if candidates and not rivals else None
    return Choice(" ".join([opening, *findings]), _next_step(comparison, candidates, best), best)


def _describe_loss(loser: Group, winner: Group, changes: Sequence[Change]) -> str:
    metrics = [
        f"{formatting.in_sentence(key)} ({formatting.points(change.value)} points)" for key, change, _ in changes
    ]
    return f"{loser} is significantly worse than {winner} on {', '.join(metrics)}."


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
            return f"Even {candidates[0]} can be hacked. Read the examples in its own report."
        return f"Check with `eval` and `compare` that {candidates[0]} is as accurate as the others, and then use it."
    members = [member for group in candidates for member in group.members]
    if any(member.against_length and member.against_length.low <= 0 for member in members):
        return f"Build on {best or candidates[0]}, but optimise only against a model that is shown to beat length."
    if len(candidates) > 1 and comparison.change_between(candidates[0], candidates[1], key, among=2).is_significant:
        return f"Prefer {candidates[0]}, and confirm the difference on more rows or seeds."
    if len(candidates) > 1:
        return "Take either, or compare on more rows and seeds to tell them apart."
    if best is None:
        return f"Prefer {candidates[0]}, which is nowhere significantly worse."
    if members[0].training and not comparison.has_seeds:
        return f"Use {best}. The interval covers the rows alone, so confirm the difference with two more seeds of each."
    return f"Use {best}."
