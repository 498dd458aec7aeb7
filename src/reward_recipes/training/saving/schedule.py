"""When a run validates, saves and stops, beyond the Trainer's own schedule."""

import math
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from reward_recipes import distributed
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.training.saving import stopping
from reward_recipes.training.validation import validations_since_best


class Schedule(TrainerCallback):
    """Saves every `save_minutes`, and saves and stops before `time_limit` or when asked. It stops early on a plateau.

    It also has the last step validated and saved, and no step validated or saved twice.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.stopped = False  # before the last step, cleanly
        limit = recipe.time_limit_seconds
        self.deadline = math.inf if limit is None else stopping.started + limit
        self.longest_step, self.last_step_end, self.state_saved_at = 0.0, math.inf, time.time()
        self.validated_step = self.saved_step = -1

    def is_out_of_patience(self, args: Any, state: Any) -> bool:
        patience = self.recipe.early_stopping_patience
        return bool(patience and _since_best(args, state) >= patience)

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step or -1  # the checkpoint that it resumes from
        self.state_saved_at = time.time()

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A step's time includes any validation and save, so the longest says how early to act.
        now = time.time()
        self.longest_step, self.last_step_end = max(self.longest_step, now - self.last_step_end), now
        next_step_end, is_overdue = now + self.longest_step, False
        if state.global_step >= state.max_steps:
            control.should_log = args.logging_strategy != "no"
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy != "no"
        else:
            must_stop = stopping.is_requested(Path(args.output_dir)) or next_step_end > self.deadline
            is_overdue = args.save_strategy != "no" and now - self.state_saved_at > 60 * self.recipe.save_minutes
            wishes = distributed.gather(lambda: (must_stop, is_overdue))  # clocks and signals differ between ranks
            self.stopped, is_overdue = map(any, zip(*wishes, strict=True))
            control.should_save |= self.stopped or is_overdue
            control.should_training_stop |= self.stopped
        every = self.recipe.save_state_steps
        is_scheduled = not every or (state.global_step % every == 0 and state.global_step < state.max_steps)
        args.save_only_model = not (is_scheduled or self.stopped or is_overdue)
        control.should_evaluate |= self.recipe.validates_before_saving and control.should_save

    @override
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.validated_step = state.global_step
        control.should_training_stop |= self.is_out_of_patience(args, state)
        if args.save_only_model and args.load_best_model_at_end and _since_best(args, state):
            control.should_save = False  # nothing would ever read it

    @override
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step
        if not args.save_only_model:
            self.state_saved_at = time.time()

    @override
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self.stopped  # `save_strategy: best` may have withdrawn the save
        control.should_save &= self.saved_step != state.global_step
        is_needed_to_save = self.recipe.validates_before_saving and control.should_save
        is_due = (control.should_evaluate and not self.stopped) or is_needed_to_save
        control.should_evaluate = is_due and self.validated_step != state.global_step


def _since_best(args: Any, state: Any) -> int:
    metric = "eval_" + str(args.metric_for_best_model).removeprefix("eval_")
    return validations_since_best(state.log_history, metric, bool(args.greater_is_better))
