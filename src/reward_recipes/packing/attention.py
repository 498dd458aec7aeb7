"""Attention over a packed row, without a mask over the row. Transformers calls it in place of SDPA."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from reward_recipes.packing.row import PackedLayout

PACKED = "packed"

# cuDNN is left out: it builds and keeps a graph for every new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Before torch 2.12 the kernel takes grouped keys without being told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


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
