"""Requests for a clean stop: SIGUSR1, or a file named STOP. This imports no torch, so it can listen from the start."""

import signal
import threading
import time
from pathlib import Path

import psutil

STOP = "STOP"
_signalled = threading.Event()
started = psutil.Process().create_time()
"""When this run began, for `time_limit` and STOP."""


def start_clock() -> None:
    global started
    started = time.time()


def listen() -> None:
    if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, lambda *_: _signalled.set())


def is_requested(folder: Path) -> bool:
    """A STOP file that is older than this run was meant for an earlier one."""
    file = folder / STOP
    return _signalled.is_set() or (file.exists() and file.stat().st_mtime >= started - 1)


def forget(folder: Path) -> None:
    _signalled.clear()
    (folder / STOP).unlink(missing_ok=True)
