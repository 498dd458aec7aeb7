"""The table of a comparison: its entries, how any two of them differ, and the conclusion that follows."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import stdev
from typing import Any, NamedTuple, TypeVar

import numpy as np

from reward_recipes.evaluation.benchmarks import USER_PAIRS, Benchmark
from reward_recipes.evaluation.formatting import in_sentence, points, points_span, subject_of
from reward_recipes.evaluation.rows import Key
from reward_recipes.probes.tally import RARELY
from reward_recipes.reports import Json
from reward_recipes.stats.intervals import (
    ERROR,
    Estimate,
    Strata,
    paired_difference,
    t_quantile,
    unpaired_difference,
    z_for,
)
from reward_recipes.stats.length import AgainstLength
from reward_recipes.stats.presentation import Conclusion

AnyRow = TypeVar("AnyRow")
SEEDS = {"seed", "data_seed"}
LOWER_IS_BETTER = {"worst_junk", "junk"}
NEITHER_IS_BETTER = {"style", "verdicts", "length_bias", "by_strength"}
"""These describe how a model behaves. One that leans less on length, say, must lose where the longer response wins."""


@dataclass(frozen=True, eq=False)
class Entry:
    """One model, or the mean of the models of one setting, which differ only in their seed."""

    letter: str
    name: str
    estimates: dict[Key, Estimate]
    scores: dict[Key, Strata]  # the row scores, for the metrics that all entries have on the same rows
    training: Json  # its recipe, if it was trained here
    model: Json = field(default_factory=dict)  # how it was scored
    against_length: AgainstLength | None = None
    seeds: Sequence["Entry"] = ()  # the models of a setting

    @classmethod
    def mean_of(cls, seeds: Sequence["Entry"], name: str, keys: Iterable[Key]) -> "Entry":
        estimates = {}
        scores = {}
        for key in keys:
            each = [seed.estimates[key] for seed in seeds]
            value, low, high = np.mean([(one.value, one.low, one.high) for one in each], axis=0).tolist()
            estimates[key] = Estimate(value, low, high, each[0].count)
            scores[key] = [
                replace(same[0], row_scores=np.mean([part.row_scores for part in same], axis=0))
                for same in zip(*(seed.scores.get(key, ()) for seed in seeds), strict=False)
            ]
        return cls("+".join(seed.letter for seed in seeds), name, estimates, scores, seeds[0].training, seeds=seeds)

    def __str__(self) -> str:
        return f"{self.letter} ({self.name})"

    @property
    def members(self) -> Sequence["Entry"]:
        return self.seeds or [self]

    @property
    def scoring_settings(self) -> Json:
        return {key: value for key, value in self.model.items() if key not in ("model", "fingerprint", "settings")}

    def differs_only_in_seed(self, other: "Entry") -> bool:
        changed = differing([self.training, other.training]).keys()
        return bool(changed) and changed <= SEEDS and self.scoring_settings == other.scoring_settings

    def std(self, key: Key) -> float | None:
        return stdev(seed.estimates[key].value for seed in self.seeds) if len(self.seeds) > 1 else None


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


class Comparison:
    def __init__(
        self,
        description: str,
        models: list[Entry],
        headline: Key,
        notes: Sequence[str] = (),
        omissions: Sequence[str] = (),
        benchmark: Benchmark = USER_PAIRS,
        partial: bool = False,
    ) -> None:
        self.description = description  # of the rows
        self.models = models  # one for each folder, in the order given
        self.headline = headline
        self.notes = notes
        self.omissions = omissions  # sentences on what was left out, which the conclusion ends with
        self.benchmark = benchmark
        self.partial = partial

        shared = [key for key in models[0].estimates if all(key in model.estimates for model in models)]
        self.keys = list(dict.fromkeys([headline, *shared]))
        self.ranked_keys = [key for key in self.keys if key[0] not in NEITHER_IS_BETTER]
        self.settings = self._settings()  # empty unless some models differ only in their seed
        self.entries = self.settings if len(self.settings) > 1 else models  # the table's lines, baseline first

    def _settings(self) -> list[Entry]:
        groups: list[list[Entry]] = []
        for model in self.models:
            if same := next((seeds for seeds in groups if all(map(model.differs_only_in_seed, seeds))), None):
                same.append(model)
            else:
                groups.append([model])
        if len(groups) == len(self.models):
            return []
        differences = differing([seeds[0].training for seeds in groups])
        settings = []
        for index, seeds in enumerate(groups):
            name = ", ".join(f"{key} {values[index]}" for key, values in differences.items() if key not in SEEDS)
            if not seeds[0].training or not 0 < len(name) <= 80:
                name = ", ".join(seed.name for seed in seeds)
            settings.append(Entry.mean_of(seeds, name, self.keys))
        return settings

    def best_first(self, entries: Iterable[Entry]) -> list[Entry]:
        higher_is_better = self.headline[0] not in LOWER_IS_BETTER
        return sorted(entries, key=lambda entry: entry.estimates[self.headline].value, reverse=higher_is_better)

    @property
    def length_sentences(self) -> list[str]:
        lengths = {model.letter: model.against_length for model in self.models if model.against_length}
        return [length.sentence(subject_of(self.headline, letter)) for letter, length in lengths.items()]

    @cached_property
    def differing_settings(self) -> dict[str, list[Any]]:
        """Each model's value, for the keys in which the recipes or the ways of scoring are not all alike."""
        trained = differing([model.training for model in self.models])
        scored = differing([model.scoring_settings for model in self.models])
        return trained | {f"{key} (scoring)": values for key, values in scored.items()}

    def differ_on(self, keys: Sequence[Key]) -> bool:
        """Whether an entry differs significantly from the first on one of these metrics."""
        first, *others = self.entries
        return any(self.change(entry, first, key).is_significant for entry in others for key in keys)

    def regressions(self, new: Entry, old: Entry) -> list[Change]:
        """Return the metrics on which `new` is significantly worse than `old`, in the order of the table."""
        changes = [self.change(new, old, key) for key in self.ranked_keys]
        return [change for change in changes if change.word == "worse"]

    def change(self, new: Entry, old: Entry, key: Key) -> Change:
        """Return one cell of the table: `new` minus `old`.

        The chance of a false finding is shared out by Bonferroni's rule: among all pairs, and for any metric but the
        headline also among the metrics. So a model is wrongly called worse than its equal at most one time in twenty.
        """
        looks = len(self.entries) * (len(self.entries) - 1) // 2
        if key != self.headline:
            looks *= max(len(self.ranked_keys) - 1, 1)
        difference = self._difference(new, old, key, ERROR)
        is_significant = difference.excludes_zero and self._difference(new, old, key, ERROR / looks).excludes_zero
        return Change(key, difference, is_significant)

    def _difference(self, new: Entry, old: Entry, key: Key, error: float) -> Estimate:
        """Its interval covers the rows, and the seeds too if the entries are settings."""
        has_seeds = self.entries is self.settings
        error_of_rows = ERROR if has_seeds else error
        if all(key in model.scores for model in self.models):
            rows = paired_difference(old.scores[key], new.scores[key], error_of_rows)
        else:
            rows = unpaired_difference(old.estimates[key], new.estimates[key], error_of_rows)
        if not has_seeds:
            return rows
        by_rows = np.array([rows.value - rows.low, rows.high - rows.value]) / z_for(ERROR)
        freedom = len(self.models) - len(self.settings)
        pooled = sum((len(setting.seeds) - 1) * (setting.std(key) or 0) ** 2 for setting in self.settings) / freedom
        by_seeds = pooled * (1 / len(new.members) + 1 / len(old.members))
        variance = by_rows**2 + by_seeds
        effective_freedom = freedom * (variance.mean() / max(by_seeds, 1e-12)) ** 2  # Satterthwaite's
        below, above = (t_quantile(effective_freedom, 1 - error / 2) * variance**0.5).tolist()
        return replace(rows, low=max(rows.value - below, -1.0), high=min(rows.value + above, 1.0))


def differing(tables: Sequence[Json]) -> dict[str, list[Any]]:
    """Return each table's value for the keys in which they differ. An empty table is unknown, and differs from none."""
    differences = {}
    for key in sorted({key for table in tables for key in table} - {"output_dir", "run_name"}):
        if len({repr(table.get(key)) for table in tables if table}) > 1:
            differences[key] = [table.get(key, "default") if table else "unknown" for table in tables]
    return differences


def numbered(identities: Iterable[Hashable], rows: Iterable[AnyRow]) -> dict[Hashable, AnyRow]:
    """Return the rows by their identities. Copies of a row are numbered, so that each is paired with one other."""
    copies = Counter[Hashable]()
    keyed: dict[Hashable, AnyRow] = {}
    for identity, row in zip(identities, rows, strict=True):
        copies[identity] += 1
        keyed[identity, copies[identity]] = row
    return keyed


def labels_of(folders: Sequence[Path]) -> list[tuple[str, str]]:
    """Return each folder's letter and name. After Z come A2, B2 and so on."""
    are_siblings = len({folder.parent for folder in folders}) == 1
    labels = []
    for index, folder in enumerate(folders):
        rounds, place = divmod(index, 26)
        letter = chr(ord("A") + place) + (str(rounds + 1) if rounds else "")
        labels.append((letter, folder.name if are_siblings else str(folder)))
    return labels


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
