"""Data in memory: a `Dataset`, a `DatasetDict`, a `DataFrame` or a list of dicts, read like a file."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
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
    rows: Callable[[], Iterable[Row]]


def as_table(data: Any, name: str) -> MemoryTable:
    def rows() -> Iterator[Row]:
        records = data if isinstance(data, list | tuple) else _records(data, name)
        for index, record in enumerate(records):  # from 0, as Python indexes them
            yield make_row(record, f"{name}, row {index}")

    return MemoryTable(name, rows)


def _records(data: Any, name: str) -> Iterator[dict[str, Any]]:
    import datasets
    import numpy
    import pandas

    def from_arrow(value: Any, feature: Any) -> Any:
        """Return a class's name in place of its number, and objects without the nulls that Arrow pads them with."""
        if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
            return feature.int2str(value) if value >= 0 else None
        is_padded = not isinstance(getattr(feature, "feature", feature), datasets.Json)
        return drop_nulls(value) if is_padded else value

    def from_pandas(value: Any) -> Any:
        if isinstance(value, numpy.ndarray):  # as Arrow gives a list
            return drop_nulls([from_pandas(item) for item in value])
        if isinstance(value, dict):
            return {key: from_pandas(item) for key, item in value.items()}
        return None if value is pandas.NA or value is pandas.NaT else value

    if isinstance(data, datasets.Dataset | datasets.IterableDataset):
        features = data.features or {}
        if isinstance(data, datasets.IterableDataset) or data.format["type"] != "custom":
            data = data.with_format(None)  # Only a transform changes the rows. Any other format is a view of them.
        for record in data:
            yield {column: from_arrow(value, features.get(column)) for column, value in record.items()}
    elif isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise UserError(f"{name} has two columns of one name. Rename one.")
        if named_levels := [level for level in data.index.names if level is not None and level not in data.columns]:
            data = data.reset_index(named_levels)
        for values in data.itertuples(index=False, name=None):
            yield dict(zip(data.columns, map(from_pandas, values), strict=True))
    else:
        fix = "Pass a path, a Dataset, a DatasetDict, a DataFrame or a list of dicts."
        raise UserError(f"{name} cannot be read: its type is {type(data).__name__}. {fix}")
