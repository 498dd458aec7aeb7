"""Outputs appear complete or not at all, carry a format version, and never replace finished work unasked."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reward_recipes.errors import UserError

LOCK = ".lock"


def check_folder_is_free(path: Path, overwrite: bool, marker: str) -> None:
    """Refuse a folder in use. Our own outputs hold `marker`, and `--overwrite` replaces no folder without it."""
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Name a folder for the output.")
    if not path.exists() or not any(path.iterdir()):
        return
    if not (path / marker).exists():
        raise UserError(f"{path} holds other files (it has no {marker}). Name a new or empty folder.")
    if not overwrite:
        raise UserError(f"{path} already holds a result. Name another folder, or replace it with --overwrite.")


def check_apart(output: Path, *inputs: Path) -> None:
    """Refuse an `output` whose replacement would delete what it is made from."""
    for path in inputs:
        if path.resolve().is_relative_to(output.resolve()):
            raise UserError(f"Writing {output} would replace {path}, which it is made from. Name another output.")


@contextmanager
def staged_folder(path: Path, overwrite: bool, marker: str) -> Iterator[Path]:
    """Yield a folder to fill, which takes the place of `path` once the block has succeeded."""
    check_folder_is_free(path, overwrite, marker)
    path = path.resolve()
    stage, old = _beside(path, "partial"), _beside(path, "old")
    try:
        stage.mkdir()
        yield stage
        if path.exists():
            path.rename(old)
        stage.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def staged_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once the block has succeeded."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file for the output.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Name another file, or replace it with --overwrite.")
    stage = _beside(path, "partial")
    try:
        yield stage
        stage.replace(path)
    finally:
        stage.unlink(missing_ok=True)


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system releases the lock however the process ends."""
    held = FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # some cluster file systems have no locks
            held.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is writing to {folder}. Wait for it, or name another folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Name another folder.") from None
    try:
        yield
    finally:
        held.release()


def _beside(path: Path, suffix: str) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {path.parent}: {error.strerror}. Name another place for the output.") from None
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write in {path.parent}. Name another place for the output.")
    return path.with_name(f".{path.name}.{os.getpid()}.{suffix}")


def write_lines(path: Path, rows: Iterable[dict[str, Any]], overwrite: bool = True) -> None:
    """Write JSON Lines."""
    with staged_file(path, overwrite) as stage, stage.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False, allow_nan=False)
    with staged_file(path, overwrite=True) as stage:
        stage.write_text(text + "\n", encoding="utf-8")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON file of ours whose format version is `newest` or older."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        version = int(content["format_version"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by reward-recipes. Produce it again.") from None
    if version > newest:
        raise UserError(f"{path} has format version {version}; this release reads up to {newest}. Upgrade it.")
    return content
