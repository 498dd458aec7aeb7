"""Every file that ships, found by glob, so that none can rot."""

import ast

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from families import family_model
from grids import exhaustive
from keys_page import keys_page
from runs import ROOT, logged, read_lines
from tiny import tiny_model

from reward_recipes import evaluate, methods
from reward_recipes.backends.sharding import given_backend
from reward_recipes.methods import read_recipe
from reward_recipes.storage.settings import read_yaml

RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))
NEWER = {
    "qwen3_5_9b_bt_lora": "qwen3_5",
    "qwen3_5_35b_moe_bt_lora": "qwen3_5_moe",
    "gemma4_e4b_bt_lora": "gemma4",
    "modernbert_bt": "modernbert",
}


def distinct_setting(path):
    recipe = read_recipe(path)
    family = NEWER.get(path.stem) or next((name for name in ("qwen", "gemma") if name in path.stem), "llama")
    return recipe.method, recipe.use_peft, recipe.quantized, getattr(recipe, "harden", False), family


ONE_OF_EACH = set({distinct_setting(path): path for path in RECIPES}.values())


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_is_a_program_with_a_header_and_only_keys_that_differ_from_the_defaults(path):
    recipe, text = read_recipe(path), path.read_text(encoding="utf-8")
    ast.parse(text)
    assert f"accelerate launch recipes/{path.name}" in text
    assert all(word in text for word in ("Hardware: ", "Values: ", "Run at this size: "))
    assert f"`{path.stem}`" in (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    first_to_tune = {"loss", "learning_rate", "beta", "num_generations", "max_completion_length"}
    written = read_yaml(path).keys() - {"launch", "method"} - first_to_tune
    assert [key for key in written if getattr(recipe, key) == getattr(type(recipe)(), key)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [path if path in ONE_OF_EACH else exhaustive(path) for path in RECIPES],
    ids=lambda path: path.stem,
)
def test_a_recipe_trains_and_its_model_scores_as_it_validated(tmp_path, cli, prepared, reward_model, path):
    recipe = read_recipe(path)
    family = next((name for name in ("qwen3", "gemma3") if name[:-1] in path.stem), "llama")
    base = tmp_path / "base"
    family_model(base, NEWER[path.stem]) if path.stem in NEWER else tiny_model(base, family, hidden_size=64)
    keys = {"model_name_or_path": base, "output_dir": tmp_path / "run"}
    keys |= {"dataset": prepared / {"regression": "ratings", "binary": "binary"}.get(recipe.method, "pairs")}
    keys |= {"reward_model": reward_model, "max_completion_length": 4} if recipe.method == "rloo" else {}
    keys |= {"validation_pairs": prepared / "pairs"} if getattr(recipe, "validation_pairs", None) else {}
    keys |= {"max_steps": 2, "global_batch_size": 4, "warmup_steps": 0}
    cli("train", path, *(f"--{key}={value}" for key, value in keys.items()))
    run = tmp_path / "run"
    assert logged(run, "step")[-1] == 2
    if recipe.method == "rloo":
        scores = [row["score"] for row in read_lines(run / "completions/step-2.jsonl")]
        assert logged(run, "eval_score")[-1] == pytest.approx(sum(scores) / len(scores))
    else:
        data = keys.get("validation_pairs") or keys["dataset"]
        results = evaluate(run, data, tmp_path / "eval", fast=recipe.method == "justifier")
        assert results["accuracy"] == pytest.approx(logged(run, "eval_accuracy")[-1], abs=0.12)  # one near tie may flip


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_every_config_as_we_do(path):
    config = load_config_from_file(str(path))
    ours = given_backend(read_recipe(RECIPES[0], ["--accelerate_config", str(path)]))
    assert getattr(ours, "stage", None) == config.deepspeed_config.get("zero_stage")
    assert ours.offloads_optimiser == (config.deepspeed_config.get("offload_optimizer_device") == "cpu")


def test_init_keeps_an_edited_recipe(tmp_path, cli):
    cli("init", tmp_path)
    assert (tmp_path / "recipes" / "demo.yaml").read_bytes() == (ROOT / "recipes" / "demo.yaml").read_bytes()
    (tmp_path / "recipes" / "demo.yaml").write_text("edited")
    assert "demo.yaml" in cli("init", tmp_path, status=2)
    assert (tmp_path / "recipes" / "demo.yaml").read_text() == "edited"


def test_the_page_of_keys_is_current_and_has_every_key_that_we_or_a_recipe_name():
    page = (ROOT / "docs/keys.md").read_text(encoding="utf-8")
    assert page == keys_page(methods.RECIPES), "run `make keys`"
    keys = {key for method in methods.RECIPES.values() for key in method.own_keys()}
    keys |= {key for path in RECIPES for key in read_yaml(path)} - {"launch"}
    assert [key for key in keys if f"| `{key}` |" not in page] == []
