"""Attention over a packed row, without a mask over the row. Transformers calls it in place of SDPA."""

import inspect
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from reward_recipes.modeling.batches import Layout

PACKED = "packed"

# cuDNN is left out: it builds and keeps a graph for every new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Before torch 2.12 the kernel takes grouped keys without being told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    layout: Layout | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Attend from (1, heads, tokens, size) inputs, and return (1, tokens, heads, size), as Transformers expects."""
    if layout is None:
        raise NotImplementedError("its layers do not hand their arguments on to attention")
    extras = [attention_mask, *(others.get(name) for name in ("softcap", "s_aux", "position_bias"))]
    if any(extra is not None for extra in extras):
        raise NotImplementedError("its attention has a mask, bias, sink or cap of its own")
    # Under autocast, RoPE leaves queries and keys in fp32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    if fits_one_kernel(query, value, dropout):
        output = _one_kernel(query, key, value, layout, scaling, sliding_window)
    else:
        keys, values = key.split(layout.key_lengths), value.split(layout.key_lengths)
        segments = zip(query.split(layout.query_lengths), keys, values, strict=True)
        with sdpa_kernel(BACKENDS):
            output = torch.cat([_segment(*states, dropout, scaling, sliding_window) for states in segments])
    return output[None], None


def fits_one_kernel(query: torch.Tensor, value: torch.Tensor, dropout: float) -> bool:
    size = query.shape[-1]
    has_kernel = query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)
    fits = size == value.shape[-1] and size % 8 == 0 and size <= 256
    return has_kernel and fits and query.dtype != torch.float32 and not dropout


def _one_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, scale: float | None, window: int | None
) -> torch.Tensor:
    """Call variable-length flash attention, which aligns a segment's queries with the last of its keys."""
    offsets = layout.query_offsets, layout.key_offsets
    longest = max(layout.query_lengths), max(layout.key_lengths)
    reach = window - 1 if window and window < longest[1] else -1
    output = varlen_attn(query, key, value, *offsets, *longest, scale=scale, window_size=(reach, 0), **_GROUPED)
    assert isinstance(output, torch.Tensor)
    return output


def _segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float | None, window: int | None
) -> torch.Tensor:
    queries, keys = len(query), len(key)
    if query.is_cuda and query.dtype == torch.float32:  # the one fused fp32 kernel does not take grouped keys
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    mask: torch.Tensor | None = None
    if window and window < keys:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        mask = visible.tril(keys - queries).triu(keys - queries - window + 1)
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


AttentionInterface.register(PACKED, packed_attention)
