"""The pairs on offer, who is looking at which, and every vote, in SQLite."""

import json
import re
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.clients.cache import cache_key
from reward_recipes.collection.pairs import Pair
from reward_recipes.data.layouts.votes import NEITHER
from reward_recipes.errors import UserError
from reward_recipes.storage.database import Database

FILE, VERSION = "labels.sqlite", 1
HELD_SECONDS = 15 * 60
"""How long a pair that someone has open counts as having their vote."""
TABLES = [
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value NOT NULL)",
    # `place` is null for a pair that is no longer offered.
    "CREATE TABLE pairs (id TEXT PRIMARY KEY, place INTEGER, pair TEXT NOT NULL)",
    "CREATE INDEX places ON pairs (place, id)",
    # `state` is open, skipped or voted. A vote that was undone stays, to be shown again, but does not count.
    "CREATE TABLE marks (pair TEXT, name TEXT, state TEXT NOT NULL, time REAL NOT NULL, vote TEXT,"
    " PRIMARY KEY (pair, name))",
]
# The pair to go back to: one that has an undone vote, or that is still held.
_OPEN = """
    SELECT id FROM marks CROSS JOIN pairs ON marks.pair = id
    WHERE name = :name AND state = 'open' AND (vote IS NOT NULL OR (time > :since AND place IS NOT NULL))
    ORDER BY time DESC LIMIT 1"""
_HELD = "SELECT count(*) FROM marks WHERE pair = :pair AND name != :name AND state = 'open' AND time > :since"
_LAST = "SELECT time, pair FROM marks WHERE name = ? AND state = ? ORDER BY time DESC LIMIT 1"
_RESPONSE_NUMBER = re.compile(r"(?i)(\bresponse\s*#?)([12])\b(?!\.\d)")


@dataclass(frozen=True)
class Vote:
    """In the pair's own order, however it was shown: negative for response 1, positive for response 2."""

    strength: int
    justification: str = ""
    ratings: list[dict[str, int]] = field(default_factory=lambda: [{}, {}])

    def mirrored(self, swap: bool = True) -> "Vote":
        """Return the vote with the responses swapped. Doing so twice gives back what was typed.

        That is how a justification is stored. It may be only half renumbered, so it is exported from the typed words.
        """
        if not swap:
            return self
        words = _RESPONSE_NUMBER.sub(lambda match: f"{match[1]}{3 - int(match[2])}", self.justification)
        return Vote(NEITHER if self.strength == NEITHER else -self.strength, words, self.ratings[::-1])


Voted = list[tuple[Pair, dict[str, Vote]]]


@dataclass(frozen=True)
class Mark:
    """What is stored for one person and one pair."""

    pair: str
    state: str
    vote: Vote | None

    @property
    def revision(self) -> str:
        return cache_key(self.state, self.vote and asdict(self.vote))


class NeverShownError(LookupError):
    """This person has not been shown this pair."""


class OutdatedError(Exception):
    """Another tab, or a request that arrived late, has changed what this tab shows."""


class Tally:
    """Counts for each pair on offer, kept in memory so that a vote is quick however many pairs there are."""

    def __init__(self, sql: sqlite3.Connection) -> None:
        self.offered = [row[0] for row in sql.execute("SELECT id FROM pairs WHERE place >= 0 ORDER BY place")]
        self.places = {pair: place for place, pair in enumerate(self.offered)}
        self.wanted = _setting(sql, "votes")
        self.counts = np.zeros(len(self.offered), int)
        self.voted: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self.offered), bool))  # by name
        self.skipped: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self.offered), bool))
        for mark in sql.execute("SELECT pair, name, state FROM marks WHERE state != 'open'"):
            self.record(*mark)

    def record(self, pair: str, name: str, state: str) -> None:
        if (place := self.places.get(pair)) is not None:
            self.counts[place] += int(state == "voted") - int(self.voted[name][place])
            self.voted[name][place] = state == "voted"
            self.skipped[name][place] = state == "skipped"

    @property
    def votes(self) -> int:
        return int(np.minimum(self.counts, self.wanted).sum())

    def needing(self, name: str) -> np.ndarray:
        return (self.counts < self.wanted) & ~self.voted[name]

    def left(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.needing(name) & ~self.skipped[name])


class Ballots:
    def __init__(self, folder: Path, create: bool = False) -> None:
        if not create and not (folder / FILE).is_file():
            raise UserError(f"{folder} has no pairs to label. Run `reward-recipes collect`, and name its `output_dir`.")
        self.database = Database(folder / FILE, VERSION, TABLES)
        self._tally: tuple[int, Tally] | None = None  # with the `data_version` that it counts

    @contextmanager
    def _tallied(self) -> Iterator[tuple[sqlite3.Connection, Tally]]:
        """Open a transaction. The tally is counted again after a failed one, or if another process has written."""
        try:
            with self.database.transaction() as sql:
                (version,) = sql.execute("PRAGMA data_version").fetchone()
                if not self._tally or self._tally[0] != version:
                    sql.execute("CREATE INDEX IF NOT EXISTS own_marks ON marks (name, state, time)")
                    self._tally = version, Tally(sql)
                yield sql, self._tally[1]
        except BaseException:
            self._tally = None
            raise

    def offer(self, pairs: Sequence[Pair], votes: int, validation_share: float) -> int:
        """Offer these pairs in place of the earlier ones, whose votes stay. Return how many are withdrawn."""
        with self.database.transaction() as sql:
            before = {row["id"] for row in sql.execute("SELECT id FROM pairs WHERE place IS NOT NULL")}
            sql.execute("UPDATE pairs SET place = NULL")
            # A run that skips the filter does not take away the grades of an earlier one.
            grades = {row["id"]: json.loads(row["pair"])["grades"] for row in sql.execute("SELECT id, pair FROM pairs")}
            pairs = [replace(pair, grades=pair.grades or grades.get(pair.id)) for pair in pairs]
            rows = [(pair.id, place, json.dumps(asdict(pair))) for place, pair in enumerate(pairs)]
            sql.executemany("REPLACE INTO pairs VALUES (?, ?, ?)", rows)
            sql.execute("INSERT OR IGNORE INTO settings VALUES ('secret', ?)", (secrets.token_hex(16),))
            settings = {"votes": votes, "validation_share": validation_share}
            sql.executemany("REPLACE INTO settings VALUES (?, ?)", settings.items())
            self._tally = None
        return len(before - {pair.id for pair in pairs})

    def setting(self, name: str) -> Any:
        with self.database.transaction() as sql:
            return _setting(sql, name)

    def is_swapped(self, pair: str, name: str) -> bool:
        """Whether this person sees response 2 on the left: at random, but the same every time."""
        return int(cache_key(self.setting("secret"), pair, name), 16) % 2 == 1

    def tally(self) -> Tally:
        with self._tallied() as (_, tally):
            return tally

    def take(self, name: str, drafted: str = "") -> tuple[Pair, Mark] | None:
        """Return the pair that this person has drafted a vote for or opened last, or else the first that needs them."""
        with self._tallied() as (sql, tally):
            params = {"name": name, "since": time.time() - HELD_SECONDS}
            left = ((tally.offered[place], tally.wanted - tally.counts[place]) for place in tally.left(name))
            free = ((pair,) for pair, room in left if sql.execute(_HELD, params | {"pair": pair}).fetchone()[0] < room)
            offer = sql.execute("SELECT pair FROM marks WHERE pair = ? AND name = ?", (drafted, name)).fetchone()
            offer = offer or sql.execute(_OPEN, params).fetchone() or next(free, None)
            if not offer:
                return None
            (pair,) = offer
            if pair != drafted or _read_mark(sql, pair, name).state != "voted":
                _write_mark(sql, tally, pair, name, "open")
            (stored,) = sql.execute("SELECT pair FROM pairs WHERE id = ?", (pair,)).fetchone()
            return Pair(**json.loads(stored)), _read_mark(sql, pair, name)

    def mark(
        self, pair: str, name: str, state: str, vote: Vote | None = None, seen: dict[str, str] | None = None
    ) -> None:
        """Vote, skip, or with `open` undo. `seen` has the revisions that the person acts on, by pair."""
        with self._tallied() as (sql, tally):
            stored = _read_mark(sql, pair, name)
            is_repeat = stored.state == state and vote in (None, stored.vote)
            if seen and not is_repeat and seen != {each: _read_mark(sql, each, name).revision for each in seen}:
                raise OutdatedError
            keeps_vote = stored.state == "voted" and state == "skipped"
            _write_mark(sql, tally, pair, name, "voted" if keeps_vote else state, vote)

    def last(self, name: str) -> Mark | None:
        """Return this person's latest vote or skip."""
        with self._tallied() as (sql, _):
            latest = [tuple(row) for state in ("voted", "skipped") for row in sql.execute(_LAST, (name, state))]
            return _read_mark(sql, max(latest)[1], name) if latest else None

    def reopen(self, name: str, state: str) -> None:
        """Put this person's `skipped` or `open` pairs back among the rest, held for nobody."""
        with self._tallied() as (sql, tally):
            sql.execute("UPDATE marks SET state = 'open', time = 0 WHERE name = ? AND state = ?", (name, state))
            if state == "skipped":
                tally.skipped[name][:] = False

    def progress(self, name: str = "") -> dict[str, int]:
        with self._tallied() as (_, tally):
            return {
                "votes": tally.votes,
                "wanted": tally.wanted * len(tally.offered),
                "left": len(tally.left(name)),
                "open_to_you": int(tally.needing(name).sum()),
                "yours": int(tally.voted[name].sum()),
                "skipped": int(tally.skipped[name].sum()),
            }

    def undone(self) -> int:
        with self.database.transaction() as sql:
            return sql.execute("SELECT count(*) FROM marks WHERE state = 'open' AND vote IS NOT NULL").fetchone()[0]

    def voted(self) -> Voted:
        """Return every pair that has a vote, whether still offered or not, with each person's vote."""
        by_pair: dict[str, tuple[Pair, dict[str, Vote]]] = {}
        with self.database.transaction() as sql:
            for row in sql.execute(
                "SELECT id, pairs.pair, name, vote FROM pairs JOIN marks ON marks.pair = id WHERE state = 'voted'"
                " ORDER BY place IS NULL, place, id, time"
            ):
                _, votes = by_pair.setdefault(row["id"], (Pair(**json.loads(row["pair"])), {}))
                votes[row["name"]] = Vote(**json.loads(row["vote"]))
        return list(by_pair.values())


def _setting(sql: sqlite3.Connection, name: str) -> Any:
    if not (row := sql.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()):
        raise UserError("`collect` was stopped before it had handed over its pairs. Run it again.")
    return row[0]


def _read_mark(sql: sqlite3.Connection, pair: str, name: str) -> Mark:
    if not (row := sql.execute("SELECT state, vote FROM marks WHERE pair = ? AND name = ?", (pair, name)).fetchone()):
        raise NeverShownError
    return Mark(pair, row["state"], Vote(**json.loads(row["vote"])) if row["vote"] else None)


def _write_mark(
    sql: sqlite3.Connection, tally: Tally, pair: str, name: str, state: str, vote: Vote | None = None
) -> None:
    tally.record(pair, name, state)
    sql.execute(
        "INSERT INTO marks VALUES (?, ?, ?, ?, ?) ON CONFLICT (pair, name) DO UPDATE"
        " SET state = excluded.state, time = excluded.time, vote = coalesce(excluded.vote, vote)",
        (pair, name, state, time.time(), vote and json.dumps(asdict(vote))),
    )
