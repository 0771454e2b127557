"""A pool's helper threads, and the boards on which leaders share their tiles with them."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from ....memory.spans import address_of
from ....runtime.priority import Priority
from ....runtime.workers import Workers
from ...codegen.printers.llvm import print_llvm
from ...codegen.target import Target
from ..compiler import load_code
from .team_loops import helper_loop, leader_loop
from .words import LINE, BoardWord, TeamWord

_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_LEAD = None, _POINTER, ctypes.py_object, _WORD


class Board:
    """One leader at a time uses it. Its memory lasts as long as its team, for late helpers."""

    __slots__ = ("address", "lock", "words")

    def __init__(self, team: int, bit: int, threads: int) -> None:
        self.words, self.address = _shared_words(BoardWord.SHARES + LINE * threads)
        self.words[BoardWord.TEAM], self.words[BoardWord.BIT] = team, bit
        #: Keeps a late cancellation from reaching the board's next list.
        self.lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """As a caller leads it: short work passes all other."""
        words, at = self.words, BoardWord
        words[at.IS_CALLER], words[at.PRIORITY] = 1, Priority.HIGH
        words[at.IS_STEPPED] = words[at.IS_INTERRUPTED] = words[at.IS_STOPPED] = 0
        words[at.CURSOR] = 0


class Team:
    """Helpers live in native code and never take the GIL. Each stands in for a worker that is idle.

    If there is a thread for every core, each helper is bound to one. Linux would often wake it on
    its leader's, in a virtual machine above all, and take milliseconds to move it.

    The lock guards making boards and starting helpers. `idle_boards` changes by atomic calls.
    """

    def __init__(self, name: str, target: Target, workers: Workers, cores: Sequence[int]) -> None:
        """Blocks, while the leader's loop is built. Helpers run on `cores`, if any are given."""
        self.idle_boards: list[Board] = []
        self._name, self._target, self._cores = name, target, cores
        self._lock = threading.Lock()
        self._boards: list[Board] = []
        self._helpers: list[threading.Thread] = []
        self._help: Callable[[int, int, int], None] | None = None
        self._activity = np.frombuffer(workers.activity, np.uint8)
        at, threads, libc = TeamWord, target.compute_units, ctypes.CDLL(None)
        self._words, self._address = _shared_words(at.SLEEPERS + 2 * threads)
        self._words[at.THREADS], self._words[at.WORKERS] = threads, workers.count
        self._words[at.ACTIVITY] = address_of(self._activity)
        for position, function in [
            (at.CLOCK, libc.clock_gettime),
            (at.YIELD, libc.sched_yield),
            (at.ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock),
            (at.RELEASE, ctypes.pythonapi.PyThread_release_lock),
        ]:
            self._words[position] = ctypes.cast(function, _POINTER).value
        self._words[at.DISPLACED] = threads - 1
        self._is_bound = len(cores) == threads
        if self._is_bound:
            self._helper_of_core = np.full(at.CORE_COUNT, threads - 1, np.int64)
            self._helper_of_core[np.mod(cores, at.CORE_COUNT)] = range(threads)
            self._words[at.HELPER_OF_CORE] = address_of(self._helper_of_core)
            self._words[at.CURRENT_CORE] = ctypes.cast(libc.sched_getcpu, _POINTER).value
        self._code = [load_code(print_llvm(leader_loop(target)))]
        #: Both take a board's address, the values and the count of scalars: see `leader_loop`.
        self.lead = ctypes.CFUNCTYPE(*_LEAD)(self._code[0].address)
        self.lead_holding_gil = ctypes.PYFUNCTYPE(*_LEAD)(self._code[0].address)

    def take_board(self) -> Board:
        """Give it back to `idle_boards` once its list has ended."""
        try:
            return self.idle_boards.pop()
        except IndexError:
            pass
        with self._lock:
            number = len(self._boards)
            is_visible = number < TeamWord.MAX_BOARDS
            board = Board(self._address, is_visible << number, self._target.compute_units)
            if is_visible:
                self._words[TeamWord.BOARDS + number] = board.address
                self._boards.append(board)
        return board

    def prepare_helpers(self, count: int) -> None:
        """Blocks, while their loop is built and until there are so many of our own."""
        with self._lock:
            if self._words[TeamWord.IS_CLOSED]:
                return
            if self._help is None:
                self._code.append(code := load_code(print_llvm(helper_loop(self._target))))
                self._help = ctypes.CFUNCTYPE(None, _POINTER, _WORD, _WORD)(code.address)
            with contextlib.suppress(RuntimeError):  # the process may start no more threads
                wanted = len(self._cores) if self._is_bound and count else count
                for number in range(len(self._helpers), wanted):
                    name = f"treadle {self._name} helper {number}"
                    thread = threading.Thread(None, self._serve, name, [number], daemon=True)
                    thread.start()
                    self._helpers.append(thread)

    def invite(self, executor: Executor, count: int) -> None:
        """Asks a user's threads to help with what is led next, if they are free in time."""
        for number in range(count):
            executor.submit(self._visit, number)

    def close(self) -> None:
        """Blocks. No list may be under way."""
        with self._lock:
            self._words[TeamWord.IS_CLOSED] = 1
        if self._helpers:
            self._visit(0)
        for helper in self._helpers:
            helper.join()
        for number in range(len(self._helpers)):
            if lock := self._words[TeamWord.SLEEPERS + 2 * number + 1]:
                _free_lock(lock)
        self._helpers.clear()

    def _visit(self, number: int) -> None:
        assert self._help is not None
        self._help(self._address, number, False)

    def _serve(self, number: int) -> None:
        """Python's own kind of lock needs no GIL, and exists on every system."""
        assert self._help is not None
        if self._cores:
            with contextlib.suppress(OSError):  # the process may have lost the core since
                os.sched_setaffinity(0, [self._cores[number]] if self._is_bound else self._cores)
        lock = self._words[TeamWord.SLEEPERS + 2 * number + 1] = _allocate_lock()
        _acquire_lock(lock, True)
        self._help(self._address, number, True)


def _python_function(name: str, *types: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_allocate_lock = _python_function("PyThread_allocate_lock", _POINTER)
_acquire_lock = _python_function("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)
_free_lock = _python_function("PyThread_free_lock", None, _POINTER)


def _shared_words(count: int) -> tuple[Any, int]:
    """Zeros that start a `LINE`, and their address."""
    memory = np.zeros(count + LINE, np.int64)
    words = memory[-address_of(memory) // 8 % LINE :]
    return words.data, address_of(words)
