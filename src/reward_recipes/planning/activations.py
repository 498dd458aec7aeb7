"""The bytes that autograd keeps for each token: by arithmetic for Llama's layer, and by tracing any other."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model

from reward_recipes import compat
from reward_recipes.models.loading import parse_dtype, untrained_model
from reward_recipes.models.lora import lora_targets, streamline_lora, text_backbone, text_layers
from reward_recipes.packing.check import switch_to_packed
from reward_recipes.packing.row import pack
from reward_recipes.planning.spec import RunSpec

LLAMA_LIKE = ("llama", "mistral", "qwen2")
KEY_COPIES = 1.4
"""Keys and values gathered per token of a packed row, on HelpSteer2."""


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
