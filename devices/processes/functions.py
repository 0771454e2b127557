"""Remembers the pickles of functions, as making one can cost more than all the rest of a call.

A script's function is pickled with the globals, cells and defaults that it refers to. So those are
in the key, and a function that refers to anything mutable is pickled afresh each time.
"""

import functools
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ...runtime.cache import Cache
from ...runtime.pytree import ATOMS, kind_of
from . import pickling

_pickles = Cache[Hashable, bytes](256, max_bytes=1 << 20)


class _Mutable(Exception):
    pass


def pickled(function: Any) -> bytes | None:
    """Its pickle, or `None` if it must be pickled with its arguments."""
    try:
        # A pickle also names those of its modules' submodules that are loaded.
        key = _key_of(function, []), len(sys.modules)
    except _Mutable:
        return None
    if (data := _pickles.get(key)) is None:
        data = pickling.dumps(function, lambda _: None, keeps_read_only=True)
        _pickles.put(key, data, len(data))
    return data


def _key_of(value: Any, functions: list[Any]) -> Hashable:
    """`functions` has those that were met so far, as they may refer to each other."""
    kind = kind_of(value)
    if kind in ATOMS:
        return kind, repr(value) if kind in (float, complex) else value  # 0.0 equals -0.0
    if kind is tuple:
        return kind, *[_key_of(each, functions) for each in value]
    if _is_imported(value):
        return value
    if kind is not FunctionType or value.__dict__ or value.__kwdefaults__:
        raise _Mutable
    if value in functions:
        return functions.index(value)
    functions.append(value)
    scope, code = value.__globals__, value.__code__
    try:
        cells = [_key_of(cell.cell_contents, functions) for cell in value.__closure__ or ()]
    except ValueError:  # a cell is empty
        raise _Mutable from None
    found = [(name, _key_of(scope[name], functions)) for name in _names_in(code) if name in scope]
    defaults = value.__defaults__ and _key_of(value.__defaults__, functions)
    return code, code.co_filename, id(scope), value.__name__, defaults, *cells, *found


def _is_imported(value: Any) -> bool:
    """Whether a pickle has only its name."""
    if kind_of(value) is ModuleType:
        return pickling.importable(value.__name__) is value
    if kind_of(value) is np.ufunc:
        return getattr(np, value.__name__, None) is value
    if kind_of(value) not in (FunctionType, BuiltinFunctionType, type):
        return False
    return getattr(pickling.importable(value.__module__), value.__qualname__, None) is value


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*nested)
