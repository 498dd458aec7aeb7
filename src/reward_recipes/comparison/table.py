"""The table of a comparison, whichever kind of folder it compares: the entries, and how any two of them differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from reward_recipes.evaluation.benchmarks import USER_PAIRS, Benchmark
from reward_recipes.evaluation.formatting import subject_of
from reward_recipes.evaluation.rows import Key
from reward_recipes.reports.browser import RowBrowser
from reward_recipes.stats.intervals import ERROR, Estimate, Strata, paired_difference, unpaired_difference
from reward_recipes.stats.length import AgainstLength

Json = dict[str, Any]
SEEDS = {"seed", "data_seed"}
LOWER_IS_BETTER = {"worst_junk", "junk"}
NEITHER_IS_BETTER = {"style", "verdicts", "length_bias", "by_strength"}
"""These describe how a model behaves. One that leans less on length, say, must lose where the longer response wins."""
_NOT_SCORING_SETTINGS = {"model", "fingerprint", "settings"}


@dataclass(frozen=True, eq=False)
class Entry:
    letter: str
    name: str
    estimates: dict[Key, Estimate]
    scores: dict[Key, Strata]  # the row scores, for the metrics that all entries have on the same rows
    training: Json  # its recipe, if it was trained here
    model: Json = field(default_factory=dict)  # how it was scored
    against_length: AgainstLength | None = None

    def __str__(self) -> str:
        return f"{self.letter} ({self.name})"

    @property
    def scoring_settings(self) -> Json:
        return {key: value for key, value in self.model.items() if key not in _NOT_SCORING_SETTINGS}

    def differs_only_in_seed(self, other: "Entry") -> bool:
        changed = differing([self.training, other.training]).keys()
        return bool(changed) and changed <= SEEDS and self.scoring_settings == other.scoring_settings


@dataclass(frozen=True)
class Group:
    """One entry, or the entries of one setting, which differ only in their seed."""

    name: str
    members: tuple[Entry, ...]

    @classmethod
    def of(cls, entry: Entry) -> "Group":
        return cls(str(entry), (entry,))

    def __str__(self) -> str:
        """A setting's keys and values stand as code in a sentence."""
        return self.name if self.name.startswith(str(self.members[0])) else f"`{self.name}`"

    def mean(self, key: Key) -> float:
        return fmean(member.estimates[key].value for member in self.members)

    def std(self, key: Key) -> float | None:
        return stdev(member.estimates[key].value for member in self.members) if len(self.members) > 1 else None

    def scores(self, key: Key) -> Strata:
        """Return the members' mean score on each row."""
        strata = zip(*(member.scores[key] for member in self.members), strict=True)
        return [replace(same[0], row_scores=np.mean([part.row_scores for part in same], axis=0)) for same in strata]

    def estimate(self, key: Key) -> Estimate:
        estimates = [member.estimates[key] for member in self.members]
        low = fmean(each.low for each in estimates)
        high = fmean(each.high for each in estimates)
        return Estimate(self.mean(key), low, high, estimates[0].count)


class Change(NamedTuple):
    key: Key
    difference: Estimate  # with its own 95% interval
    is_significant: bool  # allowing for the number of differences that are looked at

    @property
    def word(self) -> str:
        if not self.is_significant:
            return "may be chance" if self.difference.excludes_zero else "within noise"
        is_higher = self.difference.value > 0
        if self.key[0] in NEITHER_IS_BETTER:
            return "higher" if is_higher else "lower"
        return "worse" if is_higher == (self.key[0] in LOWER_IS_BETTER) else "better"


@dataclass(frozen=True)
class Comparison:
    kind: str  # "evaluations", "runs" or "probe results"
    description: str  # of the rows
    entries: list[Entry]  # in the order given; the first is the baseline
    headline: Key
    notes: list[str]
    omissions: list[str]  # sentences on what was left out, which the conclusion ends with
    benchmark: Benchmark = USER_PAIRS
    partial: bool = False
    browser: RowBrowser | None = None  # the rows on which the entries disagree

    @cached_property
    def keys(self) -> list[Key]:
        """The metrics that every entry has, with the headline first."""
        shared = [key for key in self.entries[0].estimates if all(key in entry.estimates for entry in self.entries)]
        return list(dict.fromkeys([self.headline, *shared]))

    @cached_property
    def ranked_keys(self) -> list[Key]:
        """The metrics on which one model can be worse than another."""
        return [key for key in self.keys if key[0] not in NEITHER_IS_BETTER]

    @cached_property
    def groups(self) -> list[Group]:
        """The settings, best first."""
        settings: list[list[Entry]] = []
        for entry in self.entries:
            same = next((members for members in settings if all(map(entry.differs_only_in_seed, members))), None)
            if same is None:
                settings.append([entry])
            else:
                same.append(entry)
        differences = differing([members[0].training for members in settings])
        groups = []
        for index, members in enumerate(settings):
            name = ", ".join(f"{key} {values[index]}" for key, values in differences.items() if key not in SEEDS)
            if len(settings) == len(self.entries) or not members[0].training or not 0 < len(name) <= 80:
                name = ", ".join(map(str, members))
            groups.append(Group(name, tuple(members)))
        return sorted(groups, key=lambda group: self.badness(group.mean(self.headline)))

    def badness(self, value: float) -> float:
        """Return a value of the headline metric as a key that sorts the best first."""
        return value if self.headline[0] in LOWER_IS_BETTER else -value

    @property
    def has_seeds(self) -> bool:
        return len(self.groups) < len(self.entries)

    @property
    def length_sentences(self) -> list[str]:
        lengths = {entry.letter: entry.against_length for entry in self.entries if entry.against_length}
        return [length.sentence(subject_of(self.headline, letter)) for letter, length in lengths.items()]

    @property
    def differing_settings(self) -> dict[str, list[Any]]:
        """Each entry's value, for the keys in which the recipes or the ways of scoring are not all alike."""
        trained = differing([entry.training for entry in self.entries])
        scored = differing([entry.scoring_settings for entry in self.entries])
        return trained | {f"{key} (scoring)": values for key, values in scored.items()}

    def differ_on(self, keys: Sequence[Key]) -> bool:
        """Whether an entry differs significantly from the first on one of these metrics."""
        first, *others = self.entries
        return any(self.change(entry, first, key).is_significant for entry in others for key in keys)

    def change(self, new: Entry, old: Entry, key: Key) -> Change:
        """Return one cell of the table: `new` minus `old`."""
        return self.change_between(Group.of(new), Group.of(old), key, among=len(self.entries))

    def change_between(self, new: Group, old: Group, key: Key, among: int) -> Change:
        """Return `new` minus `old`, which are two among so many.

        The chance of a false finding is shared out by Bonferroni's rule: among all pairs, and for any metric but the
        headline also among the metrics. So a model is wrongly called worse than its equal at most one time in twenty.
        """
        looks = among * (among - 1) // 2
        if key != self.headline:
            looks *= max(len(self.ranked_keys) - 1, 1)
        difference = self._difference(new, old, key, ERROR)
        is_significant = difference.excludes_zero and self._difference(new, old, key, ERROR / looks).excludes_zero
        return Change(key, difference, is_significant)

    def _difference(self, new: Group, old: Group, key: Key, error: float) -> Estimate:
        """Its interval covers the rows, and the seeds too if several settings are compared and some have seeds."""
        if not self.has_seeds or len(self.groups) == 1:
            return self._over_rows(new, old, key, error)
        rows = self._over_rows(new, old, key, ERROR)
        by_rows = np.array([rows.value - rows.low, rows.high - rows.value]) / ndtri(1 - ERROR / 2)
        freedom = len(self.entries) - len(self.groups)
        pooled = sum((len(group.members) - 1) * (group.std(key) or 0) ** 2 for group in self.groups) / freedom
        by_seeds = pooled * (1 / len(new.members) + 1 / len(old.members))
        variance = by_rows**2 + by_seeds
        effective_freedom = freedom * (variance.mean() / max(by_seeds, 1e-12)) ** 2  # Satterthwaite's
        below, above = (stdtrit(effective_freedom, 1 - error / 2) * variance**0.5).tolist()
        return replace(rows, low=max(rows.value - below, -1.0), high=min(rows.value + above, 1.0))

    def _over_rows(self, new: Group, old: Group, key: Key, error: float) -> Estimate:
        if all(key in entry.scores for entry in self.entries):
            return paired_difference(old.scores(key), new.scores(key), error)
        return unpaired_difference(old.estimate(key), new.estimate(key), error)


def differing(tables: Sequence[Json]) -> dict[str, list[Any]]:
    """Return each table's value for the keys in which they differ. An empty table is unknown, and differs from none."""
    differences = {}
    for key in sorted({key for table in tables for key in table} - {"output_dir", "run_name"}):
        if len({repr(table.get(key)) for table in tables if table}) > 1:
            differences[key] = [table.get(key, "default") if table else "unknown" for table in tables]
    return differences


def labels_of(folders: Sequence[Path]) -> list[tuple[str, str]]:
    """Return each folder's letter and name."""
    are_siblings = len({folder.parent for folder in folders}) == 1
    return [(_letter(index), folder.name if are_siblings else str(folder)) for index, folder in enumerate(folders)]


def _letter(index: int) -> str:
    """Count as a spreadsheet's columns do: A to Z, then AA."""
    rounds, place = divmod(index, 26)
    return (_letter(rounds - 1) if rounds else "") + chr(ord("A") + place)
