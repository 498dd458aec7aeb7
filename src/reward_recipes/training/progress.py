"""Progress as readable lines under one bar, in place of the Trainer's dicts. The loggers still get every figure."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback
from typing_extensions import override

from reward_recipes import distributed

_SHOWN = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.1%}",
    "reward": "reward {:.3f}",
    "kl": "KL {:.3f}",
    "grad_norm": "gradient norm {:.3g}",
    "learning_rate": "learning rate {:.2e}",
}


class Progress(TrainerCallback):
    def __init__(self, headline: Callable[[dict[str, float]], str]) -> None:
        self.headline = headline

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # With None the bar shows only on a terminal. Stderr is never one, since `accelerate launch` pipes it.
        is_hidden = True if args.disable_tqdm or not state.is_world_process_zero else None
        bar = partial(tqdm, unit=" steps", leave=False, disable=is_hidden, file=sys.stdout)
        self.bar = bar(initial=state.global_step, total=state.max_steps)

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    @override
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "eval_runtime" in logs:
            metrics = {name.removeprefix("eval_"): value for name, value in logs.items()}
            line = f"Validation at step {state.global_step}: {self.headline(metrics)}"
        elif "train_runtime" in logs:
            line = f"Training took {timedelta(seconds=round(logs['train_runtime']))}."
        else:
            figures = [layout.format(logs[name]) for name, layout in _SHOWN.items() if logs.get(name) is not None]
            line = f"Step {state.global_step} of {state.max_steps}: {', '.join(figures)}"
        with tqdm.external_write_mode():
            distributed.say(line)
