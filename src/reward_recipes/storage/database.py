"""A SQLite file of ours: versioned, shared among threads, and on the disk before a transaction returns."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path

from reward_recipes.errors import UserError


class Database:
    """Uses SQLite's rollback journal, because its write-ahead log does not work on a cluster's shared disks."""

    def __init__(self, path: Path | None, version: int, tables: list[str]) -> None:
        """Open or create the file. Without a path, the database is held in memory."""
        self.path = path
        self.lock = threading.Lock()
        with self._explained():
            self.connection = sqlite3.connect(path or ":memory:", 60, isolation_level=None, check_same_thread=False)
            self.connection.row_factory = sqlite3.Row
            self.connection.execute("PRAGMA synchronous = FULL")
        with self.transaction() as sql:
            (integrity,) = sql.execute("PRAGMA quick_check(1)").fetchone()
            if integrity != "ok":
                raise sqlite3.DatabaseError(" ".join(integrity.split()))
            (stored,) = sql.execute("PRAGMA user_version").fetchone()
            if stored > version:
                raise UserError(f"{path} has format version {stored}; this release reads up to {version}. Upgrade it.")
            if not stored:
                for table in tables:
                    sql.execute(table)
                sql.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.lock, self._explained(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield self.connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError, JSONDecodeError) as error:
            fix = "Check the disk's space and permissions; if the file is damaged, restore it from a copy."
            raise UserError(f"Cannot use {self.path}: {error}. {fix}") from None
