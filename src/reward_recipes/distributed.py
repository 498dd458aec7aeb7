"""What the processes of `accelerate launch` agree on. The first one alone decides what is on disk.

A single process needs none of this, so torch is imported only where there are several.
"""

import os
import secrets
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from reward_recipes.errors import UserError

Result = TypeVar("Result")
SHARED_WITHIN_SECONDS = 30
"""A network file system may take a while to show one node's new file to another."""
SCORING_TIMEOUT = timedelta(hours=24)
"""A rank that has finished waits for the others to load a 70B model or score their share."""
_is_scoring = False
_own_gpus: list[int] = []
_replicas: Any = None  # the group of the ranks that remain after `take_gpus`, or None for all of them


def join_scoring_ranks() -> None:
    """Join the launcher's other processes. They exchange only small Python objects, so gloo serves on GPUs too."""
    global _is_scoring
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _is_scoring = True
        import torch
        from accelerate import PartialState

        PartialState(cpu=not torch.cuda.is_available(), backend="gloo", timeout=SCORING_TIMEOUT)


def take_gpus(needed: int) -> list[int]:
    """Return this rank's GPUs, for a model that needs so many. The launcher has started one rank for each GPU.

    Among scoring ranks, the first of each block of GPUs takes that block, and the others exit. A rank that is training
    has only its own GPU.
    """
    global _replicas
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if _own_gpus or not _is_scoring:
        return _own_gpus or [local_rank]
    needed = max(gather(lambda: needed))
    gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    block = gpus // max(gpus // needed, 1)
    takes_block = local_rank % block == 0 and local_rank + block <= gpus
    if block > 1:
        remaining = [number for number, remains in enumerate(gather(lambda: takes_block)) if remains]
        _replicas = _group().new_group(remaining, timeout=SCORING_TIMEOUT)
        if not takes_block:
            _group().destroy_process_group()
            raise SystemExit(0)
    _own_gpus.extend(range(local_rank, local_rank + block))
    return _own_gpus


def _group() -> Any:
    """Return `torch.distributed` if this process has joined others, and otherwise None."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_initialized() else None


def rank() -> int:
    return _group().get_rank(_replicas) if _group() else 0


def rank_count() -> int:
    return _group().get_world_size(_replicas) if _group() else 1


def barrier() -> None:
    if _group():
        _group().barrier(_replicas)


def leave() -> None:
    """Leave the other ranks, once all have come this far."""
    if _group():
        barrier()  # not a gather: gloo frees its tensors on another thread, which aborts an exiting process
        deepspeed = sys.modules.get("deepspeed.comm")  # if it has joined, it holds groups of its own
        (deepspeed if deepspeed and deepspeed.is_initialized() else _group()).destroy_process_group()


def say(line: str) -> None:
    """Print a line once, and not on every rank."""
    if rank() == 0:
        print(line, flush=True)


def gather(work: Callable[[], Result]) -> list[Result]:
    """Return every rank's result. A UserError on one rank is raised on all, so that none is left waiting."""
    if not _group():
        return [work()]
    outcome: Result | UserError
    try:
        outcome = work()
    except UserError as error:
        outcome = error
    outcomes: list[Any] = [None] * rank_count()
    _group().all_gather_object(outcomes, outcome, _replicas)
    for result in outcomes:
        if isinstance(result, UserError):
            raise result
    return outcomes


def on_any_rank(condition: bool) -> bool:
    return any(gather(lambda: condition))


def on_each_rank(work: Callable[[], Result]) -> Result:
    """Return this rank's own result, which may be too large to send, once the work has succeeded on all."""
    results = []
    gather(lambda: results.append(work()))
    return results[0]


def on_first_rank(work: Callable[[], Result]) -> Result:
    """Do the work on the first rank, and return its result, or raise its UserError, on all."""
    results: list[Any] = gather(lambda: work() if rank() == 0 else None)
    return results[0]


def check_folder_is_shared(folder: Path, setting: str = "`output_dir`") -> None:
    """Refuse ranks that cannot see a file of the first one's: each would write its part of the result elsewhere."""
    if not _group():
        return

    def leave_file() -> str:
        name = f".shared-{secrets.token_hex(8)}"
        (folder / name).touch()
        return name

    def sees_file() -> bool:
        return any(folder.glob(f"{name}*"))  # a listing, since a network file system caches that a name is missing

    name, deadline = on_first_rank(leave_file), time.monotonic() + SHARED_WITHIN_SECONDS
    while not sees_file() and time.monotonic() < deadline:
        time.sleep(0.5)
    apart = [number for number, sees_it in enumerate(gather(sees_file)) if not sees_it]
    for path in folder.glob(".shared-*"):  # with any that a killed run left
        path.unlink(missing_ok=True)
    if apart:
        raise UserError(
            f"Rank {apart[0]} does not see the files that rank 0 writes in {folder}, so nothing saved there would be "
            f"complete. Put {setting} on a file system that all nodes share, under the same path."
        )
