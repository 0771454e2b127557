"""Pickles with attachments: objects that travel beside the pickle, or that the reader has."""

import functools
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Container, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle  # pyright: ignore[reportMissingTypeStubs]
import numpy as np

from ...memory.info import Array
from ...runtime.cache import per_class

#: A smaller array costs less to pickle than to share.
_SMALLEST_SHARED = 64 << 10


def attachment(index: int) -> NoReturn:
    """Stands for an attachment in a pickle. `loads` has its own function for this name."""
    raise pickle.UnpicklingError("an attachment is missing")


class Attached:
    """Unpickles as the attachment at `index`."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return attachment, (self._index,)


def is_plain(array: Any) -> bool:
    """Whether it is an array that its bytes and layout describe in full."""
    return type(array) in (np.ndarray, np.memmap) and not array.dtype.hasobject and array.nbytes > 0


def is_large(array: Array) -> bool:
    return array.nbytes >= _SMALLEST_SHARED and is_plain(array)


def dumps(value: Any, attach: Callable[[Any], int | None], keeps_read_only: bool) -> bytes:
    """`attach` is asked about each array and class: it gives an attachment's index, or `None`."""
    file = io.BytesIO()
    _Pickler(file, attach, keeps_read_only).dump(value)  # pyright: ignore[reportUnknownMemberType]
    return file.getvalue()


def ids_in(value: Any) -> Container[int]:
    """The ids of the objects that its pickle would have. No plain array's bytes are read."""
    pickler: Any = _Pickler(io.BytesIO(), lambda obj: 0 if is_plain(obj) else None, False)
    pickler.dump(value)
    return pickler.memo.copy()


@per_class
def chooses_its_state(kind: Any) -> bool:
    """Whether a class has code of its own for pickling, which may leave attributes out."""
    hooks = "__getstate__", "__reduce__", "__reduce_ex__"
    return any(isinstance(getattr(kind, name, None), FunctionType) for name in hooks)


def loads(data: bytes, attachments: Sequence[Any]) -> Any:
    if not attachments:
        return pickle.loads(data)
    return _Unpickler(io.BytesIO(data), attachments).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, attach: Callable[[Any], int | None], keeps_read_only: bool
    ) -> None:
        super().__init__(file)  # pyright: ignore[reportUnknownMemberType]
        self._attach, self._keeps_read_only = attach, keeps_read_only

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)  # pyright: ignore[reportUnknownVariableType]
        if issubclass(kind, (np.ndarray, type)) and (index := self._attach(obj)) is not None:
            return attachment, (index,)
        if issubclass(kind, np.ndarray) and not obj.flags.writeable:
            # NumPy's own pickle keeps the flag for some layouts and dtypes only.
            return _with_flag, (obj.copy("K"), not self._keeps_read_only)
        if kind is CodeType:  # cloudpickle would drop the name of its file, which tracebacks need
            return _load_code, (marshal.dumps(obj),)
        if kind is memoryview:  # cloudpickle would make bytes of it
            return memoryview, (np.asarray(obj),)
        return super().reducer_override(obj)  # pyright: ignore


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, attachments: Sequence[Any]) -> None:
        super().__init__(file)
        self._attachments = attachments

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(module, name)
        return self._attachments.__getitem__ if found is attachment else found


@functools.lru_cache(256)
def _load_code(data: bytes) -> CodeType:
    """Each call gets the same object, and so what the interpreter has learnt from running it."""
    return marshal.loads(data)


def _with_flag(array: Array, writable: bool) -> Array:
    if writable:
        return array.copy("K")
    array.flags.writeable = False
    return array


def importable(name: str | None) -> ModuleType | None:
    """The module of that name, if its functions and classes are pickled by their names."""
    if name is None or name == "__main__":
        return None
    by_value: set[str] = cloudpickle.list_registry_pickle_by_value()  # pyright: ignore
    if by_value and any(f"{name}.".startswith(f"{each}.") for each in by_value):
        return None
    return sys.modules.get(name)


def pickle_by_value(module: ModuleType) -> None:
    """Has a module's functions and classes sent whole from now on, as a script's are."""
    cloudpickle.register_pickle_by_value(module)  # pyright: ignore[reportUnknownMemberType]
