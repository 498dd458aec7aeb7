"""A file, a folder, a hub id, `sample` or data in memory to the files or tables that hold its rows."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

from reward_recipes.chat.messages import drop_nulls
from reward_recipes.data.files.hub import fetch_files, file_names
from reward_recipes.data.files.rows import Row, make_row
from reward_recipes.errors import UserError, check_is_utf8, suggestion
from reward_recipes.storage.hub import is_local_name

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from pandas import DataFrame

SAMPLE = Path(__file__).parents[1] / "sample"

_DATA_FILE = re.compile(r".*\.(jsonl|ndjson|json|csv|tsv|parquet|xlsx)(\.gz)?", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|~\$|__|(manifest|state|dataset_infos?|dataset_dict)\.json$|rejects\.jsonl$)")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test"}

Data: TypeAlias = "str | os.PathLike[str] | Dataset | DatasetDict | DataFrame | list[dict[str, Any]]"
"""One source of rows. Text or a path names a file, a folder or a hub data set."""


@dataclass(frozen=True, eq=False)
class MemoryTable:
    """Rows in memory, which can be read again and again. It stands wherever a file's path does."""

    name: str
    rows: Callable[[], Iterable[Row]]


Parts = dict[Path | MemoryTable, str | None]  # files or tables, each with the split that its name gives it


@dataclass(frozen=True, eq=False)
class DataSource:
    name: str  # for reports
    given: str  # as the user typed it
    parts: Parts
    folder: Path | None = None  # that holds the files, unless a single file was named
    unread: Sequence[str] = ()  # data files in the folder, or splits in memory, that are no part of it

    @property
    def files(self) -> list[Path]:
        return [part for part in self.parts if isinstance(part, Path)]

    @property
    def prepared(self) -> Path | None:
        """Its folder, if `prep` wrote that."""
        return self.folder if self.folder and (self.folder / "manifest.json").is_file() else None


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def locate(source: Data, kind: str | None = None, name_in_memory: str | None = None) -> DataSource:
    """Return the files or tables of `source`. Where it keeps several kinds of data, `kind` says which is wanted."""
    if not isinstance(source, str | os.PathLike):
        return _in_memory(source, kind, name_in_memory or f"the {type(source).__name__}")
    given = os.fspath(source)
    name = given
    path = Path(source).expanduser()
    if source == "sample":
        name = "the bundled sample (synthetic, model-labelled)"
        path = SAMPLE
    if path.is_dir():
        if not (path / "manifest.json").exists() and (path / "pairs" / "manifest.json").exists():
            path /= kind or "pairs"
        files = _data_files(file_names(path))
    elif path.exists():
        return DataSource(name, given, {path: None})
    elif hub_id := parse_hub_id(given):
        path, files = fetch_files(hub_id[0], lambda names: list(_choose(_data_files(names), kind)), hub_id[1])
        name = f"{hub_id[0]}@{path.name}"
    else:
        siblings = map(str, path.parent.glob("*"))
        raise UserError(f"{given} does not exist. Name a file, a folder or a hub id.{suggestion(given, siblings)}")
    if not files:
        raise UserError(f"{name} holds no data files (.jsonl, .json, .csv, .tsv, .parquet, .xlsx). Name one directly.")
    check_is_utf8(files)
    chosen = _choose(files, kind)
    unread = [file for file in files if file not in chosen]
    return DataSource(name, given, {path / file: split for file, split in chosen.items()}, path, unread)


def _in_memory(data: object, kind: str | None, name: str) -> DataSource:
    if not isinstance(data, Mapping):
        return DataSource(name, name, {as_table(data, name): None})
    splits = {str(split): rows for split, rows in data.items()}
    if type(data) is dict and not any(map(_split_in, splits)):
        raise UserError(f"{name} has no split such as `train`. If it holds columns, pass `Dataset.from_dict` of it.")
    chosen = _choose(list(splits), kind)
    tables: Parts = {as_table(splits[key], f"{name}'s {key} split"): split for key, split in chosen.items()}
    return DataSource(name, name, tables, unread=[key for key in splits if key not in chosen])


def parse_hub_id(name: str) -> tuple[str, str | None] | None:
    """Return the id and the revision in `owner/name@revision`, or None if `name` is rather a path."""
    match = _HUB_ID.fullmatch(name)
    return (match[1], match[2]) if match and not (_DATA_FILE.fullmatch(name) or is_local_name(name)) else None


def _data_files(names: list[str]) -> list[str]:
    return [name for name in names if _DATA_FILE.fullmatch(name) and not _NOT_DATA.search(name)]


def _choose(names: list[str], kind: str | None) -> dict[str, str | None]:
    """Return those to read among a folder's data files or a `DatasetDict`'s splits, each with its split here."""
    # HelpSteer and UltraFeedback keep several kinds of data in one repository.
    preferences = [name for name in names if name.startswith("preference/") or "_prefs" in name]
    principles = [name for name in names if name.startswith("principle/")]
    top_level = [name for name in names if "/" not in name]
    of_the_kind = {"ratings": [], "binary": principles}.get(kind or "pairs", preferences)
    names = of_the_kind or top_level or names
    splits = {name: _split_in(name) for name in names}
    if "train" not in splits.values():
        return dict.fromkeys(names)
    held_out = "validation" if "validation" in splits.values() else "test"
    sides: dict[str | None, str] = {"train": "train", held_out: "validation"}
    return {name: sides[split] for name, split in splits.items() if split in sides}


def _split_in(name: str) -> str | None:
    for part in reversed(PurePosixPath(name.lower()).parts):
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None


def hub_files(repo_id: str, patterns: Sequence[str], revision: str | None = None) -> list[Path]:
    """Return the files of a hub data set whose names match any of the glob `patterns`, in the order of their names."""

    def matching(names: list[str]) -> list[str]:
        return sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns))

    exact_names = [pattern for pattern in patterns if not re.search(r"[*?[]", pattern)]
    folder, names = fetch_files(repo_id, matching, revision, exact_names)
    return [folder / name for name in names]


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
