"""Runs stages of windows on workers, so that priorities and cancellation act between windows."""

import threading
from collections.abc import Generator

from ..errors import JobCancelled
from ..memory.allocation.memory_space import JobContext
from ..runtime.completion import Completion
from ..runtime.workers import Workers
from .stage import Stage


def _nothing(window: int) -> None:
    pass


_NO_STAGE = Stage(0, _nothing)


class Batch:
    """It has one entry in the workers' queue, which whoever takes a window puts back for the next.

    The lock guards the counters. Whoever is advancing to the next stage counts as running.
    """

    def __init__(
        self,
        workers: Workers,
        stages: Generator[Stage],
        job_context: JobContext,
        inline: bool = False,
        soon: bool = False,
    ) -> None:
        """With `inline`, the caller takes the first turn as one of the workers.

        With `soon`, it queues near the front, as work that has already begun does.
        """
        self.completion = Completion[None]()
        self._workers = workers
        self._stages = stages
        self._job_context = job_context
        self._lock = threading.Lock()
        self._stage = Stage(1, _nothing)  # so that whoever works first starts the generator
        self._taken = 0
        self._running = 0
        self._error: BaseException | None = None
        self._is_ending = False
        job_context.watch(self)
        if inline:
            self._work()
        else:
            workers.push(self._work, job_context.priority, resumed=soon)

    def promote(self) -> None:
        self._workers.push(self._work, self._job_context.priority)

    def stop(self) -> None:
        with self._lock:
            self._error = self._error or JobCancelled("the job was cancelled")
            if self._running or self._is_ending:
                return
            self._is_ending = True
        self._workers.withdraw(self._work, self._job_context.priority)
        self._end()

    def _work(self) -> None:
        while self._run_window() and self._advance():
            pass

    def _run_window(self) -> bool:
        """Returns true to the thread that finishes the stage."""
        with self._lock:
            window = self._taken
            if window >= self._stage.windows or self._error is not None:
                return False
            self._taken += 1
            self._running += 1
        if window + 1 < self._stage.windows:
            self._workers.push(self._work, self._job_context.priority, resumed=True)
        try:
            self._stage.run(window)
        except BaseException as error:
            self._fail(error)
        with self._lock:
            is_last = self._taken >= self._stage.windows or self._error is not None
            if is_last and self._running == 1:
                return True
            self._running -= 1
            return False

    def _advance(self) -> bool:
        """Moves to the next stage. Returns true if the caller should go straight on with it."""
        was_work = self._stage.run is not _nothing
        self._stage = _NO_STAGE
        stage = self._next_stage()
        with self._lock:
            self._running = 0
            ends = self._is_ending = stage is None or self._error is not None
            if stage is not None and not ends:
                self._stage, self._taken = stage, 0
        del stage
        if ends:
            self._end()
        elif was_work and self._workers.has_backlog:
            self._workers.push(self._work, self._job_context.priority, resumed=True)
        else:
            return True
        return False

    def _next_stage(self) -> Stage | None:
        try:
            if self._error is None:
                return next((stage for stage in self._stages if stage.windows), None)
        except BaseException as error:
            self._fail(error)
        return None

    def _fail(self, error: BaseException) -> None:
        if self._error is None or type(self._error) is JobCancelled:
            self._error = error

    def _end(self) -> None:
        self._stage = _NO_STAGE
        self._stages.close()
        self.completion.finish(error=self._error)
