"""The prepared folder: two splits in JSON Lines, a manifest, and a card that tells `datasets` how to open them.

Ties lie in files of their own, which the card does not name, so that other trainers see only decided pairs.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.errors import UserError
from reward_recipes.storage.outputs import read_versioned, write_versioned

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "validation")

_PREPARE = "Run the script of data_prep/ that the recipe names, or `reward-recipes prep SOURCE --out DIR`."
# Messages are declared as JSON, or Arrow would give each of them the keys of all the others.
_FEATURES = {
    **{name: {"list": "json"} for name in ("prompt", "chosen", "rejected", "response", "tools")},
    **{name: {"dtype": "string"} for name in ("id", "subset", "source", "justification", "provenance", "principle")},
}


@dataclass(frozen=True)
class PreparedSplit:
    """The rows of a split, which are read from its file one at a time."""

    folder: Path
    name: str
    rows: int
    sha256: str

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return stream_split(self.folder, self.name) if self.rows else iter(())


def noun_for(kind: str) -> str:
    return "binary labels" if kind == "binary" else kind


def ties_of(split: str) -> str:
    """Return the name of the file, without its ending, that holds a split's ties."""
    return f"{split}_ties"


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest, once the split files have been found to be the ones that it describes."""
    return _verified(Path(folder), SPLITS)


def load_split(folder: Path, split: str) -> list[dict[str, Any]]:
    """Return the rows of `train` or `validation`, exactly as they were written."""
    return list(open_split(folder, split))


def open_split(folder: Path, split: str) -> PreparedSplit:
    if split not in SPLITS:
        raise UserError(f"{folder} has no split `{split}`. Choose train or validation.")
    manifest = _verified(Path(folder), (split,))
    return PreparedSplit(Path(folder), split, manifest["splits"][split], manifest["sha256"][split])


def open_ties(folder: Path, split: str) -> PreparedSplit:
    """Return a split's ties, if it has any. A manifest without the key `ties` is from before they were kept."""
    name = ties_of(split)
    count = _verified(Path(folder), ()).get("ties", {}).get(split, 0)
    if not count:
        return PreparedSplit(Path(folder), name, 0, hashlib.sha256().hexdigest())
    return PreparedSplit(Path(folder), name, count, _verified(Path(folder), (name,))["sha256"][name])


def stream_split(folder: Path, split: str) -> Iterator[dict[str, Any]]:
    with (folder / f"{split}.jsonl").open("rb") as lines:
        yield from map(json.loads, lines)


def _verified(folder: Path, splits: tuple[str, ...]) -> dict[str, Any]:
    if not is_prepared(folder):
        if inside := [str(folder / kind) for kind in ("pairs", "ratings", "binary") if is_prepared(folder / kind)]:
            raise UserError(f"{folder} is the parent of the prepared data. Name {' or '.join(inside)}.")
        raise UserError(f"{folder} {'is not a prepared folder' if folder.exists() else 'does not exist'}. {_PREPARE}")
    manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    if not {"kind", "fingerprint", "splits", "sha256"} <= manifest.keys():
        raise UserError(f"{folder} is not a prepared folder: its {MANIFEST} describes something else. {_PREPARE}")
    for split in splits:
        path = folder / f"{split}.jsonl"
        if not path.is_file() or _sha256(path) != manifest["sha256"].get(split):
            raise UserError(
                f"{path} was edited or removed after it was prepared. Prepare the source again with `--overwrite`, "
                f"or keep your edits with `reward-recipes prep {folder} --out NEW_DIR`."
            )
    return manifest


def _sha256(path: Path) -> str:
    """Hash a file once for as long as it stays untouched: starting a run asks several times."""
    status = path.stat()
    return _sha256_of_version(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _sha256_of_version(path: Path, version: tuple[int, ...]) -> str:
    return file_fingerprint(path)


def describe_folder(folder: Path, columns: list[str], manifest: dict[str, Any]) -> None:
    """Write the card and the manifest for the split files in `folder`. The fingerprint leaves out the ties."""
    hashes = {split: file_fingerprint(folder / f"{split}.jsonl") for split in SPLITS}
    fingerprint = hashlib.sha256("".join(hashes.values()).encode()).hexdigest()
    ties = [name for name in map(ties_of, SPLITS) if (folder / f"{name}.jsonl").exists()]
    hashes |= {name: file_fingerprint(folder / f"{name}.jsonl") for name in ties}
    types = _FEATURES | ({"label": {"dtype": "bool"}} if manifest["kind"] == "binary" else {})
    files = [{"split": name, "path": f"{name}.jsonl"} for name in SPLITS]
    card = {
        # `datasets` caches by the folder's name and this card, and without the hash would serve other rows.
        "configs": [{"config_name": "default", "data_files": files, "description": f"Fingerprint {fingerprint}"}],
        "dataset_info": {"features": [{"name": name, **types.get(name, {"dtype": "float64"})} for name in columns]},
    }
    text = f"Prepared by reward-recipes. {MANIFEST} names the sources, whose licences and credit apply to these rows."
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card, sort_keys=False)}---\n\n{text}\n", encoding="utf-8")
    write_versioned(folder / MANIFEST, FORMAT_VERSION, {"fingerprint": fingerprint, **manifest, "sha256": hashes})
