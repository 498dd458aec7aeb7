"""When a run validates, saves and stops, beyond the Trainer's own schedule."""

import math
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from reward_recipes import distributed
from reward_recipes.planning.duration import seconds_between_states
from reward_recipes.planning.plan import Plan
from reward_recipes.training.saving import stopping
from reward_recipes.training.saving.background import BackgroundWriter
from reward_recipes.training.saving.timing import Timings
from reward_recipes.training.validation import validations_since_best


class Schedule(TrainerCallback):
    """Saves every `save_minutes`, and saves and stops before `time_limit` or when asked. It stops early on a plateau.

    It also has the last step validated and saved, and no step validated or saved twice.
    """

    def __init__(self, plan: Plan, writer: BackgroundWriter) -> None:
        self.recipe = plan.recipe
        self.writer = writer
        self.timings = Timings(plan)
        limit = plan.recipe.time_limit_seconds
        self.deadline = math.inf if limit is None else stopping.started + limit
        self.stopped = False  # before the last step, cleanly
        self.state_saved_at = time.time()
        self.validated_step = -1
        self.saved_step = -1

    def is_out_of_patience(self, args: Any, state: Any) -> bool:
        patience = self.recipe.early_stopping_patience
        return bool(patience and _since_best(args, state) >= patience)

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step or -1  # the checkpoint that it resumes from
        self.timings.measure_disk(Path(args.output_dir))
        self.state_saved_at = time.time()
        if self.recipe.time_limit and self.timings.save_seconds > 60:
            distributed.say(
                f"The disk writes {self.timings.disk_rate / 1e9:.2f} GB/s, so a save takes about "
                f"{self.timings.save_seconds / 60:.0f} minutes. The run will stop early enough for `time_limit`."
            )

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.timings.end_step()
        is_last = state.global_step >= state.max_steps
        is_overdue = False
        if is_last:
            control.should_log = args.logging_strategy != "no"
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy != "no"
        else:
            # Clocks and signals differ between the ranks, so each request holds if any rank makes it.
            is_overdue = any(distributed.gather(lambda: self._is_state_overdue(args, state)))
            control.should_save |= is_overdue
            self.stopped = any(distributed.gather(lambda: self._must_stop(args, state, control)))
            control.should_save |= self.stopped
            control.should_training_stop |= self.stopped
        args.save_only_model = not (self._is_state_scheduled(state) or self.stopped or is_overdue)
        control.should_evaluate |= self.recipe.validates_before_saving and control.should_save

    def _is_state_scheduled(self, state: Any) -> bool:
        every = self.recipe.save_state_steps
        if every is None:
            return True
        return every > 0 and state.global_step % every == 0 and state.global_step < state.max_steps

    def _is_state_overdue(self, args: Any, state: Any) -> bool:
        """Whether the clock calls for a save. It does not where finishing the run would be quicker."""
        save_seconds = self.timings.save_seconds
        seconds_left = (state.max_steps - state.global_step) * self.timings.step_seconds
        is_due = time.time() - self.state_saved_at > seconds_between_states(self.recipe, save_seconds)
        return args.save_strategy != "no" and is_due and seconds_left > save_seconds

    def _must_stop(self, args: Any, state: Any, control: Any) -> bool:
        ends_epoch = float(state.epoch).is_integer()
        needed = self.timings.seconds_to_stop_later(
            may_save_now=control.should_save or control.should_evaluate or ends_epoch,
            is_next_last=state.global_step + 1 == state.max_steps,
            is_writing=self.writer.is_busy(),
        )
        return stopping.is_requested() or time.time() + needed > self.deadline

    @override
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.timings.end_validation()
        self.validated_step = state.global_step
        control.should_training_stop |= self.is_out_of_patience(args, state)
        if args.save_only_model and args.load_best_model_at_end and _since_best(args, state):
            control.should_save = False  # nothing would ever read it

    @override
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.timings.end_save(with_state=not args.save_only_model)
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
