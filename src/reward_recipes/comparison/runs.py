"""Training runs, compared on the validation rows that all of them have measured already."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reward_recipes.comparison.table import Comparison, Entry, Json, labels_of
from reward_recipes.errors import UserError
from reward_recipes.evaluation.rows import Key
from reward_recipes.stats.agreement import log_odds_from_length
from reward_recipes.stats.clusters import Keys
from reward_recipes.stats.intervals import Estimate, estimate, plain, wilson
from reward_recipes.stats.length import AgainstLength
from reward_recipes.storage.earlier_releases import card_says_not_held_out
from reward_recipes.storage.outputs import read_versioned
from reward_recipes.storage.settings import read_yaml

RUN = "run.json"
OUTCOMES = "validation.json"
NEWEST_VERSION = 1
ACCURACY: Key = ("accuracy",)
MAIN = ""  # the name of a run's own validation split, beside those of its `validation_sets`
_TABLES = {"source": "by_source", "subset": "subsets"}


class Row(NamedTuple):
    correct: float
    keys: Keys
    lengths: Sequence[int] | None
    groups: Sequence[str] | None  # `source_NAME` and `subset_NAME`
    label: bool | None


Rows = dict[Hashable, Row]
"""Validation rows, each under a hash that is the same in every run."""


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Json
    outcomes: Json  # the content of `validation.json`, if it has one

    @classmethod
    def read(cls, folder: Path) -> "Run":
        outcomes = read_versioned(folder / OUTCOMES, NEWEST_VERSION) if (folder / OUTCOMES).is_file() else {}
        return cls(folder, read_versioned(folder / RUN, NEWEST_VERSION), outcomes)

    @property
    def is_held_out(self) -> bool:
        return bool(self.outcomes.get("held_out", True)) and not card_says_not_held_out(self.folder)

    def sets(self, by_text: bool) -> dict[str, Rows]:
        """Return its held-out sets. Earlier releases stored no hash of a row's text, so their tokens identify rows."""
        sets = {}
        for name, stored in ({MAIN: self.outcomes} | self.outcomes.get("sets", {})).items():
            keys = list(map(tuple, stored.get("keys", ())))
            digests = stored["digests"] if by_text else [row_keys[1:] for row_keys in keys]
            if stored.get("held_out", True) and digests and () not in digests:
                extras = [stored.get(column) or [None] * len(keys) for column in ("lengths", "groups", "labels")]
                rows = map(Row, stored["correct"], keys, *extras)
                sets[name] = dict(zip(_numbered(digests), rows, strict=True))
        return sets

    @property
    def settings(self) -> Json:
        """What shapes the weights, with defaults filled in, and the names of the model and the data."""
        recipe = read_yaml(self.folder / "recipe.yaml") if (self.folder / "recipe.yaml").is_file() else {}
        names = {key: recipe[key] for key in ("model_name_or_path", "dataset") if key in recipe}
        return dict(self.record["identity"]) | names

    @property
    def validated_on(self) -> tuple[str, int]:
        """The fingerprint of its validation data, and how many of the rows it kept."""
        data = self.record["data"]
        split = data["splits"].get("validation_pairs", data["splits"]["validation"])
        return self.record["identity"].get("the content of validation_pairs") or data["fingerprint"], split["kept"]

    @property
    def logged_against_length(self) -> AgainstLength | None:
        logged = self.record["validation"]
        names = ("accuracy", "length_longer_wins", "length_shorter_wins", "length_lead_low", "length_lead_high")
        return AgainstLength(*(logged[name] for name in names)) if logged.keys() >= set(names) else None


def compare_runs(folders: Sequence[Path]) -> Comparison:
    runs, omissions = _usable([Run.read(folder) for folder in folders])
    labels = labels_of([run.folder for run in runs])
    by_text = all("digests" in run.outcomes for run in runs)
    sets = [run.sets(by_text) for run in runs]
    pooled = [{digest: row for rows in of_run.values() for digest, row in rows.items()} for of_run in sets]
    shared = set.intersection(*map(set, pooled))

    # A set counts if most of it is shared: a run leaves out rows that are too long for it, or that it is trained on.
    members: dict[str, set[Hashable]] = {}
    unshared = []
    for (letter, _), of_run in zip(labels, sets, strict=True):
        for name, rows in of_run.items():
            if 2 * len(shared & rows.keys()) >= len(rows):
                members[name] = members.get(name, set()) | shared & rows.keys()
            else:
                unshared.append(f"{letter}'s validation set {name}" if name else f"{letter}'s own validation split")
    if not members:
        return _compare_logged(runs, omissions)
    if unshared:
        omissions.append(f"Not compared, since not every run was measured on it: {', '.join(unshared)}.")

    known = {digest: _merged([rows[digest] for rows in pooled]) for digest in pooled[0] if digest in shared}
    metrics = _rows_of_metrics(known, members)
    entries = []
    for (letter, name), run, rows in zip(labels, runs, pooled, strict=True):
        scores = {
            key: plain([rows[digest].correct for digest in digests], [known[digest].keys for digest in digests])
            for key, digests in metrics.items()
        }
        headline_rows = [known[digest]._replace(correct=rows[digest].correct) for digest in metrics[ACCURACY]]
        length = _against_length(headline_rows) or run.logged_against_length
        estimates = {key: estimate(strata) for key, strata in scores.items()}
        entries.append(Entry(letter, name, estimates, scores, run.settings, against_length=length))
    return Comparison("runs", f"Validation, {len(metrics[ACCURACY]):,} rows", entries, ACCURACY, [], omissions)


def _usable(runs: list[Run]) -> tuple[list[Run], list[str]]:
    """Return the runs whose validation says something, and a sentence on each other."""
    usable = []
    omissions = []
    for run in runs:
        if not run.record.get("finished"):
            omissions.append(f"{run.folder} is left out, since it has not finished.")
        elif not run.is_held_out:
            omissions.append(f"{run.folder} is left out, since it was trained on its validation rows.")
        elif "accuracy" not in run.record.get("validation", {}):
            raise UserError(f"{run.folder} has no validation accuracy. Run `eval` on each model, and compare those.")
        else:
            usable.append(run)
            seen = [name for name, stored in run.outcomes.get("sets", {}).items() if not stored.get("held_out", True)]
            omissions += [
                f"The validation set {name} is left out, since {run.folder} was trained on it." for name in seen
            ]
    if len(usable) < 2:
        fix = "Resume an unfinished run with `train`, or run `eval` on each model with unseen rows and compare those."
        raise UserError(f"{' '.join(omissions)} That leaves under two runs. {fix}")
    return usable, omissions


def _numbered(digests: Sequence[Hashable]) -> list[Hashable]:
    """Tell apart the copies of a row."""
    copies = Counter[Hashable]()
    numbered: list[Hashable] = []
    for digest in digests:
        copies[digest] += 1
        numbered.append((digest, copies[digest]))
    return numbered


def _merged(versions: Sequence[Row]) -> Row:
    """Return all that the runs know of one row: one may have stored no lengths, or have it under another source."""
    fullest = max(versions, key=lambda row: bool(row.lengths))
    return fullest._replace(groups=sorted({group for row in versions for group in row.groups or ()}))


def _rows_of_metrics(rows: Rows, sets: dict[str, set[Hashable]]) -> dict[Key, list[Hashable]]:
    """The headline rests on the runs' own validation rows, or on all shared rows if they share none of those."""
    metrics: dict[Key, list[Hashable]] = {ACCURACY: list(rows)}
    for name, members in sets.items():
        metrics[ACCURACY if name == MAIN else ("validation_sets", name)] = [each for each in rows if each in members]
    for digest, row in rows.items():
        for group in row.groups or ():
            table, _, name = group.partition("_")
            if table in _TABLES:
                metrics.setdefault((_TABLES[table], name), []).append(digest)
            elif table == "principle":
                metrics.setdefault(("by_principle", name, "accuracy"), []).append(digest)
    return metrics


def _against_length(rows: Sequence[Row]) -> AgainstLength | None:
    if not all(row.lengths for row in rows):
        return None
    lengths = np.array([row.lengths for row in rows])
    keys = [row.keys for row in rows]
    model = plain([row.correct for row in rows], keys)
    if rows[0].label is None:
        longer_wins = (np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2
        return AgainstLength.of(model, plain(longer_wins, keys), plain(1 - longer_wins, keys))
    labels = np.array([row.label for row in rows])
    longer_wins = (lengths[:, 0] > np.median(lengths)) == labels
    fitted = plain((log_odds_from_length(lengths[:, 0].tolist(), labels.tolist()) > 0) == labels, keys)
    length = AgainstLength.of(model, plain(longer_wins, keys), plain(~longer_wins, keys), fitted)
    return replace(length, third_rule="fitted")


def _compare_logged(runs: Sequence[Run], omissions: list[str]) -> Comparison:
    """Compare runs that share no stored rows by their logged accuracy, provided that their data is the same."""
    entries = []
    for run, (letter, name) in zip(runs, labels_of([run.folder for run in runs]), strict=True):
        if run.validated_on != runs[0].validated_on:
            raise UserError(
                f"{runs[0].folder} and {run.folder} were validated on different rows, because their data or their "
                "`max_length` differs. Run `eval` on each with one --data and compare those, or train them with a "
                "folder in common under `validation_sets`."
            )
        logged = run.record["validation"]
        count = run.validated_on[1]
        low, high = wilson(logged["accuracy"], count)
        accuracy = Estimate(
            logged["accuracy"], logged.get("interval_low", low), logged.get("interval_high", high), count
        )
        entries.append(Entry(letter, name, {ACCURACY: accuracy}, {}, run.settings, {}, run.logged_against_length))
    notes = ["Not every run stored its result on each row, so the intervals are wider than `eval` would give."]
    return Comparison("runs", f"Validation, {count:,} rows", entries, ACCURACY, notes, omissions)
