"""Print the manual's page of keys, made from the recipes' own fields. `make keys` writes it, and a test compares it."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from reward_recipes.methods import RECIPES
from reward_recipes.recipe.recipe import Recipe

# The keys of TRL's configs that reward recipes commonly set.
TRL_KEYS = {
    "learning_rate": "About 1e-4 for LoRA, and 1e-6 to 5e-6 for every parameter",
    "lr_scheduler_type": "Such as `constant_with_warmup` or `cosine`",
    "warmup_steps": "Steps, or below 1 a share of the run",
    "num_train_epochs": "Passes over the data",
    "max_steps": "Stop after this many steps instead",
    "optim": "Transformers' optimisers, or `compact_adamw`. Unless it is set, the plan may choose that one",
    "adam_beta1": "The decay of the momentum",
    "adam_beta2": "The decay of the squared gradient's mean",
    "weight_decay": "As in AdamW",
    "max_grad_norm": "Clip the gradient to this norm",
    "seed": "For the new head, the adapter and the order of the data",
    "eval_strategy": "`epoch`, `steps` or `no`. Setting `eval_steps` implies `steps`",
    "eval_steps": "Validate this often",
    "eval_on_start": "Validate before the first step too",
    "save_strategy": "`steps`, `epoch`, `best` or `no`",
    "save_steps": "Save this often. `load_best_model_at_end` makes it `eval_steps`",
    "load_best_model_at_end": "Publish the best checkpoint, and not the last",
    "metric_for_best_model": "`loss`, which is the default, or `accuracy`. For RLOO, `reward`",
    "logging_steps": "Log this often",
    "report_to": "Such as `tensorboard` or `wandb`",
    "ddp_timeout": "Seconds that ranks wait for each other. Unless it is set, the plan adds a slow save's time",
    "use_cpu": "Train on the CPU although there is a GPU",
    "center_rewards_coefficient": "Add this times the square of a pair's summed rewards, which keeps them near zero",
    "beta": "The weight of the log-ratio to the starting model",
    "num_generations": "Samples for each prompt",
    "num_generations_eval": "Samples for each validation prompt",
    "temperature": "The temperature of sampling",
    "max_completion_length": "Tokens in a sample",
    "mask_truncated_completions": "Leave cut-off samples out, in place of `missing_eos_penalty`",
}
_INTRODUCTION = """# Recipe keys

A key that is unknown, repeated or without effect is an error before any model loads. Other keys of the method's TRL
config pass through to it. This page is made from the source."""


def keys_page(methods: Mapping[str, type[Recipe]]) -> str:
    meanings = {name: _meanings(method) for name, method in methods.items()}
    first, *_ = methods.values()
    shared = [key for key in _meanings(first) if sum(key in keys for keys in meanings.values()) > len(methods) / 2 + 1]
    common = _meanings(first)
    parts = [_INTRODUCTION]
    sections = {"Keys of ours": [key for key in shared if key not in TRL_KEYS]}
    sections["Common keys of TRL's"] = [key for key in shared if key in TRL_KEYS]
    for title, keys in sections.items():
        parts += [f"## {title}", _table(first, keys)]
    for name, method in methods.items():
        redefined = [key for key in shared if key != "method" and meanings[name].get(key) not in (None, common[key])]
        own = [key for key in meanings[name] if key not in shared or key in redefined]
        parts += [f"## `method: {name}`", _table(method, own)]
    return "\n\n".join(parts) + "\n"


def _meanings(method: type[Recipe]) -> dict[str, str]:
    declared = {each.name: each.metadata for owner in (Recipe, method) for each in fields(owner) if each.metadata}
    ours = {each.name: declared[each.name]["meaning"] for each in fields(method) if each.name in declared}
    return {key: meaning for key, meaning in (ours | TRL_KEYS).items() if key in method.accepted_keys()}


def _table(method: type[Recipe], keys: list[str]) -> str:
    rows, meanings = ["| Key | Default | Meaning |", "|---|---|---|"], _meanings(method)
    for key in keys:
        hint = method.accepted_keys()[key]
        choices = ", ".join(f"`{choice}`" for choice in get_args(hint)) if get_origin(hint) is Literal else ""
        meaning = f"{meanings[key]}. One of {choices}" if choices and key not in TRL_KEYS else meanings[key]
        rows.append(f"| `{key}` | {_shown(getattr(method(), key))} | {meaning} |")
    return "\n".join(rows)


def _shown(value: Any) -> str:
    if value in (None, ""):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    print(keys_page(RECIPES), end="")
