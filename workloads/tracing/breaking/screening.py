"""Finds the bodies that can't be given tracers, before they run.

Compiled code that checks for an array or a buffer raises without calling any method of a tracer,
so there is no break to make. NumPy's `shuffle` even takes a tracer for a list, and loses rows.
"""

import builtins
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ....runtime.pytree import kind_of
from ..tracers.refusals import NotRecordable, definition_line, is_users_file

#: The packages whose compiled functions convert their arguments through Python's protocols.
_CONVERTING = frozenset(["numpy", "scipy", "ml_dtypes", *sys.stdlib_module_names])
#: The standard library's compiled functions that take a buffer, which only Python 3.12 lets a class
#: of its own be.
_BUFFERS = [
    "_hashlib",
    "_blake2",
    "_md5",
    "_sha1",
    "_sha256",
    "_sha512",
    "_sha3",
    "_struct",
    "binascii",
    "zlib",
]
#: Packages that check for an array, or start threads, from code written in Python.
_FOREIGN = frozenset(
    [
        "numba",
        "PIL",
        "torch",
        "jax",
        "tensorflow",
        "concurrent",
        "joblib",
        "multiprocessing",
        "cffi",
    ]
    + _BUFFERS * (sys.version_info < (3, 12))
)
#: Functions and methods that NumPy has in compiled code, and that take an array as it is.
_UNCONVERTING = frozenset(["shuffle", "permuted", *["frombuffer"] * (sys.version_info < (3, 12))])
_DEEPEST_ATTRIBUTE = 4
_MOST_FUNCTIONS = 256


def screen(roots: Iterable[Any]) -> NotRecordable | None:
    """Why a body must get ordinary arrays, judged by what its code and its helpers' names."""
    roots = list(roots)
    waiting = [function for root in roots for function in _functions_in(root)]
    if any(map(_needs_arrays, roots)):
        return NotRecordable(
            "it is given compiled code that needs ordinary arrays", *definition_line(roots[0])
        )
    seen: set[types.FunctionType] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        function = waiting.pop()
        if function in seen or not is_users_file((code := function.__code__).co_filename):
            continue
        seen.add(function)
        names = set(_names_in(code))
        suspects = sorted(names & _UNCONVERTING)
        for value in _named_values(function, names):
            waiting += _functions_in(value)
            if _needs_arrays(value):
                suspects.append(getattr(value, "__name__", kind_of(value).__name__))
        if suspects:
            reason = f"it uses {suspects[0]}, which needs ordinary arrays"
            return NotRecordable(reason, code.co_filename, code.co_firstlineno)
    return None


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _named_values(function: types.FunctionType, names: set[str]) -> list[Any]:
    """Its closure, defaults and globals, and the attributes that it names in modules of those."""
    values: list[Any] = [*(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            values.append(cell.cell_contents)
    values += [function.__globals__.get(name, vars(builtins).get(name)) for name in names]
    modules: list[Any] = values
    for _ in range(_DEEPEST_ATTRIBUTE):
        spaces: dict[int, dict[str, Any]] = {
            id(x): x.__dict__ for x in modules if issubclass(kind_of(x), types.ModuleType)
        }
        modules = [space[name] for space in spaces.values() for name in names if name in space]
        values = values + modules
    return values


def _functions_in(value: Any) -> list[types.FunctionType]:
    """The Python functions that calling a value, or a method of it, may run."""
    kind = kind_of(value)
    if kind is types.FunctionType:
        return [value]
    if kind is types.MethodType:
        return [*_functions_in(value.__func__), *_functions_in(value.__self__)]
    if kind is functools.partial:
        return _functions_in(value.func)
    if str(kind.__module__).startswith("treadle."):
        return _functions_in(getattr(value, "__dict__", {}).get("function"))
    bases: list[Any] = kind.__mro__[:-1]
    members = (member for base in bases for member in base.__dict__.values())
    return [member for member in members if kind_of(member) is types.FunctionType]


def _needs_arrays(value: Any) -> bool:
    kind = kind_of(value)
    if value is memoryview:
        return sys.version_info < (3, 12)
    is_named = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
    if _package(value if is_named else kind) in _FOREIGN:
        return True
    if kind is types.BuiltinFunctionType or kind.__name__.endswith("cython_function_or_method"):
        owner = getattr(value, "__self__", None)
        is_method = owner is not None and not isinstance(owner, types.ModuleType)
        package = _package(kind_of(owner) if is_method else value)
        return package not in _CONVERTING or value.__name__ in _UNCONVERTING
    return kind is types.MethodType and getattr(value, "__name__", None) in _UNCONVERTING


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]
