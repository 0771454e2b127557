"""The two native loops, in the loop IR: a leader walks a command list, and helpers join in.

A launch's tiles are dealt into one share for each thread, so that a repeated job finds its data in
the same caches. Threads claim ranges from their own share, and then from the others', so nobody
waits for a helper that is asleep or has lost its core. A thread reads a board's command only while
it holds a claim, and the leader moves on only when every claim has ended: so a late helper is safe.
"""

import contextlib
import time
from collections.abc import Callable, Generator

from ....runtime.priority import SHARES, Priority
from ...codegen import ir
from ...codegen.ir import Value
from ...codegen.ir.threads import (
    arguments_of,
    atomic_load,
    atomic_update,
    call_address,
    compare_exchange,
    pointer_to,
    spin_hint,
    store_release,
)
from ...codegen.target import Target
from .words import LINE, BoardWord, CommandWord, TeamWord

#: In nanoseconds: how long helpers poll once they aren't wanted, as waking one takes 30 µs or more;
_POLLING = 300_000
#: how long one stays with a board while others are open;
_HELPER_SLICE = 200_000
#: and how long a caller leads at most, and a worker while other work is queued.
_CALLER_SLICE, _WORKER_SLICE = 1_000_000, 500_000
#: A polling thread offers its core after so many turns, as the one it waits for may need it.
_SPINS = 64
#: One that computes offers it this often, or an event loop that wakes would wait for a clock tick.
_OFFER_EVERY = 200_000
#: A thread that keeps an offered core so long is another program's, so offers stop for a while.
_KEPT_TOO_LONG, _NO_OFFERS = 1_500_000, 100_000_000

# A NumPy array's data pointer, and a NumPy scalar's value, follow the object's header. Compiled
# extensions have these offsets built in, so they are fixed.
_PAYLOAD, _ITEMS = object.__basicsize__ // 8, tuple.__basicsize__ // 8


def leader_loop(target: Target) -> ir.Function:
    """`lead(board, values, scalar_count)`; `values` is a tuple of the list, scalars and slots.

    It returns when the list has ended, or early with `BoardWord.CURSOR` set: then call it again.
    """
    f = _Loop(target)
    board, (values, scalar_count) = f.arguments, f.tile_range()
    f.team = team = _words(f.load(board + BoardWord.TEAM))
    items = _words(values) + _ITEMS
    commands = _words(f.load(_words(f.load(items)) + _PAYLOAD))
    started, is_caller = f.clock(), f.load(board + BoardWord.IS_CALLER)
    open_boards, bit = (
        team + TeamWord.OPEN + f.load(board + BoardWord.PRIORITY),
        f.load(board + BoardWord.BIT),
    )

    def return_if_due() -> None:
        spent, is_queued = f.clock() - started, atomic_load(f.activity()) != 0
        is_due = ir.select(
            is_caller != 0, spent > _CALLER_SLICE, is_queued & (spent > _WORKER_SLICE)
        )
        with f.when(is_due | (atomic_load(board + BoardWord.IS_INTERRUPTED) != 0)):
            f.return_()

    def between_claims() -> Value:
        return_if_due()
        with f.when(is_caller == 0):
            f.offer_core()
        with f.when(is_shared):  # a worker may have left its core since the launch began
            f.wake(f.load(board + BoardWord.COMMAND + CommandWord.WORTH_WAKING))
        return f.flag(True).get()

    with f.forever():
        cursor = ir.greater(f.load(board + BoardWord.CURSOR), 1)
        f.store(board + BoardWord.CURSOR, cursor)
        command = commands + cursor
        following = f.variable(
            cursor + CommandWord.HEADER + 2 * f.load(command + CommandWord.ARGUMENT_COUNT)
        )
        with f.when(f.load(command + CommandWord.FUNCTION) == 0):
            _fill_arguments(f, board, command, items + 1, scalar_count)
            _count_turn(f, board, command, following)
        with f.otherwise():
            is_shared = (f.load(command + CommandWord.THREADS) > 1) & (bit != 0)
            with f.when(f.load(board + BoardWord.HAS_BEGUN) == 0):
                _fill_arguments(f, board, command, items + 1, scalar_count)
                _deal(f, board, command)
            with f.when(is_shared):
                atomic_update("or", open_boards, bit)
                _call_helpers(f, command)
            f.claim_all(board, f.as_index(0), between_claims)
            with f.polling():
                f.break_if(atomic_load(board + BoardWord.UNFINISHED) == 0)
                return_if_due()
            with f.when(is_shared):
                for priority in Priority:  # it may have been promoted meanwhile
                    with f.when(atomic_load(team + TeamWord.OPEN + priority) & bit != 0):
                        atomic_update("and", team + TeamWord.OPEN + priority, ~bit)
                store_release(team + TeamWord.WANTED_AT, f.clock())
        cursor = following.get()
        has_ended = (cursor == f.load(commands)) | (atomic_load(board + BoardWord.IS_STOPPED) != 0)
        f.store(board + BoardWord.HAS_BEGUN, f.as_index(0))
        f.store(board + BoardWord.CURSOR, ir.select(has_ended, 0, cursor))
        f.break_if(has_ended | (f.load(board + BoardWord.IS_STEPPED) != 0))
        return_if_due()
    return f


def helper_loop(target: Target) -> ir.Function:
    """`help(team, number, may_sleep)`. Unless it may sleep, it returns instead.

    Once the team is closed, it wakes all the helpers, and returns.
    """
    f = _Loop(target)
    f.team = team = f.arguments
    number, may_sleep = f.tile_range()
    turn, wanted_at = f.variable(number), f.variable(f.clock())
    with f.forever():
        version = atomic_load(team + TeamWord.VERSION)
        f.break_if(atomic_load(team + TeamWord.IS_CLOSED) != 0)
        has_worked = _help_one_board(f, f.rank(number), turn)
        # A helper that others beat to the tiles stays awake, or its leader would have to wake it.
        with f.when(has_worked | (f.rank(number) < atomic_load(team + TeamWord.WORTH_WAKING))):
            wanted_at.set(f.clock())
        with f.when(~has_worked), f.polling():
            f.break_if(atomic_load(team + TeamWord.VERSION) != version)
            is_tired = f.clock() - wanted_at.get() > _POLLING
            with f.when(is_tired | (f.rank(number) >= f.spare_cores())):
                with f.when(may_sleep == 0):
                    f.return_()
                _sleep(f, number)
                wanted_at.set(f.clock())
                f.break_()
    with f.loop(0, f.load(team + TeamWord.THREADS)) as other:
        f.wake_if_asleep(other)
    return f


def _words(address: Value) -> Value:
    return pointer_to(address, ir.I64)


class _Loop(ir.Function):
    """What both loops do."""

    team: Value

    def __init__(self, target: Target) -> None:
        super().__init__(target, ir.I64)
        self.arguments = arguments_of(self)
        self._time = self.array(ir.I64, 2)
        self._offered_at = self.variable(self.as_index(0))

    def clock(self) -> Value:
        kind = self.constant(time.CLOCK_MONOTONIC, ir.Type(ir.I32))
        call_address(self.load(self.team + TeamWord.CLOCK), kind, self._time)
        return self.load(self._time) * 1_000_000_000 + self.load(self._time + 1)

    def activity(self) -> Value:
        return pointer_to(self.load(self.team + TeamWord.ACTIVITY), ir.U8)

    def spare_cores(self) -> Value:
        """How many helpers may compute beside the workers that are busy, or else a caller."""
        busy, flags = self.variable(self.as_index(0)), self.activity() + 1
        with self.loop(0, self.load(self.team + TeamWord.WORKERS)) as worker:
            busy.set(busy.get() + atomic_load(flags + worker).convert(ir.I64))
        return self.load(self.team + TeamWord.THREADS) - ir.greater(busy.get(), 1)

    @contextlib.contextmanager
    def polling(self) -> Generator[None]:
        spins = self.variable(self.as_index(0))
        with self.forever():
            yield
            spin_hint(self)
            spins.set(spins.get() + 1)
            with self.when(spins.get() % _SPINS == 0):
                call_address(self.load(self.team + TeamWord.YIELD))

    def offer_core(self) -> None:
        moment, resumes_at = self.clock(), self.team + TeamWord.OFFERS_RESUME_AT
        with self.when(moment - self._offered_at.get() > _OFFER_EVERY):
            with self.when((self._offered_at.get() != 0) & (moment > atomic_load(resumes_at))):
                call_address(self.load(self.team + TeamWord.YIELD))
                with self.when(self.clock() - moment > _KEPT_TOO_LONG):
                    store_release(resumes_at, moment + _NO_OFFERS)
            self._offered_at.set(self.clock())

    def rank(self, number: Value) -> Value:
        """A helper's place among those that join in. The one on the leader's core comes last."""
        threads = self.load(self.team + TeamWord.THREADS)
        return (number + threads - 1 - atomic_load(self.team + TeamWord.DISPLACED)) % threads

    def wake(self, wanted: Value) -> None:
        """Wakes one of the first so many helpers, which wakes others: each call takes a while."""
        with self.loop(0, ir.lesser(wanted, self.spare_cores())) as rank:
            first = atomic_load(self.team + TeamWord.DISPLACED) + 1
            number = (first + rank) % self.load(self.team + TeamWord.THREADS)
            with self.when(atomic_load(self.team + TeamWord.SLEEPERS + 2 * number) != 0):
                store_release(self.team + TeamWord.WORTH_WAKING, wanted)
                self.wake_if_asleep(number)
                self.break_()

    def wake_if_asleep(self, number: Value) -> None:
        is_asleep = self.team + TeamWord.SLEEPERS + 2 * number
        with self.when(atomic_update("xchg", is_asleep, 0) != 0):
            call_address(self.load(self.team + TeamWord.RELEASE), self.load(is_asleep + 1))

    def claim_all(self, board: Value, own: Value, may_go_on: Callable[[], Value]) -> Value:
        """Runs tiles while any share has some. Returns whether it ran any."""
        header = board + BoardWord.COMMAND
        threads = atomic_load(header + CommandWord.THREADS)
        has_run, visited = self.flag(False), self.variable(self.as_index(0))
        with self.forever():
            self.break_if(visited.get() == threads)
            share = board + BoardWord.SHARES + LINE * ((own + visited.get()) % threads)
            word = atomic_load(share)
            first = word & 0xFFFFFFFF
            with self.when((left := (word >> 32) - first) <= 0):
                visited.set(visited.get() + 1)
            with self.otherwise():
                # Halving leaves less and less to wait for at the end.
                fewest, most = (
                    atomic_load(header + at) for at in (CommandWord.FEWEST, CommandWord.MOST)
                )
                count = ir.lesser(ir.lesser(ir.greater((left + 1) >> 1, fewest), most), left)
                with self.when(compare_exchange(share, word, word + count)):
                    with self.when(atomic_load(board + BoardWord.IS_STOPPED) == 0):
                        function = self.load(header + CommandWord.FUNCTION)
                        call_address(function, board + BoardWord.ARGUMENTS, first, first + count)
                    has_run.set(True)
                    self.break_if(
                        atomic_update("sub", board + BoardWord.UNFINISHED, count) == count
                    )
                    self.break_if(~may_go_on())
        return has_run.get()

    def flag(self, initial: bool) -> ir.Variable:
        return self.variable(self.constant(initial, ir.Type(ir.BOOL)))


def _fill_arguments(
    f: _Loop, board: Value, command: Value, values: Value, scalar_count: Value
) -> None:
    with f.loop(0, f.load(command + CommandWord.ARGUMENT_COUNT)) as position:
        entry = command + CommandWord.HEADER + 2 * position
        source, word = f.load(entry), f.variable(f.load(entry + 1))
        with f.when(source != CommandWord.CONSTANT):
            at = ir.select(source >= 0, scalar_count + source, CommandWord.CONSTANT - 1 - source)
            word.set(word.get() + f.load(_words(f.load(values + at)) + _PAYLOAD))
        f.store(board + BoardWord.ARGUMENTS + position, word.get())


def _count_turn(f: _Loop, board: Value, command: Value, following: ir.Variable) -> None:
    turns = board + BoardWord.TURNS + f.load(command + CommandWord.DEPTH)
    is_start = f.load(command + CommandWord.ARGUMENT_COUNT) != 0
    with f.when(is_start):
        count = f.load(_words(f.load(board + BoardWord.ARGUMENTS)))
        shift, mask = (f.load(command + at) for at in (CommandWord.SHIFT, CommandWord.MASK))
        f.store(turns, count >> shift & mask)
    with f.otherwise():
        f.store(turns, f.load(turns) - 1)
    with f.when(ir.select(is_start, f.load(turns) == 0, f.load(turns) != 0)):
        following.set(f.load(command + CommandWord.TARGET))


def _deal(f: _Loop, board: Value, command: Value) -> None:
    for field in range(CommandWord.HEADER):
        store_release(board + BoardWord.COMMAND + field, f.load(command + field))
    tiles, threads = f.load(command + CommandWord.TILES), f.load(command + CommandWord.THREADS)
    f.store(board + BoardWord.HAS_BEGUN, f.as_index(1))
    store_release(board + BoardWord.UNFINISHED, tiles)
    with f.loop(0, threads) as thread:
        first, end = tiles * thread // threads, tiles * (thread + 1) // threads
        store_release(board + BoardWord.SHARES + LINE * thread, end << 32 | first)


def _call_helpers(f: _Loop, command: Value) -> None:
    """While launches come back to back, all the helpers are worth waking, for those to come."""
    with f.when((current_core := f.load(f.team + TeamWord.CURRENT_CORE)) != 0):
        core = call_address(current_core, result=ir.I32).convert(ir.I64) & TeamWord.CORE_COUNT - 1
        helper = f.load(_words(f.load(f.team + TeamWord.HELPER_OF_CORE)) + core)
        store_release(f.team + TeamWord.DISPLACED, helper)
    is_repeated = f.clock() - atomic_load(f.team + TeamWord.WANTED_AT) < _POLLING
    everyone, few = (
        f.load(command + CommandWord.THREADS) - 1,
        f.load(command + CommandWord.WORTH_WAKING),
    )
    store_release(f.team + TeamWord.WORTH_WAKING, wanted := ir.select(is_repeated, everyone, few))
    atomic_update("add", f.team + TeamWord.VERSION, 1)
    f.wake(wanted)


def _help_one_board(f: _Loop, rank: Value, turn: ir.Variable) -> Value:
    """Looks for tiles, first in the priority whose turn it is. Returns whether it found any."""
    team, has_worked = f.team, f.flag(False)
    turn.set(turn.get() + 1)
    due = _due_priority(turn.get())
    with f.loop(0, len(Priority) + 1) as choice:
        priority = ir.select(choice == 0, due, len(Priority) - choice)
        boards = f.variable(atomic_load(team + TeamWord.OPEN + priority))
        with f.forever():
            f.break_if((boards.get() == 0) | has_worked.get())
            lowest = boards.get() & -boards.get()
            boards.set(boards.get() ^ lowest)
            board = _words(f.load(team + TeamWord.BOARDS + ir.popcount(lowest - 1)))
            _help(f, board, rank, has_worked)
    return has_worked.get()


def _help(f: _Loop, board: Value, rank: Value, has_worked: ir.Variable) -> None:
    def is_welcome() -> Value:
        has_share = rank + 1 < atomic_load(board + BoardWord.COMMAND + CommandWord.THREADS)
        return has_share & (rank < f.spare_cores())

    with f.when(is_welcome()):
        joined_at = f.clock()

        def may_go_on() -> Value:
            f.offer_core()
            return (f.clock() - joined_at < _HELPER_SLICE) & is_welcome()

        has_worked.set(f.claim_all(board, rank + 1, may_go_on))


def _due_priority(turn: Value) -> Value:
    packed = sum(priority << 2 * position for position, priority in enumerate(SHARES))
    return packed >> 2 * (turn % len(SHARES)) & 3


def _sleep(f: _Loop, number: Value) -> None:
    """A launch that opens just now may miss this helper. Its leader wakes it at the next claim."""
    team = f.team
    is_asleep = team + TeamWord.SLEEPERS + 2 * number
    atomic_update("xchg", is_asleep, 1)
    # Closing sets its flag first, and then wakes those that are asleep.
    with f.when(atomic_load(team + TeamWord.IS_CLOSED) == 0):
        waits = f.constant(1, ir.Type(ir.I32))
        call_address(f.load(team + TeamWord.ACQUIRE), f.load(is_asleep + 1), waits)
        with f.loop(0, 2):
            f.wake(atomic_load(team + TeamWord.WORTH_WAKING))
