"""A run's memory, by arithmetic on the model's shape. The back end gives the terms that sharding changes."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from reward_recipes.backends import compact_adamw
from reward_recipes.backends.base import Backend, ModelSize, Precision, Traffic
from reward_recipes.errors import UserError
from reward_recipes.hardware import GIB, Hardware
from reward_recipes.models.loading import count_parameters, meta_model, weight_bytes
from reward_recipes.models.source import find_model
from reward_recipes.planning.activations import activations
from reward_recipes.planning.spec import RunSpec
from reward_recipes.recipe.recipe import COMPACT_ADAMW, Recipe

TRL_BLOCK = 32768
"""TRL makes this many of a token's logits at a time."""
OPTIMISER_BYTES = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), 8.0),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"), 2 + 8 / 256),
    **dict.fromkeys(("rmsprop", "adagrad", "lion_32bit"), 4.0),
    "sgd": 0.0,
    COMPACT_ADAMW: compact_adamw.STATE_BYTES,
}
"""The optimiser's state for each trained parameter. Any other optimiser is counted as AdamW, and the plan says so."""


class MicroBatching(NamedTuple):
    checkpointed_layers: int  # for the longest example
    token_budget: int
    inputs_on_host: bool = False  # whether the inputs of the checkpointed layers wait in the host's memory


@dataclass(frozen=True)
class Memory:
    """Bytes, term by term."""

    gpu: dict[str, float]
    host: dict[str, float]
    loading_peak: float  # on each GPU, before training starts
    checkpoint: float  # on disk, with the optimiser's state
    saved_weights: float
    traffic: Traffic

    @property
    def gpu_peak(self) -> float:
        return max(sum(self.gpu.values()), self.loading_peak)

    @property
    def host_peak(self) -> float:
        return sum(self.host.values())

    def shortfalls(self, hardware: Hardware, share: float = 1.0) -> list[str]:
        """Say where it needs more than `share` of the memory."""
        shortfalls = []
        if hardware.gpu_memory and self.gpu_peak > share * hardware.gpu_memory:
            shortfalls.append(f"each GPU needs {gib(self.gpu_peak)} and has {gib(hardware.gpu_memory)}")
        if self.host_peak > share * hardware.host_limit:
            has = "and has" if hardware.host_memory else "and, unless --host-memory says more, has at most"
            shortfalls.append(f"each host needs {gib(self.host_peak)} {has} {gib(hardware.host_limit)}")
        return shortfalls


def optimiser_name(recipe: Recipe) -> str:
    optim = recipe.optim
    return getattr(optim, "value", optim)  # TRL's default is a member of an enum


def estimate(spec: RunSpec, backend: Backend, choice: MicroBatching) -> Memory:
    recipe, shape, hardware = spec.recipe, spec.shape, spec.hardware
    precision, tokens = backend.precision(recipe, hardware), spec.row_tokens(choice.token_budget)
    size = _model_size(spec, precision)
    state = backend.memory(size, recipe, precision, hardware)

    sizes = activations(spec, precision)
    gpu = state.gpu | {"activations": sizes.total(tokens, choice.checkpointed_layers)}
    if choice.inputs_on_host:  # all but the one that is being copied
        gpu["activations"] -= (choice.checkpointed_layers - 1) * tokens * sizes.layer_input
    # The input embedding runs while no activations are held, and takes their place. A policy's output layer does not.
    freed = 0 if recipe.trains_policy else gpu["activations"]
    gpu["working copies"] += max(state.gathered_embedding - freed, 0)
    if recipe.quantized:  # a dequantised layer, and its gradient's operand
        gpu["working copies"] += 2 * precision.weight_bytes * shape.hidden * shape.intermediate
    gpu |= _method_terms(spec, backend, tokens)

    on_cpu = hardware.gpu_memory is None
    host = {"processes": hardware.ranks_per_host * (1.0 if on_cpu else 4.0) * GIB} | state.host
    if choice.inputs_on_host:  # torch rounds each pinned buffer up to a power of two
        buffer = 2 ** math.ceil(math.log2(tokens * sizes.layer_input))
        host["layer inputs"] = buffer * choice.checkpointed_layers * hardware.ranks_per_host
    if on_cpu:
        for term in gpu:
            host[term], gpu[term] = host.get(term, 0) + gpu[term] * hardware.ranks_per_host, 0.0
        host["fragmentation"] = 0.5 * host["activations"]  # malloc seldom reuses the gaps between them
    else:
        gpu["CUDA and fragmentation"] = (1 if hardware.ranks == 1 else 3) * GIB + 0.06 * sum(gpu.values())

    # Quantised weights are loaded whole on every rank, and sharded only afterwards.
    loaded = size.weights if recipe.quantized else gpu["weights"]
    loading_peak = loaded + shape.largest_tensor * precision.weight_bytes
    saved_weights = size.frozen + size.trained * precision.trained_bytes
    return Memory(gpu, host, loading_peak, state.checkpoint, saved_weights, backend.traffic(size, precision))


def _model_size(spec: RunSpec, precision: Precision) -> ModelSize:
    recipe, shape = spec.recipe, spec.shape
    weights = weight_bytes(shape.parameters, shape.linear, precision.weight_bytes, recipe.quantization)
    if recipe.use_peft:
        weights += spec.trained_parameters * precision.trained_bytes
    moments = OPTIMISER_BYTES.get(optimiser_name(recipe), 8)
    layer = shape.linear / shape.layers
    frozen = 0 if recipe.use_peft else (shape.parameters - shape.unfrozen) * precision.weight_bytes
    return ModelSize(
        weights, spec.trained_parameters, moments, layer, shape.largest_tensor, shape.hidden, frozen, spec.trained_share
    )


def _method_terms(spec: RunSpec, backend: Backend, tokens: int) -> dict[str, float]:
    """Return the bytes that the method needs on each GPU besides the trained model."""
    recipe, shape, workload = spec.recipe, spec.shape, spec.recipe.workload
    size = backend.precision(recipe, spec.hardware).weight_bytes
    weights = shape.parameters * size
    terms = {}
    if recipe.trains_policy:
        terms["logits"] = _logits_bytes(spec, tokens)
    if workload.generated_tokens:
        kv_cache = spec.rank_share * spec.longest_example * 2 * shape.layers * shape.keys * size
        terms["generation"] = kv_cache + (weights if backend.shards_weights else 0)  # it gathers the policy
    if workload.reward_model:
        on_cpu = spec.hardware.gpu_memory is None
        terms["reward model"] = _model_bytes(workload.reward_model, recipe.trust_remote_code, on_cpu) or weights
    if workload.holds_reference and not recipe.use_peft:
        terms["reference model"] = weights / (spec.hardware.ranks if backend.shards_weights else 1)
    return terms


@cache
def _model_bytes(name: str, trust_remote_code: bool, on_cpu: bool) -> float | None:
    """Return the size of a reward model as `score` loads it, or None for one that is not trained yet."""
    try:
        source = find_model(name, None, trust_remote_code)
    except UserError:
        return None
    size = 4 if on_cpu else getattr(source.config.dtype, "itemsize", 4)
    return weight_bytes(*count_parameters(meta_model(source)), size, source.metadata.quantization)


def _logits_bytes(spec: RunSpec, tokens: int) -> float:
    """Return a policy's bytes for logits. TRL makes them a block at a time, and sums their layer's gradient in fp32."""
    shape = spec.shape
    block = 12 * min(tokens, 4096) * min(shape.vocabulary, TRL_BLOCK)
    return block + (0 if spec.recipe.use_peft else 4 * shape.vocabulary * shape.hidden)


def gib(size: float) -> str:
    return f"{size / GIB:,.{1 if size >= GIB else 2}f} GiB"
