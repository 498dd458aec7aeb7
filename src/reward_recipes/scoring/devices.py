"""Where a model goes for scoring: on one device if it fits, and spread over the GPUs if it does not."""

import os
from typing import Any

import torch

from reward_recipes.errors import UserError
from reward_recipes.models.loading import meta_model
from reward_recipes.models.source import ModelSource

DeviceMap = str | dict[str, str]
WEIGHTS_SHARE = 0.8
"""How much of a GPU's free memory the weights may take. The rest is for activations."""
BYTES_PER_QUANTISED_WEIGHT = {"load_in_4bit": 0.57, "load_in_8bit": 1.0}


def is_cpu(device: str) -> bool:
    return not torch.cuda.is_available() if device == "auto" else device.startswith("cpu")


def choose_device_map(
    device: str, source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any] | None
) -> DeviceMap:
    """Return Transformers' `device_map` for `device`, which is `auto` or one of torch's names."""
    if device != "auto":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError):
            raise UserError(f"There is no device `{device}` here. Use auto, cpu or cuda:N.") from None
        return {"": device}
    if is_cpu(device):
        return {"": "cpu"}
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return {"": f"cuda:{os.environ.get('LOCAL_RANK', '0')}"}
    needed = _weight_bytes(source, dtype, quantization)
    for index in range(torch.cuda.device_count()):
        free, _ = torch.cuda.mem_get_info(index)
        if needed <= WEIGHTS_SHARE * free:
            return {"": f"cuda:{index}"}
    return "auto"


def _weight_bytes(source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any] | None) -> float:
    model = meta_model(source, policy=not source.has_head)
    sizes = [size for key, size in BYTES_PER_QUANTISED_WEIGHT.items() if (quantization or {}).get(key)]
    if not sizes:
        return model.num_parameters() * dtype.itemsize
    linear = sum(layer.weight.numel() for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear))
    return linear * sizes[0] + (model.num_parameters() - linear) * dtype.itemsize
