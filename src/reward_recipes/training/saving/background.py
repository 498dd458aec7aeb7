"""The part of a save that needs no GPU runs in a thread, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs jobs in order. Once one has failed, no later one runs, so a failed write is never marked complete."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.last_job: Future[None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        previous = self.last_job

        def run() -> None:
            if previous:
                previous.result()
            job()

        self.last_job = self.thread.submit(run)

    def is_busy(self) -> bool:
        """Return whether a job is still running, or raise the error of one that has failed."""
        if self.last_job and self.last_job.done():
            self.wait()
        return self.last_job is not None

    def wait(self) -> None:
        job, self.last_job = self.last_job, None
        if job:
            job.result()
