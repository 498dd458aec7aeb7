"""The data that a recipe names, checked against its method and tokenised."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reward_recipes.data import file_fingerprint
from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.errors import UserError, suggestion
from reward_recipes.modeling.encoding import (
    check_template_ends_with_response,
    choose_pad_token,
    load_tokenizer,
    position_limit,
)
from reward_recipes.modeling.examples import Split, tokenise_split
from reward_recipes.modeling.scores import Conversation
from reward_recipes.modeling.source import Source
from reward_recipes.recipe.prompts import prompt_splits
from reward_recipes.recipe.schema import Recipe


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    splits: dict[str, Split]
    """`train`, `validation`, and for regression perhaps `validation_pairs`."""
    attributes: list[str]
    fingerprints: dict[str, str]
    prompts: list[Conversation] = field(default_factory=list)
    """For RLOO, the messages behind each example's `prompt` number."""


def check_data(recipe: Recipe) -> tuple[list[str], dict[str, str]]:
    """What can be checked without a model. Returns the attributes to learn, and each folder's fingerprint."""
    if recipe.method == "rloo":
        path = Path(recipe.dataset)
        return [], {"dataset": file_fingerprint(path) if path.is_file() else read_manifest(path)["fingerprint"]}
    kinds = {"dataset": "ratings" if recipe.method == "regression" else "pairs", "validation_pairs": "pairs"}
    manifests = {key: read_manifest(Path(getattr(recipe, key))) for key in kinds if getattr(recipe, key)}
    for key, manifest in manifests.items():
        if manifest["kind"] != kinds[key]:
            raise UserError(
                f"{getattr(recipe, key)} holds {manifest['kind']}, and `{key}` needs {kinds[key]} for "
                f"`method: {recipe.method}`. Name a folder of {kinds[key]}."
            )
    fingerprints = {key: manifest["fingerprint"] for key, manifest in manifests.items()}
    if recipe.method != "regression":
        return [], fingerprints

    known = manifests["dataset"]["attributes"]
    attributes = list(dict.fromkeys(recipe.attributes or known))
    weights = recipe.attribute_weights if isinstance(recipe.attribute_weights, dict) else {}
    for key, names, choices in (("attributes", attributes, known), ("attribute_weights", weights, attributes)):
        if unknown := [name for name in names if name not in choices]:
            hint = suggestion(unknown[0], choices)
            raise UserError(f"`{key}` names `{unknown[0]}`, which is not among {', '.join(choices)}.{hint}")
    if len(attributes) > 1 and recipe.attribute_weights != "fit" and not any(weights.values()):
        raise UserError("Several attributes need `attribute_weights` to make one reward: a table of weights, or `fit`.")
    return attributes, fingerprints


def load_inputs(recipe: Recipe, source: Source) -> Inputs:
    attributes, fingerprints = check_data(recipe)
    tokenizer = load_tokenizer(source, recipe.chat_template_path)
    if not source.has_head:
        check_template_ends_with_response(tokenizer)
    tokenizer.pad_token = choose_pad_token(tokenizer, recipe.pad_token)
    limit = position_limit(source.config, tokenizer) or math.inf
    if recipe.method == "rloo":
        prompts, by_split = prompt_splits(recipe, tokenizer, limit)
        return Inputs(tokenizer, by_split, [], fingerprints, prompts)

    folders = {"train": recipe.dataset, "validation": recipe.dataset, "validation_pairs": recipe.validation_pairs}
    splits = {}
    for name, folder in folders.items():
        if folder is None:
            continue
        rows = load_split(Path(folder), name.removesuffix("_pairs"))
        if recipe.loss != "regular" and any(row.get("margin") is None for row in rows):
            raise UserError(f"`loss: {recipe.loss}` needs strengths, and {folder} has none. Use `loss: regular`.")
        rated = () if name == "validation_pairs" else attributes
        where = f"The {name} split of {folder}"
        splits[name] = tokenise_split(rows, tokenizer, recipe.max_length, where, rated, recipe.method == "dpo")
    longest = max(len(ids) for split in splits.values() for example in split.examples for ids in example.sequences)
    if longest > limit:
        raise UserError(f"{source.name} takes {limit} tokens, and a row has {longest}. Set `max_length: {limit}`.")
    for index, name in enumerate(attributes):
        if all(math.isnan(example.target[index]) for example in splits["train"].examples):
            raise UserError(f"No training row of {recipe.dataset} rates `{name}`. Leave it out of `attributes`.")
    return Inputs(tokenizer, splits, attributes, fingerprints)
