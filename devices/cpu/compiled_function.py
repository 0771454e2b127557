"""A whole Python function as one native call, for one signature."""

import ctypes
import itertools
import math
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.info import Array
from ..codegen.host import host_target
from ..codegen.translation.forms import dtypes_of, packed, unpacked
from ..codegen.translation.kernel import ArgumentForms, translate
from ..codegen.translation.nest import DONE, FIRST_TURNS, NEEDS_ROOM, Untranslatable
from .compiler import load_code

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_POLL = ctypes.CFUNCTYPE(ctypes.c_int64)
#: About how far apart a kernel's polls are. Each takes the GIL.
_POLL_SECONDS = 0.2
#: The first arena for a function's own arrays, and how much more than it lacked the next one has.
_FIRST_ARENA, _GROWTH = 1 << 24, 4


class GaveUp(Exception):
    """The kernel met an error or a rare case. The arguments are as they were."""


class PackedArguments(NamedTuple):
    signature: ArgumentForms
    words: bytes
    arrays: Sequence[Array]


def pack(args: Sequence[Any], kwargs: dict[str, Any]) -> PackedArguments:
    words, arrays = list[bytes](), list[Array]()
    forms = tuple([packed(each, words, arrays) for each in (*args, *kwargs.values())])
    for a, b in itertools.permutations(arrays, 2):
        if a.flags.writeable and np.may_share_memory(a, b):
            raise Untranslatable("it writes into memory that it also has under another name")
    is_in_c_order = all(each.flags.c_contiguous for each in arrays)
    return PackedArguments(
        ArgumentForms(forms, tuple(kwargs), is_in_c_order), b"".join(words), arrays
    )


class CompiledFunction:
    """Any thread may call it, once `build` has returned."""

    def __init__(self, function: types.FunctionType, signature: ArgumentForms) -> None:
        """Raises `Untranslatable`."""
        self._kernel = translate(function, signature, host_target(1))
        self._arena_bytes = _FIRST_ARENA

    @property
    def is_current(self) -> bool:
        """Whether all that the function reads from outside is as it was."""
        return all(guard.holds() for guard in self._kernel.guards)

    def build(self) -> None:
        self._code = load_code(self._kernel.source)

    def call(
        self, arguments: PackedArguments, most_bytes: int, most_seconds: float = math.inf
    ) -> Any:
        """The function's result, which may be a view of anything. It releases the GIL.

        A `while` loop gives up after `most_seconds` on the core, or once a variable changes.
        """
        saved = [(each, each.copy("K")) for each in arguments.arrays if each.flags.writeable]
        deadline, nbytes = time.thread_time() + most_seconds, self._arena_bytes
        while nbytes <= most_bytes:
            self._arena_bytes, arena = nbytes, np.empty(nbytes, np.uint8)
            poll = _POLL(_paced(lambda: time.thread_time() < deadline and self.is_current))
            words = np.zeros(2 + len(dtypes_of(self._kernel.result)), np.int64)
            start = arena.ctypes.data
            ends = start + -start % 64, start + nbytes
            places = np.array([words.ctypes.data, *ends, ctypes.c_int64.from_buffer(poll).value])
            _ENTRY(self._code.address)(places.tobytes() + arguments.words, 0, 1)
            if words[0] == DONE:
                return unpacked(self._kernel.result, iter(words[1:]), (arena, arguments.arrays))
            for array, before in saved:
                np.copyto(array, before)
            if words[0] != NEEDS_ROOM:
                break
            nbytes = _GROWTH * (int(words[1]) - start)
        raise GaveUp


def _paced(may_go_on: Callable[[], bool]) -> Callable[[], int]:
    """A kernel's poll, which grants as many turns as fill the time until the next."""
    start, turns = time.monotonic(), FIRST_TURNS

    def poll() -> int:
        nonlocal turns
        granted = math.ceil(turns * _POLL_SECONDS / max(time.monotonic() - start, 1e-6))
        turns += granted
        return granted if may_go_on() else 0

    return poll
