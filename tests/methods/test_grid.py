"""Every method uses each column and key that it is given, or refuses it. None may be accepted and change nothing."""

from dataclasses import fields

import pytest
import torch
from runs import SGD, read_lines, weights, write_rows
from tiny import tiny_model
from transformers import GenerationConfig

import reward_recipes
from reward_recipes import UserError, prepare
from reward_recipes.data.prepared import load_split
from reward_recipes.methods import RECIPES
from reward_recipes.recipe.recipe import Recipe

KINDS = {
    "bt": "pairs",
    "dpo": "pairs",
    "justifier": "pairs",
    "rloo": "pairs",
    "regression": "ratings",
    "binary": "binary",
}
COLUMNS = {
    "weight": lambda number: 0.5 + number % 3,
    "probability": lambda number: 0.6 + 0.1 * (number % 3),
    "principle": lambda number: f"rule {number % 2}",
    "tools": lambda number: (
        [{"type": "function", "function": {"name": f"tool_{number}", "parameters": {}}}] * (number % 2)
    ),
}
# RLOO reads the prompts of pairs, and no part of their labels. To regression it is a rating that was not chosen.
NOT_READ = {("rloo", "probability"), ("regression", "probability")}
KEYS = {
    "loss": "margin",
    "ties": True,
    "length_debias": 1,
    "center_rewards_coefficient": 1,
    "beta": 0.7,
    "head_init_std": 0.5,
    "principle": "brevity",
    "verdict_only": True,
    "attributes": ["verbosity"],
    "missing_eos_penalty": 0,
    "temperature": 0.3,
    "weight_decay": 0.1,
}
# They choose or judge a model, and have tests of their own.
TESTED_APART = {"attribute_weights", "validation_pairs", "reward_model", "harden"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, prepared, language_model, reward_model):
    """Take one step of a method, with a further column or key. Return the weights, or None if that is refused."""
    results = {}
    policy = tiny_model(tmp_path_factory.mktemp("policy"))
    GenerationConfig(eos_token_id=list(range(1, 56))).save_pretrained(policy)  # about half of its samples end in time

    def rows_for(kind):
        if kind == "ratings":
            return read_lines(prepared / "ratings.jsonl")
        if kind == "binary":
            rows = read_lines(prepared / "binary.jsonl")[::2]
            return [{name: value for name, value in row.items() if name != "principle"} for row in rows]
        rows = read_lines(prepared / "pairs.jsonl")
        reason = {"justification": "@Response 1 is good."}
        pairs = [
            {"prompt": row["prompt"], "split": row["split"], "response_1": row["chosen"], "response_2": row["rejected"]}
            | {"preference_strength": -row["strength"] if number else 0}
            for number, row in enumerate(rows)
        ]
        return [pair | reason for pair in pairs]

    def train(method, column=None, **keys):
        folder = tmp_path_factory.mktemp(method)
        rows = rows_for(KINDS[method])
        if column:
            rows = [row | {column: COLUMNS[column](number)} for number, row in enumerate(rows)]
        prepare(write_rows(folder / "rows.jsonl", rows), folder / "data")
        if column and not any(column in row for row in load_split(folder / "data", "train")):
            return None  # `prep` has said that it left the column out
        recipe = SGD | {"method": method, "model_name_or_path": language_model, "chat_template_path": "plain_full"}
        recipe |= {"dataset": folder / "data", "output_dir": folder / "run", "global_batch_size": 4, "max_steps": 1}
        recipe |= {"eval_strategy": "no", "save_strategy": "no", "max_length": 1024}
        if method == "regression":
            recipe["attributes"] = ["helpfulness"]
        if method == "rloo":
            recipe |= {"reward_model": reward_model, "max_completion_length": 4, "max_steps": 2, "learning_rate": 0.1}
            recipe["model_name_or_path"] = policy
        try:
            return weights(reward_recipes.train(recipe | keys).output_dir)
        except UserError as error:
            assert (column or next(iter(keys))) in str(error)
            return None

    def is_used_or_refused(method, **change):
        changed = train(method, **change)
        if changed is None:
            return True
        if method not in results:
            results[method] = train(method)
        return not all(torch.allclose(value, changed[name], atol=1e-6) for name, value in results[method].items())

    return is_used_or_refused


@pytest.mark.slow
@pytest.mark.parametrize("method", KINDS)
def test_each_column_and_key_changes_the_weights_or_is_refused(trained, method):
    ignored = [name for name in COLUMNS if (method, name) not in NOT_READ and not trained(method, column=name)]
    ignored += [name for name, value in KEYS.items() if not trained(method, **{name: value})]
    assert ignored == []


def test_the_grid_has_every_key_that_a_method_adds():
    added = {key.name for name in KINDS for key in fields(RECIPES[name])} - {key.name for key in fields(Recipe)}
    assert added - KEYS.keys() - TESTED_APART == set()
