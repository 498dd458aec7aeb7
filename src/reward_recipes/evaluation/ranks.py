"""The processes of `accelerate launch`. They exchange only small Python objects, so gloo serves on GPUs too."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from reward_recipes.errors import UserError

Result = TypeVar("Result")

# A rank that has finished waits for the others to load a 70B model or score their share.
PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    group: Any = None

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Return every rank's result. A UserError on one is raised on all, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        import torch.distributed

        outcome: Result | UserError
        try:
            outcome = work()
        except UserError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(outcomes, outcome, group=self.group)
        for result in outcomes:
            if isinstance(result, UserError):
                raise result
        return outcomes

    def each(self, work: Callable[[], Result]) -> Result:
        """Return this rank's own result, which may be too large to send, once the work has succeeded on all."""
        results = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], Result]) -> Result:
        """Do the work on the first rank, and return its result on all."""
        results: list[Any] = self.gather(lambda: work() if self.index == 0 else None)
        return results[0]


def launched_ranks() -> Ranks:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Ranks()
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=PATIENCE)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    group = distributed.new_group(backend="gloo", timeout=PATIENCE)
    return Ranks(distributed.get_rank(), distributed.get_world_size(), group)
