"""What a run keeps on disk, and how it meets damage, a stop during start-up and ranks that share no folder."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from grids import exhaustive
from ranks import forked
from runs import ADAM, ROOT, assert_same_weights, launcher, logged, plan_of, run_command, weights, with_preamble
from tiny import tiny_model

from reward_recipes.hardware import GIB, Hardware
from reward_recipes.planning.advice import disk_use
from reward_recipes.training import run
from reward_recipes.training.saving import checkpoints, run_folder

EIGHT_STEPS = ADAM | {"max_steps": 8, "eval_steps": 1, "load_best_model_at_end": True}
FOUR_STEPS = ADAM | {"max_steps": 4, "save_steps": 1, "save_total_limit": 3}
WATCH_MEMORY = """
import json, os, time, weakref, torch
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
def note(kind, size):
    with open(os.environ["MEMORY_LOG"], "a") as file:
        print(json.dumps([time.monotonic(), kind, size]), file=file)
load = TorchCheckpointEngine.load
def watched_load(self, path, **more):
    loaded = load(self, path, **more)
    for tensor in torch.utils._pytree.tree_leaves(loaded) if "optim_states" in path else ():
        if isinstance(tensor, torch.Tensor):
            note("loaded", tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), note, "loaded", -tensor.nbytes)
    time.sleep(1)  # ranks that load at once are then sure to overlap
    return loaded
TorchCheckpointEngine.load = watched_load
"""


def size_of(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())


def unfinish(folder):
    run_folder.write_run(folder, run_folder.read_run(folder) | {"finished": False})


@pytest.mark.slow
def test_state_is_saved_less_often_and_only_the_newest_is_kept(tmp_path, cli, recipe, train, monkeypatch):
    keys = EIGHT_STEPS | {"model_name_or_path": tiny_model(tmp_path / "base", hidden_size=128, intermediate_size=512)}
    plain, path, folder = train("plain", **keys), recipe(**keys, save_state_steps=3), tmp_path / "run"
    seen, real = [], checkpoints.mark_complete

    def watch(checkpoint, resumable, *others, **named):
        real(checkpoint, resumable, *others, **named)
        seen.append((checkpoints.step_of(checkpoint), resumable, size_of(folder)))

    monkeypatch.setattr(checkpoints, "mark_complete", watch)
    cli("train", path)
    assert_same_weights(folder, plain, 0)
    assert [step for step, resumable, _ in seen if resumable] == [3, 6]
    planned = disk_use(plan_of(path, Hardware(1, 1, None, None)))
    assert 0.7 * planned.peak < max(size for *_, size in seen) < 1.02 * planned.peak
    assert not list(folder.rglob("optimizer.pt")) and size_of(folder) < 1.05 * planned.finished


@pytest.mark.slow
def test_a_crash_between_two_states_resumes_from_the_earlier_with_the_best_of_then(
    tmp_path, cli, recipe, train, monkeypatch
):
    keys, real = EIGHT_STEPS | {"learning_rate": 1e-4, "save_total_limit": 1}, checkpoints.remove_optimizer_state
    keys |= {"dataset": tmp_path / "same"}  # it validates on nearly its training row, so each step is a new best
    sides = {"chosen": "It is good", "rejected": "no"}
    rows = [sides | {"prompt": "Q", "split": "train"}, sides | {"prompt": "Q?", "split": "validation"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("prep", tmp_path / "rows.jsonl", "--out", keys["dataset"])

    def crash(folder, keep_newest):
        real(folder, keep_newest)
        if (folder / "checkpoint-5").exists():
            raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "remove_optimizer_state", crash)
        cli("train", path := recipe(**keys, save_state_steps=3), status=9)
    assert [checkpoints.step_of(each) for each in checkpoints.all_checkpoints(tmp_path / "run")] == [3, 5]
    assert "checkpoint-3." in cli("train", path).partition("Resuming from")[2]
    assert_same_weights(tmp_path / "run", train("straight", **keys), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("optimizer.pt", "lost"),
        ("model.safetensors", "one byte"),
        ("optimizer.pt", "one byte"),
        ("optimizer.pt", "zeroed"),
        ("optimizer.pt", "zeroed, with no hashes"),
        ("trainer_state.json", "zeroed"),
        ("whole.json", "zeroed"),
    ],
)
def test_a_damaged_checkpoint_is_kept_aside_and_the_one_before_is_used(tmp_path, cli, recipe, train, name, how):
    straight, folder = train("straight", **FOUR_STEPS), tmp_path / "run"
    unfinish(shutil.copytree(straight, folder, ignore=shutil.ignore_patterns("checkpoint-4")))
    content = (file := folder / "checkpoint-3" / name).read_bytes()
    damaged = bytearray(content if "byte" in how else len(content))
    if "byte" in how:
        damaged[len(content) // 4] ^= 1
    file.write_bytes(damaged)
    if how == "lost":
        file.unlink()
    if "no hashes" in how:  # as the first release wrote it
        record = json.loads((marker := file.with_name("whole.json")).read_text())
        marker.write_text(json.dumps({key: record[key] for key in ("format_version", "files")}))
    printed = cli("train", recipe(**FOUR_STEPS))
    assert "checkpoint-3 is damaged" in printed and f"Resuming from {folder / 'checkpoint-2'}" in printed
    assert (folder / "checkpoint-3.damaged1/model.safetensors").exists()
    assert_same_weights(folder, straight, 1e-6)


@pytest.mark.slow
def test_a_missing_best_checkpoint_and_missing_final_weights_are_said(cli, recipe, train):
    unfinish(folder := train(**EIGHT_STEPS))
    shutil.rmtree(best := folder / f"checkpoint-{run_folder.read_run(folder)['step']}")
    assert f"{best} was the best, but it is missing" in cli("train", recipe(**EIGHT_STEPS))
    assert_same_weights(folder, folder / "checkpoint-8", 0)
    (folder / "model.safetensors").unlink()
    assert "files of its model are gone" in cli("train", recipe(**EIGHT_STEPS), status=2)


def test_a_stop_file_during_start_up_stops_and_an_old_one_does_not(tmp_path, cli, recipe, monkeypatch):
    stop, real = tmp_path / "run/STOP", run.build_trainer
    with monkeypatch.context() as patch:
        patch.setattr(run, "build_trainer", lambda *arguments: stop.touch() or real(*arguments))
        assert "Stopped as asked" in cli("train", recipe())
    stop.parent.mkdir(exist_ok=True)
    stop.touch()
    os.utime(stop, (0, 0))
    assert "The model is in" in cli("train", recipe())


@pytest.mark.slow
def test_the_signal_during_the_imports_is_a_clean_stop(recipe):
    hook = """
import os, signal, sys
sys.addaudithook(lambda event, values: event == "import" and values[0] == "torch" and os.kill(os.getpid(), %d))
"""
    assert "Stopped as asked" in run_command(sys.executable, with_preamble(recipe(), hook % signal.SIGUSR1))


def test_ranks_with_separate_folders_are_refused(tmp_path, recipe):
    own_folder = """
import os, reward_recipes.distributed as ranks
ranks.SHARED_WITHIN_SECONDS = 1
os.mkdir(node := f"node{os.environ['RANK']}"), os.chdir(node)
"""
    path = with_preamble(recipe(output_dir="run"), own_folder)
    printed = forked(*launcher("--multi_gpu", "--num_processes", 2), path, succeeds=False, cwd=tmp_path)
    assert printed.count("Rank 1 does not see the files") == 1
    assert not list(tmp_path.glob("node*/run"))


@pytest.mark.slow
def test_with_offload_the_70b_recipe_saves_and_resumes_in_miniature_within_its_plan(tmp_path, prepared, monkeypatch):
    """It starts with the lock that a killed compilation leaves."""
    from torch.utils.cpp_extension import _get_build_directory

    base, folder = tiny_model(tmp_path / "base", hidden_size=128, intermediate_size=512), tmp_path / "run"
    keys = {"model_name_or_path": base, "dataset": prepared / "pairs", "output_dir": folder, "global_batch_size": 4}
    keys |= {"eval_steps": 1, "save_steps": 1, "save_state_steps": 2, "warmup_steps": 0}
    keys |= {"accelerate_config": "accelerate_configs/zero3_offload.yaml", "bf16": True}
    words = [f"--{key}={value}" for key, value in keys.items()]
    path = with_preamble(shutil.copyfile(ROOT / "recipes/llama70b_bt.yaml", tmp_path / "run.yaml"), WATCH_MEMORY)
    start = [*launcher("--multi_gpu", "--num_processes", 2), path, *words]
    monkeypatch.setenv("MEMORY_LOG", str(tmp_path / "first.jsonl"))
    assert "stopped at step 1" in forked(*start, "--time_limit", 0)
    monkeypatch.setenv("MEMORY_LOG", str(log := tmp_path / "second.jsonl"))
    Path(_get_build_directory("cpu_adam", False), "lock").touch()
    assert "Resuming from" in forked(*start)
    assert len(logged(folder, "loss")) == 3 and weights(folder) and not list(folder.rglob("*optim_states.pt"))

    plan = plan_of(path, Hardware(2, 2, 80 * GIB, None), words)
    events, host, count = (
        sorted(map(json.loads, log.read_text().splitlines())),
        plan.memory.host,
        plan.shape.parameters,
    )
    alive = peak = 0
    for _, kind, size in events:
        peak = max(peak, alive := alive + size * (kind == "loaded"))
    assert peak == pytest.approx(10 * count, rel=0.02)  # both ranks' moments, and one rank's copy of its masters
    held = 10 * count  # master weights, and gradients in bf16 and in fp32
    assert held + peak <= 1.01 * (sum(host.values()) - host["processes"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_compact"),
    [
        ("llama70b_regression", True),
        exhaustive("llama70b_dpo", True),
        ("llama70b_bt_lora", False),
        exhaustive("llama8b_bt", False),
    ],
)
def test_large_recipes_resume_in_miniature_as_they_began(tmp_path, prepared, language_model, name, is_compact):
    data = {"dataset": prepared / "pairs"}
    if "regression" in name:
        data = {"dataset": prepared / "ratings", "validation_pairs": prepared / "pairs"}
    keys = data | {
        "model_name_or_path": language_model,
        "output_dir": tmp_path / "run",
        "max_steps": 2,
        "global_batch_size": 4,
    }
    start = [sys.executable, ROOT / f"recipes/{name}.yaml", *(f"--{key}={value}" for key, value in keys.items())]
    as_planned = [
        "--accelerate_config=accelerate_configs/zero3.yaml",
        "--bf16",
        *["--optim=compact_adamw"] * is_compact,
    ]
    forked(*start, *as_planned, "--output_dir", tmp_path / "straight")
    forked(*start, *as_planned, "--time_limit", 0)
    printed = forked(*start)  # with `auto`, which on a CPU would choose no sharding for a new run
    assert "Resuming from" in printed and ("ZeRO-3 and the compact optimiser" if is_compact else "ZeRO-3") in printed
    assert_same_weights(tmp_path / "run", tmp_path / "straight", 0)
