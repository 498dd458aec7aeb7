"""Progress as readable lines under one bar, in place of the Trainer's dicts. The loggers still get every figure."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from typing_extensions import override

_SHOWN = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.1%}",
    "reward": "reward {:.3f}",
    "kl": "KL {:.3f}",
    "grad_norm": "gradient norm {:.3g}",
    "learning_rate": "learning rate {:.2e}",
}
Headline = Callable[[dict[str, float]], str]


def show_progress(trainer: Trainer, headline: Headline) -> None:
    """A notebook keeps its own table."""
    has_bar = trainer.pop_callback(ProgressCallback)
    has_printer = trainer.pop_callback(PrinterCallback)
    if has_bar or has_printer:
        trainer.add_callback(_Progress(headline, bool(has_bar)))


class _Progress(TrainerCallback):
    def __init__(self, headline: Headline, has_bar: bool) -> None:
        self.headline = headline
        self.has_bar = has_bar

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # With `disable=None` the bar shows only on a terminal, and so stays out of log files.
        is_hidden = None if self.has_bar and state.is_world_process_zero else True
        self.bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            unit=" steps",
            leave=False,
            disable=is_hidden,
            file=sys.stdout,  # `accelerate launch` passes stderr through a pipe, which is no terminal
        )

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    @override
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        if "eval_runtime" in logs:
            metrics = {name.removeprefix("eval_"): value for name, value in logs.items()}
            line = f"Validation at step {state.global_step}: {self.headline(metrics)}"
        elif "train_runtime" in logs:
            line = f"Training took {timedelta(seconds=round(logs['train_runtime']))}."
        else:
            figures = [layout.format(logs[name]) for name, layout in _SHOWN.items() if logs.get(name) is not None]
            line = f"Step {state.global_step} of {state.max_steps}: {', '.join(figures)}"
        with tqdm.external_write_mode():
            print(line, flush=True)
