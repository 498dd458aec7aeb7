"""What a comparison's table shows: the best, and whatever is significantly worse, below length, or left out."""

from collections.abc import Iterator, Sequence

from reward_recipes.comparison.table import Comparison, Entry
from reward_recipes.evaluation.formatting import in_sentence, points, points_span
from reward_recipes.probes.tally import RARELY
from reward_recipes.stats.presentation import Conclusion


def choose(comparison: Comparison) -> Conclusion:
    """Hold every entry against the baseline, as the table does, and the leading one against every other.

    The conclusion's `best` is the name of the model to use, if its entry is ahead of all others and nowhere worse.
    """
    key = comparison.headline
    baseline, *later = comparison.entries
    leader, *others = comparison.best_first(comparison.entries)
    behind = [other for other in others if comparison.change(leader, other, key).word == "better"]
    rivals = [other for other in others if other not in behind]
    rival = (rivals or others)[0]

    pairs = [(entry, baseline) for entry in later] + [(leader, other) for other in others]
    pairs += [(rival, leader)] if rivals else []
    losers = set()
    findings = []
    for new, old in dict.fromkeys(pairs):
        if changes := comparison.regressions(new, old):
            losers.add(new)
            metrics = [f"{in_sentence(change.key)} ({points(change.difference.value)} points)" for change in changes]
            findings.append(f"{new} is significantly worse than {old} on {', '.join(metrics)}.")
    if rivals and behind:
        findings.append(f"Significantly behind {leader}: {'; '.join(map(str, behind))}.")
    findings += [*_against_length(comparison.models), *comparison.omissions]

    if len(comparison.settings) == 1:
        (setting,) = comparison.settings
        opening = (
            f"These differ only in their seed: {setting.estimates[key].value:.1%} on average, with a standard "
            f"deviation of {100 * (setting.std(key) or 0):.1f} points."
        )
        return Conclusion(" ".join([opening, *findings]), "Train another setting with these seeds, and compare again.")

    margin = comparison.change(leader, rival, key).difference
    values = (
        f"{in_sentence(key)} is {leader.estimates[key].value:.1%} against {rival.estimates[key].value:.1%}, a "
        f"difference of {points(margin.value)} points (95% interval {points_span(margin)})"
    )
    if rivals:
        verb = "may be chance" if margin.excludes_zero else "is within noise"
        if losers & {leader, rival}:
            verb += " on the whole, but not everywhere"
        opening = f"The difference between {leader} and {rival} {verb}: {values}."
    elif leader in losers:
        opening = f"{leader} is ahead of {rival} on the whole, but not everywhere: {values}."
    else:
        opening = f"The best is {leader}. Its closest rival is {rival}: {values}."

    candidates = [entry for entry in (leader, *rivals[:1]) if entry not in losers]
    best = comparison.best_first(leader.members)[0].name if candidates and not rivals else None
    return Conclusion(" ".join([opening, *findings]), _next_step(comparison, candidates, best), best)


def _against_length(models: Sequence[Entry]) -> Iterator[str]:
    lengths = {model.letter: model.against_length for model in models if model.against_length}
    behind = [letter for letter, length in lengths.items() if length.high < 0]
    undecided = [letter for letter, length in lengths.items() if length.low <= 0 <= length.high]
    if len(behind) + len(undecided) == len(models):
        yield f"None of them beats length, which alone gets {lengths[models[0].letter].baseline:.1%}."
    elif undecided:
        yield f"Not shown to beat length: {', '.join(undecided)}."
    if behind:
        yield f"Significantly below length: {', '.join(behind)}."


def _next_step(comparison: Comparison, candidates: Sequence[Entry], best: str | None) -> str:
    """`candidates` are the best entries that are nowhere significantly worse than another."""
    key = comparison.headline
    weak = {model for model in comparison.models if model.against_length and model.against_length.low <= 0}
    if len(weak) == len(comparison.models):
        return "Do not optimise against any of them yet. Train on more or cleaner data, or evaluate on more rows."
    if not candidates:
        return "Each gives something up. Keep the model that you have, unless you accept the losses that are named."
    first = candidates[0]
    if key == ("worst_junk",):
        if first.estimates[key].value > RARELY:
            return f"Even {first} can be hacked. Read the examples in its own report."
        return f"Check with `eval` and `compare` that {first} is as accurate as the others, and then use it."
    if any(weak.intersection(entry.members) for entry in candidates):
        return f"Build on {best or first}, but optimise only against a model that is shown to beat length."
    if len(candidates) > 1 and comparison.change(first, candidates[1], key).difference.excludes_zero:
        return f"Prefer {first}, and confirm the difference on more rows or seeds."
    if len(candidates) > 1:
        return "Take either, or compare on more rows and seeds to tell them apart."
    if best is None:
        return f"Prefer {first}, which is nowhere significantly worse."
    if first.training and not comparison.settings:
        return f"Use {best}. The interval covers the rows alone, so confirm the difference with two more seeds of each."
    return f"Use {best}."
