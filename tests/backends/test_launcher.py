"""The real `accelerate launch`, with its own processes. Other tests fork their ranks."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from ranks import forked
from runs import ADAM, ROOT, assert_same_weights, launcher, with_preamble

import reward_recipes

pytestmark = pytest.mark.slow
TWO_RANKS = ("--multi_gpu", "--num_processes", 2)
OUR_LINES = re.compile(
    r"Data: |train: |validation: |The run trains|LoRA adapts|\d CPU process|Using the packed path|Step \d+ of|"
    r"The run has fewer than|"
    r"Validation at step|Training took|On validation|Worst probe|The model is in|Resuming from|Saved and stopped"
)
SLOW_SECOND_STEP = """
import time
from reward_recipes.training.trainer import PackedTrainer
real = PackedTrainer.training_step
def training_step(self, *arguments):
    time.sleep(7 * (self.state.global_step == 1))  # longer than Accelerate waits after SIGTERM
    return real(self, *arguments)
PackedTrainer.training_step = training_step
"""
PRINT_THREADS = "import atexit, torch; atexit.register(lambda: print(torch.get_num_threads(), 'threads'))"


def foreign_lines(printed):
    return [line for line in printed.splitlines() if not OUR_LINES.match(line)]


def launch(*words):
    return subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def terminated_after_step_1(process):
    printed = ""
    while "Step 1 of" not in printed and process.poll() is None:
        printed += process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    return printed + process.communicate(timeout=120)[0], process.returncode


def test_a_bare_launch_prints_only_our_lines_uses_every_core_and_saves_on_sigterm(
    tmp_path, recipe, cli, train, monkeypatch
):
    straight = train("straight", **ADAM)
    path = with_preamble(recipe(**ADAM, disable_tqdm=False), SLOW_SECOND_STEP + PRINT_THREADS)
    with monkeypatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")
        patch.delenv("MKL_NUM_THREADS", raising=False)
        process = launch(*launcher(), path)
    printed, status = terminated_after_step_1(process)
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    assert (foreign_lines(printed), status) == ([f"{cores} threads"], 0)
    assert "Saved and stopped at step 2 of 3" in printed
    printed = cli("train", recipe(**ADAM))
    assert printed.count("accuracy_strength") == 0 and printed.count("strength 1") == 1
    assert_same_weights(tmp_path / "run", straight, 1e-5)


def test_two_zero3_ranks_print_only_our_lines_save_on_sigterm_and_match_one_process(tmp_path, recipe, train):
    keys = ADAM | {"learning_rate": 0.001}
    path = recipe(**keys, accelerate_config=ROOT / "accelerate_configs/zero3.yaml")
    with_preamble(path, SLOW_SECOND_STEP.replace("7 *", "1 *"))
    printed, status = terminated_after_step_1(launch(*launcher(*TWO_RANKS), path))
    assert (foreign_lines(printed), status) == ([], 0) and "Saved and stopped" in printed
    forked(*launcher(*TWO_RANKS), path)
    assert_same_weights(tmp_path / "run", train("alone", **keys), 1e-3)


@pytest.mark.parametrize("options", [(), TWO_RANKS], ids=["one", "two"])
def test_a_refusal_is_all_that_is_printed(recipe, options):
    """The message does not depend on the libraries, so these ranks do not wait to import them."""
    refusal = "from reward_recipes.errors import *\nwith exit_on_user_error(): raise UserError('No data.')"
    process = launch(*launcher(*options), with_preamble(recipe(), refusal))
    assert (process.communicate(timeout=120)[0], process.returncode) == ("error: No data.\n", 2)


def test_other_programs_are_launched_as_ever(monkeypatch):
    from reward_recipes.backends import launcher

    monkeypatch.setattr(
        "sys.orig_argv",
        ["python", "accelerate", "launch", "--config_file", str(ROOT / "accelerate_configs/ddp.yaml"), "train.py"],
    )
    before = sys.excepthook, signal.pthread_sigmask(signal.SIG_BLOCK, [])
    launcher.adapt()
    assert (sys.excepthook, signal.pthread_sigmask(signal.SIG_BLOCK, [])) == before


def test_two_calls_in_one_process_are_independent(tmp_path, recipe):
    program = f"""
import os, reward_recipes
before = dict(os.environ)
sharded = {str(recipe(**ADAM, accelerate_config=ROOT / "accelerate_configs/zero3.yaml"))!r}
assert not reward_recipes.train(sharded, time_limit=0).finished
reward_recipes.train({str(recipe("plain", **ADAM))!r})
assert reward_recipes.train(sharded).finished and os.environ == before
"""
    printed = forked("python", "-c", program)
    assert re.findall(r"CPU process, ([\w -]+),", printed) == ["ZeRO-3", "no sharding", "ZeRO-3"]
    assert reward_recipes.train(tmp_path / "run.yaml").metrics["loss"] > 0
