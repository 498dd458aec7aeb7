"""What a way of sharding declares. These defaults are a full copy of the model on every rank: one process, or DDP."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from reward_recipes import compat
from reward_recipes.hardware import Hardware
from reward_recipes.recipe.recipe import Recipe


@dataclass(frozen=True)
class Precision:
    bf16: bool  # whether the model computes in bf16
    weights: str  # the dtype in which the model is loaded
    trained: str  # the dtype of the parameters that are trained, and of their gradients

    @property
    def weight_bytes(self) -> int:
        return getattr(torch, self.weights).itemsize

    @property
    def trained_bytes(self) -> int:
        return getattr(torch, self.trained).itemsize


class Backend:
    name = "no sharding"
    shards_weights = False
    keeps_master_weights = False  # an exact copy of what is trained, so that the model itself may be in bf16
    syncs_every_micro_batch = False  # if so, the ranks must all checkpoint the same layers
    offloads_optimiser = False
    has_memory_model = True

    def __str__(self) -> str:
        return self.name

    def identity(self, ranks: int) -> str:
        """Return what must stay the same for a checkpoint's optimiser state to load."""
        return self.name

    def precision(self, recipe: Recipe, hardware: Hardware) -> Precision:
        bf16 = hardware.bf16 if recipe.bf16 == "auto" else recipe.bf16
        trains_in_bf16 = self.keeps_master_weights or (recipe.uses_compact_adamw and not recipe.use_peft)
        weights: str = recipe.dtype
        if weights == "auto":
            weights = "bfloat16" if bf16 and (trains_in_bf16 or recipe.use_peft) else "float32"
        return Precision(bf16, weights, weights if trains_in_bf16 else "float32")

    def problems(self, recipe: Recipe, hardware: Hardware) -> Iterator[str]:
        """Yield what in the recipe cannot work with this back end."""
        precision = self.precision(recipe, hardware)
        if precision.weights == "bfloat16" and precision.trained == "float32" and not recipe.use_peft:
            yield (
                "`dtype: bfloat16` would lose every update smaller than a bf16 step. Remove it: with `bf16: true` the "
                "model computes in bf16 and keeps fp32 master weights."
            )

    def start(self, recipe: Recipe, hardware: Hardware, hidden_size: int, timeout: int) -> dict[str, Any]:
        """Prepare this rank, and return the `TrainingArguments` that select the back end."""
        if not hardware.has_gpus and hardware.ranks > 1:
            return {"use_cpu": True, "ddp_backend": "gloo"}
        return {"use_cpu": not hardware.has_gpus}


class Fsdp(Backend):
    """Only the launcher's own config selects it, and Accelerate sets it up."""

    name = "FSDP"
    shards_weights = True
    syncs_every_micro_batch = True
    has_memory_model = False

    def problems(self, recipe: Recipe, hardware: Hardware) -> Iterator[str]:
        yield from super().problems(recipe, hardware)
        if recipe.uses_compact_adamw:
            yield "`optim: compact_adamw` does not work under FSDP. Launch without the FSDP config, or remove `optim`."


@contextmanager
def expandable_segments(recipe: Recipe, hardware: Hardware) -> Iterator[None]:
    """Let CUDA's allocator grow and shrink its blocks. Otherwise rows of many lengths fragment a full GPU."""
    has_own_settings = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if not hardware.has_gpus or has_own_settings or recipe.upstream.get("use_vllm"):  # vLLM refuses them
        yield
        return
    compat.set_cuda_allocator("expandable_segments:True")
    try:
        yield
    finally:
        compat.set_cuda_allocator("expandable_segments:False")


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Undo what starting a back end does to this process, so that the next run in it is independent."""
    environment = dict(os.environ)
    compat.reset_accelerate()
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        compat.reset_accelerate()
        os.environ.clear()
        os.environ.update(environment)
        gc.collect()  # a trainer is part of cycles, and holds the model
