"""The prompts that RLOO answers: those of a prepared folder or of a file, each once."""

from collections import Counter
from pathlib import Path
from typing import Any

from reward_recipes.data import load_split, read_prompts
from reward_recipes.data.messages import prompt_key
from reward_recipes.errors import UserError
from reward_recipes.modeling.encoding import encode
from reward_recipes.modeling.examples import Example, Split
from reward_recipes.modeling.scores import Conversation
from reward_recipes.recipe.schema import Recipe

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 256


def prompt_splits(recipe: Recipe, tokenizer: Any, positions: float) -> tuple[list[Conversation], dict[str, Split]]:
    """Every prompt, and the splits whose examples point into that list. No prompt is in both."""
    path = Path(recipe.dataset)
    longest = min(recipe.max_length, positions) - recipe.setting("max_completion_length")
    rows = _carved(path) if path.is_file() else {name: load_split(path, name) for name in ("validation", "train")}
    prompts: list[Conversation] = []
    splits: dict[str, Split] = {}
    seen: dict[bytes, str] = {}
    for name, each in rows.items():
        examples, dropped = [], Counter[str]()
        for row, ids in zip(each, encode(tokenizer, [row["prompt"] for row in each], None, True), strict=True):
            if (key := prompt_key(row["prompt"])) in seen:
                dropped["with a repeated prompt" if seen[key] == name else "with a held-out prompt"] += 1
            elif row.get("tools"):
                dropped["with tools"] += 1
            elif len(ids) > longest:
                dropped["without room for a completion"] += 1
            else:
                examples.append(Example((ids,), (), len(prompts)))
                prompts.append(row["prompt"])
                seen[key] = name
        splits[name] = Split(examples, dict(dropped))
        if not examples:
            cure = "Add prompts, raise `max_length` or lower `max_completion_length`."
            raise UserError(f"The {name} split of {path} has no usable prompt ({splits[name]}). {cure}")
    return prompts, {name: splits[name] for name in ("train", "validation")}


def _carved(path: Path) -> dict[str, list[dict[str, Any]]]:
    """By a hash, so that the order of the rows does not decide what is held out."""
    rows: list[dict[str, Any]] = [{"prompt": prompt, "tools": row.get("tools")} for row, prompt in read_prompts(path)]
    if len(keys := sorted({prompt_key(row["prompt"]) for row in rows})) < 2:
        raise UserError(f"{path} has {len(keys)} different prompts. Give it two or more: one is held out.")
    held_out = set(keys[: min(max(round(HELD_OUT_SHARE * len(keys)), 1), MOST_HELD_OUT)])
    return {
        name: [row for row in rows if (prompt_key(row["prompt"]) in held_out) == (name == "validation")]
        for name in ("validation", "train")
    }
