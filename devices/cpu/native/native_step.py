"""Runs a command list: on the calling thread, or on a worker between its other work."""

from collections.abc import Generator
from concurrent.futures import Executor
from typing import Any

from ....errors import JobCancelled
from ....memory.allocation.memory_space import JobContext
from ....runtime.completion import Completion
from ....runtime.metrics import now
from ...commands import Slots
from ...phase import NO_PHASE, Phase
from ..step import PoolParts
from .command_list import CommandList
from .team import Board, Team
from .words import BoardWord

#: Shorter work keeps the GIL, which another thread might not give back for milliseconds.
_HOLDING_SECONDS = 50e-6
#: While a profile times each command, the leader still gives way this often.
_STEPPING_SECONDS = 0.001


class NativeStep:
    """Consecutive launches of a task, which one native call runs."""

    def __init__(self, commands: CommandList, team: Team, pool: PoolParts) -> None:
        self.commands, self.team, self.pool = commands, team, pool
        self.lead = team.lead_holding_gil if commands.seconds < _HOLDING_SECONDS else team.lead

    def run(self, slots: Slots, job_context: JobContext) -> Generator[Phase] | None:
        """Leads on the calling thread. If that takes too long, it returns what is left."""
        values, board = self._values(slots), self.team.take_board()
        try:
            if self.pool.metrics.listeners:
                _Execution(self, board, values).lead()
            else:
                self.lead(board.address, values, len(slots.scalars))
        except BaseException:  # a signal's handler raised, and helpers may be using the memory
            _Execution(self, board, values).close()
            raise
        if board.words[BoardWord.CURSOR]:
            return _Execution(self, board, values).on_workers(job_context)
        self.team.idle_boards.append(board)
        return None

    def phases(self, slots: Slots, job_context: JobContext) -> Generator[Phase]:
        values, board = self._values(slots), self.team.take_board()
        board.words[BoardWord.CURSOR] = CommandList.FIRST
        return _Execution(self, board, values).on_workers(job_context)

    def _values(self, slots: Slots) -> tuple[Any, ...]:
        commands = self.commands
        slots.require(commands.slots)
        self.pool.metrics.count_launch(commands.step_count)
        return (commands.words, *slots.scalars, *slots.memory, len(slots.scalars))


class _Execution:
    """A command list under way. One thread at a time leads it; any may stop or promote it."""

    def __init__(self, step: NativeStep, board: Board, values: tuple[Any, ...]) -> None:
        self.completion = Completion[None]()
        self._step, self._board, self._values = step, board, values
        self._words = board.words

    def stop(self) -> None:
        with self._board.lock:
            if self._values:
                self._words[BoardWord.IS_STOPPED] = 1

    def promote(self) -> None:
        with self._board.lock:
            if self._values:
                self._words[BoardWord.IS_INTERRUPTED] = 1

    def lead(self) -> None:
        """Returns when the list has ended, or the leader's time is up."""
        words, step, metrics = self._words, self._step, self._step.pool.metrics
        is_timed, began = bool(metrics.listeners), now()
        while True:
            words[BoardWord.IS_STEPPED] = is_timed
            start, cursor = now(), words[BoardWord.CURSOR] or CommandList.FIRST
            step.lead(self._board.address, self._values, self._values[-1])
            words[BoardWord.IS_STEPPED] = 0
            if not is_timed:
                return
            if compiled := step.commands.launches.get(cursor):
                name, launch = compiled.step.executable.workload.name, compiled.step
                metrics.report_since(start, name, step.pool.name, "compute", launch.describe())
            if words[BoardWord.CURSOR] in (0, cursor) or now() - began > _STEPPING_SECONDS:
                return

    def close(self) -> None:
        """Blocks until the tiles that helpers have claimed end. Nobody is leading."""
        words, board = self._words, self._board
        words[BoardWord.IS_STOPPED] = 1
        while words[BoardWord.HAS_BEGUN]:
            self._step.lead(board.address, self._values, self._values[-1])
        with board.lock:
            self._values: tuple[Any, ...] = ()
        board.reset()
        self._step.team.idle_boards.append(board)
        self.completion.finish()

    def on_workers(self, job_context: JobContext) -> Generator[Phase]:
        """Advance it at once: from then on, closing it ends the execution."""
        words, pool = self._words, self._step.pool

        def lead_on_worker(tile: int) -> None:
            words[BoardWord.IS_INTERRUPTED], words[BoardWord.PRIORITY] = 0, job_context.priority
            pool.workers.refresh_activity()
            if pool.executor is None:
                self.lead()
            else:
                pool.execute(self._lead_with_guests, pool.executor)

        try:
            words[BoardWord.IS_CALLER] = 0
            job_context.watch(self)
            yield NO_PHASE
            while words[BoardWord.CURSOR]:
                yield Phase(1, lead_on_worker)
            if words[BoardWord.IS_STOPPED]:
                raise JobCancelled("the job was cancelled")
        finally:
            self.close()

    def _lead_with_guests(self, executor: Executor) -> None:
        self._step.team.invite(executor, self._step.commands.threads - 1)
        self.lead()
