"""The machine that a run has, or that a plan supposes."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from reward_recipes.errors import UserError

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    ranks: int
    ranks_per_host: int
    gpu_memory: float | None  # Bytes on each GPU. None when training runs on the CPU.
    host_memory: float | None  # Bytes on each host. None when a plan was not told.
    bf16: bool = True

    def __str__(self) -> str:
        if self.gpu_memory is None:
            return f"{self.ranks} CPU process{'es' if self.ranks > 1 else ''}"
        return f"{self.ranks} × {self.gpu_memory / GIB:.0f} GiB GPU{'s' if self.ranks > 1 else ''}"


def this_hardware(use_cpu: bool = False) -> Hardware:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    ranks_per_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not torch.cuda.is_available():
        return Hardware(ranks, ranks_per_host, None, host_memory(), bf16=False)
    card = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    return Hardware(ranks, ranks_per_host, card.total_memory, host_memory(), bf16=card.major >= 8)


def supposed_hardware(gpus: int | None, gpu_memory: float | None, host: float | None, gpus_per_host: int) -> Hardware:
    """Return the hardware of these sizes, in GiB. The rest is this machine's, except a rented host's memory."""
    here = this_hardware()
    card = gpu_memory * GIB if gpu_memory else here.gpu_memory
    if gpus and card is None:
        raise UserError("There is no GPU here to measure. Add --gpu-memory, such as --gpu-memory 80.")
    ranks = gpus or max(torch.cuda.device_count(), 1)
    memory = host * GIB if host else None if gpus or gpu_memory else here.host_memory
    return Hardware(ranks, min(ranks, gpus_per_host), card, memory, bf16=bool(gpu_memory) or here.bf16)


def host_memory() -> int:
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def use_all_cores() -> None:
    """Undo the single thread that `accelerate launch` gives a process, unless the user asked for it."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return
    with suppress(psutil.Error, AttributeError):
        process = psutil.Process()
        if "OMP_NUM_THREADS" not in process.parent().environ():
            cores = min(len(process.cpu_affinity()), psutil.cpu_count(logical=False) or 1)
            threads = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
            os.environ["OMP_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)
