"""Whether a model may take the packed path: first by its config, then by a numeric check."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from reward_recipes.errors import UserError
from reward_recipes.modeling.attention import PACKED
from reward_recipes.modeling.batches import Ids, head_outputs
from reward_recipes.modeling.head import head_inputs
from reward_recipes.modeling.source import is_decoder

Run = Callable[[Sequence[Ids], bool], torch.Tensor]  # from sequences, packed or not, to one vector for each
Reduce = Callable[[float], float]

# The start-up check is shorter than any window, so only families whose windows the tests cover may have one.
WINDOW_FAMILIES = ("gemma3_text", "mistral", "qwen2", "qwen3")

# Relative distance between final hidden states. Rounding stays well below; seeing a neighbour's tokens is far above.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


def why_not_packed(config: Any, max_length: int) -> str | None:
    """Return why the packed path would not be exact for up to `max_length` tokens, or None if it would be."""
    if not is_decoder(config):
        return "it is an encoder, whose prompt tokens see the response"
    config = config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(config, "attn_logit_softcapping", None):
        return "it soft-caps its attention scores"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the row"
    for name in ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size", "keep_window_size"):
        window = getattr(config, name, None)
        reproduced = name == "sliding_window" and config.model_type in WINDOW_FAMILIES
        if isinstance(window, int) and 0 < window < max_length and not reproduced:
            return f"its {name} of {window} tokens is shorter than max_length"
    if depends_on_length(config, max_length):
        return "its RoPE changes with the longest sequence in a batch"
    return None


def depends_on_length(config: Any, max_length: int) -> bool:
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "dynamic" and max_length > config.max_position_embeddings:
            return True
        if rope.get("rope_type") == "longrope" and max_length > rope.get("original_max_position_embeddings", 0):
            return True
    return False


def try_enable_packing(
    model: Any, packing: bool | str, max_length: int, run: Run, dtype: torch.dtype, worst_of_ranks: Reduce = float
) -> str | None:
    """Put `model` on the packed path and return None, or leave it on padded batches and return the reason."""
    if packing is False:
        return "packing is false"
    reason = why_not_packed(model.config, max_length) or _switch_and_check(model, run, dtype, worst_of_ranks)
    refuse_if_required(packing, reason)
    return reason


def refuse_if_required(packing: bool | str, reason: str | None) -> None:
    if reason and packing is True:
        raise UserError(f"`packing: true` cannot be exact for this model: {reason}. Set `packing` to auto or false.")


def last_token_states(model: Any, pad_id: int, device: Any, sequences: Sequence[Ids], packed: bool) -> torch.Tensor:
    """Return the states that the head reads, (sequences, hidden). One reward alone could agree by chance."""
    with head_inputs(model) as seen:
        head_outputs(model, sequences, packed=packed, pad_id=pad_id, device=device)
    if seen[0].ndim == 2:
        return seen[0]
    return torch.stack([states[len(ids) - 1] for states, ids in zip(seen[0], sequences, strict=True)])


def _switch_and_check(model: Any, run: Run, dtype: torch.dtype, worst_of_ranks: Reduce) -> str | None:
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    native, probes = model.config._attn_implementation, _probes(model.config.get_text_config())
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = run(probes, False).float()
        model.set_attn_implementation(PACKED)
        try:
            actual = run(probes, True).float()
        except NotImplementedError as error:
            model.set_attn_implementation(native)
            return str(error)
    distance = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max()
    worst = worst_of_ranks(float(distance.nan_to_num(float("inf"))))
    tolerance = TOLERANCE[torch.bfloat16 if getattr(model, "is_loaded_in_8bit", False) else dtype]
    if worst <= tolerance:
        return None
    model.set_attn_implementation(native)
    return f"the start-up check found packed and padded outputs {worst:.2g} apart (the limit is {tolerance:g})"


def _probes(config: Any) -> list[Ids]:
    """Return two continuations of a prompt, the prompt, and an unrelated sequence: short, so that a leak shows."""
    ordinary = [token for token in range(min(config.vocab_size, 2000)) if token != config.pad_token_id]
    ids = np.random.default_rng(0).choice(ordinary, 24).astype(np.int32)
    if isinstance(getattr(config, "bos_token_id", None), int) and config.bos_token_id in range(config.vocab_size):
        ids[[0, 19]] = config.bos_token_id
    return [ids[:15], np.concatenate([ids[:5], ids[15:19]]), ids[:5], ids[19:]]
