"""What a way of sharding declares. These defaults are a full copy of the model on every rank: one process, or DDP."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class ModelSize(NamedTuple):
    """A model before it is sharded."""

    weights: float  # bytes, with any adapter
    trained: int  # parameters
    moments: float  # bytes of the optimiser's state for each trained parameter
    layer: float  # parameters in one layer
    largest_tensor: int  # parameters
    hidden: int
    frozen: float  # bytes of weights that are saved though not trained: those below `trained_layers`
    trained_share: float  # of the layers


class StateMemory(NamedTuple):
    """The bytes that weights, gradients and optimiser take, term by term."""

    gpu: dict[str, float]
    host: dict[str, float]
    checkpoint: float
    gathered_embedding: float = 0.0  # with its gradient, on each GPU for a moment


class Traffic(NamedTuple):
    """The bytes that the ranks exchange. Each GPU moves all but its own share of them."""

    each_micro_batch: float
    each_step: float


@dataclass(frozen=True)
class Backend:
    def __str__(self) -> str:
        return "no sharding"

    def identity(self, ranks: int) -> str:
        """Return what must stay the same for a checkpoint's optimiser state to load."""
        return str(self)

    @property
    def shards_weights(self) -> bool:
        return False

    @property
    def keeps_master_weights(self) -> bool:
        """Whether it holds its own exact copy of what is trained, so that the model itself may be in bf16."""
        return False

    @property
    def syncs_every_micro_batch(self) -> bool:
        """Whether ranks exchange gradients in each backward pass. They must then all checkpoint the same layers."""
        return False

    @property
    def offloads_optimiser(self) -> bool:
        return False

    @property
    def has_memory_model(self) -> bool:
        return True

    def precision(self, recipe: Recipe, hardware: Hardware) -> Precision:
        bf16 = hardware.bf16 if recipe.bf16 == "auto" else recipe.bf16
        trains_in_bf16 = self.keeps_master_weights or (recipe.uses_compact_adamw and not recipe.use_peft)
        weights: str = recipe.dtype
        if weights == "auto":
            weights = "bfloat16" if bf16 and (trains_in_bf16 or recipe.use_peft) else "float32"
        return Precision(bf16, weights, weights if trains_in_bf16 else "float32")

    def problems(self, recipe: Recipe, precision: Precision) -> Iterator[str]:
        """Yield what in the recipe cannot work with this back end."""
        if precision.weights == "bfloat16" and precision.trained == "float32" and not recipe.use_peft:
            yield (
                "`dtype: bfloat16` would lose every update smaller than a bf16 step. Remove it: with `bf16: true` the "
                "model computes in bf16 and keeps fp32 master weights."
            )

    def missing_packages(self) -> Iterator[str]:
        yield from ()

    def memory(self, size: ModelSize, recipe: Recipe, precision: Precision, hardware: Hardware) -> StateMemory:
        gradients = size.trained * precision.trained_bytes
        ddp_buckets = gradients if hardware.ranks > 1 else 0
        autocast_copies = size.trained * 2 if precision.bf16 and precision.trained == "float32" else 0
        gpu = {
            "weights": size.weights,
            "gradients": gradients,
            "optimiser": size.trained * size.moments,
            "working copies": ddp_buckets + autocast_copies,
        }
        return StateMemory(gpu, {}, checkpoint=size.frozen + size.trained * (precision.trained_bytes + size.moments))

    def traffic(self, size: ModelSize, precision: Precision) -> Traffic:
        return Traffic(each_micro_batch=0, each_step=2 * size.trained * precision.trained_bytes)  # an all-reduce

    def stepped_tensors(self, model: Any, optimiser: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Return the tensors that the optimiser of the wrapped `model` updates, in the order of its step."""
        return [tensor for group in optimiser.param_groups for tensor in group["params"]]

    def start(self, recipe: Recipe, hardware: Hardware, hidden_size: int, timeout: int) -> dict[str, Any]:
        """Prepare this rank, and return the `TrainingArguments` that select the back end."""
        on_cpu = hardware.gpu_memory is None
        if on_cpu and hardware.ranks > 1:
            return {"use_cpu": True, "ddp_backend": "gloo"}
        return {"use_cpu": on_cpu}


@dataclass(frozen=True)
class Fsdp(Backend):
    """Only the launcher's own config selects it, and Accelerate sets it up."""

    def __str__(self) -> str:
        return "FSDP"

    @property
    def shards_weights(self) -> bool:
        return True

    @property
    def syncs_every_micro_batch(self) -> bool:
        return True

    @property
    def has_memory_model(self) -> bool:
        return False

    def problems(self, recipe: Recipe, precision: Precision) -> Iterator[str]:
        yield from super().problems(recipe, precision)
        if recipe.uses_compact_adamw:
            yield "`optim: compact_adamw` does not work under FSDP. Launch without the FSDP config, or remove `optim`."


@contextmanager
def expandable_segments(recipe: Recipe, hardware: Hardware) -> Iterator[None]:
    """Let CUDA's allocator grow and shrink its blocks. Otherwise rows of many lengths fragment a full GPU."""
    has_own_settings = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if hardware.gpu_memory is None or has_own_settings or recipe.upstream.get("use_vllm"):  # vLLM refuses them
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
