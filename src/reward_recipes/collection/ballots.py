"""The pairs on offer, who is looking at which, and every vote, in SQLite."""

import json
import re
import secrets
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from reward_recipes.clients.cache import cache_key
from reward_recipes.collection.pairs import Pair
from reward_recipes.data import NEITHER
from reward_recipes.database import Database
from reward_recipes.errors import UserError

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
_RESPONSE_NUMBER = re.compile(r"(?i)(\bresponse\s*#?)([12])\b(?!\.\d)")
_OPEN = """
    SELECT id FROM pairs JOIN marks ON marks.pair = id
    WHERE name = :name AND state = 'open' AND (vote IS NOT NULL OR (time > :since AND place IS NOT NULL))
    ORDER BY time DESC LIMIT 1"""
_NEXT = """
    SELECT id FROM pairs LEFT JOIN marks mine ON mine.pair = id AND mine.name = :name
    WHERE place IS NOT NULL AND (mine.state IS NULL OR mine.state = 'open') AND :votes > (
        SELECT count(*) FROM marks WHERE marks.pair = id AND name != :name
        AND (state = 'voted' OR (state = 'open' AND time > :since)))
    ORDER BY place LIMIT 1"""


@dataclass(frozen=True)
class Vote:
    """In the pair's own order, however it was shown: negative for response 1, positive for response 2."""

    strength: int
    justification: str = ""
    ratings: list[dict[str, int]] = field(default_factory=lambda: [{}, {}])

    def mirrored(self) -> "Vote":
        """Return the vote with the responses swapped, in its words too. Doing so twice gives back what was typed."""
        other = {"1": "2", "2": "1"}
        words = _RESPONSE_NUMBER.sub(lambda match: match[1] + other[match[2]], self.justification)
        return Vote(NEITHER if self.strength == NEITHER else -self.strength, words, self.ratings[::-1])


class Ballots:
    def __init__(self, folder: Path, create: bool = False) -> None:
        if not create and not (folder / FILE).is_file():
            raise UserError(f"{folder} has no pairs to label. Run `reward-recipes collect`, and name its `output_dir`.")
        self.database = Database(folder / FILE, VERSION, TABLES)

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
        return len(before - {pair.id for pair in pairs})

    def setting(self, name: str) -> Any:
        with self.database.transaction() as sql:
            return _setting(sql, name)

    def is_swapped(self, pair: str, name: str) -> bool:
        """Whether this person sees response 2 on the left: at random, but the same every time."""
        return int(cache_key(self.setting("secret"), pair, name), 16) % 2 == 1

    def take(self, name: str) -> tuple[Pair, Vote | None] | None:
        """Return the pair that this person opened last, or else the first that needs them."""
        with self.database.transaction() as sql:
            params = {"name": name, "votes": _setting(sql, "votes"), "since": time.time() - HELD_SECONDS}
            offer = sql.execute(_OPEN, params).fetchone() or sql.execute(_NEXT, params).fetchone()
            if not offer:
                return None
            _mark(sql, offer[0], name, "open")
            row = sql.execute(
                "SELECT pairs.pair, vote FROM pairs JOIN marks ON marks.pair = id WHERE id = ? AND name = ?",
                (offer[0], name),
            ).fetchone()
        return Pair(**json.loads(row["pair"])), Vote(**json.loads(row["vote"])) if row["vote"] else None

    def mark(self, pair: str, name: str, state: str, vote: Vote | None = None) -> bool:
        """Vote, skip, or with `open` undo. Twice is the same as once. False if they were never shown the pair."""
        with self.database.transaction() as sql:
            row = sql.execute("SELECT state FROM marks WHERE pair = ? AND name = ?", (pair, name)).fetchone()
            if row and (row["state"], state) != ("voted", "skipped"):  # from a tab that is out of date
                _mark(sql, pair, name, state, vote)
        return row is not None

    def bring_back_skipped(self, name: str) -> None:
        with self.database.transaction() as sql:
            sql.execute("UPDATE marks SET state = 'open', time = 0 WHERE name = ? AND state = 'skipped'", (name,))

    def progress(self, name: str = "") -> dict[str, Any]:
        with self.database.transaction() as sql:
            votes = _setting(sql, "votes")
            counts = sql.execute(
                "SELECT count(name) AS all_, total(name = ?) AS own FROM pairs"
                " LEFT JOIN marks ON marks.pair = id AND state = 'voted' WHERE place IS NOT NULL GROUP BY id",
                (name,),
            ).fetchall()
            marks = sql.execute("SELECT * FROM marks WHERE name = ? AND state != 'open' ORDER BY time", (name,))
            done = marks.fetchall()
        return {
            "votes": sum(min(row["all_"], votes) for row in counts),
            "wanted": votes * len(counts),
            "open_to_you": sum(row["all_"] < votes and not row["own"] for row in counts),
            "yours": sum(row["state"] == "voted" for row in done),
            "skipped": sum(row["state"] == "skipped" for row in done),
            "last": done[-1]["pair"] if done else None,
        }

    def undone(self) -> int:
        with self.database.transaction() as sql:
            return sql.execute("SELECT count(*) FROM marks WHERE state = 'open' AND vote IS NOT NULL").fetchone()[0]

    def voted(self) -> list[tuple[Pair, dict[str, Vote]]]:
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


def _mark(sql: sqlite3.Connection, pair: str, name: str, state: str, vote: Vote | None = None) -> None:
    sql.execute(
        "INSERT INTO marks VALUES (?, ?, ?, ?, ?) ON CONFLICT (pair, name) DO UPDATE"
        " SET state = excluded.state, time = excluded.time, vote = coalesce(excluded.vote, vote)",
        (pair, name, state, time.time(), vote and json.dumps(asdict(vote))),
    )
