"""Requests for a clean stop: SIGTERM, SIGUSR1 or a file named STOP. It imports no torch, so it can listen at once."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from reward_recipes import distributed

STOP = "STOP"
_signalled = threading.Event()
_folders: set[Path] = set()  # that this process is training in
started = psutil.Process().create_time()
"""When this run began, for `time_limit` and STOP."""


def start_clock() -> None:
    global started
    started = time.time()


def listen() -> None:
    """Take SIGUSR1 as a request to stop, and let SIGTERM through, which backends/launcher.py has blocked."""
    if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, lambda *_: _signalled.set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@contextmanager
def saving_on_sigterm() -> Iterator[None]:
    """Take SIGTERM as a request to stop. Outside the steps there is nothing to save, so there it ends the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: _signalled.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def watching(folder: Path) -> Iterator[None]:
    """Take a STOP file in `folder` as a request, also during a later stage elsewhere. Then withdraw any request."""
    _folders.add(folder)
    try:
        yield
    finally:
        _folders.discard(folder)
    _signalled.clear()
    (folder / STOP).unlink(missing_ok=True)


def is_requested() -> bool:
    """Whether any rank has been asked to stop. A STOP file that is older than this run was meant for an earlier one."""
    files = [folder / STOP for folder in _folders]
    has_file = any(file.exists() and file.stat().st_mtime >= started - 1 for file in files)
    return distributed.on_any_rank(has_file or _signalled.is_set())
