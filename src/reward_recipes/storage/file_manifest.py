"""The manifest of an output folder: a hash of each file that a command wrote there.

A name cannot show whether a file is ours, since users edit a README and add files of their own. Its content can.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from reward_recipes.errors import warn
from reward_recipes.storage.hashing import json_hash

FILE, VERSION = ".written.json", 1
# Nobody edits these by hand, and a copy of them could fill the disk.
_WEIGHTS = re.compile(r".*\.safetensors|checkpoint-\d+")

Entry = tuple[str, str]
"""The name of a file or folder, and the hash of its content."""


def entries_for(paths: Sequence[Path]) -> list[Entry]:
    with ThreadPoolExecutor(8) as pool:  # a large model has many shards
        return list(zip([path.name for path in paths], pool.map(_content_hash, paths), strict=True))


def _content_hash(path: Path) -> str:
    if path.is_symlink():
        return json_hash(str(path.readlink()))
    if path.is_dir():
        return json_hash({child.name: _content_hash(child) for child in path.iterdir()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> list[Entry] | None:
    """Return None if the folder has no readable manifest. Releases up to 51d7d28 wrote none."""
    try:
        return [(name, digest) for name, digest in json.loads((folder / FILE).read_bytes())["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def not_ours(folder: Path, paths: Sequence[Path]) -> list[Path]:
    """Return those of `paths` that may hold the user's work. Without a manifest, that is everything but weights."""
    manifest = read_manifest(folder)
    if manifest is None:
        return [path for path in paths if not _WEIGHTS.fullmatch(path.name)]
    return [path for path, entry in zip(paths, entries_for(paths), strict=True) if entry not in manifest]


def move_aside(folder: Path, paths: Sequence[Path]) -> None:
    """Move files to a new hidden folder, where the programs that load `folder` do not look."""
    if not paths:
        return
    candidates = (folder / f".replaced-{number}" for number in count(1))
    aside = next(candidate for candidate in candidates if not candidate.exists())
    aside.mkdir()
    for path in paths:
        path.rename(aside / path.name)
    names = ", ".join(sorted(path.name for path in paths))
    warn(f"Moved to {aside}, in case they hold changes of yours: {names}. Delete that folder if they do not.")
