"""Token mixers that our attention does not reproduce, such as linear attention and convolutions, on a packed row.

Such a mixer gets each segment's complete sequence, as one right-padded batch, and only the outputs of the segment's own
tokens are kept. It is called once for all segments, as ZeRO-3 and a GPU both want. Its own projections stay on the
shared row, and so does everything else in the layer.
"""

import copy
import inspect
import re
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from transformers import masking_utils

from reward_recipes import compat
from reward_recipes.models.lora import text_backbone, text_layers
from reward_recipes.packing.attention import PACKED, LocalMask
from reward_recipes.packing.row import PackedLayout

_MIXING_CLASS = re.compile("Indexer|Compressor|LightningAttention")


def unpacked_mixers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the parts of the decoder's layers that need complete sequences."""
    parts = [part for layer in text_layers(model) for part in layer.children()]
    return [part for part in parts if any(map(_mixes_tokens, part.modules()))]


def _mixes_tokens(module: torch.nn.Module) -> bool:
    # Llama 4 scales queries by their index in the tensor, which in a packed row is not their position.
    scales_by_index = getattr(module, "attn_temperature_tuning", False) and not module.use_rope
    return isinstance(module, torch.nn.Conv1d) or bool(_MIXING_CLASS.search(type(module).__name__)) or scales_by_index


def unpack_for_mixers(model: torch.nn.Module) -> None:
    """Call this before the model's attention is replaced: the mixers keep the implementation that they have now."""
    configs: dict[int, Any] = {}
    for mixer in unpacked_mixers(model):
        for module in filter(lambda module: hasattr(module, "config"), mixer.modules()):
            module.config = configs.setdefault(id(module.config), copy.copy(module.config))
        if not hasattr(mixer, "padded_forward"):
            vars(mixer).update(padded_forward=mixer.forward, forward=MethodType(_forward, mixer))
            vars(mixer).update(model_config=text_backbone(model).config)


def _forward(self: Any, *arguments: Any, layout: PackedLayout | None = None, **keywords: Any) -> Any:
    if layout is None and compat.attention_name(self.model_config) == PACKED:
        raise NotImplementedError("its layers do not hand their arguments on to their token mixers")
    if layout is None:
        return self.padded_forward(*arguments, **keywords)
    call = inspect.signature(MethodType(type(self).forward, self)).bind(*arguments, **keywords)
    places, back = layout.unpacked
    for name, value in call.arguments.items():
        call.arguments[name] = value if name == "attention_mask" else select_tokens(value, places, len(back))
    if "attention_mask" in call.signature.parameters and hasattr(self, "is_causal"):
        mask = _own_mask(self.config, call.args[0], call.arguments.get("attention_mask"))
        call.arguments["attention_mask"] = mask
    has_spare_tokens = places.numel() > len(back)
    with ExitStack() as hooks:
        for part in self.children() if has_spare_tokens else ():
            if hasattr(part, "in_features"):  # a linear layer, with or without an adapter
                _project_on_the_row(part, places, back, hooks)
        output = self.padded_forward(*call.args, **call.kwargs)
    return (_to_row(output[0], back), *output[1:]) if isinstance(output, tuple) else _to_row(output, back)


def _project_on_the_row(linear: torch.nn.Module, places: torch.Tensor, back: torch.Tensor, hooks: ExitStack) -> None:
    """Have `linear` skip padding and repeated prefixes. In a causal mixer, a prefix's states are the same each time."""
    is_on_row = False

    def before(_: Any, arguments: tuple[Any, ...]) -> tuple[torch.Tensor] | None:
        nonlocal is_on_row
        is_on_row = len(arguments) == 1 and arguments[0].shape[:-1] == places.shape
        return (_to_row(arguments[0], back),) if is_on_row else None

    def after(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        return select_tokens(output, places, len(back)) if is_on_row else output

    hooks.enter_context(linear.register_forward_pre_hook(before))
    hooks.enter_context(linear.register_forward_hook(after))


def _to_row(states: torch.Tensor, back: torch.Tensor) -> torch.Tensor:
    """Turn (segments, longest, ...) into (1, tokens, ...)."""
    return states.flatten(0, 1).index_select(0, back.to(states.device))[None]


def select_tokens(value: Any, places: torch.Tensor, tokens: int) -> Any:
    """Turn (..., 1, tokens, ...) into (..., *places.shape, ...): states, rotary tables, ids and positions alike."""
    if isinstance(value, tuple):
        return tuple(select_tokens(item, places, tokens) for item in value)
    if type(value) is dict:
        return {name: select_tokens(item, places, tokens) for name, item in value.items()}
    for axis in range(value.ndim - 1 if isinstance(value, torch.Tensor) else 0):
        if value.shape[axis : axis + 2] == (1, tokens):
            selected = value.squeeze(axis).index_select(axis, places.flatten().to(value.device))
            return selected.unflatten(axis, places.shape)
    return value


def _own_mask(config: Any, states: torch.Tensor, row_mask: Any) -> Any:
    """Return, for the padded batch, the kind of mask that the model made for the row."""
    create = masking_utils.create_causal_mask
    if isinstance(row_mask, LocalMask):
        kind = "chunked" if row_mask.chunked else "sliding_window"
        create = getattr(masking_utils, f"create_{kind}_causal_mask")
    elif isinstance(row_mask, torch.Tensor):
        create = masking_utils.create_compression_mask
    is_sparse = any(hasattr(config, key) for key in ("index_topk", "indexer_budget"))  # its indexer reads the mask
    options = {"allow_is_causal_skip": False} if is_sparse and row_mask is None else {}
    return create(config=config, inputs_embeds=states, attention_mask=None, cache=None, **options)
