"""Training runs, compared on the validation rows that all of them have measured already."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reward_recipes.comparison.table import Comparison, Entry, labels_of, numbered
from reward_recipes.errors import UserError
from reward_recipes.evaluation.rows import Key
from reward_recipes.reports import FORMAT_VERSION
from reward_recipes.stats.agreement import log_odds_from_length
from reward_recipes.stats.intervals import Estimate, Keys, Strata, estimate, plain, wilson
from reward_recipes.stats.length import AgainstLength
from reward_recipes.storage.earlier_releases import card_says_not_held_out
from reward_recipes.storage.outputs import read_versioned
from reward_recipes.storage.settings import read_yaml

RUN = "run.json"
OUTCOMES = "validation.json"
ACCURACY: Key = ("accuracy",)
_LOGGED = ("accuracy", "length_longer_wins", "length_shorter_wins", "length_lead_low", "length_lead_high")


class Row(NamedTuple):
    correct: float
    keys: Keys
    lengths: Sequence[int] | None
    groups: Sequence[str] | None  # `source_NAME`, `subset_NAME` and `principle_NAME`
    label: bool | None


class Run:
    """A folder that `train` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_versioned(folder / RUN, FORMAT_VERSION)
        self.outcomes = read_versioned(folder / OUTCOMES, FORMAT_VERSION) if (folder / OUTCOMES).is_file() else {}
        self.logged = self.record.get("validation", {})
        self.logged_length = AgainstLength(*map(self.logged.get, _LOGGED)) if self.logged.keys() >= {*_LOGGED} else None
        recipe = read_yaml(folder / "recipe.yaml") if (folder / "recipe.yaml").is_file() else {}
        names = {key: recipe[key] for key in ("model_name_or_path", "dataset") if key in recipe}
        self.settings = self.record.get("identity", {}) | names  # what shapes the weights, with defaults filled in

    def sets(self, by_text: bool) -> dict[Key, dict[Hashable, Row]]:
        """Return its held-out sets, with each row under a hash that is the same in every run.

        Earlier releases stored no hash of a row's text, so their tokens identify rows.
        """
        records = {ACCURACY: self.outcomes}
        records |= {("validation_sets", name): stored for name, stored in self.outcomes.get("sets", {}).items()}
        sets = {}
        for metric, stored in records.items():
            keys = list(map(tuple, stored.get("keys", ())))
            digests = stored["digests"] if by_text else [row_keys[1:] for row_keys in keys]
            if stored.get("held_out", True) and digests and () not in digests:
                extras = [stored.get(column) or [None] * len(keys) for column in ("lengths", "groups", "labels")]
                sets[metric] = numbered(digests, map(Row, stored["correct"], keys, *extras))
        return sets

    @property
    def validated_on(self) -> tuple[str, int]:
        """The fingerprint of its validation data, and how many of the rows it kept."""
        data = self.record["data"]
        split = data["splits"].get("validation_pairs", data["splits"]["validation"])
        return self.settings.get("the content of validation_pairs") or data["fingerprint"], split["kept"]


def compare_runs(folders: Sequence[Path]) -> Comparison:
    runs, omissions = _usable(list(map(Run, folders)))
    labels = labels_of([run.folder for run in runs])
    by_text = all("digests" in run.outcomes for run in runs)
    sets = [run.sets(by_text) for run in runs]
    pooled = [{digest: row for rows in of_run.values() for digest, row in rows.items()} for of_run in sets]
    shared = [digest for digest in pooled[0] if all(digest in rows for rows in pooled)]

    # A set counts if most of it is shared: a run leaves out rows that are too long for it, or that it is trained on.
    members: dict[Key, set[Hashable]] = defaultdict(set)
    unshared = []
    for (letter, _), of_run in zip(labels, sets, strict=True):
        for key, rows in of_run.items():
            if 2 * len(rows.keys() & shared) >= len(rows):
                members[key] |= rows.keys()
            else:
                unshared.append(f"{letter}'s validation {'split' if key == ACCURACY else f'set {key[1]}'}")
    if not members:
        return _compare_logged(runs, omissions)
    if unshared:
        omissions.append(f"Not compared, since not every run was measured on it: {', '.join(unshared)}.")

    members.setdefault(ACCURACY, set(shared))  # if the runs share none of their own validation rows
    for digest in shared:
        for group in sorted({group for rows in pooled for group in rows[digest].groups or ()}):
            table, _, name = group.partition("_")
            keys = {"source": ("by_source", name), "subset": ("subsets", name)}
            members[keys.get(table, (f"by_{table}", name, "accuracy"))].add(digest)
    metrics = {key: [digest for digest in shared if digest in digests] for key, digests in members.items()}
    # A run of an earlier release may have stored no lengths.
    known = {digest: max((rows[digest] for rows in pooled), key=lambda row: bool(row.lengths)) for digest in shared}

    entries = []
    for (letter, name), run, rows in zip(labels, runs, pooled, strict=True):
        scores = {
            key: plain([rows[digest].correct for digest in digests], [known[digest].keys for digest in digests])
            for key, digests in metrics.items()
        }
        estimates = {key: estimate(strata) for key, strata in scores.items()}
        length = _against_length(scores[ACCURACY], [known[digest] for digest in metrics[ACCURACY]])
        entries.append(Entry(letter, name, estimates, scores, run.settings, {}, length or run.logged_length))
    return Comparison(f"Validation, {len(metrics[ACCURACY]):,} rows", entries, ACCURACY, [], omissions)


def _usable(runs: list[Run]) -> tuple[list[Run], list[str]]:
    """Return the runs whose validation says something, and a sentence on each other."""
    usable = []
    omissions = []
    for run in runs:
        if not run.record.get("finished"):
            omissions.append(f"{run.folder} is left out, since it has not finished.")
        elif not run.outcomes.get("held_out", True) or card_says_not_held_out(run.folder):
            omissions.append(f"{run.folder} is left out, since it was trained on its validation rows.")
        elif "accuracy" not in run.logged:
            raise UserError(f"{run.folder} has no validation accuracy. Run `eval` on each model, and compare those.")
        else:
            usable.append(run)
            for name, stored in run.outcomes.get("sets", {}).items():
                if not stored.get("held_out", True):
                    omissions.append(f"The validation set {name} is left out, since {run.folder} was trained on it.")
    if len(usable) < 2:
        fix = "Resume an unfinished run with `train`, or run `eval` on each model with unseen rows and compare those."
        raise UserError(f"{' '.join(omissions)} That leaves under two runs. {fix}")
    return usable, omissions


def _against_length(model: Strata, rows: Sequence[Row]) -> AgainstLength | None:
    if not all(row.lengths for row in rows):
        return None
    lengths = np.array([row.lengths for row in rows])
    keys = [row.keys for row in rows]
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
    _, count = runs[0].validated_on
    for run, (letter, name) in zip(runs, labels_of([run.folder for run in runs]), strict=True):
        if run.validated_on != runs[0].validated_on:
            raise UserError(
                f"{runs[0].folder} and {run.folder} were validated on different rows, because their data or their "
                "`max_length` differs. Run `eval` on each with one --data and compare those, or train them with a "
                "folder in common under `validation_sets`."
            )
        value = run.logged["accuracy"]
        low, high = wilson(value, count)
        accuracy = Estimate(value, run.logged.get("interval_low", low), run.logged.get("interval_high", high), count)
        entries.append(Entry(letter, name, {ACCURACY: accuracy}, {}, run.settings, {}, run.logged_length))
    notes = ["Not every run stored its result on each row, so the intervals are wider than `eval` would give."]
    return Comparison(f"Validation, {count:,} rows", entries, ACCURACY, notes, omissions)
