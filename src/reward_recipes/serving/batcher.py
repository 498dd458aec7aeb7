"""Packs concurrent requests into shared rows, on the one thread that runs the model."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from reward_recipes.scoring.protocols import Score
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.tokens.prefixes import Ids

ROWS_AT_ONCE = 8
"""A round takes waiting requests until it has this many rows' worth of tokens. Nobody waits for it to fill."""


class _Job(NamedTuple):
    sequences: Sequence[Ids]
    prompts: Sequence[str]
    result: Future[list[Score]]


class Batcher:
    def __init__(self, model: RewardModel) -> None:
        self.model = model
        self.rounds = 0
        self.jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, sequences: Sequence[Ids], prompts: Sequence[str]) -> Future[list[Score]]:
        job = _Job(sequences, prompts, Future())
        self.jobs.put(job)
        return job.result

    def _work(self) -> None:
        while True:
            jobs = [self.jobs.get()]
            tokens = sum(map(len, jobs[0].sequences))
            while tokens < ROWS_AT_ONCE * self.model.token_budget and not self.jobs.empty():
                jobs.append(self.jobs.get())
                tokens += sum(map(len, jobs[-1].sequences))
            self._score([job for job in jobs if job.result.set_running_or_notify_cancel()])

    def _score(self, jobs: list[_Job]) -> None:
        self.rounds += 1
        sequences = [ids for job in jobs for ids in job.sequences]
        try:
            scores = iter(self.model.score_ids(sequences, [prompt for job in jobs for prompt in job.prompts]))
        except Exception as error:  # this thread must live, and only the request at fault may fail
            if len(jobs) == 1:
                jobs[0].result.set_exception(error.with_traceback(None))  # its frames hold the row's tensors
                return
        else:
            for job in jobs:
                job.result.set_result([next(scores) for _ in job.sequences])
            return
        for job in jobs:
            self._score([job])
