"""Which layers LoRA adapts, and a faster forward pass for them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from reward_recipes.errors import UserError, suggestion

MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def unwrapped(model: Any) -> Any:
    """Return the Transformers model, which PEFT's may wrap."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def text_backbone(model: Any) -> Any:
    """Return the backbone without its vision and audio towers, which text never reaches."""
    backbone = unwrapped(model).base_model
    return getattr(backbone, "language_model", backbone)


def text_layers(model: Any) -> list[torch.nn.Module]:
    return [module for module in text_backbone(model).modules() if isinstance(module, GradientCheckpointingLayer)]


def frozen_parameters(model: Any, trained_layers: int | None) -> set[torch.nn.Parameter]:
    """Return what is not trained of the backbone: any vision or audio tower, and all but the top layers.

    An encoder's pooler belongs with the head.
    """
    trained = set(text_backbone(model).parameters())
    if trained_layers:
        trained = {parameter for layer in text_layers(model)[-trained_layers:] for parameter in layer.parameters()}
        trained |= {parameter for name, parameter in text_backbone(model).named_parameters() if "pooler" in name}
    return set(unwrapped(model).base_model.parameters()) - trained


@contextmanager
def whole_adapter_as_trainable(model: torch.nn.Module) -> Iterator[None]:
    """Unfreeze for a moment the part of a loaded adapter that lies below `trained_layers`."""
    frozen = [
        parameter
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad and re.search(r"\.(lora_|modules_to_save\.|trainable_tokens_)", name)
    ]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def lora_targets(model: Any, selection: list[str] | str, trained_layers: int | None = None) -> list[str]:
    """Return the full names of the backbone's layers that `selection` means: `all-linear`, names, or a pattern."""
    inside = set(text_backbone(model).modules())
    layers = {name: module for name, module in model.named_modules() if module in inside}
    linear = [name for name, module in layers.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    # Llama 4's router is a linear layer that returns more than its product, and Mamba's kernel reads past `out_proj`.
    linear = [name for name in linear if "Router" not in type(layers[name]).__name__]
    if model.config.model_type in MAMBA_TYPES:
        linear = [name for name in linear if not name.endswith(".out_proj")]
    if selection not in ("all-linear", ["all-linear"]):
        words = [selection] if isinstance(selection, str) else selection
        targets = {name for word in words for name in _layers_named(word, linear)}
        linear = [name for name in linear if name in targets]
    if not trained_layers:
        return linear
    trained = {module for layer in text_layers(model)[-trained_layers:] for module in layer.modules()}
    return [name for name in linear if layers[name] in trained]


def _layers_named(word: str, linear: list[str]) -> list[str]:
    with suppress(re.error):
        if matches := [name for name in linear if re.fullmatch(rf"(.*\.)?(?:{word})", name)]:
            return matches
    hint = suggestion(word, {name.rpartition(".")[2] for name in linear})
    raise UserError(f"`lora_target_modules` names `{word}`, which is no linear layer of this model.{hint}")


def streamline_lora(model: torch.nn.Module) -> None:
    """Give plain LoRA layers a forward with the same arithmetic and fewer passes over memory."""
    for module in model.modules():
        is_plain = isinstance(module, LoraLayer) and not module.lora_variant and len(module.lora_A) == 1
        if is_plain and isinstance(module.base_layer, torch.nn.Linear):
            module.forward = MethodType(_lora_forward, module)


def _lora_forward(self: Any, inputs: torch.Tensor) -> torch.Tensor:
    """PEFT's forward pass, less two costs: it scales the low-rank activations, and casts no input under autocast."""
    name = next(iter(self.lora_A))
    needs_cast = inputs.dtype != self.lora_A[name].weight.dtype and not torch.is_autocast_enabled(inputs.device.type)
    if self.disable_adapters or self.merged or self.active_adapters != [name] or needs_cast:
        return type(self).forward(self, inputs)
    narrow = self.lora_A[name](self.lora_dropout[name](inputs)) * self.scaling[name]
    # The base comes last: checkpointing stops recomputing once it has what backward needs, and so skips a product.
    return self.lora_B[name](narrow) + self.base_layer(inputs)


def fused_experts(model: Any) -> dict[str, torch.nn.Parameter]:
    """Return the experts' weights that are stacked in one tensor, which is no linear layer to LoRA or bitsandbytes."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name}
