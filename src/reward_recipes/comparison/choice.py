"""Which model to use. Entries that differ only in their seed are one setting, and the settings are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from reward_recipes.comparison.entries import Choice, Entry, Json, differing
from reward_recipes.evaluation import wording
from reward_recipes.evaluation.rows import Key
from reward_recipes.stats.intervals import Estimate

SEEDS = {"seed", "data_seed"}


@dataclass(frozen=True)
class Group:
    name: str
    members: list[Entry]
    key: Key

    @property
    def values(self) -> list[float]:
        return [member.figures[self.key].value for member in self.members]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.members) > 1 else None

    @property
    def best_member(self) -> Entry:
        return self.members[int(np.argmax(self.values))]

    def averaged(self) -> Entry:
        """Return an entry that earns the members' mean credit on each row."""
        first, figures = self.members[0], [member.figures[self.key] for member in self.members]
        low, high = fmean(each.low for each in figures), fmean(each.high for each in figures)
        scores = {}
        if self.key in first.scores:
            parts = zip(*(member.scores[self.key] for member in self.members), strict=True)
            scores[self.key] = [replace(x[0], row_scores=np.mean([s.row_scores for s in x], axis=0)) for x in parts]
        return replace(first, figures={self.key: Estimate(self.mean, low, high, figures[0].count)}, scores=scores)

    def as_results(self) -> Json:
        names = [member.name for member in self.members]
        return {"name": self.name, "members": names, "mean": self.mean, "deviation": self.deviation}


def groups_of(entries: Sequence[Entry], key: Key) -> list[Group]:
    """Return the settings, best first."""
    members: list[list[Entry]] = []
    for entry in entries:
        same = next((own for own in members if all(_differ_only_in_seed(entry, other) for other in own)), None)
        if same is None:
            members.append([entry])
        else:
            same.append(entry)
    settings = differing([own[0].training for own in members])
    groups = []
    for index, own in enumerate(members):
        name = ", ".join(f"{setting} {values[index]}" for setting, values in settings.items() if setting not in SEEDS)
        if len(members) == len(entries) or not own[0].training or not 0 < len(name) <= 80:
            name = ", ".join(f"{member.letter} ({member.name})" for member in own)
        groups.append(Group(name, own, key))
    return sorted(groups, key=lambda group: -group.mean)


def _differ_only_in_seed(one: Entry, other: Entry) -> bool:
    changed = differing([one.training, other.training]).keys()
    return bool(changed) and changed <= SEEDS and one.scoring_settings == other.scoring_settings


def lead_of(better: Group, worse: Group, groups: Sequence[Group]) -> Estimate:
    """Return the difference of two settings' means. Its interval covers the rows and, if known, the seeds."""
    by_rows = better.averaged().minus(worse.averaged(), better.key)
    freedom = sum(len(group.members) - 1 for group in groups)
    if not freedom:
        return by_rows
    pooled = sum((len(group.members) - 1) * (group.deviation or 0) ** 2 for group in groups) / freedom
    by_seeds = stdtrit(freedom, 0.975) * (pooled * (1 / len(better.members) + 1 / len(worse.members))) ** 0.5
    below, above = np.hypot([by_rows.value - by_rows.low, by_rows.high - by_rows.value], by_seeds).tolist()
    return replace(by_rows, low=max(by_rows.value - below, -1.0), high=min(by_rows.value + above, 1.0))


def choose(entries: Sequence[Entry], key: Key) -> Choice:
    """Name the best setting if its lead over every other is outside noise."""
    groups = groups_of(entries, key)
    best, *others = groups
    has_seeds = len(groups) < len(entries)
    shown = groups if has_seeds else []
    if not others:
        spread = f"{best.mean:.1%} on average, with a standard deviation of {100 * (best.deviation or 0):.1f} points"
        next_step = "Train another setting with the same seeds, and compare again."
        return Choice(f"These differ only in their seed: {spread}.", next_step, None, shown)

    leads = [lead_of(best, other, groups) for other in others]
    rival, lead = min(zip(others, leads, strict=True), key=lambda pair: pair[1].low)
    margin = f"{best.mean:.1%} against {rival.mean:.1%}, a lead of {100 * lead.value:.1f} points"
    margin += f" (95% interval {wording.points_span(lead)})"
    if lead.low > 0:
        winner = best.best_member
        next_step = f"Use {winner.name}."
        if winner.against_length and winner.against_length.low <= 0:
            next_step = f"Build on {winner.name}, but do not optimise against it until it is shown to beat length."
        if winner.training and not has_seeds:
            next_step += " The interval covers the rows alone, so confirm the lead with two more seeds of each."
        return Choice(
            f"The best is {best.name}. Its closest rival is {rival.name}: {margin}.", next_step, winner.name, shown
        )
    behind = [other.name for other, each in zip(others, leads, strict=True) if each.low > 0]
    sentence = f"The difference between {best.name} and {rival.name} is within noise: {margin}."
    sentence += f" Clearly behind: {'; '.join(behind)}." if behind else ""
    return Choice(sentence, "Take either, or compare on more rows and seeds to tell them apart.", None, shown)
