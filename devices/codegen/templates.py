"""Printed kernels, which serve every size at which their schedule would decide the same."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from ...runtime.cache import Cache
from ...workloads.ir.scatter import Scatter
from ...workloads.ir.steps.fused_step import TINY, AffineAccess, Fused, Load, Position, Store
from ...workloads.ir.steps.product_step import Product
from ...workloads.ir.steps.scan_step import Scan
from .generate import generate
from .recipe import Argument, KernelRun, OpenArgument, SizeArgument
from .symbolic import Symbol, Tape, settled
from .target import Target

#: Gives a launch's text, and the arguments that this takes.
Printer: TypeAlias = Callable[[KernelRun], tuple[str, Sequence[OpenArgument]]]

#: The parts of a workload that hold sizes, and the names of the fields that are sizes.
_SIZED = frozenset([Fused, Product, Scan, Scatter, Load, Store, Position, AffineAccess])
_SIZES = frozenset(["shape", "offset", "strides", "depth", "count", "length", "width"])
_MOST_VARIANTS = 32


class PrintedLaunch(NamedTuple):
    """A recipe's launch, with text in the place of its kernel, which takes far more memory."""

    source: str
    arguments: Sequence[Argument]
    tiles: int
    group_size: int
    seconds: float


class PrintedRecipe(NamedTuple):
    launches: Sequence[PrintedLaunch]
    scratch_bytes: int


class _Template:
    """A printed recipe with symbols for its sizes."""

    def __init__(self, workload: Any, sizes: list[int], target: Target, printer: Printer) -> None:
        self.tape = Tape(sizes)
        symbols = iter(self.tape.inputs)
        try:
            recipe = generate(_map_sizes(workload, lambda _: next(symbols)), target)
            self._launches: list[tuple[Any, ...]] = [
                (*printer(each), *map(settled, (each.tiles, each.group_size, each.seconds)))
                for each in recipe.launches
            ]
            self._scratch_bytes = settled(recipe.scratch_bytes)
        finally:
            self.tape.close()

    def fill(self, values: Sequence[Any]) -> PrintedRecipe:
        def filled(part: Any) -> Any:
            if type(part) is SizeArgument:
                return part.kind(values[part.size.place])
            return values[part.place] if type(part) is Symbol else part

        launches = [
            PrintedLaunch(source, tuple(map(filled, arguments)), *map(filled, numbers))
            for source, arguments, *numbers in self._launches
        ]
        return PrintedRecipe(launches, filled(self._scratch_bytes))


_templates = Cache[Hashable, list[_Template]](512)


def printed(workload: Any, target: Target, printer: Printer) -> PrintedRecipe:
    """Generates and prints a built-in workload, unless that was done for sizes that are alike.

    Any thread may call. A race makes one template twice at worst.
    """
    sizes: list[int] = []
    variants = _templates.put((_map_sizes(workload, sizes.append), target, printer), [])
    for template in variants.copy():
        if (values := template.tape.replay(sizes)) is not None:
            return template.fill(values)
    template = _Template(workload, sizes, target, printer)
    variants[:] = template, *variants[: _MOST_VARIANTS - 1]
    values = template.tape.replay(sizes)
    assert values is not None
    return template.fill(values)


def _map_sizes(part: Any, convert: Callable[[int], Any], is_size: bool = False) -> Any:
    """A copy with each size converted, but for the tiny ones, which are written into the text."""
    kind: Any = part.__class__
    if kind is tuple:
        return tuple([_map_sizes(each, convert, is_size) for each in part])
    if kind in _SIZED:
        return kind(*[_map_sizes(getattr(part, n), convert, n in _SIZES) for n in _fields(kind)])
    return convert(part) if is_size and abs(part) > TINY else part


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [field.name for field in attrs.fields(kind)]
