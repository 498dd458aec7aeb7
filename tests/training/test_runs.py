import json
import os
import shutil
import signal
import sys

import pytest
import torch
from ranks import forked
from runs import ADAM, LORA, assert_same_weights, logged, weights
from tiny import tiny_model

from reward_recipes.data import Options
from reward_recipes.methods.bradley_terry import BradleyTerryTrainer
from reward_recipes.prep import prepare
from reward_recipes.storage.outputs import lock
from reward_recipes.training.saving import checkpoints, run_folder

FOUR_STEPS = ADAM | {"max_steps": 4, "save_steps": 1, "save_total_limit": 9, "lr_scheduler_type": "linear"}


@pytest.fixture
def at_step(monkeypatch):
    """Have `action(losses)` happen once, in the given step."""

    def arrange(step, action):
        real, pending = BradleyTerryTrainer.losses, [action]

        def losses(self, *arguments):
            values = real(self, *arguments)
            if self.model.training and self.state.global_step == step - 1 and pending:
                changed = pending.pop()(values)
                return values if changed is None else changed
            return values

        monkeypatch.setattr(BradleyTerryTrainer, "losses", losses)

    return arrange


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "how"),
    [("llama", {}, "file"), ("llama", LORA | {"lora_dropout": 0.2}, "signal"), ("gemma3", {}, "file")],
)
def test_two_and_two_steps_equal_four(tmp_path, train, cli, recipe, at_step, family, keys, how):
    keys = FOUR_STEPS | keys | {"model_name_or_path": tiny_model(tmp_path / "base", family), "save_steps": 100}
    whole, run = train("whole", **keys), tmp_path / "run"
    at_step(2, lambda _: (run / "STOP").touch() if how == "file" else os.kill(os.getpid(), signal.SIGUSR1))
    assert "stopped at step 2 of 4" in cli("train", recipe(**keys))
    assert "has not finished" in cli("export", run, "--out", tmp_path / "export", status=2)
    assert "Resuming from" in cli("train", recipe(**keys))
    assert_same_weights(run, whole, tolerance=1e-6)
    for key in ("loss", "num_tokens"):
        assert logged(run, key) == pytest.approx(logged(whole, key), abs=1e-6)


def test_a_time_limit_saves_and_exits(tmp_path, cli, recipe):
    assert "stopped at step 1" in cli("train", recipe(**ADAM, time_limit="0:00:01", save_strategy="no"))
    assert checkpoints.complete_checkpoints(tmp_path / "run") == [tmp_path / "run" / "checkpoint-1"]


@pytest.mark.slow
def test_a_kill_during_a_save_loses_only_that_checkpoint(tmp_path, train, cli, recipe):
    whole, path, run = train("whole", **FOUR_STEPS), recipe(**FOUR_STEPS), tmp_path / "run"
    program = (
        "import os, runpy, signal, sys, torch; save = torch.save\n"
        "def dying(value, path):\n"
        "    save(value, path)\n"
        "    if str(path).endswith('checkpoint-3/optimizer.pt'):\n"
        "        os.truncate(path, 100), os.kill(os.getpid(), signal.SIGKILL)\n"
        "torch.save = dying; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    forked(sys.executable, "-c", program, path, succeeds=False)
    assert (run / "checkpoint-3" / "optimizer.pt").stat().st_size == 100
    assert f"Resuming from {run / 'checkpoint-2'}" in cli("train", path)
    assert_same_weights(run, whole, tolerance=1e-6)


@pytest.mark.parametrize("lost", ["checkpoint-4/optimizer.pt", None])
@pytest.mark.slow
def test_a_run_that_died_at_its_end_takes_no_extra_step(tmp_path, train, cli, recipe, lost):
    whole = train("whole", **FOUR_STEPS)
    run = shutil.copytree(whole, tmp_path / "run")
    run_folder.write_run(run, run_folder.read_run(run) | {"finished": False})
    for name in filter(None, ["model.safetensors", "config.json", lost]):
        (run / name).unlink()
    assert "Step " not in cli("train", recipe(**FOUR_STEPS))
    assert_same_weights(run, whole, tolerance=1e-6)
    assert len(logged(run, "loss")) == 4


def test_a_finished_run_is_left_as_it_is_and_a_changed_one_is_refused(tmp_path, train, cli, recipe, prepared):
    run = train()
    before = contents(run)
    assert "finished" in cli("train", recipe(logging_steps=5, micro_batch_tokens=99))
    assert "learning_rate (1.0 → 0.5)" in cli("train", recipe(learning_rate=0.5), status=2)
    prepare([prepared / "pairs.jsonl"], tmp_path / "other", Options(margins={1: 1, 2: 1, 3: 5}))
    assert "content of dataset" in cli("train", recipe(dataset=tmp_path / "other"), status=2)
    other = tiny_model(tmp_path / "base", head=True, seed=5)
    assert "base model's weights" in cli("train", recipe(model_name_or_path=other), status=2)
    assert contents(run) == before


def test_overwrite_leaves_nothing_stale_and_spares_foreign_folders(tmp_path, train, cli, recipe):
    run = train(**FOUR_STEPS)
    assert "--overwrite" in cli("train", recipe(**LORA), status=2)
    cli("train", recipe(**LORA), "--overwrite")
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-1"]
    assert [path.name for path in run.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert "hidden_size" not in (run / "config.json").read_text()
    assert "holds other files" in cli("train", recipe(output_dir=tmp_path), "--overwrite", status=2)
    assert "made from" in cli("train", recipe(model_name_or_path=run), "--overwrite", status=2)


def test_a_second_run_cannot_share_a_folder(tmp_path, cli, recipe):
    with lock(tmp_path / "run"):
        assert "Another run is writing" in cli("train", recipe(), status=2)


def test_a_home_folder_is_the_same_place_for_the_checks_and_the_weights(tmp_path, cli, recipe, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("train", recipe(output_dir="~/there"))
    assert run_folder.read_run(tmp_path / "there")["finished"]


def test_copies_of_checkpoints_are_left_alone(tmp_path, cli, recipe):
    path, run = recipe(**FOUR_STEPS | {"save_total_limit": 1}), tmp_path / "run"
    cli("train", path, "--time_limit", 0)
    for name in ("checkpoint-best", "checkpoint-1_keep", "checkpoint-1-keep"):
        shutil.copytree(run / "checkpoint-1", run / name)
    cli("train", path)
    assert len(list(run.glob("checkpoint-*"))) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"optim": "adamw_torch", "adam_beta2": 98}, "Invalid beta parameter"),
        ({"attn_implementation": "sdpaa", "packing": False}, "sdpaa"),
        ({"activation_offloading": True}, "`activation_offloading` moves activations off a GPU"),
        (LORA | {"lora_modules_to_save": ["embed_tokenz"]}, "`lora_modules_to_save` names `embed_tokenz`"),
    ],
)
def test_a_bad_setting_is_a_plain_error_that_replaces_nothing(train, cli, recipe, keys, message):
    before = contents(run := train())
    assert message in cli("train", recipe(**keys), "--overwrite", status=2)
    assert contents(run) == before


def test_an_adapter_goes_on_training_only_with_its_own_layers(train, cli, recipe):
    first = train("first", **LORA, lora_target_modules="q_proj,v_proj")
    assert "trains other layers" in cli("train", recipe(model_name_or_path=first, **LORA), status=2)


def test_starting_from_a_model_that_is_read_elsewhere_says_so(tmp_path, cli, recipe):
    base = tiny_model(tmp_path / "base", head=True, pad_token_id=1)
    assert "starts from other rewards" in cli("train", recipe(model_name_or_path=base))
    assert "different tokens" in cli("expo", base, tmp_path / "run", "--factor", 0, "--out", tmp_path / "x", status=2)


@pytest.mark.parametrize(
    ("fault", "what"),
    [
        (lambda losses: losses * torch.nan, "the loss"),
        (lambda losses: (losses - losses.detach()).sqrt(), "the gradient"),
    ],
)
def test_nan_stops_the_run_and_the_last_good_checkpoint_stays(tmp_path, cli, recipe, at_step, fault, what):
    at_step(3, fault)
    printed = cli("train", recipe(**FOUR_STEPS | {"save_total_limit": 1}), status=2)
    run = tmp_path / "run"
    assert f"{what} is not finite" in printed
    assert list(run.rglob("*.safetensors")) == [run / "checkpoint-2" / "model.safetensors"]
    assert all(value.isfinite().all() for value in weights(run / "checkpoint-2").values())


def test_the_best_checkpoint_becomes_the_output_and_outlives_rotation(train):
    run = train(**ADAM, max_steps=8, eval_steps=1, save_total_limit=1, load_best_model_at_end=True)
    losses = logged(run, "eval_loss")
    best = 1 + losses.index(min(losses))
    assert best < 8 == len(losses)
    assert {path.name for path in run.glob("checkpoint-*")} == {f"checkpoint-{best}", "checkpoint-8"}
    assert_same_weights(run, run / f"checkpoint-{best}", tolerance=0)
    assert json.loads((run / "run.json").read_text())["validation"]["loss"] == min(losses)


def test_without_checkpoints_the_model_is_still_saved(train):
    assert_same_weights(train("none", save_strategy="no"), train(), tolerance=0)


def test_a_run_that_is_all_warm_up_says_so(cli, recipe):
    assert "learning rate of 0" in cli("train", recipe(warmup_steps=3, lr_scheduler_type="linear"))
