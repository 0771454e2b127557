"""A function's syntax tree, and the values that it reads from outside."""

import ast
import functools
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ....runtime.pytree import kind_of
from ....workloads.pipeline import Pipeline
from . import numbers
from .nest import Untranslatable, is_tuple

_FIXED = (str, np.dtype, types.ModuleType, types.NoneType, types.EllipsisType)


class Guard(NamedTuple):
    """The kernel is right for as long as `read` gives that very value."""

    read: Callable[[], Any]
    value: Any

    def holds(self) -> bool:
        try:
            return self.read() is self.value
        except (LookupError, AttributeError, ValueError):
            return False


def definition(code: types.CodeType) -> ast.FunctionDef:
    """The file may have changed since it was run, so its text must compile to that code."""
    tree, codes = _parsed("".join(linecache.getlines(code.co_filename)))
    for node in ast.walk(tree) if code in codes else ():
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min(each.lineno for each in [node, *node.decorator_list])
            if first == code.co_firstlineno:
                return node
    raise Untranslatable(f"the source of {code.co_name} isn't at hand")


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[ast.Module, set[types.CodeType]]:
    tree = ast.parse(text)
    return tree, set(_codes_in(compile(tree, "", "exec", dont_inherit=True)))


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes_in(inner)


def assigned_in(nodes: Iterable[ast.AST]) -> list[str]:
    names = [x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)]
    return sorted({name.id for name in names if isinstance(name.ctx, ast.Store)})


def outer_variable(function: types.FunctionType, name: str) -> Any:
    if name in (names := function.__code__.co_freevars):
        return (function.__closure__ or ())[names.index(name)].cell_contents
    return (function.__globals__ if name in function.__globals__ else function.__builtins__)[name]


def lifted(value: Any) -> Any:
    """A value of Python's that can't change, as the kernel has it."""
    if isinstance(value, int | float | complex | np.generic):
        return numbers.constant(value)
    if is_tuple(value):
        return tuple(map(lifted, value))
    if kind_of(value) is Pipeline:
        return lifted(value.function)
    if issubclass(kind_of(value), _FIXED) or callable(value):
        return value
    raise Untranslatable(f"it uses a {kind_of(value).__name__} that isn't an argument")
