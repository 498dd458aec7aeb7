"""Two CPU ranks, started by the real `accelerate launch` on a recipe."""

import json
import shlex

import pytest
import torch
from grids import exhaustive
from ranks import forked
from runs import (
    ADAM,
    CONVERSATIONS,
    LORA,
    ROOT,
    assert_same_weights,
    launcher,
    logged,
    weights,
    with_preamble,
)
from tiny import plain_rewards, tiny_model

from reward_recipes import RewardModel, stages
from reward_recipes.data.prepared import load_split

pytestmark = pytest.mark.slow
CONFIGS = ROOT / "accelerate_configs"
# Steps of 4, 4 and 1 pairs, cut so that the ranks' work is unequal and the last step leaves one without any.
UNEVEN = {"loss": "scaled", "global_batch_size": 4, "micro_batch_tokens": 110, "gradient_checkpointing": True}
VALIDATION = ["eval_loss", "eval_accuracy", "eval_accuracy_strength_2", "eval_mean_reward", "accuracy"]


def plain_ranks():
    """What the bare command starts on a machine with two GPUs."""
    return launcher("--multi_gpu", "--num_processes", 2)


def deepspeed_ranks(config):
    return launcher("--config_file", CONFIGS / config, "--num_processes", 2)


def assert_same_curves(first, second, keys=("loss", "grad_norm", *VALIDATION)):
    for key in keys:
        assert logged(first, key) == pytest.approx(logged(second, key), abs=1e-4, rel=1e-4) != []


WATCH_LOADING = """
from reward_recipes.training import model
real = model.load_classifier
def load(*arguments, **keywords):
    loaded = real(*arguments, **keywords)
    weight = loaded[0].get_input_embeddings().weight
    print(f"holds {getattr(weight, 'ds_tensor', weight).numel()}")
    return loaded
model.load_classifier = load
"""
CHECKPOINT_ONE_LAYER = """
from reward_recipes.planning import plan
plan._micro_batchings = lambda *_: [plan.MicroBatching(1, 110)]
"""
POISON_ONE_RANK = """
from reward_recipes.methods.bradley_terry import BradleyTerryTrainer
real = BradleyTerryTrainer.losses
def losses(self, *arguments):
    values = real(self, *arguments)
    return (values - values.detach()).sqrt() if self.state.global_step == self.args.process_index == 1 else values
BradleyTerryTrainer.losses = losses
"""


def test_ddp_gives_one_process_gradients_and_figures(tmp_path, train, recipe):
    keys = UNEVEN | {"learning_rate": 0.1}
    forked(*plain_ranks(), recipe(**keys))
    alone = train("alone", **keys)
    assert_same_weights(tmp_path / "run", alone)
    assert_same_curves(tmp_path / "run", alone)


def test_plain_ranks_end_up_under_the_recipes_zero3_and_resume_exactly(tmp_path, train, recipe, language_model):
    keys = UNEVEN | ADAM | {"model_name_or_path": language_model, "learning_rate": 0.001}
    path = with_preamble(recipe(**keys, accelerate_config=CONFIGS / "zero3.yaml"), WATCH_LOADING)
    printed = forked(*plain_ranks(), path, "--time_limit", 0)
    assert printed.count(f"holds {384 * 32 // 2}") == 2
    assert "stopped at step 1" in printed
    assert "Resuming from" in forked(*plain_ranks(), path)
    run, alone = tmp_path / "run", train("alone", **keys)
    assert json.loads((run / "run.json").read_text())["packed"]
    assert_same_curves(run, alone)
    assert plain_rewards(run, CONVERSATIONS) == pytest.approx(plain_rewards(alone, CONVERSATIONS), abs=1e-3)


@pytest.mark.parametrize(("config", "adapter"), [("zero3.yaml", LORA), ("zero2.yaml", {}), ("zero3_offload.yaml", {})])
def test_a_launcher_with_deepspeed_wins_and_matches_one_process(
    tmp_path, train, recipe, language_model, config, adapter
):
    keys = UNEVEN | ADAM | adapter | {"model_name_or_path": language_model, "learning_rate": 0.001, "weight_decay": 0.1}
    path = recipe(**keys | {"gradient_checkpointing": "auto"}, accelerate_config=CONFIGS / "ddp.yaml")
    printed = forked(*deepspeed_ranks(config), with_preamble(path, WATCH_LOADING + CHECKPOINT_ONE_LAYER))
    assert "checkpointing on for up to 1 of 2 layers" in printed
    assert printed.count(f"holds {384 * 32 // (2 if 'zero3' in config else 1)}") == 2
    assert ("optimiser offload" in printed) == ("offload" in config)
    run, alone = tmp_path / "run", train("alone", **keys)
    assert_same_curves(run, alone)
    expected = RewardModel.load(alone).score(CONVERSATIONS)
    assert RewardModel.load(run).score(CONVERSATIONS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("config", "adapter"), [exhaustive("zero3_offload.yaml", {}), ("zero3.yaml", LORA | {"load_in_4bit": True})]
)
def test_bf16_zero3_trains_with_an_fp32_head(tmp_path, train, recipe, prepared, config, adapter):
    base = tiny_model(tmp_path / "base", hidden_size=64, head_dim=16, dtype=torch.bfloat16)
    keys = UNEVEN | ADAM | adapter | {"model_name_or_path": base, "learning_rate": 0.001, "bf16": True}
    forked(*plain_ranks(), recipe(**keys, accelerate_config=CONFIGS / config))
    run = tmp_path / "run"
    assert logged(run, "loss") == pytest.approx(logged(train("alone", **keys), "loss"), abs=0.05)
    assert all(value.numel() for value in weights(run).values())
    (highest,) = logged(run, "eval_max_reward")
    assert torch.tensor(highest).bfloat16().item() != highest
    rows = load_split(prepared / "pairs", "validation")
    rewards = RewardModel.load(run).score(
        [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    )
    assert max(rewards) == pytest.approx(highest, abs=0.05)


def test_nan_under_zero3_stops_every_rank(tmp_path, recipe):
    path = recipe(**ADAM, save_steps=1, accelerate_config=CONFIGS / "zero3.yaml")
    with_preamble(path, POISON_ONE_RANK)
    assert "the gradient is not finite" in forked(*plain_ranks(), path, succeeds=False)
    assert list((tmp_path / "run").rglob("*.safetensors")) == [tmp_path / "run" / "checkpoint-1" / "model.safetensors"]


def test_the_three_stages_run_under_zero3(tmp_path, recipe, train, language_model, prepared, cli, monkeypatch):
    first = {"method": "regression", "attribute_weights": {"helpfulness": 1, "verbosity": -0.5}}
    first |= ADAM | {"model_name_or_path": language_model, "dataset": prepared / "ratings", "learning_rate": 0.001}
    second = ADAM | {"loss": "scaled", "learning_rate": 0.001}
    out, start = tmp_path / "stages", shlex.join(map(str, deepspeed_ranks("zero3.yaml")))
    monkeypatch.setattr(stages, "_call", forked)
    recipes = recipe("first", **first), recipe("second", **second)
    cli(
        "stages",
        *recipes,
        "--out",
        out,
        "--factor",
        1.52,
        "--launcher",
        start,
    )

    weak = train("weak", **first)
    strong = train("strong", **second, model_name_or_path=weak)
    assert "ZeRO-3" in json.loads((out / "scaled_from_regression" / "run.json").read_text())["hardware"]
    assert_same_curves(out / "regression", weak, ["loss", "eval_mse_helpfulness"])
    assert_same_curves(out / "scaled_from_regression", strong, ["loss", "eval_loss"])
    name = "model.layers.0.mlp.up_proj.weight"
    before, after, result = (weights(out / each)[name] for each in ("regression", "scaled_from_regression", "expo"))
    torch.testing.assert_close(result, before + 1.52 * (after - before))
    report = (out / "comparison" / "report.html").read_text()
    assert all(name in report for name in ("regression", "scaled_from_regression", "expo"))


@pytest.mark.exhaustive
def test_fused_kernels_under_zero3_train_the_same_weights(tmp_path, train, recipe):
    """The compact optimiser's settings release every layer's weights after use, as at full size."""
    keys = UNEVEN | {"optim": "compact_adamw", "learning_rate": 1e-3, "accelerate_config": CONFIGS / "zero3.yaml"}
    assert "uncompiled" not in forked(*plain_ranks(), recipe(**keys, torch_compile=True))
    forked(*plain_ranks(), recipe("plain", **keys))
    assert_same_curves(tmp_path / "run", tmp_path / "plain", ["loss", "grad_norm"])
