"""Skip the work that the reward head never reads, with the same rewards and gradients.

The head reads only each sequence's last token. In the last layer, the other tokens are needed for their keys and values
alone. Gemma 4's last layers borrow the keys of earlier ones, so there the other tokens are not needed at all.
"""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from reward_recipes.models.lora import text_layers
from reward_recipes.packing.attention import select_tokens, unpacked_mixers
from reward_recipes.packing.row import PackedLayout


def borrowing_layers(model: Any) -> list[Any]:
    """Return the last layers that compute no keys of their own."""

    def borrows(layer: Any) -> bool:
        return getattr(getattr(layer, "self_attn", None), "is_kv_shared_layer", False)

    return list(takewhile(borrows, reversed(text_layers(model))))


def pooled_modules(model: Any) -> list[Any]:
    """Return the modules that run only on the tokens that the head reads."""
    layers = text_layers(model)
    if borrowing := borrowing_layers(model):
        return borrowing
    mixer = _last_mixer(model)
    if mixer is None:
        return []
    parts = [getattr(layers[-1], "mlp", None)]
    if mixer not in unpacked_mixers(model):
        parts += [getattr(mixer, "q_proj", None), getattr(mixer, "o_proj", None)]
    return [part for part in parts if part not in (None, mixer)]


def skip_unread_tokens(model: Any) -> None:
    """From now on, do so for every packed row. Each layer works from its own arguments, as checkpointing requires."""
    layers = text_layers(model)
    if not layers or hasattr(layers[-1], "skips_unread_tokens"):
        return
    vars(layers[-1])["skips_unread_tokens"] = True
    if borrowing := borrowing_layers(model):
        for layer in borrowing:
            layer.register_forward_pre_hook(_drop_unread_tokens, with_kwargs=True)
    elif (mixer := _last_mixer(model)) is not None:
        _LastLayer(layers[-1], mixer, pooled_modules(model), pools_queries=mixer not in unpacked_mixers(model))


def _last_mixer(model: Any) -> Any:
    """Return the last layer's attention, or what it has in place of that. None if it has none or several."""
    layers = text_layers(model)
    parts = layers[-1].named_children() if layers else ()
    mixers = [part for name, part in parts if name == "self_attn" or part in unpacked_mixers(model)]
    return mixers[0] if len(mixers) == 1 else None


def _pooled(layout: PackedLayout) -> PackedLayout:
    assert layout.pooled is not None
    return replace(layout.pooled, with_cached=layout.with_cached)


def _drop_unread_tokens(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    layout = keywords.get("layout")
    if layout is None:
        return None
    pooled = _pooled(layout)
    assert pooled.queries is not None
    places = pooled.queries[None]
    tokens = sum(layout.query_lengths)
    shortened = {
        name: value if name == "shared_kv_states" else select_tokens(value, places, tokens)
        for name, value in keywords.items()
    }
    return select_tokens(arguments, places, tokens), shortened | {"layout": pooled}


class _LastLayer:
    """Runs some parts of the layer on the pooled tokens, and gives zeros for the others, which nothing reads."""

    def __init__(self, layer: Any, mixer: Any, parts: list[Any], pools_queries: bool) -> None:
        self.pools_queries = pools_queries
        self.places: Tensor | None = None  # of the pooled tokens, while the layer runs on a packed row
        self.tokens = 0
        self.is_narrowed = False  # whether the part that is running was given only those
        layer.register_forward_pre_hook(self._forget)
        # Checkpointing replays the hooks of a layer's parts and not its own, so the layout is read at the mixer.
        mixer.register_forward_pre_hook(self._enter, with_kwargs=True)
        for part in parts:
            part.register_forward_pre_hook(self._narrow)
            part.register_forward_hook(self._widen)

    def _forget(self, *_: Any) -> None:
        self.places = None

    def _enter(self, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        layout = keywords.get("layout")
        if layout is None:
            self.places = None
            return None
        pooled = _pooled(layout)
        self.places = pooled.queries
        self.tokens = sum(layout.query_lengths)
        return (arguments, keywords | {"layout": pooled}) if self.pools_queries else None

    def _narrow(self, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self.is_narrowed = len(arguments) == 1 and arguments[0].shape[:-1] == (1, self.tokens)
        if self.places is None or not self.is_narrowed:
            return None
        return (arguments[0].index_select(1, self.places.to(arguments[0].device)),)

    def _widen(self, _: Any, __: Any, output: Any) -> Any:
        if self.places is None or not self.is_narrowed:
            return None
        pooled = output[0] if isinstance(output, tuple) else output
        whole = torch.zeros(1, self.tokens, pooled.shape[-1], dtype=pooled.dtype, device=pooled.device)
        whole = whole.index_copy(1, self.places.to(pooled.device), pooled.view(1, -1, pooled.shape[-1]))
        return (whole, *output[1:]) if isinstance(output, tuple) else whole
