"""When a run validates, saves and stops, beyond the Trainer's own schedule."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from reward_recipes import distributed
from reward_recipes.planning.duration import seconds_between_states
from reward_recipes.planning.plan import Plan
from reward_recipes.storage.outputs import sync
from reward_recipes.training.saving import stopping

TEST_BYTES, TEST_BLOCK = 2**31, 2**24
MARGIN = 1.5
"""A save may take this many times its estimate, since a disk is faster in a short burst."""
PROBE_SHARE = 0.1
"""The closing probe takes at most this share of the training time."""


class BackgroundWriter:
    """Runs jobs in order while training goes on. None runs after a failure, so a failed write is never completed."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.last_job: Future[None] = self.thread.submit(lambda: None)

    def submit(self, job: Callable[..., None], *arguments: Any) -> None:
        def run(previous: Future[None]) -> None:
            previous.result()
            job(*arguments)

        self.last_job = self.thread.submit(run, self.last_job)

    def is_busy(self) -> bool:
        """Return whether a job is still running, or raise the error of one that has failed."""
        if self.last_job.done():
            self.wait()
        return not self.last_job.done()

    def wait(self) -> None:
        self.last_job.result()


class Schedule(TrainerCallback):
    """Saves every `save_minutes`, and saves and stops before `time_limit` or when asked. It stops early on a plateau.

    It also has the last step validated and saved, and no step validated or saved twice. Each duration that it counts
    on is the longest that it has seen in this launch, or an estimate until there is one.
    """

    def __init__(self, plan: Plan, writer: BackgroundWriter) -> None:
        self.plan = plan
        self.recipe = plan.recipe
        self.writer = writer
        self.stopped = False  # before the last step, cleanly
        self.validated_step = -1
        self.step_durations: list[float] = []
        self.validation_seconds = 0.0
        self.last_event = time.time()

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step or -1  # the checkpoint that it resumes from
        self.disk_rate = self._measure_disk(Path(args.output_dir))
        self.state_saved_at = time.time()
        if self.recipe.time_limit and self.save_seconds > 60:
            distributed.say(
                f"The disk writes {self.disk_rate / 1e9:.2f} GB/s, so a save takes about "
                f"{self.save_seconds / 60:.0f} minutes. The run will stop early enough for `time_limit`."
            )

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.step_durations.append(self._lap())
        every = self.recipe.save_state_steps
        saves_state = every is None
        if state.global_step >= state.max_steps:
            control.should_log = args.logging_strategy != "no"
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy != "no"
        else:
            # Clocks differ between the ranks, so what any of them finds holds for all.
            is_overdue = distributed.on_any_rank(self._is_state_overdue(args, state))
            control.should_save |= is_overdue
            self.stopped = stopping.is_requested() or distributed.on_any_rank(self._is_out_of_time(state, control))
            control.should_save |= self.stopped
            control.should_training_stop |= self.stopped
            saves_state |= is_overdue or self.stopped or bool(every and state.global_step % every == 0)
        args.save_only_model = not saves_state
        control.should_evaluate |= self.recipe.validates_before_saving and control.should_save

    @override
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.validation_seconds = max(self.validation_seconds, self._lap())
        self.validated_step = state.global_step
        control.should_training_stop |= self.is_out_of_patience(args, state)
        if args.save_only_model and args.load_best_model_at_end and _validations_since_best(args, state):
            control.should_save = False  # nothing would ever read it

    @override
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds = self._lap()
        self.saved_step = state.global_step
        if not args.save_only_model:
            self.disk_rate = min(self.disk_rate, self.plan.memory.checkpoint / seconds)
            self.state_saved_at = time.time()

    @override
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self.stopped  # `save_strategy: best` may have withdrawn the save
        control.should_save &= self.saved_step != state.global_step
        is_needed_to_save = self.recipe.validates_before_saving and control.should_save
        is_due = (control.should_evaluate and not self.stopped) or is_needed_to_save
        control.should_evaluate = is_due and self.validated_step != state.global_step

    def is_out_of_patience(self, args: Any, state: Any) -> bool:
        patience = self.recipe.early_stopping_patience
        return bool(patience and _validations_since_best(args, state) >= patience)

    def _is_state_overdue(self, args: Any, state: Any) -> bool:
        """Whether the clock calls for a save. It does not where finishing the run would be quicker."""
        seconds_left = (state.max_steps - state.global_step) * self.step_seconds
        is_due = time.time() - self.state_saved_at > seconds_between_states(self.recipe, self.save_seconds)
        return args.save_strategy != "no" and is_due and seconds_left > self.save_seconds

    def _is_out_of_time(self, state: Any, control: Any) -> bool:
        """Whether it may overrun `time_limit` to finish this step's work, take one more, validate it and save it."""
        may_save_now = control.should_save or control.should_evaluate or float(state.epoch).is_integer()
        saving = self.save_seconds * (2 if may_save_now else 1)
        if self.writer.is_busy():  # weights of an earlier step are still being written and hashed
            saving += 2 * self.plan.memory.saved_weights / self.disk_rate
        needed = self.step_seconds + self._two_validations_seconds(state) + MARGIN * saving
        return time.time() + needed > stopping.started + self.recipe.time_limit_seconds

    def _two_validations_seconds(self, state: Any) -> float:
        plan = self.plan
        if not (plan.inputs and plan.validations):
            return 0
        seconds = self.validation_seconds
        if self.validated_step < 0:  # a forward pass is at most half of a step
            examples = sum(len(split.examples) for name, split in plan.inputs.splits.items() if name != "train")
            seconds = self.step_seconds * math.ceil(examples / self.recipe.global_batch_size) / 2
        probes = PROBE_SHARE * self.step_seconds * state.max_steps
        if self.recipe.load_best_model_at_end:  # any validation may probe, and otherwise only the last does
            return 2 * (seconds + probes / plan.validations)
        return 2 * seconds + (probes if state.global_step + 1 == state.max_steps else 0)

    @property
    def step_seconds(self) -> float:
        return max(self.step_durations[1:] or self.step_durations)  # the first step also compiles

    @property
    def save_seconds(self) -> float:
        """The time to write the weights and the optimiser's state, and to read the weights back for their hashes."""
        return (self.plan.memory.checkpoint + self.plan.memory.saved_weights) / self.disk_rate

    def _measure_disk(self, folder: Path) -> float:
        """Write and sync a sample of a checkpoint on all ranks at once, as a save would. Return the bytes a second."""
        total = min(self.plan.memory.checkpoint, TEST_BYTES)
        share = math.ceil(total / distributed.rank_count())
        block = os.urandom(min(share, TEST_BLOCK))  # a file system might compress zeros
        path = folder / f".disk-test-{distributed.rank()}"
        distributed.barrier()
        self._lap()
        try:
            with path.open("wb") as file:
                file.writelines(block[: share - start] for start in range(0, share, len(block)))
            sync(path)
        finally:
            path.unlink(missing_ok=True)
        return total / max(distributed.gather(self._lap))

    def _lap(self) -> float:
        """Return the seconds since the last call, which are never zero."""
        previous, self.last_event = self.last_event, time.time()
        return max(self.last_event - previous, 1e-6)


def _validations_since_best(args: Any, state: Any) -> int:
    """Count them from the Trainer's logs, which a checkpoint keeps. The one before the first step does not count."""
    metric = "eval_" + str(args.metric_for_best_model).removeprefix("eval_")
    by_step = {logs["step"]: logs[metric] for logs in state.log_history if metric in logs and logs["step"]}
    choose = max if args.greater_is_better else min
    best_step = choose(by_step, key=by_step.__getitem__, default=0)
    return sum(step > best_step for step in by_step)
