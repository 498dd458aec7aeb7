"""A saved PEFT adapter: its tensors, whether they fit the base, and the change that they make to its weights."""

import json
import math
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.other import get_pattern_key

from reward_recipes.errors import UserError
from reward_recipes.models.foreign import SCORED
from reward_recipes.models.source import ADAPTER_CONFIG, ADAPTER_PREFIX, ModelSource

Tensors = dict[str, torch.Tensor]
TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"  # ends the name of the embeddings that were trained by row
_EMBEDDINGS = re.compile(r"(embed_tokens|wte|word_embeddings)\.(?!.*lora).*weight$")


def load_adapter_weights(source: ModelSource) -> Tensors:
    """Return the tensors of any adapter, by their names in the base model. A foreign head is not among them."""
    if not source.adapter:
        return {}
    if source.adapter.get("num_virtual_tokens"):
        raise UserError(f"{source.name} adds virtual tokens to each text, which is not supported. {SCORED}")
    return {name: tensor.read() for name, tensor in source.tensors.items() if name not in source.head.parts}


def attach_adapter(model: Any, source: ModelSource, saved: Tensors, task: str, fp32: bool = True) -> Any:
    adapted = wrap_in_adapter(model, source, saved, task, fp32)
    set_peft_model_state_dict(adapted, {ADAPTER_PREFIX + name: value for name, value in saved.items()})
    return adapted


def wrap_in_adapter(model: Any, source: ModelSource, saved: Tensors, task: str, fp32: bool = True) -> Any:
    """Return `model` with the adapter's layers, not yet filled, once `saved` is known to fit them."""
    if rows := resized_vocabulary(source, saved):
        model.resize_token_embeddings(rows, mean_resizing=False)
    config = PeftConfig.from_pretrained(str(source.folder))
    config.task_type, config.inference_mode = task, False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The PEFT config's `base_model_name_or_path` was renamed")
            adapted = get_peft_model(model, config, autocast_adapter_dtype=fp32, revision=config.revision)
    except ValueError as error:
        raise adapter_misfit(source, str(error).partition(". ")[0]) from None
    state = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    expected = {name.removeprefix(ADAPTER_PREFIX): value for name, value in state.items()}
    for name, value in expected.items():
        if name not in saved:
            raise adapter_misfit(source, f"It lacks {name}")
        # Under ZeRO-3 a parameter is empty between uses, and keeps its true shape apart.
        if value.numel() and saved[name].shape != value.shape and ".lora_" in name:
            raise adapter_misfit(source, f"Its {name} is {list(saved[name].shape)}, and not {list(value.shape)}")
    if extra := [name for name in saved if ".lora_" in name and name not in expected and "lm_head" not in name]:
        raise adapter_misfit(source, f"The base has no layer for its {extra[0]}")
    return adapted


def trained_token_ids(source: ModelSource, layer: str) -> list[int]:
    """Return the rows of the embedding `layer` that the adapter replaces, as TRL's does for a cloned template."""
    indices = (source.adapter or {}).get("trainable_token_indices") or []
    if isinstance(indices, dict):
        return next((rows for name, rows in indices.items() if layer.endswith(name)), [])
    return indices


def resized_vocabulary(source: ModelSource, saved: Tensors) -> int | None:
    """Return the number of embeddings that an adapter needs, if its base has another number."""
    rows = base_rows = source.config.get_text_config().vocab_size
    for name, value in saved.items():
        if _EMBEDDINGS.search(name):
            rows = len(value)
            break
        if name.endswith(TRAINED_TOKENS):
            rows = max(rows, max(trained_token_ids(source, name.removesuffix(TRAINED_TOKENS)), default=0) + 1)
    return None if rows == base_rows else rows


def lora_scale(source: ModelSource, layer: str) -> float:
    """Return the number by which the product B @ A of this layer is multiplied."""
    adapter = source.adapter or {}
    ranks, alphas = adapter.get("rank_pattern") or {}, adapter.get("alpha_pattern") or {}
    rank = ranks.get(get_pattern_key(ranks, layer), adapter["r"])
    alpha = alphas.get(get_pattern_key(alphas, layer), adapter["lora_alpha"])
    return alpha / (math.sqrt(rank) if adapter.get("use_rslora") else rank)


def add_lora(weight: torch.Tensor, change: torch.Tensor, magnitude: torch.Tensor | None) -> torch.Tensor:
    """Return their sum in fp32. DoRA then gives each row its `magnitude`."""
    merged = weight.float() + change
    if magnitude is not None:
        merged *= magnitude.float().view(-1, 1) / merged.norm(dim=1, keepdim=True)
    return merged


def guard_reward_adapter(folder: Path) -> None:
    """Keep Transformers from loading a reward model's adapter by its folder's name, as TRL's trainers would.

    They would take the base's chat template and pad token, and so give wrong rewards without a word. Transformers
    reads a config.json in preference to the base's, and its refusal quotes the `model_type`. PEFT ignores the file.
    """
    advice = "LoRA reward model: give TRL reward_recipes.reward_function(FOLDER), or run reward-recipes export"
    (folder / "config.json").write_text(json.dumps({"model_type": advice}) + "\n", encoding="utf-8")


def adapter_misfit(source: ModelSource, reason: str) -> UserError:
    return UserError(
        f"The adapter in {source.name} does not fit {source.root.name}. {reason}. Set `base_model_name_or_path` in "
        f"its {ADAPTER_CONFIG} to the model that it was trained on."
    )
