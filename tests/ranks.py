"""Processes and ranks that are forked from a warm parent. Each new Python would spend 15 s on importing the libraries.

`forked` takes the words of a command, as `run_command` does. Accelerate's real launcher reads its arguments and sets up
the environment, and only torchrun's starting of the ranks is replaced.
"""

import atexit
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

TIMEOUT_SECONDS = 600
_parent = None


def start_warm_parent():
    """Fork it before any test has run, so that it holds no test's threads, patches or state."""
    global _parent
    _parent, child = multiprocessing.Pipe()
    if os.fork() == 0:
        _parent.close()
        os.closerange(3, child.fileno())  # pytest-xdist waits for its own pipes to close
        with suppress(EOFError, KeyboardInterrupt):
            _serve(child)
        os._exit(0)
    child.close()


def forked(*words, succeeds=True, cwd=None, env=None):
    """Run `python ...`, `reward-recipes ...` or `accelerate launch ...`, and return all that it printed."""
    with tempfile.NamedTemporaryFile("r") as output:
        _parent.send((list(map(str, words)), str(cwd or Path.cwd()), dict(env or os.environ), output.name))
        status, printed = _parent.recv(), output.read()
    assert (status == 0) == succeeds, f"exit status {status}\n{printed}"
    return printed


def _serve(connection):
    while True:
        words, folder, environment, output = connection.recv()
        with open(os.devnull, "w") as nothing, patch("sys.stdout", nothing), patch("sys.stderr", nothing):  # noqa: PTH123
            for module in ("deepspeed", "accelerate.commands.launch", "reward_recipes.methods"):
                importlib.import_module(module)
        _remember_the_cpu()
        pid = _fork(_run_command, words, folder, environment, output)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


@cache
def _remember_the_cpu():
    """DeepSpeed asks about it in every rank, and each answer takes over a second."""
    cpuinfo = importlib.import_module("cpuinfo")
    cpuinfo.get_cpu_info = cpuinfo.get_cpu_info().copy


def _fork(function, *arguments):
    """Run the function in a child, which then exits as Python does."""
    if pid := os.fork():
        return pid
    status = 0
    try:
        atexit._clear()
        signal.alarm(TIMEOUT_SECONDS)
        function(*arguments)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _run_command(words, folder, environment, output):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = open(descriptor, "w", buffering=1)  # noqa: PTH123, SIM115
    program, *arguments = words
    if Path(program).name == "accelerate":
        sys.argv = arguments
        with patch("torch.distributed.run.run", _run_ranks):
            importlib.import_module("accelerate.commands.launch").main()
    else:
        _run_python(["-m", "reward_recipes", *arguments] if Path(program).name == "reward-recipes" else arguments)


def _run_python(arguments):
    sys.path.insert(0, str(Path.cwd()))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _run_ranks(args):
    """Do as torchrun does on one node: once a rank has failed, the others are stopped."""
    count, command = (
        str(args.nproc_per_node),
        ["-m"] * bool(args.module) + [args.training_script, *args.training_script_args],
    )
    os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")
    os.environ["MASTER_PORT"] = str(args.master_port)
    with tempfile.TemporaryDirectory() as logs:
        running = set()
        for rank in map(str, range(int(count))):
            os.environ.update(RANK=rank, LOCAL_RANK=rank, TORCHELASTIC_ERROR_FILE=f"{logs}/{rank}/error.json")
            running.add(_fork(_run_python, command))
        while running:
            pid, status = os.wait()
            running.discard(pid)
            if status:
                time.sleep(0.5)
                for other in running:
                    os.kill(other, signal.SIGKILL)
                sys.exit(1)
