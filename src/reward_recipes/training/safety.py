"""What keeps a run safe while it trains: whole checkpoints, a clean stop in time, and no NaN going unseen."""

import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainerCallback

from reward_recipes.errors import UserError
from reward_recipes.modeling.source import Notes
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training import run_folder


class SafeRun(Trainer):
    """Goes before one of TRL's trainers, whose other arguments are `keywords`."""

    packed = False

    def __init__(self, model: Any, args: Any, recipe: Recipe, notes: Notes, **keywords: Any) -> None:
        self.recipe, self.notes = recipe, notes
        trained = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        super().__init__(model, args=args, **keywords)
        if recipe.quantized and not self.is_deepspeed_enabled:
            for parameter, data in trained:  # TRL has made them bf16, which loses small updates
                parameter.data = data
        if recipe.trains_policy:
            model.config.use_cache = True  # it is saved, and whoever generates wants it; training passes its own
            if "ref" in getattr(model, "peft_config", ()):
                model.delete_adapter("ref")  # TRL's copy of an adapter that is still zero

    def check_finite(self, finite: bool, what: str) -> None:
        if not all(gather_object([bool(finite)])):
            last = run_folder.whole_checkpoints(Path(self.args.output_dir))
            kept = f"{last[-1]} is the last good checkpoint" if last else "No checkpoint had been saved"
            raise UserError(
                f"Training diverged after {self.state.global_step} steps: {what} is not finite (NaN or infinite). "
                f"{kept}. Lower `learning_rate` or lengthen `warmup_steps`, and start again with --overwrite."
            )

    def check_loss(self, loss: torch.Tensor) -> None:
        self.check_finite(math.isfinite(loss.item()), "the loss")

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        self.check_finite(norm is None or 0 <= float(norm) < math.inf, "the gradient")  # DeepSpeed says -1 for NaN
        return norm

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        # Resumed from its last step, the Trainer would take one more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*arguments, **keywords)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        trained = [getattr(each, "ds_tensor", each) for each in self.model.parameters() if each.requires_grad]
        self.check_finite(all(tensor.isfinite().all() for tensor in trained), "a weight")
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            self.notes.save(Path(output_dir or self.args.output_dir))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self.args.output_dir)
        checkpoint = folder / f"checkpoint-{self.state.global_step}"
        if (checkpoint / run_folder.WHOLE).exists():
            return  # a step can be the last of an epoch and of the run
        Trainer._save_checkpoint(self, model, trial)
        gather_object([None])  # every rank has written its part
        if self.args.should_save:
            run_folder.seal(checkpoint)
            run_folder.rotate(folder, self.recipe.save_total_limit, self.state.best_model_checkpoint)
        gather_object([None])

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        if self.recipe.use_peft or self.is_fsdp_enabled:
            super()._load_from_checkpoint(checkpoint, model)
            return
        # Some families rename tensors as they save. The Trainer would skip those with a warning.
        auto_class = AutoModelForCausalLM if self.recipe.trains_policy else AutoModelForSequenceClassification
        saved = auto_class.from_pretrained(
            checkpoint, dtype=torch.float32, trust_remote_code=self.recipe.trust_remote_code
        )
        self.model.load_state_dict(saved.state_dict())

    def _load_best_model(self) -> None:
        """Nothing to load: the output is made from the best checkpoint's files."""


class StopInTime(TrainerCallback):
    """Saves and stops before `time_limit`, on SIGUSR1, or when a file named STOP appears in the output folder.

    It also has the last step validated and saved, once, and fitted attribute weights renewed before any save.
    """

    def __init__(self, recipe: Recipe) -> None:
        limit = recipe.time_limit_seconds
        self.fits_weights = recipe.attribute_weights == "fit"
        self.deadline = psutil.Process().create_time() + (math.inf if limit is None else limit)
        self.signalled = self.stopped = False
        self.longest_step, self.last_step_end = 0.0, math.inf
        self.validated_step = -1
        if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "signalled", True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A step's time includes any validation and save, so the longest says how early to stop.
        now = time.time()
        self.longest_step, self.last_step_end = max(self.longest_step, now - self.last_step_end), now
        asked = self.signalled or (Path(args.output_dir) / run_folder.STOP).exists()
        if state.global_step >= state.max_steps:
            control.should_log = args.logging_strategy != "no"
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy != "no"
        elif any(gather_object([asked or now + self.longest_step > self.deadline])):
            self.stopped = control.should_save = control.should_training_stop = True
        control.should_evaluate |= self.fits_weights and control.should_save

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.validated_step = state.global_step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        wanted = (control.should_evaluate and not self.stopped) or (self.fits_weights and control.should_save)
        control.should_evaluate = wanted and self.validated_step != state.global_step
        control.should_save |= self.stopped  # `save_strategy: best` may have withdrawn the save
