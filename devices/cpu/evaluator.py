"""Running a listing on one window of its kernel's space at a time."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.info import Array, Shape, Strides
from ...workloads.ir.grid import Grid
from .arena import Arena, aligned
from .listing import PROVIDER, SHAPE, WINDOW, Call, Listing, Mask
from .views import Flat

#: Between temporaries, so that they don't all fall on the same cache sets.
_STAGGER = 320
#: NumPy copies rows together until they fill its buffer, which from this length on is a loss.
_LONG_ROW = 384
#: The elements in that buffer, by default.
_BUFFER = 8192
_KEPT_FRAMES = 256

_arena = Arena()


def bytes_per_point(listing: Listing) -> int:
    """How much memory is live for each point of a window."""
    temporaries = sum(kind.dtype.itemsize for kind, _ in listing.slots if all(kind.mask))
    streamed = listing.kernel.traffic // math.prod(listing.kernel.shape)
    return max(1, temporaries + listing.spare_bytes + min(streamed, 8))


class _Frame(NamedTuple):
    """What a window's calls need that is the same for every run."""

    window: tuple[slice, ...]
    shape: Shape
    #: The operand, register, shape, offset and strides of each view.
    views: list[tuple[int, int, Shape, int, Strides]]
    #: Holds NumPy's settings.
    context: contextvars.Context


class Evaluator:
    """A listing with the windows to run it in. Any number of threads may run windows at once.

    The kernel's last `partials` outputs have a row for each of the `parts` of its folds.
    """

    def __init__(self, listing: Listing, grid: Grid, parts: int = 1, partials: int = 0) -> None:
        self._listing, self._grid = listing, grid
        self._parts, self._partials = parts, partials
        self._frame = functools.lru_cache(_KEPT_FRAMES)(self._make_frame)

    def bind(self, operands: Sequence[Array], scalars: Sequence[Any]) -> Callable[..., None]:
        """What runs a window of these arrays, given its number and any provider."""
        listing = self._listing
        flats = list(map(Flat, operands))
        fixed: list[tuple[int, Any]] = [
            (register, np.asarray(scalars[parameter.index], parameter.dtype))
            for register, parameter in listing.parameters
        ]
        fixed += [(register, flats[operand]) for register, operand in listing.tables]

        def run(number: int, provider: Callable[[Array], object] | None = None) -> None:
            window, shape, views, context = self._frame(number)
            registers = (_arena.carvings.get((listing, shape)) or _carve(listing, shape)).copy()
            registers[WINDOW], registers[SHAPE], registers[PROVIDER] = window, shape, provider
            for register, array in fixed:
                registers[register] = array
            for operand, register, lengths, offset, strides in views:
                registers[register] = flats[operand].view(lengths, offset, strides)
            context.copy().run(_call, listing.calls, registers)

        return run

    def _make_frame(self, number: int) -> _Frame:
        listing, kernel = self._listing, self._listing.kernel
        spans = self._grid.tile(number)
        window = tuple([spans[dimension] for dimension in listing.order])
        shape = tuple([span.stop - span.start for span in window])
        views: list[tuple[int, int, Shape, int, Strides]] = []
        for register, operand, offset, strides, mask in listing.views:
            offset += sum([span.start * step for span, step in zip(window, strides, strict=True)])
            if operand >= len(kernel.inputs) + len(kernel.outputs) - self._partials:
                # The reduced dimensions are the last, so their blocks count fastest.
                offset += number % self._parts * math.prod(kernel.rows)
            lengths = _masked(shape, mask)
            views.append((operand, register, lengths, offset, strides if lengths else ()))
        row = shape[-1] if len(shape) > 1 else _BUFFER
        return _Frame(
            window, shape, views, _settings(row if _LONG_ROW <= row < _BUFFER else _BUFFER)
        )


@functools.cache
def _settings(buffer_size: int) -> contextvars.Context:
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    context.run(np.setbufsize, buffer_size - buffer_size % 16)
    return context


def _call(calls: Sequence[Call], registers: Sequence[Any]) -> None:
    for function, sources, target in calls:
        if len(sources) == 2:
            function(registers[sources[0]], registers[sources[1]], out=registers[target])
        elif len(sources) == 1:
            function(registers[sources[0]], out=registers[target])
        else:
            function(*[registers[source] for source in sources], out=registers[target])


def _masked(shape: Shape, mask: Mask) -> Shape:
    if not any(mask):
        return ()
    return tuple([length if changes else 1 for length, changes in zip(shape, mask, strict=True)])


def _carve(listing: Listing, shape: Shape) -> list[Any]:
    """Registers in which the temporaries are views of this thread's arena."""
    shapes = [_masked(shape, kind.mask) for kind, _ in listing.slots]
    sizes = [
        aligned(math.prod(each) * kind.dtype.itemsize) + _STAGGER
        for each, (kind, _) in zip(shapes, listing.slots, strict=True)
    ]
    memory, offset = _arena.reserve(sum(sizes)), 0
    registers: list[Any] = [None] * listing.register_count
    for each, size, (kind, sharers) in zip(shapes, sizes, listing.slots, strict=True):
        temporary: Array = np.ndarray(each, kind.dtype, memory, offset)
        offset += size
        for register in sharers:
            registers[register] = temporary
    _arena.carvings[listing, shape] = registers
    return registers
