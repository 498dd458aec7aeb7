"""Whether a model may take the packed path: first by its config, then by a numeric check."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from reward_recipes import compat
from reward_recipes.errors import UserError
from reward_recipes.models.head import Fp32Head
from reward_recipes.models.lora import text_backbone, unwrapped
from reward_recipes.models.source import is_decoder
from reward_recipes.packing.attention import PACKED, unpack_for_mixers, unpacked_mixers
from reward_recipes.packing.pooling import skip_unread_tokens
from reward_recipes.packing.row import FinalStates, head_outputs
from reward_recipes.tokens.prefixes import Ids

Run = Callable[[Sequence[Ids], bool], FinalStates]  # from sequences, packed or not
Reduce = Callable[[float], float]

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size", "keep_window_size")
REWARD_SCALE = 5.0  # a reward's rounding error follows the size of its terms, which cancel, rather than its own

# Relative distance between outputs. Rounding stays well below; seeing a neighbour's tokens is far above.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


def why_not_packed(model: Any, max_length: int) -> str | None:
    """Return why the packed path would not be exact for up to `max_length` tokens. `model` needs no weights."""
    if not is_decoder(model.config):
        return "it is an encoder, whose prompt tokens see the response"
    outer = unwrapped(model)
    if type(outer).__module__.startswith("transformers_modules") and not outer.can_generate():
        return "its own code computes the reward"
    if depends_on_length(model.config, max_length):
        return "its RoPE changes with the longest sequence in a batch"
    if not compat.can_replace_attention(text_backbone(model)):
        return "its attention cannot be replaced"
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if (others := layer_types - ATTENTION_LAYERS) and not unpacked_mixers(model):
        return f"it has layers of type {', '.join(sorted(others))}, whose token mixer was not found"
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
    native = compat.attention_name(model.config)
    reason = why_not_packed(model, max_length)
    if not reason and (reason := _switch_and_check(model, max_length, run, dtype, worst_of_ranks)):
        model.set_attn_implementation(native)
    refuse_if_required(packing, reason)
    return reason


def switch_to_packed(model: Any) -> None:
    unpack_for_mixers(model)
    if any(isinstance(module, Fp32Head) for module in model.modules()):
        skip_unread_tokens(model)
    model.set_attn_implementation(PACKED)


def refuse_if_required(packing: bool | str, reason: str | None) -> None:
    if reason and packing is True:
        raise UserError(f"`packing: true` cannot be exact for this model: {reason}. Set `packing` to auto or false.")


def last_token_states(model: Any, pad_id: int, device: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
    """Return the states that the head reads, and the rewards. Those alone could agree by chance."""
    seen: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for head in (module for module in model.modules() if isinstance(module, Fp32Head)):
            hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])))
        rewards = head_outputs(model, sequences, packed=packed, pad_id=pad_id, device=device)
    if seen[0].ndim == 2:
        return seen[0], rewards
    return torch.stack([states[len(ids) - 1] for states, ids in zip(seen[0], sequences, strict=True)]), rewards


def _switch_and_check(model: Any, max_length: int, run: Run, dtype: torch.dtype, worst_of_ranks: Reduce) -> str | None:
    probes = _probes(model.config.get_text_config(), max_length)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = [run(sequences, False) for sequences in probes]
        switch_to_packed(model)
        try:
            actual = [run(sequences, True) for sequences in probes]
        except (NotImplementedError, AttributeError, TypeError) as error:  # a family may do anything with a mask
            return str(error) if isinstance(error, NotImplementedError) else f"it fails on a packed row ({error})"
    worst = worst_of_ranks(max(map(_distance, actual, expected)))
    tolerance = TOLERANCE[torch.bfloat16 if getattr(model, "is_loaded_in_8bit", False) else dtype]
    if worst <= tolerance:
        return None
    return f"the start-up check found packed and padded outputs {worst:.2g} apart (the limit is {tolerance:g})"


def _distance(actual: FinalStates, expected: FinalStates) -> float:
    """Return the greatest relative distance between states, or between rewards. Near zero, rewards count absolutely."""
    pairs = zip(actual, expected, (1e-12, REWARD_SCALE), strict=True)
    distances = [
        (one - other).float().norm(dim=-1) / other.float().norm(dim=-1).clamp(min=floor) for one, other, floor in pairs
    ]
    return float(torch.cat([distance.cpu() for distance in distances]).max().nan_to_num(float("inf")))


def _probes(config: Any, max_length: int) -> list[list[Ids]]:
    """Return batches that show a leak between neighbours and, if `max_length` can cross a window, a wrong window."""
    windows = [
        size for key in WINDOW_KEYS if isinstance(size := getattr(config, key, None), int) and 0 < size < max_length
    ]
    length = min(max(windows, default=0) * 5 // 4 + 24, max(max_length, 24))
    ordinary = [token for token in range(min(config.vocab_size, 2000)) if token != config.pad_token_id]
    ids = np.random.default_rng(0).choice(ordinary, length).astype(np.int32)
    if isinstance(getattr(config, "bos_token_id", None), int) and config.bos_token_id in range(config.vocab_size):
        ids[[0, 19]] = config.bos_token_id
    # Two continuations of a prompt, the prompt, and an unrelated sequence: short, so that a leak weighs much.
    short = [ids[:15], np.concatenate([ids[:5], ids[15:19]]), ids[:5], ids[19:24]]
    return [short, [ids, np.concatenate([ids[:-8], ids[1:5]])]] if windows else [short]
