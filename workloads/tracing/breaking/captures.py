"""Capture analysis: finds the arrays that a body can reach other than through its arguments.

A body may compute with a captured array where no tracer sees it, as in `x * w.sum()`. So this
follows closures, defaults and containers, and the globals and attributes that the code names.
"""

import contextvars
import dis
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ....memory.info import is_array
from ....memory.ordering.region import Region, regions_of
from ....memory.sources.producers import is_producer, regions_of_producer
from ....runtime.cache import per_class
from ....runtime.pytree import ATOMS, attributes_of, contents_of, is_bare, kind_of, members_of

_LIBRARIES = sys.stdlib_module_names | {"numpy", "treadle", "trio", "anyio"}
#: Methods that syntax calls, and the attributes in which wrappers keep their functions.
_IMPLIED = frozenset(
    ["__call__", "__getitem__", "__getattr__", "__iter__", "__next__", "__array__", "__wrapped__"]
)
#: Where our own objects keep the functions of pipelines and workloads.
_USERS_CODE = ("function", "_functions", "cpu")
#: Code that uses these may read any attribute.
_REFLECTIVE = frozenset(["getattr", "vars", "__dict__", "attrgetter"])
#: A bound on the search, to keep submission quick. Arrays that meet a tracer are always checked.
_MAX_OBJECTS = 20_000
_UNSET = object()

#: What objects of these classes lead to, although it is not among their attributes.
_WRAPPERS: dict[Any, Callable[[Any], Iterable[Any]]] = {
    types.MethodType: lambda each: (each.__func__, each.__self__),
    (types.BuiltinMethodType, types.MethodWrapperType): lambda each: [each.__self__],
    property: lambda each: [each.fget],
    functools.cached_property: lambda each: [each.func],
    (staticmethod, classmethod): lambda each: [each.__func__],
    weakref.ref: lambda each: [vars(weakref.ref)["__call__"](each)],
    contextvars.ContextVar: lambda each: [each.get(None)],
    np.flatiter: lambda each: [each.base],
}


class Captures:
    def __init__(self, roots: Iterable[Any]) -> None:
        #: The captured arrays, buffers and DLPack producers.
        self.tensors: list[Any] = []
        self._names, self._assigned = set(_IMPLIED), set[str]()
        #: Each variable that was followed: its name, a way to read it again, and its value.
        self._variables: list[tuple[str, Callable[[], Any], Any]] = []
        #: Each object with attributes, and the names that have been looked up in it.
        self._owners: list[tuple[Any, set[str]]] = []
        self._waiting = list(roots)
        seen: dict[int, Any] = {}
        while self._waiting and len(seen) < _MAX_OBJECTS:
            value = self._waiting.pop()
            if kind_of(value) not in ATOMS and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
            if not self._waiting:  # functions found since may name more of their attributes
                for owner, done in self._owners:
                    self._follow_attributes(owner, done)

    def regions(self) -> list[Region]:
        return [
            region
            for each in self.tensors
            for region in (regions_of(each) if is_array(each) else regions_of_producer(each))
        ]

    def reassigned(self) -> str | None:
        """The name of a captured variable that has been rebound, other than by the body itself."""
        for name, read, value in self._variables:
            now = read()
            is_same = now is value or (kind_of(now) is kind_of(value) in ATOMS and now == value)
            if not is_same and name not in self._assigned:
                return name
        return None

    def _visit(self, value: Any) -> None:
        kind = kind_of(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, np.ndarray):
            self.tensors.append(value)
            if value.dtype == object and not is_bare(members := value.ravel().tolist()):
                self._waiting += members
        elif (reach := _reach_of(kind)) is not None:
            self._waiting += reach(value)
        elif kind is types.ModuleType:
            if not _is_library(value.__name__):
                self._owners.append((value, set()))
        elif issubclass(kind, type):
            if not _is_library(value.__module__):
                self._owners.append((value, set()))
                self._waiting += value.__bases__
        elif is_producer(value):
            self.tensors.append(value)
        else:
            self._visit_instance(value)

    def _visit_instance(self, value: Any) -> None:
        self._waiting.append(kind := kind_of(value))
        if str(kind.__module__).startswith("treadle."):
            self._waiting += map(attributes_of(value).get, _USERS_CODE)
            return
        self._owners.append((value, set()))
        if (contents := contents_of(value)) and not is_bare(members := members_of(contents)):
            self._waiting += members

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._waiting += function.__defaults__, function.__kwdefaults__
        if function.__dict__:
            self._owners.append((function, set()))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, functools.partial(_cell_value, cell))
        if not _is_library(function.__globals__.get("__name__")):
            names, global_names, assigned = _names_in(code)
            self._names |= names
            self._assigned |= assigned
            for name in global_names:
                self._follow(name, functools.partial(function.__globals__.get, name, _UNSET))

    def _follow_attributes(self, owner: Any, done: set[str]) -> None:
        names = attributes_of(owner).keys()
        if issubclass(kind_of(owner), type | types.ModuleType) or not self._names & _REFLECTIVE:
            names &= self._names
        for name in names - done:
            done.add(name)
            self._follow(name, functools.partial(_attribute, owner, name))

    def _follow(self, name: str, read: Callable[[], Any]) -> None:
        if (value := read()) is not _UNSET:
            self._variables.append((name, read, value))
            self._waiting.append(value)


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """All the names that some code mentions, the globals that it reads, and what it assigns."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    global_names, assigned = set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            assigned.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for found, more in zip((names, global_names, assigned), _names_in(inner), strict=True):
                found |= more
    return frozenset(names), frozenset(global_names), frozenset(assigned)


@per_class
def _reach_of(kind: Any) -> Callable[[Any], Iterable[Any]] | None:
    found = next((reach for base, reach in _WRAPPERS.items() if issubclass(kind, base)), None)
    is_opaque = issubclass(kind, Iterator) and _is_library(kind.__module__)
    return found or (gc.get_referents if is_opaque else None)


def _attribute(owner: Any, name: str) -> Any:
    return attributes_of(owner).get(name, _UNSET)


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
