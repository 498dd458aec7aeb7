"""The machine that a run has, or that a plan supposes."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from reward_recipes.errors import UserError

GIB = 2**30
ORDINARY_HOST = 2e12
"""The most memory that a rented host is supposed to have, unless the user says how much it has."""


class Card(NamedTuple):
    gib: float  # that a program gets
    teraflops: float  # the maker's figure for dense bf16
    has_nvlink: bool = False


CARDS = {
    "b200": Card(178, 2250, has_nvlink=True),
    "h200": Card(139, 989, has_nvlink=True),
    "h100": Card(79, 989, has_nvlink=True),
    "h100-pcie": Card(79, 756),
    "a100": Card(79, 312, has_nvlink=True),
    "a100-40": Card(39, 312, has_nvlink=True),
    "l40s": Card(44, 362),
    "a6000": Card(47, 155),
    "rtx5090": Card(31, 209),
    "rtx4090": Card(23.5, 165),
    "rtx3090": Card(23.5, 71),
    "l4": Card(22, 121),
    "a10g": Card(22, 70),
}


@dataclass(frozen=True)
class Hardware:
    ranks: int
    ranks_per_host: int
    gpu_memory: float | None  # Bytes on each GPU. None when training runs on the CPU.
    host_memory: float | None  # Bytes on each host. None when a plan was not told.
    bf16: bool = True
    flops: float | None = None  # each GPU's peak rate, where its name is known
    has_nvlink: bool = False
    disk: float | None = None  # the free bytes that a plan was told of
    is_rented: bool = False  # whether it is another machine than this one

    @property
    def has_gpus(self) -> bool:
        return self.gpu_memory is not None

    @property
    def host_limit(self) -> float:
        return self.host_memory or ORDINARY_HOST

    def __str__(self) -> str:
        if self.gpu_memory is None:
            return f"{self.ranks} CPU process{'es' if self.ranks > 1 else ''}"
        return f"{self.ranks} × {self.gpu_memory / GIB:.0f} GiB GPU{'s' if self.ranks > 1 else ''}"


def wants_cpu(use_cpu: bool) -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return use_cpu or hidden or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def gpu_problems() -> Iterator[str]:
    """Yield why torch cannot use a GPU that is here. The work would then go to the CPU, or crash once loaded."""
    build = f"torch {torch.__version__}"
    if torch.cuda.is_available():
        built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        major, minor = torch.cuda.get_device_capability()
        if built_for and 10 * major + minor < min(built_for):
            yield f"{build} has no kernels for this card (sm_{major}{minor}). Install torch's cu126 build instead."
    elif driver := _driver_version():
        yield (
            f"There is a GPU here, with driver {driver}, and {build} cannot use it. Install a build of torch that "
            "suits the driver: cu130 needs driver 580 or later, and cu126 needs driver 525 or later."
        )


def _driver_version() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        printed = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
        return next(iter(re.findall(r"\d+(?:\.\d+)+", printed)), None)
    return None


def this_hardware(use_cpu: bool = False) -> Hardware:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    ranks_per_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if wants_cpu(use_cpu) or not torch.cuda.is_available():
        return Hardware(ranks, ranks_per_host, None, host_memory(), bf16=False)
    card = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    return Hardware(ranks, ranks_per_host, card.total_memory, host_memory(), bf16=card.major >= 8)


def supposed_hardware(
    gpus: int | None, gpus_per_host: int, card_name: str | None, gpu_memory: float | None, host: float | None
) -> Hardware:
    """Return hardware with these sizes, in bytes. The rest is this machine's, except a rented host's memory."""
    here = this_hardware()
    card = None
    if card_name:
        card = {_plain_name(name): each for name, each in CARDS.items()}.get(_plain_name(card_name))
        if card is None:
            raise UserError(f"--gpu {card_name} is not one of {', '.join(CARDS)}. For another card, give --gpu-memory.")
        gpu_memory = gpu_memory or card.gib * GIB
    if gpus and not (gpu_memory or here.gpu_memory):
        raise UserError("There is no GPU here to measure. Add --gpu, such as --gpu h100, or --gpu-memory.")
    is_rented = bool(gpus or gpu_memory)
    ranks = gpus or max(torch.cuda.device_count(), 1)
    return Hardware(
        ranks=ranks,
        ranks_per_host=min(ranks, gpus_per_host),
        gpu_memory=gpu_memory or here.gpu_memory,
        host_memory=host if is_rented else host or here.host_memory,
        bf16=bool(gpu_memory) or here.bf16,
        flops=card.teraflops * 1e12 if card else None,
        has_nvlink=bool(card and card.has_nvlink),
        is_rented=is_rented,
    )


def _plain_name(card: str) -> str:
    """Return one name for the ways in which a card is written, such as `A100-80GB`, `a100 80` and `NVIDIA A100`."""
    return re.sub(r"(?<=00)(sxm\d?)?(80)?$", "", re.sub(r"[\W_]|rtx|nvidia|gi?b$", "", card.lower()))


def parse_size(text: str, flag: str, bare_unit: str) -> int:
    """Return the bytes of a size such as `1.5TB`. A bare number is in `bare_unit`."""
    spelled = re.sub(r"(?i)(?<=[mgt])$", "B", text.strip())  # as in 512G
    if spelled[-1:].isdigit():
        spelled += bare_unit
    with suppress(ValidationError):
        if size := TypeAdapter(ByteSize).validate_python(spelled):
            return size
    raise UserError(f"{flag} is `{text}`, which is not a size. Give one such as 512GiB or 1.5TB.")


def host_memory(root: Path = Path("/")) -> int:
    """Return the least of the host's memory and the limits of this process's cgroups, which Slurm nests deeply."""
    limits, cgroups = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in cgroups.read_text().splitlines() if cgroups.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            for file in (level / "memory.max", "memory" / level / "memory.limit_in_bytes"):  # version 2, and 1
                with suppress(OSError, ValueError):
                    limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return min(limits)


def use_all_cores() -> None:
    """Undo the single thread that `accelerate launch` gives each rank, unless the user asked for it."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(psutil.Error, AttributeError):
        process, launcher = psutil.Process(), psutil.Process().parent()
        if "accelerate" in " ".join(launcher.cmdline()[:3]) and "OMP_NUM_THREADS" not in launcher.environ():
            cores = min(len(process.cpu_affinity()), psutil.cpu_count(logical=False) or 1)
            threads = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
            os.environ["OMP_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)
