"""A file, a folder, a hub id, `sample` or data in memory to the files or tables that hold its rows."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from reward_recipes.data.files.hub import fetch_files
from reward_recipes.data.files.memory import Data, MemoryTable, as_table
from reward_recipes.data.files.rows import Row
from reward_recipes.errors import UserError, check_is_utf8, suggestion
from reward_recipes.storage.hub import is_local_name

SAMPLE = Path(__file__).parents[1] / "sample"

_DATA_FILE = re.compile(r".*\.(jsonl|ndjson|json|csv|tsv|parquet|xlsx)(\.gz)?", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|~\$|__|(manifest|state|dataset_infos?|dataset_dict)\.json$|rejects\.jsonl$)")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test"}


@dataclass(frozen=True)
class DataSource:
    name: str
    files: dict[Path, str | None]  # each with the split that its name gives it
    folder: Path | None = None  # that holds the files, unless a single file was named
    unread: Sequence[str] = ()  # data files in the folder, or splits in memory, that are no part of it
    tables: dict[MemoryTable, str | None] = field(default_factory=dict)  # in place of files, for data in memory
    sample: Sequence[Row] = ()  # Rows that stand in for all of it, when options are only being tried.

    @property
    def parts(self) -> dict[Path | MemoryTable, str | None]:
        """Its files or tables, each with its split. `read_rows` and `file_fingerprint` take either."""
        return dict([*self.files.items(), *self.tables.items()])

    @property
    def is_one_table(self) -> bool:
        """Whether it is a single file or table, and not a folder or a `DatasetDict` with splits."""
        return self.folder is None and not any(self.parts.values())

    @property
    def prepared(self) -> Path | None:
        """Its folder, if `prep` wrote that."""
        return self.folder if self.folder and (self.folder / "manifest.json").is_file() else None

    def name_of(self, part: Path | MemoryTable) -> str:
        return part.relative_to(self.folder).as_posix() if self.folder and isinstance(part, Path) else part.name


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def locate(source: Data, kind: str | None = None) -> DataSource:
    """Return the files or tables of `source`. Where it keeps several kinds of data, `kind` says which is wanted."""
    if not isinstance(source, str | os.PathLike):
        return locate_in_memory(source, kind, f"the {type(source).__name__}")
    name = os.fspath(source)
    path = Path(source).expanduser()
    if source == "sample":
        name, path = "the bundled sample (synthetic, model-labelled)", SAMPLE
    elif not path.exists():
        return _on_the_hub(name, kind)
    if not path.is_dir():
        return DataSource(name, {path: None})
    if not (path / "manifest.json").exists() and (path / "pairs" / "manifest.json").exists():
        path /= kind or "pairs"
    names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    check_is_utf8(_data_files(names))
    chosen = _choose(_data_files(names), kind)
    if not chosen:
        raise UserError(f"{name} holds no data files (.jsonl, .json, .csv, .tsv, .parquet, .xlsx). Name one directly.")
    unread = [file for file in _data_files(names) if file not in chosen]
    return DataSource(name, {path / file: split for file, split in chosen.items()}, path, unread)


def locate_in_memory(data: object, kind: str | None, name: str) -> DataSource:
    if not isinstance(data, Mapping):
        return DataSource(name, {}, tables={as_table(data, name): None})
    splits = {str(split): rows for split, rows in data.items()}
    if type(data) is dict and not any(map(_split_in, splits)):
        raise UserError(f"{name} has no split such as `train`. If it holds columns, pass `Dataset.from_dict` of it.")
    chosen = _choose(list(splits), kind)
    tables = {as_table(splits[key], f"{name}'s {key} split"): split for key, split in chosen.items()}
    return DataSource(name, {}, unread=[key for key in splits if key not in chosen], tables=tables)


def _on_the_hub(name: str, kind: str | None) -> DataSource:
    hub_id = parse_hub_id(name)
    if not hub_id:
        parent = Path(name).expanduser().parent
        siblings = map(str, parent.iterdir()) if parent.is_dir() else ()
        raise UserError(f"{name} does not exist. Name a file, a folder or a hub id.{suggestion(name, siblings)}")
    repo_id, revision = hub_id
    folder, names = fetch_files(repo_id, lambda names: list(_choose(_data_files(names), kind)), revision)
    _check_has_every_shard(repo_id, names)
    files = {folder / file: split for file, split in _choose(names, kind).items()}
    return DataSource(f"{repo_id}@{folder.name}", files, folder)


def _check_has_every_shard(repo_id: str, names: list[str]) -> None:
    """A download that was cut short leaves a cache with only some of `train-00000-of-00003` and its like."""
    shards = Counter(match.groups() for name in names if (match := _SHARD.match(name)))
    for (stem, total), count in shards.items():
        if count < int(total):
            raise UserError(
                f"Only {count} of the {int(total)} files {stem}-* of {repo_id} are in the cache. "
                f"Fetch the rest on a connected machine: `hf download {repo_id} --repo-type dataset`."
            )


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
    _check_has_every_shard(repo_id, names)
    return [folder / name for name in names]
