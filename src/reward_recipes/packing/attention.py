"""How the layers that mix tokens see a packed row.

Attention needs no mask over the row: Transformers calls ours in place of SDPA. Any other mixer, such as linear
attention or a convolution, gets each segment's complete sequence in one right-padded batch, and only the outputs of the
segment's own tokens are kept. Its projections stay on the shared row, and so does everything else in the layer.
"""

import copy
import inspect
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from reward_recipes import compat
from reward_recipes.models.lora import text_backbone, text_layers
from reward_recipes.packing.row import PackedLayout

PACKED = "packed"

# cuDNN is left out: it builds and keeps a graph for every new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Before torch 2.12 the kernel takes grouped keys without being told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_MIXING_CLASS = re.compile("Indexer|Compressor|LightningAttention")


@dataclass(frozen=True)
class LocalMask:
    """Stands in for the mask of a layer that sees a sliding window of `size` tokens, or its own chunk of that size."""

    size: int
    chunked: bool = False

    def __getitem__(self, index: tuple[slice, ...]) -> "LocalMask":
        """Gemma 4 cuts its masks to the queries that it needs, which here are all of them."""
        if any(part.start or part.stop for part in index):
            raise NotImplementedError("it cuts its attention mask")
        return self

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Return which keys each of the last `queries` tokens of a sequence may see: (queries, keys)."""
        key = torch.arange(keys, device=device)
        query = key[-queries:, None]
        return (key <= query) & (key // self.size == query // self.size if self.chunked else key > query - self.size)


def packed_mask(*, config: Any, local_size: int | None = None, **_: Any) -> LocalMask | None:
    """Transformers calls this for each kind of mask, so the model itself says which layers are local, and how."""
    chunk_size = getattr(config.get_text_config(), "attention_chunk_size", None)
    return LocalMask(local_size, chunked=local_size == chunk_size) if local_size else None


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LocalMask | None,
    *,
    layout: PackedLayout | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend from (1, heads, tokens, size) inputs, and return (1, tokens, heads, size), as Transformers expects."""
    if layout is None:
        raise NotImplementedError("its layers do not hand their arguments on to attention")
    if isinstance(attention_mask, Tensor) or others.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    local = attention_mask if attention_mask and attention_mask.size < max(layout.key_lengths) else None
    # Under autocast, RoPE leaves queries and keys in fp32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    tokens = len(query)
    if layout.queries is not None and tokens > len(layout.query_lengths):  # only the pooled tokens' outputs are read
        query = query.index_select(0, layout.queries)
    if layout.with_cached:
        key, value = layout.with_cached(key, value)
    else:
        key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    keys, values = key.split(layout.key_lengths), value.split(layout.key_lengths)
    segments = zip(query.split(layout.query_lengths), keys, values, strict=True)
    if any(others.get(name) is not None for name in ("softcap", "s_aux")):
        options = others | {"dropout": dropout, "scaling": scaling}
        output = torch.cat([_eager_segment(module, *states, local, options) for states in segments])
    elif fits_one_kernel(query, value, dropout) and not (local and local.chunked):
        output = _one_kernel(query, key, value, layout, scaling, local.size if local else None)
    else:
        with sdpa_kernel(BACKENDS):
            output = torch.cat([_segment(*states, dropout, scaling, local) for states in segments])
    if layout.queries is not None and tokens > len(output):
        output = output.new_zeros(tokens, *output.shape[1:]).index_copy(0, layout.queries, output)
    return output[None], None


def fits_one_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    size = query.shape[-1]
    has_kernel = query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)
    fits = size == value.shape[-1] and size % 8 == 0 and size <= 256
    return has_kernel and fits and query.dtype != torch.float32 and not dropout


def _one_kernel(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None, window: int | None
) -> Tensor:
    """Call variable-length flash attention, which aligns a segment's queries with the last of its keys."""
    offsets = layout.query_offsets, layout.key_offsets
    longest = max(layout.query_lengths), max(layout.key_lengths)
    reach = window - 1 if window else -1
    output = varlen_attn(query, key, value, *offsets, *longest, scale=scale, window_size=(reach, 0), **_GROUPED)
    assert isinstance(output, Tensor)
    return output


def _segment(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None, local: LocalMask | None
) -> Tensor:
    queries, keys = len(query), len(key)
    if query.is_cuda:  # where flash attention cannot run, the one other fused kernel does not take grouped keys
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    mask: Tensor | None = None
    if local and local.size < keys:
        mask = local.visible(queries, keys, query.device)
    elif query.is_cuda or queries < keys / 2:
        mask = causal_lower_right(queries, keys)
    elif queries < keys:
        # A CPU computes a masked rectangle in full. Blank queries for a short prefix make it a cheaper triangle.
        query = pad(query, (0, 0, 0, 0, keys - queries, 0))
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output[0].transpose(0, 1)[-queries:]


def _eager_segment(
    module: Any, query: Tensor, key: Tensor, value: Tensor, local: LocalMask | None, options: dict[str, Any]
) -> Tensor:
    """Run the family's own attention function, for sinks and soft-capping, which SDPA lacks."""
    visible = (local or LocalMask(len(key))).visible(len(query), len(key), query.device)
    mask = torch.where(visible, 0, torch.finfo(query.dtype).min).to(query.dtype)
    states = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    attend = sys.modules[type(module).__module__].eager_attention_forward
    output, _ = attend(module, *states, mask[None, None], **options)
    return output[0]


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, packed_mask)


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
