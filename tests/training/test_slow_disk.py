"""Saving on a slow disk, by a simulated clock: steps and synced bytes advance it, and the scheduler's limit kills."""

import os
import shlex
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from ranks import forked
from runs import ADAM, ROOT, assert_same_weights, launcher, plan_of, with_preamble
from tiny import tiny_model
from transformers import TrainerCallback

import reward_recipes
from reward_recipes.storage import outputs
from reward_recipes.training.saving import checkpoints, schedule, stopping
from reward_recipes.training.saving.schedule import BackgroundWriter

STEP_SECONDS = 60
ONLY_BY_THE_CLOCK = {"eval_steps": 7, "save_state_steps": 0, "load_best_model_at_end": True}


class Killed(BaseException):
    pass


class Machine(TrainerCallback):
    def __init__(self, monkeypatch, disk_rate, limit=float("inf")):
        self.now, self.disk_rate, self.limit = 0.0, disk_rate, limit
        self.synced, self.saving_seconds = set(), 0.0
        clock = SimpleNamespace(time=lambda: self.now)
        for module in (schedule, stopping):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(stopping, "started", stopping.started)  # restored afterwards
        monkeypatch.setattr(outputs, "_fsync", self.sync)

    def advance(self, seconds):
        self.now += seconds
        if self.now > self.limit:
            raise Killed

    def sync(self, path):
        if path.is_file() and (path, path.stat().st_mtime_ns) not in self.synced:
            self.synced.add((path, path.stat().st_mtime_ns))
            if "disk-test" in path.name:
                self.now += path.stat().st_size / self.disk_rate
            elif "checkpoint-" in str(path):
                self.saving_seconds += path.stat().st_size / self.disk_rate
                self.advance(path.stat().st_size / self.disk_rate)

    def on_step_begin(self, *_, **__):
        self.advance(STEP_SECONDS)


@pytest.fixture
def long_run(tmp_path, recipe, monkeypatch):
    """Return a recipe of 200 steps, and the disk rate at which a save of its state takes so many minutes."""
    base = tiny_model(tmp_path / "base", hidden_size=64, intermediate_size=256)
    monkeypatch.setattr(schedule, "TEST_BYTES", 4096)

    def make(save_minutes, **keys):
        path = recipe(**ADAM | {"model_name_or_path": base, "max_steps": 200, "global_batch_size": 1} | keys)
        return path, plan_of(path).memory.checkpoint / (60 * save_minutes)

    return make


@pytest.mark.slow
@pytest.mark.parametrize(("save_minutes", "limit_minutes"), [(16, 50), (16, 100), (2, 25)])
@pytest.mark.parametrize("keys", [{}, ONLY_BY_THE_CLOCK], ids=["plain", "best"])
def test_a_time_limit_leaves_a_complete_checkpoint_of_the_last_step(
    tmp_path, long_run, monkeypatch, capsys, keys, save_minutes, limit_minutes
):
    path, disk_rate = long_run(save_minutes, **keys)
    machine = Machine(monkeypatch, disk_rate, limit=60 * limit_minutes)
    assert not reward_recipes.train(path, [machine], time_limit=limit_minutes).finished
    step = checkpoints.step_of(checkpoints.find_resume_point(tmp_path / "run"))
    assert f"Saved and stopped at step {step} of" in capsys.readouterr().out
    assert machine.now > 60 * (limit_minutes - 4 * save_minutes - 8)  # nor does it stop needlessly early


@pytest.mark.slow
@pytest.mark.parametrize(("save_minutes", "saved_step"), [(1, 62), (16, 86)])
def test_state_is_saved_every_half_hour_or_as_seldom_as_a_slow_disk_requires(
    tmp_path, long_run, monkeypatch, save_minutes, saved_step
):
    """A save and the reading of its weights take 4/3 of `save_minutes`, and `auto` waits four times as long."""
    path, disk_rate = long_run(save_minutes, eval_strategy="no", max_steps=120)
    machine = Machine(monkeypatch, disk_rate, limit=60 * (saved_step + 5 + 2 * save_minutes))
    with pytest.raises(Killed):
        reward_recipes.train(path, [machine])
    resume_point = checkpoints.find_resume_point(tmp_path / "run")
    assert checkpoints.step_of(resume_point) == pytest.approx(saved_step, abs=1)
    assert machine.saving_seconds < machine.now / 4


@pytest.mark.slow
def test_the_slurm_script_gives_the_run_the_time_that_the_job_has_left(tmp_path, long_run, monkeypatch):
    path, disk_rate = long_run(16)
    stand_ins = {
        "scontrol": "echo node1",
        "squeue": f'[ "$SLURM_TIME_FORMAT" = %s ] && echo {int(time.time()) + 3630}',
        "srun": 'shift; SLURM_NODEID=3 "$@"',
        "accelerate": 'echo "$@"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-4]", "SLURM_NNODES": "4", "SLURM_GPUS_ON_NODE": "8"}
    script = ["bash", ROOT / "accelerate_configs/slurm.sbatch", path, "out", "--seed", "1"]
    command = subprocess.check_output(script, env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    launch, _, overrides = command.partition(f" -m reward_recipes train {path} ")
    assert "--machine_rank 3 " in launch and launch.endswith("--num_processes 32")
    assert shlex.split(overrides) == ["--output_dir", "out", "--time_limit", "58", "--seed", "1"]

    reward_recipes.train(path, [Machine(monkeypatch, disk_rate, limit=3630)], time_limit=58)
    assert checkpoints.find_resume_point(tmp_path / "run")


STALL_WRITING = """
import threading, transformers
from reward_recipes.training.saving.schedule import Schedule
next_step, save, step_end = threading.Event(), transformers.PreTrainedModel.save_pretrained, Schedule.on_step_end
def save_pretrained(self, folder, **options):
    if str(folder).endswith("checkpoint-1"):
        assert next_step.wait(60), "training waited for the disk"
    save(self, folder, **options)
def on_step_end(self, args, state, *more, **others):
    state.global_step == 2 and next_step.set()
    step_end(self, args, state, *more, **others)
transformers.PreTrainedModel.save_pretrained, Schedule.on_step_end = save_pretrained, on_step_end
"""


@pytest.mark.slow
def test_under_zero3_steps_go_on_while_weights_are_written_and_those_are_the_saved_steps_weights(
    tmp_path, recipe, train
):
    keys = ADAM | {"learning_rate": 0.001, "save_steps": 1, "save_state_steps": 0, "save_total_limit": 3}
    path = recipe(**keys, accelerate_config=ROOT / "accelerate_configs/zero3.yaml")
    forked(*launcher("--multi_gpu", "--num_processes", 2), with_preamble(path, STALL_WRITING))
    alone = train("alone", **keys)
    for name in ("checkpoint-1", "checkpoint-2"):
        assert checkpoints.damage(tmp_path / "run" / name) is None
        assert_same_weights(tmp_path / "run" / name, alone / name, 3e-4)


def test_optimiser_state_is_not_read_back_and_hashing_does_not_hold_up_the_steps(recipe, monkeypatch):
    hashed, real = [], checkpoints._hash
    real_record, threads = checkpoints.record_hashes, {}
    monkeypatch.setattr(checkpoints, "_hash", lambda path: hashed.append(path.name) or real(path))

    def record_hashes(checkpoint: Path):
        threads[checkpoint.name] = threading.current_thread()
        real_record(checkpoint)

    monkeypatch.setattr(checkpoints, "record_hashes", record_hashes)
    reward_recipes.train(recipe(**ADAM, save_steps=1))
    assert "model.safetensors" in hashed and "optimizer.pt" not in hashed
    assert threads["checkpoint-1"] is not threading.main_thread()


def test_after_a_failed_write_nothing_is_marked_complete():
    writer, done = BackgroundWriter(), []
    writer.submit(lambda: Path("/dev/full").write_bytes(b"weights"))
    writer.submit(lambda: done.append("marked"))
    with pytest.raises(OSError, match="No space"):
        writer.wait()
    assert done == []
