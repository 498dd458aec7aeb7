"""Data in memory: a `Dataset`, a `DatasetDict`, a `DataFrame` or a list of dicts, read like a file."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from reward_recipes.chat.spellings import drop_nulls
from reward_recipes.data.files.rows import Row, make_row
from reward_recipes.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from pandas import DataFrame

Data: TypeAlias = "str | os.PathLike[str] | Dataset | DatasetDict | DataFrame | list[dict[str, Any]]"
"""One source of rows. Text or a path names a file, a folder or a hub data set."""


@dataclass(frozen=True, eq=False)
class MemoryTable:
    """Rows in memory, which can be read again and again. It stands wherever a file's path does."""

    name: str
    records: Callable[[], Iterable[Any]]

    def __str__(self) -> str:
        return self.name

    def rows(self) -> Iterator[Row]:
        """Yield the rows, numbered from 0 as Python indexes them."""
        for index, record in enumerate(self.records()):
            yield make_row(record, f"{self.name}, row {index}")

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows():
            digest.update(json.dumps(row.original, default=repr).encode())
        return digest.hexdigest()


def as_table(data: Any, name: str) -> MemoryTable:
    if isinstance(data, list | tuple):
        return MemoryTable(name, lambda: data)

    import datasets
    import pandas

    if isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return MemoryTable(name, partial(_dataset_records, data))
    if isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise UserError(f"{name} has two columns of one name. Rename one.")
        return MemoryTable(name, partial(_frame_records, data))
    raise UserError(
        f"{name} cannot be read: its type is {type(data).__name__}. "
        "Pass a path, a Dataset, a DatasetDict, a DataFrame or a list of dicts."
    )


def _dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    import datasets

    features = dataset.features or {}
    if isinstance(dataset, datasets.IterableDataset) or dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)  # Only a transform changes the rows. Any other format is a view of them.
    for record in dataset:
        yield {name: _decoded(value, features.get(name)) for name, value in record.items()}


def _decoded(value: Any, feature: Any) -> Any:
    """Return a class's name in place of its number, and objects without the nulls that Arrow pads them with."""
    import datasets

    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.int2str(value) if value >= 0 else None
    is_padded = not isinstance(getattr(feature, "feature", feature), datasets.Json)
    return drop_nulls(value) if is_padded else value


def _frame_records(frame: Any) -> Iterator[Mapping[str, Any]]:
    import numpy
    import pandas

    def cell(value: Any) -> Any:
        if isinstance(value, numpy.ndarray):  # as Arrow gives a list
            return drop_nulls([cell(item) for item in value])
        if isinstance(value, dict):
            return {key: cell(item) for key, item in value.items()}
        return None if value is pandas.NA or value is pandas.NaT else value

    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    for values in frame.itertuples(index=False, name=None):
        yield {str(name): cell(value) for name, value in zip(frame.columns, values, strict=True)}
