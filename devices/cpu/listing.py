"""A kernel translated into NumPy calls on numbered registers."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...memory.info import DType, Strides
from ...workloads.ir.fused_step import (
    AffineAccess,
    Compute,
    Fused,
    Load,
    Parameter,
    Position,
    Reduction,
    operands_of,
)
from ...workloads.ir.geometry import pick
from ...workloads.reference.elementwise import CAST
from . import instructions, shortcuts
from .idioms import Idiom, Idioms
from .instructions import Function, works_in_place
from .tiling import SHORT

#: The registers with a window's slices, its shape, and the function that fills a provided input.
WINDOW, SHAPE, PROVIDER = range(3)

_INT64 = np.dtype(np.int64)

#: For each loop, whether an array changes along it. Where it doesn't, its length is 1. If it never
#: does its shape is `()`, for which NumPy has quicker paths.
Mask: TypeAlias = tuple[bool, ...]


class Call(NamedTuple):
    function: Function
    sources: tuple[int, ...]
    target: int


class View(NamedTuple):
    register: int
    #: Among the inputs and then the outputs.
    operand: int
    offset: int
    strides: Strides
    mask: Mask


class Temporary(NamedTuple):
    dtype: DType
    mask: Mask


class Listing:
    """The axes of every array are the kernel's dimensions in `order`, the innermost loop last.

    If `provided`, the kernel's last input is not in memory: each window computes its own part.
    """

    def __init__(
        self, kernel: Fused, order: Sequence[int], threads: int, *, provided: bool = False
    ) -> None:
        self.kernel, self.order, self._threads = kernel, order, threads
        self.register_count = PROVIDER + 1
        self.calls: list[Call] = []
        self.views: list[View] = []
        self.parameters: list[tuple[int, Parameter]] = []
        #: Registers that hold the whole of an input, for gathers.
        self.tables: list[tuple[int, int]] = []
        #: For each point, the memory that the calls use beside their registers.
        self.spare_bytes = 0
        self._temporaries: dict[int, Temporary] = {}
        self._input_count = len(kernel.inputs) - provided
        self._idioms: dict[int, Idiom] = {}
        #: The operands of each value that is needed, which an idiom's inner ones may not be.
        self._operands: dict[int, tuple[int, ...]] = {}
        self._choose_idioms()
        self._translate()
        #: Pieces of memory, each with the registers that take turns in it.
        self.slots = self._share_temporaries()

    def _choose_idioms(self) -> None:
        kernel = self.kernel
        idioms = Idioms(kernel, list(self.order))
        is_large = math.prod(kernel.shape) >= shortcuts.LEAST_POINTS
        needed = {store.value for store in kernel.stores}
        for number, value in reversed(list(enumerate(kernel.values))):
            if number in needed:
                if idiom := is_large and idioms.find(number):
                    self._idioms[number] = idiom
                self._operands[number] = idiom.operands if idiom else operands_of(value)
                needed.update(self._operands[number])

    def _translate(self) -> None:
        kernel = self.kernel
        uses = Counter(itertools.chain(*self._operands.values()))
        casts = {
            operands[0]
            for number, operands in self._operands.items()
            if isinstance(value := kernel.values[number], Compute) and value.operation is CAST
        }
        targets: dict[int, list[View]] = {}
        for store in kernel.stores:
            view = self._view(store.access, self._input_count)
            targets.setdefault(store.value, []).append(view)

        registers: dict[int, int] = {}
        for number in sorted(self._operands):
            value = kernel.values[number]
            mask = self._mask([each in kernel.varying[number] for each in self.order])
            views = targets.get(number, [])
            if isinstance(value, Parameter):
                register = self._register()
                self.parameters.append((register, value))
            elif isinstance(value, Load) and self._is_plain(value):
                view = self._view(value.access)
                register = view.register
                # NumPy has vector loops only for contiguous data. A cast is a copy already, though
                # one that transposes badly.
                if not _is_contiguous(view) and uses[number] > (
                    number in casts and abs(view.strides[-1]) < SHORT
                ):
                    register = self._emit(instructions.copy, [register], value.dtype, mask)
            else:
                sources = [registers[operand] for operand in self._operands[number]]
                if idiom := self._idioms.get(number):
                    function, sources = idiom.function, sources + [WINDOW] * idiom.reads_window
                else:
                    function, sources = self._function(value, mask, sources)
                if views and self._may_write_directly(number, function, views[0], mask):
                    register = views.pop(0).register
                    self.calls.append(Call(function, tuple(sources), register))
                else:
                    register = self._emit(function, sources, value.dtype, mask)
            self.calls += [Call(instructions.copy, (register,), view.register) for view in views]
            registers[number] = register

    def _is_plain(self, load: Load) -> bool:
        return load.displacement is None and load.access.buffer < self._input_count

    def _may_write_directly(self, number: int, function: Function, view: View, mask: Mask) -> bool:
        if view.mask != mask or not _is_contiguous(view):
            return False
        if works_in_place(function):
            return True
        value, values = self.kernel.values[number], self.kernel.values
        # The output may be the memory of an input, which other functions may not allow for.
        operands = [values[operand] for operand in self._operands[number]]
        return isinstance(value, Reduction) or not any(
            isinstance(each, Load) and each.dtype == value.dtype for each in operands
        )

    def _function(
        self, value: Compute | Reduction | Position | Load, mask: Mask, sources: list[int]
    ) -> tuple[Function, Sequence[int]]:
        """What computes a value, and from which registers."""
        if isinstance(value, Compute):
            return self._compute(value, mask, sources)
        if isinstance(value, Reduction):
            leading = len(self.kernel.rows)
            axes = tuple(axis for axis, each in enumerate(self.order) if each >= leading)
            return instructions.folder(value.operation, axes), [*sources, SHAPE]
        if isinstance(value, Position):
            return instructions.counter(value.offset, pick(value.strides, self.order)), [WINDOW]
        if value.displacement is None:
            return instructions.provide, [PROVIDER]
        return self._gather(value.access, value.displacement, sources[0])

    def _compute(
        self, value: Compute, mask: Mask, sources: list[int]
    ) -> tuple[Function, Sequence[int]]:
        kernel, function = self.kernel, value.operation.function
        lengths = [kernel.shape[each] for each in itertools.compress(self.order, mask)]
        if not lengths or math.prod(lengths) < shortcuts.LEAST_POINTS:
            return function, sources
        if function in (np.maximum, np.minimum) and mask[-1]:
            # These have vector loops only if both operands are contiguous.
            for position, operand in enumerate(value.operands):
                if self.order[-1] not in kernel.varying[operand]:
                    spread = self._emit(instructions.copy, [sources[position]], value.dtype, mask)
                    sources[position] = spread
        dtypes = [kernel.values[operand].dtype for operand in value.operands]
        by_number = not kernel.varying[value.operands[-1]]
        quicker = shortcuts.shortcut(value.operation, dtypes, value.dtype, by_number, self._threads)
        if quicker:
            self.spare_bytes = max(self.spare_bytes, shortcuts.spare_bytes(value.dtype))
        return quicker or function, sources

    def _gather(
        self, access: AffineAccess, displacement: int, positions: int
    ) -> tuple[Function, Sequence[int]]:
        table = self._register()
        self.tables.append((table, access.buffer))
        strides = pick(access.strides, self.order)
        displaced = [each in self.kernel.varying[displacement] for each in self.order]
        function, rest = instructions.gather, []
        if strides and strides[-1] > 0 and not displaced[-1]:
            function, rest = instructions.run_gatherer(strides[-1]), [WINDOW]
            strides = (*strides[:-1], 0)
        if access.offset or any(strides):
            moves = [stride != 0 for stride in strides]
            counter = instructions.counter(access.offset, strides)
            base = self._emit(counter, [WINDOW], _INT64, self._mask(moves))
            either = self._mask([a or b for a, b in zip(moves, displaced, strict=True)])
            positions = self._emit(np.add, [base, positions], _INT64, either)
        return function, [table, positions, *rest]

    def _mask(self, changes: Sequence[bool]) -> Mask:
        # A product's space may have lengths of 1, and matmul needs those axes.
        pairs = zip(changes, self.order, strict=True)
        return tuple([change or self.kernel.shape[each] == 1 for change, each in pairs])

    def _register(self) -> int:
        self.register_count += 1
        return self.register_count - 1

    def _view(self, access: AffineAccess, first_operand: int = 0) -> View:
        strides = pick(access.strides, self.order)
        mask = self._mask([stride != 0 for stride in strides])
        view = View(self._register(), first_operand + access.buffer, access.offset, strides, mask)
        self.views.append(view)
        return view

    def _emit(self, function: Function, sources: Sequence[int], dtype: DType, mask: Mask) -> int:
        register = self._register()
        self._temporaries[register] = Temporary(dtype, mask)
        self.calls.append(Call(function, tuple(sources), register))
        return register

    def _share_temporaries(self) -> list[tuple[Temporary, list[int]]]:
        last_use = {source: call for call in self.calls for source in call.sources}
        slots: list[tuple[Temporary, list[int]]] = []
        held: dict[int, list[int]] = {}
        free: dict[Temporary, list[list[int]]] = {kind: [] for kind in self._temporaries.values()}

        def release(call: Call) -> None:
            for source in call.sources:
                if source in held and last_use[source] is call:
                    free[self._temporaries[source]].append(held.pop(source))

        for call in self.calls:
            if works_in_place(call.function):
                release(call)
            if kind := self._temporaries.get(call.target):
                if not free[kind]:
                    slots.append((kind, []))
                    free[kind].append(slots[-1][1])
                held[call.target] = free[kind].pop()
                held[call.target].append(call.target)
            release(call)
        return slots


def _is_contiguous(view: View) -> bool:
    return not view.strides or view.strides[-1] in (0, 1)
