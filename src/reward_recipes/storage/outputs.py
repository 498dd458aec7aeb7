"""The one way to write a result: under a lock, complete or not at all, touching only the command's own files."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from reward_recipes.errors import UserError, first_line, warn
from reward_recipes.storage.hashing import json_hash

LOCK, STAGE = ".lock", ".partial"
FILE_MANIFEST = ".written.json"
"""The hash of each file that a command wrote. A name cannot show whether a file is ours, since users edit a README."""
OVERWRITE = "--overwrite (overwrite=True in Python)"
MODEL_CONFIGS = ("config.json", "adapter_config.json")
MODEL_FILES = (
    r"(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|reward_model|trainer_state)\.json|tokenizer\.model"
    r"|(vocab|merges)\.txt|chat_template\.jinja|additional_chat_templates|modeling_reward\.py|README\.md|recipe\.yaml"
    r"|trained_on\.npy|validation\.json"
)
_WEIGHTS = re.compile(r".*\.safetensors|checkpoint-\d+")  # Nobody edits these, and a copy could fill the disk.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FAILED_WRITE = re.compile("PytorchStreamWriter|unexpected pos|while serializing")  # as torch and safetensors say it


@dataclass(frozen=True)
class OutputFolder:
    """What a command writes into its folder.

    Only files that the command wrote, and that have not changed since, are ever replaced or removed. Any other file
    in the way stops the command before its work. If that shows only at the end, the file is moved aside.
    """

    marker: str  # a JSON file, written last, that shows the folder to be this command's
    files: str  # a pattern for the names of its other files and folders

    def owns(self, name: str) -> bool:
        """Whether a result may have a file of this name."""
        return name == self.marker or bool(re.fullmatch(self.files, name))

    def check_inputs(self, folder: Path, inputs: Iterable[Path]) -> None:
        for path in inputs:
            if path.resolve().is_relative_to(folder.resolve()):
                inside = path.resolve().relative_to(folder.resolve()).parts
                if not inside or self.owns(inside[0]):
                    raise _replaces_input(folder, path)

    def check_is_free(self, folder: Path, overwrite: bool) -> None:
        """Refuse a folder that is another program's, or without `overwrite` one that holds a result."""
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. Name a folder for the output.")
        if (folder / self.marker).exists():
            if b'"format_version"' not in (folder / self.marker).read_bytes()[:100]:
                raise UserError(f"{folder / self.marker} is another program's, or is damaged. Name another folder.")
            if not overwrite:
                raise UserError(f"{folder} already holds a result. Name another folder, or pass {OVERWRITE}.")
        # If this command was killed while publishing, the marker is in the manifest already.
        elif visible_names(folder) and self.marker not in (_written(folder) or ()):
            raise UserError(f"{folder} holds other files (it has no {self.marker}). Name a new or empty folder.")

    def check_is_unchanged(self, folder: Path) -> None:
        """Refuse to replace a result of which the user has changed a file, or added one under a name of ours."""
        is_known = _written(folder) is not None  # If there is no telling, `clear` will move the files aside.
        if is_known and (changed := _not_ours(folder, self._present(folder))):
            names = ", ".join(sorted(path.name for path in changed))
            raise UserError(
                f"{folder} holds files that were changed or added by hand, and a new result would replace them: "
                f"{names}. Rename or delete them, or name another folder."
            )

    def record(self, folder: Path) -> None:
        """Enter the present files in the manifest. It is for a result that was written in place, without `staged`."""
        _write_manifest(folder, _hashes(self._present(folder)))

    def clear(self, folder: Path, keep: str | None = None) -> None:
        """Remove the result, apart from the file `keep`."""
        self._remove(folder, [path for path in self._present(folder) if path.name != keep])
        (folder / FILE_MANIFEST).unlink(missing_ok=True)

    @contextmanager
    def claimed(self, folder: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[None]:
        """Check `folder`, and hold its lock."""
        self.check_inputs(folder, inputs)
        self.check_is_free(folder, overwrite)
        with lock(folder):
            self.check_is_free(folder, overwrite)  # another command may have finished meanwhile
            self.check_is_unchanged(folder)
            yield

    @contextmanager
    def staged(self, folder: Path) -> Iterator[Path]:
        """Yield an empty folder, whose files replace the result in the claimed `folder` once the block has succeeded.

        It lies inside `folder`, which may be a mount point or the working directory, and so cannot be renamed.
        """
        stage = folder / STAGE
        remove(stage)
        stage.mkdir()
        try:
            yield stage
            sync(stage)
            new_files = _in_order(stage.iterdir(), self.marker)
            hashes = _hashes(new_files)
        except BaseException:
            shutil.rmtree(stage, ignore_errors=True)
            raise
        self._remove(folder, [path for path in folder.iterdir() if self.owns(path.name) or path.name in hashes])
        _write_manifest(folder, hashes)  # first, so that a rerun after a kill knows the files that had arrived
        for path in new_files:
            path.replace(folder / path.name)
        stage.rmdir()
        _fsync(folder)

    @contextmanager
    def writing(self, folder: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
        """Do `claimed` and `staged` at once."""
        with self.claimed(folder, overwrite, inputs), self.staged(folder) as stage:
            yield stage

    def _present(self, folder: Path) -> list[Path]:
        return [path for path in folder.iterdir() if self.owns(path.name)]

    def _remove(self, folder: Path, paths: list[Path]) -> None:
        """Delete those of `paths` that are ours and unchanged, and move the others aside."""
        move_aside(folder, _not_ours(folder, paths))
        for path in reversed(_in_order(paths, self.marker)):
            remove(path)


def _in_order(paths: Iterable[Path], marker: str) -> list[Path]:
    """Put last the files that make a folder look complete."""
    return sorted(paths, key=lambda path: (path.name == marker, path.name in MODEL_CONFIGS))


def _hashes(paths: list[Path]) -> dict[str, str]:
    with ThreadPoolExecutor(8) as pool:  # a large model has many shards
        return dict(zip([path.name for path in paths], pool.map(_content_hash, paths), strict=True))


def _content_hash(path: Path) -> str:
    if path.is_symlink():
        return json_hash(str(path.readlink()))
    if path.is_dir():
        return json_hash({child.name: _content_hash(child) for child in path.iterdir()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_manifest(folder: Path, hashes: dict[str, str]) -> None:
    write_versioned(folder / FILE_MANIFEST, 1, {"files": list(hashes.items())})


def _written(folder: Path) -> dict[str, str] | None:
    """Return the hashes in the folder's manifest, or None if it has none that can be read."""
    try:
        return dict(json.loads((folder / FILE_MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _not_ours(folder: Path, paths: list[Path]) -> list[Path]:
    """Return those of `paths` that may hold the user's work. Without a manifest, that is everything but weights."""
    written = _written(folder)
    if written is None:
        return [path for path in paths if not _WEIGHTS.fullmatch(path.name)]
    return [folder / name for name, digest in _hashes(paths).items() if written.get(name) != digest]


def move_aside(folder: Path, paths: list[Path]) -> None:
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


def visible_names(folder: Path) -> set[str]:
    """Return what a folder holds, apart from hidden files and what an empty file system comes with."""
    return {path.name for path in folder.glob("[!.]*")} - {"lost+found"}


def check_apart(file: Path, *inputs: Path) -> None:
    for path in inputs:
        if path.resolve() == file.resolve():
            raise _replaces_input(file, path)


def _replaces_input(output: Path, source: Path) -> UserError:
    return UserError(f"Writing {output} would replace {source}, which it is made from. Name another output.")


@contextmanager
def staged_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once the block has succeeded."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file for the output.")
    stage = path.with_name(f".{path.name}{STAGE}")
    with _locked(path.with_name(f".{path.name}{LOCK}"), path):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Name another file, or replace it with {OVERWRITE}.")
        try:
            yield stage
            _fsync(stage)
            stage.replace(path)
            _fsync(path.parent)
        finally:
            stage.unlink(missing_ok=True)


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. One that is made here and stays empty is removed again."""
    is_new = not folder.exists()
    try:
        with _locked(folder / LOCK, folder):
            yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def _locked(file: Path, output: Path) -> Iterator[None]:
    """Hold a lock, which the system releases however the process ends, and explain a full disk meanwhile."""
    held = FileLock(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # some cluster file systems have no locks
            held.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is writing to {output}. Wait for it, or name another output.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {file.parent}: {error.strerror}. Name another place.") from None
    try:
        with explaining_a_full_disk(output):
            yield
    finally:
        file.unlink(missing_ok=True)
        held.release()


@contextmanager
def explaining_a_full_disk(output: Path) -> Iterator[None]:
    """Turn a failed write into a message, and let every other error pass."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        if not (error.errno in _NO_ROOM if isinstance(error, OSError) else _FAILED_WRITE.search(str(error))):
            raise
        raise UserError(
            f"Writing {output} failed: {first_line(error)}. If the disk or its quota ran out, free some and rerun."
        ) from None


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(output: Path) -> None:
    """Put a file, or everything in a folder, on the disk, so that a power cut cannot leave it blank."""
    for path in [*output.rglob("*"), output]:
        _fsync(path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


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


def as_code(text: object) -> str:
    """Return a Markdown code span, so that a user's file name stays text in a card, and in a table's cell."""
    text = " ".join(str(text).replace("|", "¦").split())
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
