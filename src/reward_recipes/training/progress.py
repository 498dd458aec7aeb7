"""Progress as readable lines, in place of the Trainer's dicts. The loggers and trainer_state.json get every figure."""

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
    has_bar, has_printer = trainer.pop_callback(ProgressCallback), trainer.pop_callback(PrinterCallback)
    if has_bar:
        trainer.add_callback(_Bar())
    if has_bar or has_printer:
        trainer.add_callback(_Lines(headline))


class _Bar(ProgressCallback):
    @override
    def on_log(self, *_: Any, **__: Any) -> None:
        """`_Lines` prints the logs."""


class _Lines(TrainerCallback):
    def __init__(self, headline: Headline) -> None:
        self.headline = headline

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        if "eval_runtime" in logs:
            metrics = {name.removeprefix("eval_"): value for name, value in logs.items()}
            tqdm.write(f"Validation at step {state.global_step}: {self.headline(metrics)}")
        elif "train_runtime" in logs:
            tqdm.write(f"Training took {timedelta(seconds=round(logs['train_runtime']))}.")
        elif figures := [layout.format(logs[name]) for name, layout in _SHOWN.items() if logs.get(name) is not None]:
            tqdm.write(f"Step {state.global_step} of {state.max_steps}: {', '.join(figures)}")
