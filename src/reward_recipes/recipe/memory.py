"""Memory and disk for a run, by arithmetic on the model's shapes. docs/planning.md gives the measured error."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from reward_recipes.hardware import GIB
from reward_recipes.modeling.adapters import lora_targets
from reward_recipes.recipe.distributed import Precision
from reward_recipes.recipe.schema import Recipe

if TYPE_CHECKING:
    from reward_recipes.recipe.plan import Plan

ZERO_SUBGROUP = 10**9
"""ZeRO-3 makes fp32 gradients for this many parameters at a time."""
KEY_COPIES = 1.4
"""Keys and values gathered per token of a packed row, on HelpSteer2."""


@dataclass(frozen=True)
class Shape:
    """Counts of parameters, and the widths that set the size of activations."""

    parameters: int
    linear: int  # in the linear layers, which quantisation shrinks
    largest_tensor: int
    lora_width: int  # LoRA parameters per unit of rank
    layers: int
    hidden: int
    intermediate: int
    queries: int
    keys: int
    vocabulary: int


@dataclass(frozen=True)
class Memory:
    """Bytes, term by term."""

    gpu: dict[str, float]
    host: dict[str, float]
    loading_peak: float  # on each GPU, before training starts
    checkpoint: float

    @property
    def gpu_peak(self) -> float:
        return max(sum(self.gpu.values()), self.loading_peak)

    @property
    def host_peak(self) -> float:
        return sum(self.host.values())


def measure_shape(model: Any, recipe: Recipe) -> Shape:
    """Return the shape of `model`, which is on the meta device."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    experts = math.prod(getattr(config, key, None) or 0 for key in ("moe_intermediate_size", "num_experts_per_tok"))
    adapted = map(model.get_submodule, lora_targets(model, recipe.lora_target_modules))
    layers = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    return Shape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        linear=sum(layer.weight.numel() for layer in layers),
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        lora_width=sum(sum(layer.weight.shape) for layer in adapted),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=experts or getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        queries=heads * head_size,
        keys=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
        vocabulary=config.vocab_size,
    )


def activation_bytes(shape: Shape, recipe: Recipe, precision: Precision, tokens: int, checkpointing: bool) -> float:
    """Return what backward needs of a row of `tokens`, plus the gradients in flight through one layer."""
    size = 2 if precision.bf16 else 4
    stream = precision.weight_bytes
    norms = 2 * shape.hidden * (4 + stream)  # an fp32 input, and the output
    if not recipe.use_peft:  # the normalised value too, and under autocast a cast input for each projection
        norms += 2 * shape.hidden * stream + (shape.hidden * (5 * size - 2 * stream) if size < stream else 0)
    attention = size * (2 * shape.queries + 2 * KEY_COPIES * shape.keys)
    layer = norms + attention + size * (4 * shape.intermediate + 7 * recipe.lora_r * recipe.use_peft)
    in_flight = size * (3 * shape.intermediate + 2 * shape.hidden)
    kept = shape.layers * stream * shape.hidden + layer if checkpointing else shape.layers * layer
    return tokens * (kept + in_flight)


def logits_bytes(shape: Shape, recipe: Recipe, tokens: int) -> float:
    """Return a policy's bytes for logits. TRL makes them a block at a time, and sums their layer's gradient in fp32."""
    block = 12 * min(tokens, 4096) * min(shape.vocabulary, 32768)
    return block + (0 if recipe.use_peft else 4 * shape.vocabulary * shape.hidden)


def estimate(plan: "Plan", tokens: int, checkpointing: bool) -> Memory:
    shape, recipe, sharding, precision, hardware = plan.shape, plan.recipe, plan.sharding, plan.precision, plan.hardware
    size = precision.weight_bytes
    stage, ranks = sharding.stage, hardware.ranks
    trained = shape.lora_width * recipe.lora_r + shape.hidden if recipe.use_peft else shape.parameters
    trained_size = 4 if stage is None else size

    # A 4-bit weight takes half a byte, and each 64 share a scale of 4 bytes, or of 1 when that is quantised too.
    four_bit = 0.5 + (1 if recipe.use_bnb_nested_quant else 4) / 64
    linear_size = four_bit if recipe.load_in_4bit else 1 if recipe.load_in_8bit else size
    unsharded = shape.linear * linear_size + (shape.parameters - shape.linear) * size
    unsharded += trained * trained_size if recipe.use_peft else 0
    weights = unsharded / (ranks if stage == 3 else 1)
    gradients = trained * trained_size / (ranks if stage in (2, 3) else 1)
    optimiser = trained * (8 if stage is None else 12) / (ranks if stage else 1)  # two moments, and fp32 masters

    working = 0.0
    if stage is None:
        working += trained * 4 * (ranks > 1)  # DDP's buckets
        working += trained * 2 * precision.bf16  # autocast's copies of the trained weights
    elif sharding.offload_optimizer:
        gradients += trained * 4 / ranks
    else:
        gradients += 4 * min(trained / ranks, ZERO_SUBGROUP if stage == 3 else trained)
    if stage == 3:  # the layers that are gathered now and next, and a tensor's gradient before it is scattered
        working += size * (2 * shape.linear / shape.layers + shape.largest_tensor * (1 if recipe.use_peft else 2))
    if recipe.quantized:
        working += 2 * size * shape.hidden * shape.intermediate

    gpu = {"weights": weights, "gradients": gradients, "optimiser": optimiser}
    gpu |= {"activations": activation_bytes(shape, recipe, precision, tokens, checkpointing), "working copies": working}
    gpu |= recipe.memory_terms(plan, tokens)
    host: dict[str, float] = {"processes": hardware.ranks_per_host * (1 if hardware.gpu_memory is None else 4) * GIB}
    offloaded = ["optimiser", "gradients"] if sharding.offload_optimizer else []
    offloaded += ["weights"] if sharding.offload_parameters else []
    for term in list(gpu) if hardware.gpu_memory is None else offloaded:
        host[term], gpu[term] = gpu[term] * hardware.ranks_per_host, 0.0
    if stage == 3:  # the first rank reads the whole model, and gathers the trained weights for each save
        host["loading and saving"] = trained * size if recipe.quantized else shape.parameters * size
    if hardware.gpu_memory is not None:
        gpu["CUDA and fragmentation"] = (1 if ranks == 1 else 3) * GIB + 0.06 * sum(gpu.values())

    # Quantised weights are loaded whole on every rank, and sharded only afterwards.
    loading = (unsharded if recipe.quantized else gpu["weights"]) + shape.largest_tensor * size
    checkpoint = trained * (12 if stage is None else 12 + size * (1 if stage == 3 else 2))
    return Memory(gpu, host, loading, checkpoint)
