"""A run's memory, by arithmetic on the model's shape. The activations of any layer but Llama's are traced."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model

from reward_recipes import compat
from reward_recipes.backends import compact_adamw
from reward_recipes.backends.sharding import Zero
from reward_recipes.errors import UserError
from reward_recipes.hardware import GIB, Hardware
from reward_recipes.models.loading import count_parameters, meta_model, parse_dtype, untrained_model, weight_bytes
from reward_recipes.models.lora import lora_targets, streamline_lora, text_backbone, text_layers
from reward_recipes.models.source import find_model
from reward_recipes.packing.check import switch_to_packed
from reward_recipes.packing.row import pack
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
LLAMA_LIKE = ("llama", "mistral", "qwen2")
KEY_COPIES = 1.4
"""Keys and values gathered per token of a packed row, on HelpSteer2."""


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


class Activations(NamedTuple):
    """Bytes for each token of a micro-batch."""

    layers: tuple[float, ...]
    largest_tensor: float
    layer_input: float  # all that a checkpointed layer keeps
    weight_copies: float = 0.0  # not for each token: frozen weights, cast or with LoRA's change added, in all layers
    is_guess: bool = False

    def total(self, tokens: int, checkpointed: int) -> float:
        """Return what backward needs of `tokens` when that many of the first layers are checkpointed.

        Backward has freed the later layers by the time that it recomputes one, so the two never add up.
        """
        recomputed, count = max(self.layers[:checkpointed], default=0), len(self.layers)
        kept = checkpointed * self.layer_input + max(sum(self.layers[checkpointed:]), recomputed)
        gradients_in_flight = 3 * self.largest_tensor + 2 * self.layer_input
        return tokens * (kept + gradients_in_flight) + self.weight_copies * max(count - checkpointed, 1) / count


def activations(spec: RunSpec) -> Activations:
    """Return those of the trained layers. A frozen layer below them keeps nothing."""
    sizes = _of_all_layers(spec)
    layers = list(sizes.layers)
    count = spec.shape.borrowing_layers
    if count and spec.packs and not spec.recipe.trains_policy:  # each keeps only the keys that it gathers
        layers[-count:] = [2 * KEY_COPIES * spec.shape.keys * (2 if spec.precision.bf16 else 4)] * count
    return sizes._replace(layers=tuple(layers[-(spec.recipe.trained_layers or 0) :]))


def _of_all_layers(spec: RunSpec) -> Activations:
    recipe, config = spec.recipe, spec.source.config.get_text_config()
    length = spec.longest_example // recipe.workload.sequences_per_example
    has_masks = recipe.attn_implementation == "eager" or (getattr(config, "sliding_window", None) or length) < length
    is_plain = not (has_masks or (recipe.use_peft and (recipe.lora_dropout or recipe.use_dora)))
    if config.model_type in LLAMA_LIKE and is_plain:
        return _by_arithmetic(spec)
    key = (spec.precision, recipe.use_peft, length)
    if key not in spec.shape.traces:
        try:
            spec.shape.traces[key] = _by_tracing(spec, length | 1)  # an odd length divides no weight's size
        except Exception:  # a layer whose shapes depend on its values cannot be traced, and may raise anything
            spec.shape.traces[key] = _by_arithmetic(spec)._replace(is_guess=True)
    return spec.shape.traces[key]


def _by_arithmetic(spec: RunSpec) -> Activations:
    shape, recipe = spec.shape, spec.recipe
    size = 2 if spec.precision.bf16 else 4
    stream = spec.precision.weight_bytes
    norms = 2 * shape.hidden * (4 + stream)  # an fp32 input, and the output
    if not recipe.use_peft:  # the normalised value too, and under autocast a cast input for each projection
        norms += 2 * shape.hidden * stream + (shape.hidden * (5 * size - 2 * stream) if size < stream else 0)
    attention = size * (2 * shape.queries + 2 * KEY_COPIES * shape.keys)
    layer = norms + attention + size * (4 * shape.intermediate + 7 * recipe.lora_r * recipe.use_peft)
    casts_frozen_weights = recipe.use_peft and size < stream and not recipe.quantized
    copies = size * shape.linear if casts_frozen_weights else 0
    return Activations((layer,) * shape.layers, size * shape.intermediate, stream * shape.hidden, copies)


class _Traced(Exception):
    """Every kind of layer has run."""


def _by_tracing(spec: RunSpec, length: int) -> Activations:
    """Run the layers on fake tensors until each kind has run once, and add up what autograd saves."""
    with torch.device("meta"):
        model = _model_as_trained(spec)
    layers = text_layers(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(kind, [w.shape for w in layer.parameters()]) for layer, kind in zip(layers, types, strict=True)]
    first_of_kind = [kinds.index(kind) for kind in kinds]
    saved: list[dict[Any, int]] = [{}]  # before the layers and in each: a storage, which views share, to its item size
    input_sizes = []

    def enter(_: Any, arguments: tuple[Any, ...]) -> None:
        saved.append({})
        input_sizes.append(arguments[0].requires_grad_().nbytes)

    def keep(tensor: torch.Tensor) -> None:
        saved[-1][tensor.untyped_storage()] = tensor.itemsize

    def stop(*_: Any) -> None:
        raise _Traced

    for layer in layers:
        layer.register_forward_pre_hook(enter)
    layers[max(first_of_kind)].register_forward_hook(stop)
    row, _ = pack([np.ones(length, np.int32)], torch.device("cpu"))
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing)
    with compat.with_fake_tensors(model), hooks, torch.autocast("cpu", enabled=spec.precision.bf16), suppress(_Traced):
        text_backbone(model)(**(row if spec.packs else {"input_ids": row["input_ids"]}), use_cache=False)

    weights = {weight.untyped_storage() for weight in model.parameters()}
    weight_sizes = {weight.numel() for weight in model.parameters()}
    copied_sizes = {weight.numel() for weight in model.parameters() if weight.ndim == 3 or not weight.requires_grad}
    layer_sizes, largest, copies = [], 0, 0
    for number in first_of_kind:
        tensors = [(each.nbytes(), itemsize) for each, itemsize in saved[number + 1].items() if each not in weights]
        sizes = [size for size, itemsize in tensors if size // itemsize not in weight_sizes]
        layer_sizes.append(sum(sizes) / length)
        largest = max(largest, *sizes)
        copies += sum(size for size, itemsize in tensors if size // itemsize in copied_sizes)
    return Activations(tuple(layer_sizes), largest / length, max(input_sizes) / length, copies * spec.recipe.use_peft)


def _model_as_trained(spec: RunSpec) -> Any:
    recipe = spec.recipe
    model = untrained_model(spec.source, recipe.trains_policy, dtype=parse_dtype(spec.precision.weights)).train()
    if recipe.attn_implementation == "eager":
        model.set_attn_implementation("eager")
    if spec.packs:
        switch_to_packed(model)
    if recipe.use_peft:
        targets = lora_targets(model, recipe.lora_target_modules)
        config = LoraConfig(target_modules=targets, **recipe.lora_settings, init_lora_weights=False)
        streamline_lora(inject_adapter_in_model(config, model))
    return model
