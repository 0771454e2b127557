"""Runs phases of tiles on workers, so that priorities and cancellation act between tiles."""

import threading
from collections.abc import Generator

from ..errors import JobCancelled
from ..memory.allocation.memory_space import JobContext
from ..runtime.completion import Completion
from ..runtime.metrics import now
from ..runtime.workers import Workers
from .phase import NO_PHASE, Phase


def _nothing(tile: int) -> None:
    pass


class PhaseRunner:
    """A runner has one entry in the workers' queue. Whoever takes a tile puts the entry back.

    The lock guards the counters. Whoever is advancing to the next phase counts as running.
    """

    def __init__(
        self,
        workers: Workers,
        phases: Generator[Phase],
        job_context: JobContext,
        soon: bool = False,
    ) -> None:
        """With `soon`, it queues near the front, as work that has already begun does."""
        self.completion = Completion[None]()
        self._workers = workers
        self._phases = phases
        self._job_context = job_context
        self._lock = threading.Lock()
        self._phase = Phase(1, _nothing)  # so that whoever works first starts the generator
        self._taken = 0
        self._running = 0
        self._error: BaseException | None = None
        self._is_ending = False
        self._gave_way_at = now() if soon else 0.0
        job_context.watch(self)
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
        while self._run_tile() and self._advance():
            pass

    def _run_tile(self) -> bool:
        """Returns true to the thread that finishes the phase."""
        with self._lock:
            tile = self._taken
            if tile >= self._phase.tiles or self._error is not None:
                return False
            self._taken += 1
            self._running += 1
            if self._gave_way_at:
                self._job_context.gave_way += now() - self._gave_way_at
                self._gave_way_at = 0.0
        if tile + 1 < self._phase.tiles:
            self._workers.push(self._work, self._job_context.priority, resumed=True)
        try:
            self._phase.run(tile)
        except BaseException as error:
            self._fail(error)
        with self._lock:
            is_last = self._taken >= self._phase.tiles or self._error is not None
            if is_last and self._running == 1:
                return True
            self._running -= 1
            return False

    def _advance(self) -> bool:
        """Moves to the next phase. Returns true if the caller should go straight on with it."""
        was_work = self._phase.run is not _nothing
        self._phase = NO_PHASE
        phase = self._next_phase()
        gives_way = was_work and self._workers.has_backlog
        with self._lock:
            self._gave_way_at = now() if gives_way else 0.0
            self._running = 0
            ends = self._is_ending = phase is None or self._error is not None
            if phase is not None and not ends:
                self._phase, self._taken = phase, 0
        del phase
        if ends:
            self._end()
        elif gives_way:
            self._workers.push(self._work, self._job_context.priority, resumed=True)
        else:
            return True
        return False

    def _next_phase(self) -> Phase | None:
        try:
            if self._error is None:
                return next((phase for phase in self._phases if phase.tiles), None)
        except BaseException as error:
            self._fail(error)
        return None

    def _fail(self, error: BaseException) -> None:
        if self._error is None or type(self._error) is JobCancelled:
            self._error = error

    def _end(self) -> None:
        self._phase = NO_PHASE
        self._phases.close()
        self.completion.finish(error=self._error)
