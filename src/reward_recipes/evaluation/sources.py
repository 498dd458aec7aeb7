"""`--data` to the rows that are scored, and `--limit` to a sample of them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from reward_recipes.data.files.locate import Data, MemoryTable, locate
from reward_recipes.data.files.read import read_rows
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.prepared import read_manifest
from reward_recipes.data.reading import Item, ItemReader
from reward_recipes.errors import UserError
from reward_recipes.evaluation.benchmarks import USER_DATA, USER_PAIRS, named_benchmark, published_as, recognise
from reward_recipes.evaluation.benchmarks.base import Benchmark


@dataclass
class Source:
    benchmark: Benchmark
    name: str
    items: list[Item]  # those with a winner or a label
    ties: list[Item] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # how many rows are left out of the score, for each reason
    prepared: Path | None = None
    limit: int | None = None  # set if `items` is a sample
    available: int = 0  # how many rows that was drawn from

    def keep_what_a_judge_can_score(self) -> None:
        suited = [item for item in self.items if item.rejected and self.benchmark.suits_a_judge(item)]
        if not suited:
            raise UserError(f"The rows of {self.name} need rewards, and this model judges pairs. Name other data.")
        if len(suited) < len(self.items):
            self.dropped["need rewards, not verdicts"] = len(self.items) - len(suited)
        self.items = suited
        self.ties = []

    def keep_sample(self, limit: int) -> None:
        self.available = len(self.items)
        self.limit = limit if limit < self.available else None
        self.items = sample(self.benchmark, self.items, limit)
        self.ties = sample(self.benchmark, self.ties, limit)
        if not self.items:
            raise UserError(f"--limit {limit} leaves no rows. Raise it.")

    def notes(self) -> list[str]:
        notes = []
        if self.limit:
            notes.append(f"A sample of {len(self.items):,} of {self.available:,} rows, spread over the subsets.")
        if self.prepared:
            notes.append(f"The rows were prepared from {read_manifest(self.prepared).get('source')}.")
        if reasons := [f"{count:,} ({reason})" for reason, count in self.dropped.items()]:
            notes.append(f"Rows left out of the score: {', '.join(reasons)}.")
        return notes


def path_of(data: Data) -> str | None:
    """Return how `--data` would name it, or None for data in memory."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def load_items(data: Data, name: str | None = None, split: str | None = None, reading: Options | None = None) -> Source:
    """Read a benchmark as it is published, and any other data as `prep` would. `name` is that of `--benchmark`."""
    path = path_of(data)
    published = published_as(path) if path else None
    benchmark = named_benchmark(name) if name else published
    if split or reading not in (None, Options()):
        if published or (benchmark and benchmark.subsets):
            raise UserError("A benchmark is read as it is published. Leave out --split and the reading flags.")
        return _read_labelled(data, USER_PAIRS, split, reading)

    located = None if published else locate(data, "pairs")
    parts: list[Path | MemoryTable] = [*published.download()] if published else []
    parts += located.parts if located else []
    benchmark = benchmark or recognise(row for part in parts for row in read_rows(part))
    # A download may hold other splits too, such as RewardBench's `raw`, which are no part of the benchmark.
    parts = [part for part in parts if _is_of_split(part, benchmark.split)] or parts
    first_row = next(read_rows(parts[0]), None)
    has_its_columns = first_row is not None and benchmark.columns <= first_row.values.keys()
    if benchmark is not USER_PAIRS and has_its_columns and not (located and located.prepared):
        source = Source(benchmark, path or locate(data).name, benchmark.read(parts))
    else:
        source = _read_labelled(data, benchmark)
    source.benchmark.check(source.items)
    return source


def _is_of_split(part: Path | MemoryTable, split: str) -> bool:
    return part.name.startswith(f"{split}-") or part.name.endswith(f"'s {split} split")


def _read_labelled(data: Data, pairs_of: Benchmark, split: str | None = None, reading: Options | None = None) -> Source:
    reader = ItemReader(data, split, reading)
    items, dropped = reader.labelled()
    benchmark = pairs_of if items[0].rejected else USER_DATA[items[0].kind]
    decided = [item for item in items if not item.is_tie]
    ties = [item for item in items if item.is_tie]
    return Source(benchmark, path_of(data) or reader.source.name, decided, ties, dropped, reader.source.prepared)


def sample(benchmark: Benchmark, items: Sequence[Item], limit: int) -> list[Item]:
    """Return at most `limit` rows, from each subset in turn. Their hashes choose them, so the file's order does not."""
    units: dict[str, dict[object, list[Item]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        units[item.subset or ""][benchmark.unit_of(item) or item].append(item)
    queues = [
        sorted(units[subset].values(), key=lambda unit: min(unit, key=lambda item: item.id).digest or "")
        for subset in sorted(units)
    ]
    taken: set[Item] = set()
    for turn in zip_longest(*queues, fillvalue=[]):
        for unit in turn:
            if len(taken) + len(unit) <= limit:
                taken.update(unit)
    return [item for item in items if item in taken]
