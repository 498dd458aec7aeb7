"""Adapt `accelerate launch` to a recipe, inside the launcher's own process.

The launcher prints its defaults, buries a refusal under tracebacks, and kills a run within seconds of SIGTERM. A recipe
cannot change that from its own process. So `reward_recipes.pth`, which Python reads as it starts, calls `adapt` when
the command is Accelerate's. A launch of any other program is left as it is.
"""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

REFUSAL_STATUS = 2
NOISE = ("had defaults used instead", "Sending process", f"failed (exitcode: {REFUSAL_STATUS})")


def adapt() -> None:
    words = sys.orig_argv
    is_launch = "launch" in words or "accelerate.commands.launch" in words
    has_recipe = any(map(_is_recipe, words))
    if not is_launch or not (has_recipe or "reward_recipes" in words):
        return
    for name in ("accelerate.commands.launch", "torch.distributed.elastic.multiprocessing.api"):
        logging.getLogger(name).addFilter(lambda record: not any(phrase in record.getMessage() for phrase in NOISE))
    sys.excepthook = _exit_quietly_after_a_refusal
    if (has_recipe or "train" in words or "harden" in words) and hasattr(signal, "sigwait"):
        # The ranks inherit this mask, and `stopping.listen` lifts it there.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_pass_on_sigterm, daemon=True).start()


def _is_recipe(word: str) -> bool:
    if word.endswith((".yaml", ".yml")):
        with suppress(OSError), Path(word).open("rb") as file:
            return b"reward_recipes.launch" in file.readline(200)
    return False


def _pass_on_sigterm() -> None:
    """Hand the signal to the ranks. The launcher never sees it, and so waits until they have saved and exited."""
    while signal.sigwait([signal.SIGTERM]):
        import psutil

        ranks = psutil.Process().children()
        if not ranks:
            os._exit(128 + signal.SIGTERM)
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.terminate()


def _exit_quietly_after_a_refusal(kind: type[BaseException], error: Any, traceback: Any) -> None:
    """A rank that refused has printed its message, and the launcher's own error adds nothing to that."""
    statuses = [failure.exitcode for failure in getattr(error, "failures", {}).values()]  # of torchrun's ranks
    if REFUSAL_STATUS in (*statuses, getattr(error, "returncode", None)):
        os._exit(REFUSAL_STATUS)
    sys.__excepthook__(kind, error, traceback)
