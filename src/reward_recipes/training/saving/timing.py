"""How long a run's steps, validations and saves take, so that it can stop in time for its last save."""

import math
import os
import time
from pathlib import Path

from reward_recipes import distributed
from reward_recipes.planning.plan import Plan
from reward_recipes.storage.outputs import sync

TEST_BYTES, TEST_BLOCK = 2**31, 2**24
MARGIN = 1.5
"""A save may take this many times its estimate, since a disk is faster in a short burst."""
PROBE_SHARE = 0.1
"""The closing probe takes at most this share of the training time."""


class Timings:
    """Each figure is the longest that has been seen in this launch, or an estimate until there is one."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps: list[float] = []
        self.validation: float | None = None
        self.disk_rate = math.inf  # bytes a second
        self.last_event = time.time()

    def measure_disk(self, folder: Path) -> None:
        """Write and sync a sample of a checkpoint, on all ranks at once, as a save would."""
        total = min(self.plan.memory.checkpoint, TEST_BYTES)
        share = math.ceil(total / distributed.rank_count())
        block = os.urandom(min(share, TEST_BLOCK))  # a file system might compress zeros
        path = folder / f".disk-test-{distributed.rank()}"
        distributed.barrier()
        self.lap()
        try:
            with path.open("wb") as file:
                for start in range(0, share, len(block)):
                    file.write(block[: share - start])
            sync(path)
        finally:
            path.unlink(missing_ok=True)
        self.disk_rate = total / max(*distributed.gather(self.lap), 1e-6)

    def lap(self) -> float:
        """Return the seconds since the last call."""
        previous, self.last_event = self.last_event, time.time()
        return self.last_event - previous

    def end_step(self) -> None:
        self.steps.append(self.lap())

    def end_validation(self) -> None:
        self.validation = max(self.validation or 0, self.lap())

    def end_save(self, with_state: bool) -> None:
        seconds = self.lap()
        if with_state and seconds:
            self.disk_rate = min(self.disk_rate, self.plan.memory.checkpoint / seconds)

    @property
    def step_seconds(self) -> float:
        return max(self.steps[1:] or self.steps)  # the first step also compiles

    @property
    def save_seconds(self) -> float:
        """The time to write the weights and the optimiser's state, and to read the weights back for their hashes."""
        memory = self.plan.memory
        return (memory.checkpoint + memory.saved_weights) / self.disk_rate

    def seconds_to_stop_later(self, may_save_now: bool, is_next_last: bool, is_writing: bool) -> float:
        """Return the most that it takes to finish this step's work, take one more step, validate it and save it."""
        saves = self.save_seconds * (2 if may_save_now else 1)
        if is_writing:  # weights of an earlier step are still being written and hashed
            saves += 2 * self.plan.memory.saved_weights / self.disk_rate
        return self.step_seconds + 2 * self._validation_seconds(is_next_last) + MARGIN * saves

    def _validation_seconds(self, is_last: bool) -> float:
        plan = self.plan
        if not (plan.inputs and plan.validations):
            return 0
        seconds = self.validation
        if seconds is None:  # a forward pass is at most half of a step
            examples = sum(len(split.examples) for name, split in plan.inputs.splits.items() if name != "train")
            seconds = self.step_seconds * math.ceil(examples / plan.recipe.global_batch_size) / 2
        probes = PROBE_SHARE * self.step_seconds * (plan.steps or 0)
        if plan.recipe.load_best_model_at_end:
            return seconds + probes / plan.validations
        return seconds + (probes / 2 if is_last else 0)  # the caller counts two validations, and only one probes
