"""The bytes that autograd keeps for each token: by arithmetic for Llama's layer, and by tracing any other."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch._subclasses.fake_tensor import FakeTensorMode

from reward_recipes.backends.base import Precision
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


def activations(spec: RunSpec, precision: Precision) -> Activations:
    """Return those of the trained layers. A frozen layer below them keeps nothing."""
    sizes = _of_all_layers(spec, precision)
    layers = list(sizes.layers)
    if spec.skips_unread_tokens and (count := spec.shape.borrowing_layers):  # each keeps only the keys that it gathers
        layers[-count:] = [2 * KEY_COPIES * spec.shape.keys * (2 if precision.bf16 else 4)] * count
    return sizes._replace(layers=tuple(layers[-(spec.recipe.trained_layers or 0) :]))


def _of_all_layers(spec: RunSpec, precision: Precision) -> Activations:
    recipe, config = spec.recipe, spec.source.config.get_text_config()
    length = spec.longest_example // recipe.workload.sequences_per_example
    has_masks = recipe.attn_implementation == "eager" or (getattr(config, "sliding_window", None) or length) < length
    is_plain = not (has_masks or (recipe.use_peft and (recipe.lora_dropout or recipe.use_dora)))
    if config.model_type in LLAMA_LIKE and is_plain:
        return _by_arithmetic(spec, precision)
    key = (precision, recipe.use_peft, length)
    if key not in spec.shape.traces:
        try:
            spec.shape.traces[key] = _by_tracing(spec, precision, length)
        except Exception:  # a layer whose shapes depend on its values cannot be traced, and may raise anything
            spec.shape.traces[key] = _by_arithmetic(spec, precision)._replace(is_guess=True)
    return spec.shape.traces[key]


def _cast_weights(spec: RunSpec, precision: Precision) -> float:
    """Return the bytes of autocast's bf16 copies of frozen fp32 weights."""
    is_cast = spec.recipe.use_peft and precision.bf16 and precision.weights == "float32"
    return 2 * spec.shape.linear if is_cast and not spec.recipe.quantized else 0


def _by_arithmetic(spec: RunSpec, precision: Precision) -> Activations:
    shape, recipe = spec.shape, spec.recipe
    size, stream = 2 if precision.bf16 else 4, precision.weight_bytes
    norms = 2 * shape.hidden * (4 + stream)  # an fp32 input, and the output
    if not recipe.use_peft:  # the normalised value too, and under autocast a cast input for each projection
        norms += 2 * shape.hidden * stream + (shape.hidden * (5 * size - 2 * stream) if size < stream else 0)
    attention = size * (2 * shape.queries + 2 * KEY_COPIES * shape.keys)
    layer = norms + attention + size * (4 * shape.intermediate + 7 * recipe.lora_r * recipe.use_peft)
    return Activations(
        (layer,) * shape.layers, size * shape.intermediate, stream * shape.hidden, _cast_weights(spec, precision)
    )


class _Traced(Exception):
    """Every kind of layer has run."""


@dataclass
class _Layer:
    kept: dict[int, torch.Tensor]  # by storage, since views share one
    inputs: int


def _by_tracing(spec: RunSpec, precision: Precision, length: int) -> Activations:
    """Run one layer of each kind on fake tensors, which have shapes and no memory, and add up what autograd saves."""
    length += 1 - length % 2  # odd, so that it divides no weight's size
    is_packed = spec.recipe.packing is not False and not spec.shape.why_not_packed
    inputs, _ = pack([np.ones(length, np.int32)], torch.device("cpu"))
    traced: list[_Layer] = []

    def enter(layer: Any, arguments: tuple[Any, ...]) -> None:
        if len(traced) > max(map(kinds.index, kinds)):
            raise _Traced
        traced.append(_Layer({}, arguments[0].requires_grad_().nbytes))

    def keep(tensor: torch.Tensor) -> None:
        if traced:
            traced[-1].kept[tensor.untyped_storage()._cdata] = tensor

    with torch.device("meta"):
        model = _model(spec, precision, is_packed)
    with FakeTensorMode(allow_non_fake_inputs=True), patch("transformers.integrations.moe._grouped_mm", _one_expert):
        for tensors in (held for module in model.modules() for held in (module._parameters, module._buffers)):
            for name, meta in tensors.items():
                if meta is not None:
                    tensors[name] = torch.empty(meta.shape, dtype=meta.dtype, requires_grad=meta.requires_grad)
        layers = text_layers(model)
        types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
        kinds = [(kind, [w.shape for w in layer.parameters()]) for layer, kind in zip(layers, types, strict=True)]
        for layer in layers:
            layer.register_forward_pre_hook(enter)
        layers[-1].register_forward_hook(_stop)
        hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing)
        with hooks, torch.autocast("cpu", enabled=precision.bf16), suppress(_Traced):
            text_backbone(model)(**(inputs if is_packed else {"input_ids": inputs["input_ids"]}), use_cache=False)

    weight_sizes = {weight.numel() for weight in model.parameters()}
    copied_sizes = {weight.numel() for weight in model.parameters() if weight.ndim == 3 or not weight.requires_grad}
    owned = {weight.untyped_storage()._cdata for weight in model.parameters()}
    totals, layer_sizes, largest = Counter[str](), [], 0
    for kind in kinds:
        trace = traced[kinds.index(kind)]
        stored = [(t.untyped_storage().nbytes(), t.itemsize) for key, t in trace.kept.items() if key not in owned]
        sizes = [size for size, itemsize in stored if size // itemsize not in weight_sizes]
        copies = [size for size, itemsize in stored if size // itemsize in copied_sizes]
        totals.update(inputs=trace.inputs, copies=sum(copies) * spec.recipe.use_peft)
        layer_sizes.append(sum(sizes) / length)
        largest = max(largest, *sizes)
    return Activations(tuple(layer_sizes), largest / length, totals["inputs"] / len(kinds) / length, totals["copies"])


@torch.autocast("cpu", enabled=False)
def _one_expert(states: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Save what the experts' grouped product saves. On fake tensors that product takes only bf16."""
    return states.to(weights.dtype) @ weights[0]


def _stop(*_: Any) -> None:
    raise _Traced


def _model(spec: RunSpec, precision: Precision, is_packed: bool) -> Any:
    recipe = spec.recipe
    model = untrained_model(spec.source, recipe.trains_policy, dtype=parse_dtype(precision.weights)).train()
    if recipe.attn_implementation == "eager":
        model.set_attn_implementation("eager")
    if is_packed:
        switch_to_packed(model)
    if recipe.use_peft:
        targets = {"target_modules": lora_targets(model, recipe.lora_target_modules)}
        config = LoraConfig(**targets, **recipe.lora_settings, init_lora_weights=False)
        streamline_lora(inject_adapter_in_model(config, model))
    return model
