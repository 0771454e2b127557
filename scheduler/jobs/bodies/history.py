"""What is known of a body from its earlier jobs, which decides where and how the next one runs."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ....memory.info import Tensor
from ....memory.system import MemorySystem
from ....runtime import pytree
from ....workloads.tracing import NotRecordable

#: The longest that a body may take for later jobs to record it on their caller's thread.
_QUICK_SECONDS = 2e-3
#: The plain function is tried unless recording takes less than this share of its estimated time.
_CLEAR_GAIN = 0.5
#: It is tried first if tracing takes this share of that time, and may compile. Planning segments
#: slows several jobs, so those are then tried only once it has run for so many seconds.
_MUCH_TRACING = 0.03
_SECONDS_BEFORE_PLANNING = 2.0
#: The slower way is tried again once the other has run for so many times what that would lose.
_PATIENCE = 20
#: After so many runs, one that has to plan counts too: its shapes may depend on the data.
_MOST_COLD_RUNS = 8
_MOST_LEAVES = 16


class History:
    """For one function and one kind of arguments. Any thread changes it: a race costs a choice."""

    __slots__ = (
        "_compiled",
        "_passed_over",
        "_plain",
        "_recorded",
        "_runs",
        "breaks",
        "is_known",
        "is_quick",
        "obstacle",
    )

    def __init__(self, obstacle: NotRecordable | None = None) -> None:
        self.is_known = False
        #: Whether it is short and has never broken, and so is recorded on its caller's thread.
        self.is_quick = False
        #: Whether it has needed a value.
        self.breaks = False
        #: Why it can't be given tracers, if it can't.
        self.obstacle = obstacle
        self._compiled: Any = None
        #: Recent seconds in segments, and as a plain function: 0 until they are measured, and
        #: `None` while the plain function is no rival.
        self._recorded = 0.0
        self._plain: float | None = None
        self._runs = 0
        self._passed_over = 0.0

    @property
    def is_plain_quicker(self) -> bool:
        if self._plain is None or self._recorded:
            return self._plain is not None and self._plain < self._recorded
        return self._passed_over < _SECONDS_BEFORE_PLANNING

    @property
    def plain_choice(self) -> str | None:
        status = f" ({self._compiled.status})" if self._compiled else ""
        text = f"as a plain function{status}, which was measured to be quicker than this"
        return text if self.is_plain_quicker else None

    def call_plainly(self, system: MemorySystem, /, *args: Any, **kwargs: Any) -> Any:
        """On a worker: calls the first of `args` with the rest, compiled if that is quicker."""
        from .compiled_body import CompiledBody  # which loads LLVM

        self._compiled = self._compiled or CompiledBody(system)
        return self._compiled.call(*args, **kwargs)

    def prefers_plain(self) -> bool:
        """Whether the next job should call the plain function, which may be as a trial."""
        if (plain := self._plain) is None or not self._recorded:
            return self.is_plain_quicker
        is_due = self._passed_over > _PATIENCE * max(abs(plain - self._recorded), plain / 10)
        if is_due:
            self._passed_over = 0.0
        return self.is_plain_quicker != is_due

    def note_whole(self, seconds: float, *, is_plain: bool) -> None:
        """For a body with no break or cut. One that `is_plain` gave recording nothing to do."""
        if is_plain and seconds >= _QUICK_SECONDS:
            self._recorded, self._plain = math.inf, self._plain or 0.0
        self.is_quick = seconds < _QUICK_SECONDS and not (self.breaks or self._runs)
        self.is_known = True

    def note_segments(
        self, seconds: float, estimate: float, tracing: float, *, gave_up: bool, is_cold: bool
    ) -> None:
        """`estimate` and `tracing` are estimated seconds. A cold run lacked some of its kernels."""
        self._runs += 1
        if gave_up:
            self._recorded, self._plain = math.inf, self._plain or 0.0
        elif self._plain is None and tracing > _MUCH_TRACING * estimate:
            self._plain = 0.0
        elif not is_cold or self._runs > _MOST_COLD_RUNS:
            self._passed_over += seconds
            self._recorded = _recent(self._recorded or seconds, seconds)
            if self._plain is None and self._recorded > _CLEAR_GAIN * estimate:
                self._plain = 0.0

    def note_plain(self, seconds: float) -> None:
        if self._compiled.is_settled:
            self._passed_over += seconds
            self._plain = _recent(self._plain or seconds, seconds)


def _recent(before: float, seconds: float) -> float:
    """An average that falls at once and rises slowly, as noise only ever adds time."""
    return min(seconds, (3 * before + seconds) / 4)


def history_key(key: tuple[Any, ...], args: Iterable[Any], kwargs: dict[str, Any]) -> Hashable:
    """Adds to a function's key what of its arguments may decide its length, or its breaks."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
        if kind is np.ndarray:
            key += (value.size.bit_length(),)
        elif kind is int:
            key += (value.bit_length(),)
        elif kind is bool or kind is str:
            key += (hash(value),)
        elif isinstance(value, Tensor):
            key += (value.info.size.bit_length(),)
        elif contents := pytree.contents_of(value):
            members = list(pytree.members_of(contents))
            flat = [x for x in members[:_MOST_LEAVES] if pytree.node_for(pytree.kind_of(x)) is None]
            key += (history_key((len(members).bit_length(),), flat, {}),)
        else:
            key += (id(getattr(value, "__code__", kind)),)
    return key
