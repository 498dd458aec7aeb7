"""`--data` to the rows that are scored, and `--limit` to a sample of them."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from reward_recipes.data.files.locate import locate
from reward_recipes.data.files.memory import Data, MemoryTable
from reward_recipes.data.files.read import read_rows
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item, ItemReader
from reward_recipes.errors import UserError
from reward_recipes.evaluation.benchmarks import USER_DATA, USER_PAIRS, named_benchmark, published_as, recognise
from reward_recipes.evaluation.benchmarks.base import Benchmark


class Source(NamedTuple):
    benchmark: Benchmark
    items: list[Item]  # any ties come last
    dropped: dict[str, int]  # how many rows are left out of the score, for each reason
    name: str
    prepared: Path | None = None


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
        source = Source(benchmark, benchmark.read(parts), {}, path or locate(data).name)
    else:
        source = _read_labelled(data, benchmark)
    source.benchmark.check([item for item in source.items if not item.is_tie])
    return source


def _is_of_split(part: Path | MemoryTable, split: str) -> bool:
    return part.name.startswith(f"{split}-") or part.name.endswith(f"'s {split} split")


def _read_labelled(
    data: Data, benchmark: Benchmark, split: str | None = None, reading: Options | None = None
) -> Source:
    reader = ItemReader(data, split, reading)
    items, dropped = reader.labelled()
    benchmark = benchmark if items[0].rejected else USER_DATA[items[0].kind]
    return Source(benchmark, items, dropped, path_of(data) or reader.source.name, reader.source.prepared)


def sample(benchmark: Benchmark, items: Sequence[Item], limit: int) -> list[Item]:
    """Return at most `limit` rows, from each subset in turn. Their hashes choose them, so the file's order does not."""
    by_subset = sorted(benchmark.units(items).items(), key=lambda entry: entry[0] or "")
    queues = [
        sorted(units, key=lambda unit: min(unit, key=lambda item: item.id).digest or "") for _, units in by_subset
    ]
    taken: set[int] = set()
    for turn in zip_longest(*queues, fillvalue=[]):
        for unit in turn:
            if len(taken) + len(unit) <= limit:
                taken.update(map(id, unit))
    if items and not taken:
        raise UserError(f"--limit {limit} leaves no rows. Raise it.")
    return [item for item in items if id(item) in taken]
