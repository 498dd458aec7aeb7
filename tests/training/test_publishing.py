"""A pre-empted run loses at most a step, an old model stays until a new one exists, and a verdict is earned."""

import json
import os
import shlex
import signal

import numpy as np
import pytest
from runs import ADAM, CONVERSATIONS, assert_same_weights, logged, write_rows
from tiny import plain_rewards
from transformers import TrainerCallback

import reward_recipes
from reward_recipes.data.prepared import load_split
from reward_recipes.methods.bradley_terry import BradleyTerryTrainer
from reward_recipes.training import run
from reward_recipes.training.saving import checkpoints


class AtStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def crash(*_):
    raise KeyboardInterrupt


def test_sigterm_saves_the_step_that_it_interrupts(tmp_path, recipe, train):
    stop = AtStep(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert not reward_recipes.train(recipe(**ADAM), [stop]).finished
    assert checkpoints.all_checkpoints(tmp_path / "run") == [tmp_path / "run/checkpoint-2"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_same_weights(train(**ADAM), train("straight", **ADAM), 1e-6)


@pytest.mark.parametrize("keys", [{"save_steps": 1, "save_state_steps": 2}, {"save_strategy": "no"}])
@pytest.mark.parametrize("killed_in", ["publish", "_write_final_checkpoint"])
def test_a_run_that_is_killed_at_its_end_publishes_without_training_again(
    tmp_path, cli, recipe, train, monkeypatch, capsys, keys, killed_in
):
    straight = train("straight", **ADAM | keys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run if killed_in == "publish" else BradleyTerryTrainer, killed_in, crash)
        reward_recipes.train(recipe(**ADAM | keys))
    nothing_was_saved = killed_in == "_write_final_checkpoint" and "save_strategy" in keys
    capsys.readouterr()
    assert ("Step 3 of 3" in cli("train", recipe(**ADAM | keys))) == nothing_was_saved
    assert_same_weights(tmp_path / "run", straight, 0)
    assert logged(tmp_path / "run", "loss") == logged(straight, "loss")


def test_overwrite_keeps_the_old_model_until_the_new_one_exists(cli, recipe, train):
    folder = train()
    old = {path: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != "run.json"}
    assert "The old model stays" in cli("train", recipe(**ADAM), "--overwrite", "--time_limit", 0)
    assert {path: path.read_bytes() for path in old} == old
    assert "has not finished" in cli("export", folder, "--out", folder.with_name("export"), status=2)
    cli("train", recipe(**ADAM))
    assert_same_weights(folder, train("straight", **ADAM), 1e-6)
    assert not list(folder.glob(".replaced*"))


def test_an_overwrite_that_is_stopped_while_it_loads_does_not_pass_for_finished(cli, recipe, train, monkeypatch):
    folder, real = train(), run.build_trainer
    with monkeypatch.context() as patch:
        patch.setattr(run, "build_trainer", lambda *arguments: (folder / "STOP").touch() or real(*arguments))
        assert "Stopped as asked" in cli("train", recipe(**ADAM), "--overwrite")
    with pytest.raises(reward_recipes.UserError, match="has not finished"):
        reward_recipes.RewardModel.load(folder)
    assert_same_weights(train(**ADAM), train("straight", **ADAM), 1e-6)


def test_overwrite_spares_an_edited_card(cli, recipe, train):
    (card := train() / "README.md").write_text("Mine.")
    assert "README.md" in cli("train", recipe(), "--overwrite", status=2)
    assert card.read_text() == "Mine."


def test_damage_anywhere_in_a_large_file_is_found(tmp_path):
    with (weights := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**28)
    checkpoints.mark_complete(tmp_path, True, None, {})
    checkpoints.record_hashes(tmp_path)
    assert checkpoints.damage(tmp_path) is None
    with weights.open("r+b") as file:
        file.seek(2**27 + 200_000)
        file.write(b"x")
    assert checkpoints.damage(tmp_path) == "model.safetensors has changed"


def test_validation_leaves_out_what_an_earlier_stage_was_trained_on(tmp_path, cli, recipe, train, prepared):
    first, seen, fresh = train("first"), *(load_split(prepared / "pairs", name) for name in ("train", "validation"))
    for name, held_out in (("some", seen[:4] + fresh[5:]), ("all", seen)):
        rows = [row | {"split": "train"} for row in fresh[:5]] + [row | {"split": "validation"} for row in held_out]
        reward_recipes.prepare(write_rows(tmp_path / f"{name}.jsonl", rows), tmp_path / f"{name}_data")
    printed = cli("train", recipe("some", model_name_or_path=first, dataset=tmp_path / "some_data"))
    assert "validation: 4 of 8 rows kept; dropped 4 with a response that is trained on" in printed
    printed = cli("train", recipe("all", model_name_or_path=first, dataset=tmp_path / "all_data"))
    assert "they prove nothing" in printed and "On validation" not in printed


def test_the_published_weights_carry_their_own_scale_and_probe(cli, recipe, tmp_path, prepared):
    printed = cli("train", recipe(**ADAM, max_steps=8, eval_steps=4, load_best_model_at_end=True))
    folder, rows = tmp_path / "run", load_split(prepared / "pairs", "validation")
    rewards = plain_rewards(folder, [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")])
    stored = json.loads((folder / "reward_model.json").read_text())
    assert [stored["reward_mean"], stored["reward_deviation"]] == pytest.approx(
        [np.mean(rewards), np.std(rewards)], abs=1e-4
    )
    normalised = reward_recipes.RewardModel.load(folder, normalise=True).score(CONVERSATIONS)
    assert normalised == pytest.approx(
        (plain_rewards(folder, CONVERSATIONS) - np.mean(rewards)) / np.std(rewards), abs=1e-3
    )
    assert "Worst probe" not in printed  # so short a run pays for none, and gives the command
    cli(*shlex.split(printed.partition("To run it: reward-recipes")[2].splitlines()[0]))

    printed = cli("train", recipe("long", **ADAM, max_steps=75, eval_steps=75))
    (line,) = [line for line in printed.splitlines() if line.startswith("Worst probe")]
    assert line in (tmp_path / "long/README.md").read_text()


def test_trackers_are_given_the_recipes_own_keys(recipe):
    class Tracker(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.config = args.to_dict()

    reward_recipes.train(recipe(loss="scaled"), [tracker := Tracker()])
    assert (
        tracker.config.items() >= {"loss": "scaled", "method": "bt", "global_batch_size": 9, "learning_rate": 1}.items()
    )
    assert "per_device_train_batch_size" not in tracker.config
