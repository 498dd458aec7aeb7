"""A run's `output_dir`: what it was started with, which checkpoints are complete, and its finished model."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from reward_recipes.errors import UserError
from reward_recipes.modeling.source import ADAPTER_CONFIG
from reward_recipes.outputs import LOCK, read_versioned, write_versioned

RUN, COMPLETE, STOP, REFERENCE = "run.json", "whole.json", "STOP", "reference.json"
VERSION = 1
_TRAINING_STATE = ("optimizer", "scheduler", "rng_state", "training_args", "latest", "zero_to_fp32", "trainer_state")


def read_run(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / RUN, VERSION) if (folder / RUN).exists() else None


def write_run(folder: Path, run: dict[str, Any]) -> None:
    write_versioned(folder / RUN, VERSION, run)


def check_may_use(folder: Path, identity: dict[str, Any] | None, overwrite: bool) -> None:
    """Refuse a folder that holds anything but this same run. Without `identity`, only a foreign one."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"`output_dir` {folder} is a file. Name a folder.")
    earlier = read_run(folder)
    if earlier is None and folder.exists() and any(path.name != LOCK for path in folder.iterdir()):
        raise UserError(f"`output_dir` {folder} holds other files (it has no {RUN}). Name a new or empty folder.")
    if earlier is None or identity is None or overwrite:
        return
    if not earlier["finished"] and not _checkpoints(folder):
        return  # it has nothing to lose
    before = earlier["identity"]
    # Keys that only one side knows belong to another release.
    changes = [f"{key} ({before[key]} → {value})" for key, value in identity.items() if before.get(key, value) != value]
    if changes:
        raise UserError(
            f"{folder} holds a run that differs in {', '.join(changes)}. "
            "Undo that to resume, name another `output_dir`, or replace the run with --overwrite."
        )


def clear(folder: Path) -> None:
    """Remove an earlier run, for `--overwrite`."""
    if earlier := read_run(folder):
        write_run(folder, earlier | {"finished": False})  # in case this is interrupted
    for path in [path for path in folder.iterdir() if path.name not in (RUN, LOCK)]:
        _remove(path)


def remove_incomplete_checkpoints(folder: Path) -> list[Path]:
    """Remove them and any STOP file, and return the checkpoints that were removed."""
    incomplete = [path for path in _checkpoints(folder) if not _is_complete(path)]
    for path in [*incomplete, folder / STOP]:
        _remove(path)
    return incomplete


def mark_complete(checkpoint: Path) -> None:
    sizes = {str(path.relative_to(checkpoint)): path.stat().st_size for path in checkpoint.rglob("*") if path.is_file()}
    write_versioned(checkpoint / COMPLETE, VERSION, {"files": sizes})


def complete_checkpoints(folder: Path) -> list[Path]:
    """Return, oldest first, the checkpoints that were marked complete and still have every file at its size."""
    return sorted(filter(_is_complete, _checkpoints(folder)), key=step_of)


def _checkpoints(folder: Path) -> list[Path]:
    """Return our checkpoints, and not the copies that a user keeps beside them."""
    return [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-(\d+|final)", path.name)]


def _is_complete(checkpoint: Path) -> bool:
    if not (checkpoint / COMPLETE).exists():
        return False
    sizes = {checkpoint / name: size for name, size in read_versioned(checkpoint / COMPLETE, VERSION)["files"].items()}
    return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def remove_old_checkpoints(folder: Path, limit: int, best: str | None) -> None:
    checkpoints = complete_checkpoints(folder)
    protected = {checkpoints[-1].name, Path(best).name if best else checkpoints[-1].name}
    for checkpoint in [path for path in checkpoints if path.name not in protected][: max(len(checkpoints) - limit, 0)]:
        _remove(checkpoint)


def publish(saved: Path, folder: Path) -> None:
    """Make the model in `saved` the folder's own. The config goes last: until it is there, nothing loads."""
    skipped = (*_TRAINING_STATE, "global_step", COMPLETE, REFERENCE)
    files = [path for path in saved.iterdir() if not path.name.startswith(skipped)]
    if not any(path.suffix == ".safetensors" for path in files):
        raise UserError(f"{saved} holds no weights. With FSDP, set fsdp_state_dict_type to FULL_STATE_DICT.")
    for path in sorted(files, key=lambda path: path.name in ("config.json", ADAPTER_CONFIG)):
        target = folder / path.name
        _remove(target)
        if path.suffix == ".safetensors":
            with suppress(OSError):  # not every file system has hard links
                os.link(path, target)
        if not target.exists():
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
