"""A run's memory, by arithmetic on the model's shape."""

import math
from dataclasses import dataclass
from functools import cache

from reward_recipes.backends import compact_adamw
from reward_recipes.backends.zero import Zero
from reward_recipes.errors import UserError
from reward_recipes.hardware import GIB, Hardware
from reward_recipes.models.loading import count_parameters, meta_model, weight_bytes
from reward_recipes.models.source import find_model
from reward_recipes.planning.activations import activations
from reward_recipes.planning.spec import RunSpec
from reward_recipes.recipe.recipe import COMPACT_ADAMW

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


@dataclass(frozen=True)
class Memory:
    """Bytes, term by term."""

    gpu: dict[str, float]
    host: dict[str, float]
    loading_peak: float  # on each GPU, before training starts
    checkpoint: float  # on disk, with the optimiser's state
    saved_weights: float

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


def estimate(spec: RunSpec) -> Memory:
    recipe, shape, hardware, precision = spec.recipe, spec.shape, spec.hardware, spec.precision
    choice, tokens = spec.micro_batching, spec.row_tokens
    moments = OPTIMISER_BYTES.get(recipe.optim, 8)
    frozen = 0 if recipe.use_peft else (shape.parameters - shape.unfrozen) * precision.weight_bytes
    saved_weights = frozen + spec.trained_parameters * precision.trained_bytes
    checkpoint = saved_weights + spec.trained_parameters * moments
    host = {"processes": hardware.ranks_per_host * (4.0 if hardware.has_gpus else 1.0) * GIB}
    if isinstance(spec.backend, Zero):
        gpu, offloaded = _zero_terms(spec, spec.backend, moments)
        host |= offloaded
        # DeepSpeed saves its master weights and the frozen ones again, and below stage 3 the whole model too.
        checkpoint += spec.trained_parameters * _master_bytes(spec) + frozen
        checkpoint += 0 if spec.backend.shards_weights else saved_weights
    else:
        gpu = _unsharded_terms(spec, moments)

    sizes = activations(spec)
    gpu["activations"] = sizes.total(tokens, choice.checkpointed_layers)
    if choice.inputs_on_host:
        layer_input = tokens * sizes.layer_input
        gpu["activations"] -= (choice.checkpointed_layers - 1) * layer_input  # all but the one that is being copied
        buffer = 2 ** math.ceil(math.log2(layer_input))  # torch rounds each pinned buffer up to a power of two
        host["layer inputs"] = buffer * choice.checkpointed_layers * hardware.ranks_per_host
    if spec.backend.shards_weights:
        # The input embedding is gathered while no activations are held, in their place. A policy's output layer is not.
        embedding = shape.largest_tensor * precision.weight_bytes * (1 if recipe.use_peft else 2)  # with its gradient
        gpu["working copies"] += embedding if recipe.trains_policy else max(embedding - gpu["activations"], 0)
    if recipe.quantized:  # a dequantised layer, and its gradient's operand
        gpu["working copies"] += 2 * precision.weight_bytes * shape.hidden * shape.intermediate
    gpu |= _method_terms(spec)

    if hardware.has_gpus:
        gpu["CUDA and fragmentation"] = (1 if hardware.ranks == 1 else 3) * GIB + 0.06 * sum(gpu.values())
    else:
        host |= {term: host.get(term, 0) + size * hardware.ranks_per_host for term, size in gpu.items()}
        host["fragmentation"] = 0.5 * host["activations"]  # malloc seldom reuses the gaps between them
        gpu = {}
    # Quantised weights are loaded whole on every rank, and sharded only afterwards.
    loaded = spec.weights_size if recipe.quantized else gpu.get("weights", 0)
    return Memory(gpu, host, loaded + shape.largest_tensor * precision.weight_bytes, checkpoint, saved_weights)


def _unsharded_terms(spec: RunSpec, moments: float) -> dict[str, float]:
    trained, precision = spec.trained_parameters, spec.precision
    gradients = trained * precision.trained_bytes
    ddp_buckets = gradients if spec.hardware.ranks > 1 else 0
    autocast_copies = trained * 2 if precision.bf16 and precision.trained == "float32" else 0
    gpu = {"weights": spec.weights_size, "gradients": gradients, "optimiser": trained * moments}
    return gpu | {"working copies": ddp_buckets + autocast_copies}


def _zero_terms(spec: RunSpec, zero: Zero, moments: float) -> tuple[dict[str, float], dict[str, float]]:
    """Return the terms of each GPU, and those of each host."""
    recipe, shape, hardware = spec.recipe, spec.shape, spec.hardware
    trained, size, master_bytes = spec.trained_parameters, spec.precision.weight_bytes, _master_bytes(spec)
    own_parameters = trained / (hardware.ranks if zero.stage >= 1 else 1)
    stepped_at_once = own_parameters
    if zero.shards_weights and not zero.offloads_optimiser:
        stepped_at_once = min(own_parameters, zero.zero_settings(recipe, hardware, shape.hidden)["sub_group_size"])
    gpu = {
        "weights": spec.weights_size / (hardware.ranks if zero.shards_weights else 1),
        "gradients": trained * size / (hardware.ranks if zero.stage >= 2 else 1) + stepped_at_once * master_bytes,
        "optimiser": own_parameters * (moments + (0 if recipe.uses_compact_adamw else master_bytes)),
        "working copies": 2 * shape.linear / shape.layers * size if zero.shards_weights else 0,  # two gathered layers
    }
    offloaded = ["optimiser", "gradients"] if zero.offloads_optimiser else []
    offloaded += ["weights"] if "offload_param" in zero.offloaded else []
    host = {term: gpu[term] * hardware.ranks_per_host for term in offloaded}

    # To resume, a rank reads its optimiser file beside its own state. With offload it adopts the moments as read.
    readers = 1 if zero.resumes_in_turn(recipe, hardware) else hardware.ranks_per_host
    resuming = readers * own_parameters * (master_bytes + (0 if zero.offloads_optimiser else moments))
    # Under ZeRO-3 the first rank reads the whole model, and gathers the trained weights for each save.
    gathered = trained * size if recipe.quantized else spec.weights_size
    host["loading, saving, resuming"] = max(gathered if zero.shards_weights else 0, resuming)
    return gpu | dict.fromkeys(offloaded, 0.0), host


def _master_bytes(spec: RunSpec) -> int:
    """With the compact optimiser, DeepSpeed's master weights are the model's own, and take no further memory."""
    return spec.precision.weight_bytes if spec.recipe.uses_compact_adamw else 4


def _method_terms(spec: RunSpec) -> dict[str, float]:
    """Return the bytes that the method needs on each GPU besides the trained model."""
    recipe, shape, workload, is_sharded = spec.recipe, spec.shape, spec.recipe.workload, spec.backend.shards_weights
    weights = shape.parameters * spec.precision.weight_bytes
    terms: dict[str, float] = {}
    if recipe.trains_policy:  # TRL makes the logits a block at a time, and sums their layer's gradient in fp32
        block = 12 * min(spec.row_tokens, 4096) * min(shape.vocabulary, TRL_BLOCK)
        terms["logits"] = block + (0 if recipe.use_peft else 4 * shape.vocabulary * shape.hidden)
    if workload.generated_tokens:
        kv_cache = spec.rank_share * spec.longest_example * 2 * shape.layers * shape.keys * spec.precision.weight_bytes
        terms["generation"] = kv_cache + (weights if is_sharded else 0)  # it gathers the policy
    if workload.reward_model:
        size = _model_bytes(workload.reward_model, recipe.trust_remote_code, spec.hardware.has_gpus)
        terms["reward model"] = size or weights
    if workload.holds_reference and not recipe.use_peft:
        terms["reference model"] = weights / (spec.hardware.ranks if is_sharded else 1)
    return terms


@cache
def _model_bytes(name: str, trust_remote_code: bool, on_gpu: bool) -> float | None:
    """Return the size of a reward model as `score` loads it, or None for one that is not trained yet."""
    try:
        source = find_model(name, None, trust_remote_code)
    except UserError:
        return None
    size = getattr(source.config.dtype, "itemsize", 4) if on_gpu else 4
    return weight_bytes(*count_parameters(meta_model(source)), size, source.metadata.quantization)


def gib(size: float) -> str:
    return f"{size / GIB:,.{1 if size >= GIB else 2}f} GiB"
