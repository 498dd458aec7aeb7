"""A run's checkpoints on disk: which are complete, which are damaged, and which must stay."""

import hashlib
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from reward_recipes.errors import UserError
from reward_recipes.storage.earlier_releases import has_changed_by_sample
from reward_recipes.storage.outputs import read_versioned, remove, write_versioned

COMPLETE, VERSION = "whole.json", 1
THREADS = 8
NAME = r"checkpoint-(\d+|final)"
OPTIMIZER_STATE = ("optimizer", "scheduler", "rng_state", "global_step", "latest", "zero_to_")
"""How the names begin of the files that only resuming needs."""
FINAL = "checkpoint-final"
"""It marks the end of training, and holds the logs. It has weights only if no other has those to publish."""


def all_checkpoints(folder: Path) -> list[Path]:
    """Return ours, oldest first, and not the copies that a user keeps beside them."""
    return sorted((path for path in folder.glob("checkpoint-*") if re.fullmatch(NAME, path.name)), key=step_of)


def complete_checkpoints(folder: Path) -> list[Path]:
    return [path for path in all_checkpoints(folder) if read_record(path)]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-").replace("final", "-1"))


def is_resumable(checkpoint: Path) -> bool:
    return read_record(checkpoint).get("resumable", True)  # the first release saved no other kind


def mark_complete(checkpoint: Path, resumable: bool, best_step: int | None, notes: dict[str, Any]) -> None:
    """List its files, which must be synced already. `best_step` is the best so far, which resuming from it needs."""
    names = [str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if path.is_file()]
    record = {
        "files": {name: (checkpoint / name).stat().st_size for name in names},
        # `torch.save` writes an archive with checksums of its own, so optimiser state need not be read back.
        "archives": [name for name in names if zipfile.is_zipfile(checkpoint / name)],
        "resumable": resumable,
        "best_step": best_step,
        "notes": notes,
    }
    write_versioned(checkpoint / COMPLETE, VERSION, record)


def record_hashes(checkpoint: Path) -> None:
    """Add the hashes of a complete checkpoint's other files. That reads the weights once more."""
    record = read_record(checkpoint)
    names = [name for name in record["files"] if name not in record["archives"]]
    with ThreadPoolExecutor(THREADS) as pool:
        hashes = pool.map(_hash, [checkpoint / name for name in names])
    write_versioned(checkpoint / COMPLETE, VERSION, record | {"xxh3": dict(zip(names, hashes, strict=True))})


def damage(checkpoint: Path, weights_only: bool = False) -> str | None:
    """Return what has happened to a checkpoint since it was marked complete, or None if nothing has."""
    record = read_record(checkpoint)
    if not record:
        return f"its {COMPLETE} cannot be read" if checkpoint.exists() else "it is missing"
    names = [name for name in record["files"] if not (weights_only and name.startswith(OPTIMIZER_STATE))]
    for name in names:
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if (checkpoint / name).stat().st_size != record["files"][name]:
            return f"{name} has changed"
    with ThreadPoolExecutor(THREADS) as pool:
        changes = pool.map(partial(_has_changed, checkpoint, record), names)
    return next((f"{name} has changed" for name, changed in zip(names, changes, strict=True) if changed), None)


def _has_changed(checkpoint: Path, record: dict[str, Any], name: str) -> bool:
    path = checkpoint / name
    if name in record.get("xxh3", {}):
        return _hash(path) != record["xxh3"][name]
    if name in record.get("archives", ()):
        with suppress(zipfile.BadZipFile, EOFError, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
        return True
    return has_changed_by_sample(path, record.get("hashes", {}).get(name))


def find_resume_point(folder: Path) -> Path | None:
    """Return the newest sound checkpoint with optimiser state, and clear the way for the steps after it."""
    for path in all_checkpoints(folder):
        if not (path / COMPLETE).exists():
            remove(path)
            print(f"Removed {path}, which was incomplete.")
    for path in reversed(all_checkpoints(folder)):
        if cause := damage(path):
            free_names = (path.with_name(f"{path.name}.damaged{number}") for number in count(1))
            aside = next(name for name in free_names if not name.exists())
            path.rename(aside)
            print(f"{path} is damaged: {cause}. It is kept as {aside}, and the run goes on from an earlier step.")
        elif is_resumable(path):
            return path
        else:
            remove_checkpoint(path)
            print(f"Removed {path}: it has no optimiser state, so its steps are taken again.")
    return None


def remove_old_checkpoints(folder: Path, limit: int, best_step: int | None) -> None:
    """Keep `limit`, and in any case the newest, the best, the one to resume from, and the best as of that one."""
    checkpoints = complete_checkpoints(folder)
    needed = {best_step, *map(step_of, checkpoints[-1:])}
    for path in list(filter(is_resumable, checkpoints))[-1:]:
        needed |= {step_of(path), read_record(path).get("best_step")}
    spare = [path for path in checkpoints if step_of(path) not in needed]
    for path in spare[: max(len(checkpoints) - limit, 0)]:
        remove_checkpoint(path)


def remove_optimizer_state(folder: Path, keep_newest: bool) -> None:
    resumable = list(filter(is_resumable, complete_checkpoints(folder)))
    for checkpoint in resumable[:-1] if keep_newest else resumable:
        record = read_record(checkpoint)
        files = {name: size for name, size in record["files"].items() if not name.startswith(OPTIMIZER_STATE)}
        write_versioned(checkpoint / COMPLETE, VERSION, record | {"files": files, "resumable": False})
        for path in [path for path in checkpoint.iterdir() if path.name.startswith(OPTIMIZER_STATE)]:
            remove(path)


def remove_checkpoint(checkpoint: Path) -> None:
    # The record goes first, so that a kill leaves an incomplete checkpoint rather than a damaged one.
    (checkpoint / COMPLETE).unlink(missing_ok=True)
    remove(checkpoint)


def read_record(checkpoint: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_versioned(checkpoint / COMPLETE, VERSION)
    return {}


def _hash(path: Path) -> str:
    status = path.stat()
    return _hash_once(path, status.st_ino, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _hash_once(path: Path, inode: int, changed_at: int) -> str:
    """The end of a run checks weights that it has only just hashed, and every GPU would wait for that."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
