"""Running a listing on one window of its kernel's space at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.info import Array, Shape
from ...workloads.geometry import pick
from .arena import Arena, aligned
from .listing import PROVIDER, SHAPE, WINDOW, Call, Listing, Mask
from .views import Flat

_ALL = slice(None)
#: Between temporaries, so that they don't all fall on the same cache sets.
_STAGGER = 320
#: NumPy copies rows together until they fill its buffer, which from this length on is a loss.
_LONG_ROW = 384

_arena = Arena()


def bytes_per_point(listing: Listing) -> int:
    """How much memory is live for each point of a window."""
    temporaries = sum(kind.dtype.itemsize for kind, _ in listing.slots if all(kind.mask))
    streamed = listing.kernel.traffic // math.prod(listing.kernel.shape)
    return max(1, temporaries + min(streamed, 8))


class Evaluator:
    """A listing with the arrays of one run. Any number of threads may run windows at once.

    `partials` are the kernel's last outputs, with one row for each part of its folds.
    """

    def __init__(
        self,
        listing: Listing,
        operands: Sequence[Array],
        scalars: Sequence[Any],
        partials: Sequence[Array] = (),
    ) -> None:
        self._listing = listing
        flats = [Flat(array) for array in (*operands, *partials)]
        self._fixed: list[tuple[int, Any]] = [
            (register, np.asarray(scalars[parameter.index], parameter.dtype))
            for register, parameter in listing.parameters
        ]
        self._fixed += [(register, flats[operand]) for register, operand in listing.tables]
        self._sliced: dict[Mask, list[tuple[int, Array]]] = {}
        self._partials: list[tuple[int, Array, Mask]] = []

        whole = pick(listing.kernel.shape, listing.order)
        for register, operand, offset, strides, mask in listing.views:
            shape = _masked(whole, mask)
            strides = strides if shape else ()
            if operand >= len(operands):
                parts, rows = partials[operand - len(operands)].shape
                view = flats[operand].view((parts, *shape), offset, (rows, *strides))
                self._partials.append((register, view, mask if shape else ()))
            else:
                views = self._sliced.setdefault(mask, []) if shape else self._fixed
                views.append((register, flats[operand].view(shape, offset, strides)))

    def run(
        self,
        window: Sequence[slice],
        part: int = 0,
        provider: Callable[[Array], object] | None = None,
    ) -> None:
        listing = self._listing
        window = tuple([window[dimension] for dimension in listing.order])
        shape = tuple([span.stop - span.start for span in window])
        registers = (_arena.carvings.get((listing, shape)) or _carve(listing, shape)).copy()
        registers[WINDOW], registers[SHAPE], registers[PROVIDER] = window, shape, provider
        for register, array in self._fixed:
            registers[register] = array
        for mask, views in self._sliced.items():
            key = window if all(mask) else _key(window, mask)
            for register, view in views:
                registers[register] = view[key]
        for register, view, mask in self._partials:
            registers[register] = view[part, *_key(window, mask), ...]

        if len(shape) > 1 and shape[-1] >= _LONG_ROW:
            with np.errstate():  # Leaving it restores the buffer size.
                np.setbufsize(_LONG_ROW)
                _call(listing.calls, registers)
        else:
            _call(listing.calls, registers)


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


def _key(window: Sequence[slice], mask: Mask) -> tuple[slice, ...]:
    return tuple([span if changes else _ALL for span, changes in zip(window, mask, strict=False)])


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
