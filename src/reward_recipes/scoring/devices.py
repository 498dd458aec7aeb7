"""Where a model goes for scoring: on one device if it fits, and spread over as many GPUs as it needs if it does not."""

import math
import os
from typing import Any

import torch

from reward_recipes import distributed
from reward_recipes.errors import UserError, warn
from reward_recipes.hardware import GIB, gpu_problems, host_memory, wants_cpu
from reward_recipes.models.loading import count_parameters, meta_model, weight_bytes
from reward_recipes.models.source import ModelSource

Placement = dict[str, Any]
"""The arguments of `from_pretrained` that place a model."""
ACTIVATIONS_SHARE, ACTIVATIONS_BYTES = 0.2, 10 * GIB
"""The weights leave the smaller of these free on each GPU."""


def is_cpu(device: str) -> bool:
    return not torch.cuda.is_available() if device == "auto" else device.startswith("cpu")


def choose_placement(
    device: str, source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any] | None, copies: int = 1
) -> Placement:
    """Place a model on `device`, which is `auto` or one of torch's names. There must be room for `copies` of it."""
    if device != "auto":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError):
            raise UserError(f"There is no device `{device}` here. Use auto, cpu or cuda:N.") from None
        return {"device_map": {"": device}}
    if is_cpu(device):
        _say_why_on_cpu()
        return {"device_map": {"": "cpu"}}
    model = meta_model(source, policy=not source.has_head)
    needed = weight_bytes(*count_parameters(model), dtype.itemsize, quantization)
    gpus = list(range(torch.cuda.device_count()))
    is_one_of_several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if is_one_of_several:
        card = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", "0")))
        gpus = distributed.take_gpus(math.ceil(copies * needed / _room(card.total_memory)))
    room = {}
    for index in gpus:
        free, _ = torch.cuda.mem_get_info(index)
        room[index] = _room(free)
        if needed <= room[index] or (len(gpus) == 1 and is_one_of_several):
            return {"device_map": {"": f"cuda:{index}"}}
    if needed > sum(room.values()):  # Transformers then keeps the rest on the host
        return {"device_map": "auto", "max_memory": room | {"cpu": host_memory()}}
    return {"device_map": "balanced", "max_memory": room}


def auto_dtype(stored: torch.dtype | None, device: str) -> torch.dtype:
    """Return the dtype in which `device` scores well: the stored one on a GPU that has it, and fp32 on a CPU."""
    if is_cpu(device):
        return torch.float32
    is_cuda = device == "auto" or device.startswith("cuda")
    if stored == torch.bfloat16 and is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return stored or torch.float32


def _room(free: float) -> int:
    return round(free - min(ACTIVATIONS_SHARE * free, ACTIVATIONS_BYTES))


def _say_why_on_cpu() -> None:
    if wants_cpu(False):
        return
    for problem in gpu_problems():
        warn(f"Scoring on the CPU. {problem}")
    if torch.backends.mps.is_available():
        warn("Scoring on the CPU, since Apple's GPU is not tested. To try it, pass --device mps.")
