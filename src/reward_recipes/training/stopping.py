"""Requests for a clean stop: SIGUSR1, or a file named STOP. This imports no torch, so it can listen from the start."""

import signal
import threading
from pathlib import Path

import psutil

STOP = "STOP"
_signalled = threading.Event()


def listen() -> None:
    if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, lambda *_: _signalled.set())


def is_requested(folder: Path) -> bool:
    """A STOP file that is older than this process was meant for an earlier one."""
    file = folder / STOP
    return _signalled.is_set() or (file.exists() and file.stat().st_mtime >= psutil.Process().create_time() - 1)


def forget(folder: Path) -> None:
    _signalled.clear()
    (folder / STOP).unlink(missing_ok=True)
