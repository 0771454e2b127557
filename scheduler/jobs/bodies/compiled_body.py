"""A body that is called as a plain function, or as native code once that has proved itself."""

import contextlib
import logging
import threading
import time
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ....devices.codegen.translation.nest import Untranslatable
from ....devices.cpu.compiled_function import CompiledFunction, GaveUp, PackedArguments, pack
from ....memory.info import is_array
from ....memory.system import MemorySystem
from ....runtime import pytree
from ....runtime.completion import Completion
from ....runtime.metrics import now

logger = logging.getLogger("treadle")

_MOST_TRANSLATIONS = 8
#: One slow trial proves little: it may have met page faults, or a garbage collection.
_MOST_SLOW_TRIALS = 3
#: One job waits for a build, for as long as its function took, and so many seconds more.
_LONGEST_WAIT = 0.1
#: How far a kernel's floats may be from the function's, as a share of the largest. A chaotic
#: simulation magnifies the last bit of a sum beyond any such bound, and so stays with NumPy.
_TOLERANCE = 4e-6
#: The share of the host's memory for a kernel's own arrays, or for a copy of those that it writes.
_MEMORY_SHARE = 8


class _Version:
    """The kernel for one signature."""

    def __init__(self, kernel: CompiledFunction, built: Completion[None]) -> None:
        self.kernel, self.built = kernel, built
        self.is_awaited = self.is_proved = False
        self.slow_trials = 0


class CompiledBody:
    """The pool's workers call it. A race repeats a translation or a trial at worst."""

    def __init__(self, system: MemorySystem) -> None:
        self._system, self._most_bytes = system, system.host.capacity // _MEMORY_SHARE
        #: `None` where the function is to be called as it is.
        self._versions: dict[Hashable, _Version | None] = {}
        self._translations = 0
        #: Whether the last call took as long as the next will, as it loaded and tried nothing.
        self.is_settled = self._has_run = False
        #: For `explain`.
        self.status = "not compiled yet"

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_settled, self._has_run = self._has_run, True
        try:
            arguments = pack(args, kwargs)
            key, version = self._version(function, arguments)
        except Untranslatable as refusal:
            self.status = f"not compiled, as {refusal}"
            key = version = arguments = None
        if version is None or arguments is None:
            return function(*args, **kwargs)
        if not version.is_proved:
            return self._try(key, version, function, args, kwargs)
        with contextlib.suppress(GaveUp):
            return version.kernel.call(arguments, self._most_bytes)
        return function(*args, **kwargs)

    def _version(
        self, function: Any, arguments: PackedArguments
    ) -> tuple[Hashable, _Version | None]:
        if type(function) is not types.FunctionType:
            raise Untranslatable("it is a method, or some other object than a function")
        if self._system.budget.limit is not None:
            raise Untranslatable("its arrays wouldn't count towards memory_limit")
        if sum(each.nbytes for each in arguments.arrays if each.flags.writeable) > self._most_bytes:
            raise Untranslatable("what it writes is too large to copy")
        if not {"ignore", "warn"}.issuperset(np.geterr().values()):
            raise Untranslatable("np.errstate asks NumPy to report floating-point errors")
        key = weakref.ref(function), arguments.signature
        version = self._versions.get(key)
        if key in self._versions and (version is None or version.kernel.is_current):
            return key, version
        if self._translations >= _MOST_TRANSLATIONS:
            raise Untranslatable("its arguments' types or its variables keep changing")
        self._translations += 1
        self._versions[key] = None
        kernel = CompiledFunction(function, arguments.signature)
        self._versions[key] = version = _Version(kernel, self._system.background.call(kernel.build))
        self._system.metrics.count_build()
        return key, version

    def _try(self, key: Hashable, version: _Version, function: Any, args: Any, kwargs: Any) -> Any:
        """Calls the function, and then gives the kernel the same input to see how it compares."""
        self.is_settled = False
        copies = pytree.map_leaves((args, kwargs), _copy_if_writable)
        start = now()
        result = function(*args, **kwargs)
        seconds, is_built = now() - start, threading.Event()
        version.built.on_done(is_built.set)
        patience, version.is_awaited = 0 if version.is_awaited else seconds + _LONGEST_WAIT, True
        if not is_built.wait(patience):
            return result
        try:
            if version.built.error is not None:
                logger.warning("running elsewhere, as %s", version.built.error)
                raise GaveUp
            start = time.thread_time()  # so that a busy machine doesn't count against it
            ours = version.kernel.call(pack(*copies), self._most_bytes, seconds)
        except GaveUp:
            fault = "it meets a case that is left to NumPy"
        else:
            fault = "NumPy is quicker" if time.thread_time() - start > seconds else None
            version.slow_trials += fault is not None
            if not _agree((ours, copies), (result, (args, kwargs))):
                fault = "its results would differ from NumPy's"
            elif fault and version.slow_trials < _MOST_SLOW_TRIALS:
                return result
        version.is_proved = fault is None
        self._versions[key] = None if fault else version
        self.status = f"not compiled, as {fault}" if fault else "compiled to native code"
        return result


def _copy_if_writable(leaf: Any) -> Any:
    return leaf.copy("K") if is_array(leaf) and leaf.flags.writeable else leaf


def _agree(ours: Any, theirs: Any) -> bool:
    ours, theirs = pytree.leaves_of(ours), pytree.leaves_of(theirs)
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(ours: Any, theirs: Any) -> bool:
    if ours is theirs or type(ours) is not type(theirs):
        return ours is theirs
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or ours.dtype.kind != "f":
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    with np.errstate(all="ignore"):
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
        return np.allclose(ours, theirs, 0, _TOLERANCE * largest, equal_nan=True)
