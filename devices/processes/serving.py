"""The program of a worker process: it answers one request after another."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from tblib import pickling_support  # pyright: ignore[reportMissingTypeStubs]

from ...errors import ValidationError
from ...memory.info import Array, is_array, reach
from ...memory.sources.producers import memory_of
from ...memory.spans import Span, address_of
from ...runtime.metrics import now
from ...runtime.pytree import contents_of
from . import pickling
from .changes import change_of
from .mappings import LINGER, Mappings
from .messages import Channel, Reply, Request, SharedArray
from .niceness import give_way
from .segment_pool import dense_like

_PR_SET_PDEATHSIG = 1


def main(fd: int, parent: int) -> None:
    # The kernel does this, so it works even while a function holds the GIL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    del sys.argv[1:]
    channel, mappings = Channel(socket.socket(fileno=fd)), Mappings()
    # The scheduler learns of our end when the socket closes, so no other process may have it.
    channel.socket.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.socket.close)
    give_way()
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        channel.send(())  # it is ready
        while True:
            while mappings and not channel.wait(LINGER):
                mappings.trim()
            channel.send(tuple(_serve(channel, mappings, parent)))
            mappings.trim()
    channel.socket.detach()  # it stays open until exit handlers have run


class _Loan:
    """The owner of one call's arrays in a file. It lives as long as any of them."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory

    def array(self, placement: SharedArray) -> Array:
        """Even its base shows only its own bytes."""
        _, offset, shape, dtype, strides, writable = placement
        low, high = reach(shape, strides, dtype.itemsize)
        part = self.memory[offset + low : offset + high]
        span = Span(address_of(part), part.size, self, writable and part.flags.writeable)
        return np.ndarray(shape, dtype, np.asarray(span), -low, strides)


class _Answer:
    """What came of a request, pickled. It keeps nothing of the call but its large results."""

    def __init__(self, request: Request, loans: Sequence[_Loan]) -> None:
        self.missing: str | None = None
        self.arrays: list[Array] = []
        #: By id, the index of each object that the scheduler has too.
        self._known: dict[int, int] = {}
        self._known_count = 0
        try:
            arrays = [loans[each.file].array(each) for each in request.arrays]
            function, *rest = pickling.loads(request.task, arrays)
            if type(function) is bytes:
                function = pickling.loads(function, ())
        except Exception as error:
            self.missing = error.name if isinstance(error, ModuleNotFoundError) else None
            self._fail(f"a worker process can't load {request.name} or its arguments", error, error)
        else:
            self._call(request.name, function, *rest)

    def _call(
        self,
        name: str,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        containers: list[Any],
        written: list[Any],
        known: list[Any],
    ) -> None:
        self._known = {id(each): index for index, each in enumerate(known)}
        self._known_count = len(known)
        before = [(each, contents_of(each)) for each in containers]
        value = error = None
        try:
            value = function(*args, **kwargs)
        except BaseException as raised:
            error = raised
        try:
            changes = [change for each in before if (change := change_of(*each, self._refer))]
            contents = [each if is_array(each) else memory_of(each) for each in written]
            self._pickle(value, error, changes, contents)
        except Exception as cause:
            what = "returned, or put in its arguments," if error is None else f"raised, {error!r},"
            self._fail(f"what {name} {what} can't be pickled to leave its process", cause, error)
        del error  # its traceback holds this frame

    def _fail(self, message: str, cause: Exception, traced: BaseException | None) -> None:
        error = ValidationError(f"{message}: {type(cause).__name__}: {cause}")
        self.arrays.clear()
        self._pickle(None, error.with_traceback(traced and traced.__traceback__), [], [])

    def _pickle(self, value: Any, error: BaseException | None, *changes: Any) -> None:
        if error is not None:
            pickling_support.install(error)  # pyright: ignore[reportUnknownMemberType]
        self.outcome = pickling.dumps((value, error, *changes), self._attach, keeps_read_only=False)

    def _refer(self, obj: Any) -> Any:
        index = self._known.get(id(obj))
        return obj if index is None else pickling.Attached(index)

    def _attach(self, obj: Any) -> int | None:
        if not is_array(obj):
            return self._known.get(id(obj))
        if not pickling.is_large(obj):
            return None
        self.arrays.append(obj)
        return self._known_count + len(self.arrays) - 1


def _serve(channel: Channel, mappings: Mappings, parent: int) -> Reply:
    fields, files = channel.receive()
    request, start = Request(*fields), now()
    if request.path is not None:
        sys.path[:] = request.path
    with contextlib.suppress(OSError):  # asking there would cost the scheduler a turn at the GIL
        os.chdir(f"/proc/{parent}/cwd")
    loans = [_Loan(mappings.map(fd)) for fd in files]
    answer = _Answer(request, loans)
    arrays = _hand_over(answer.arrays, channel, mappings) if answer.arrays else []
    answer.arrays.clear()
    return Reply(answer.outcome, arrays, _retained(loans) if loans else [], start, answer.missing)


def _retained(loans: list[_Loan]) -> list[int]:
    """Lets go of the loans, and gives the indices of those that the function has kept."""
    references = list(map(weakref.ref, loans))
    loans.clear()
    for generation in 1, 2:
        if any(each() for each in references):  # perhaps only by a cycle
            gc.collect(generation)
    return [index for index, each in enumerate(references) if each()]


def _hand_over(
    arrays: list[Array], channel: Channel, mappings: Mappings
) -> list[SharedArray | Array]:
    """Copies results into the segments that the scheduler has for them."""
    channel.send([each.nbytes for each in arrays])
    granted, files = channel.receive()
    segments = enumerate(files)
    sent: list[SharedArray | Array] = []
    for array, is_granted in zip(arrays, granted, strict=True):
        if is_granted:
            index, fd = next(segments)
            np.copyto(copy := dense_like(array, mappings.map(fd)), array)
            sent.append(SharedArray(index, 0, copy.shape, copy.dtype, copy.strides, True))
        else:
            sent.append(np.array(array))
    return sent
