"""Running sums on a GPU. A long one is cut into parts, each starting from the total before it."""

import math

import numpy as np

from .....memory.info import Shape
from .....workloads.ir.steps.fused_step import AffineAccess, Fused, Load, Reduction, Store
from .....workloads.ir.steps.geometry import ceil_divide
from .....workloads.ir.steps.scan_step import Scan
from .....workloads.reference.dtypes import widened
from ... import ir, operations, symbolic
from ...ir import Value
from ...recipe import KernelFunction, KernelRun, Recipe
from ...target import Target
from ..points import power_of_two, unravel
from ..space import Operands
from ..splitting import PART_STEP, with_parts
from . import fused
from .indices import log2
from .teams import RESIDENT, group_size
from .work_items import load_if

_INPUT, _OUTPUT, _SCRATCH = range(3)
#: The elements that a work-item takes of a contiguous row at a time.
_RUN = 4


def schedule(scan: Scan, target: Target) -> Recipe:
    dtype, (outer, length, inner) = scan.dtype, scan.shape
    span = PART_STEP * ceil_divide(length, PART_STEP * _parts(scan, target))
    parts = ceil_divide(length, span)
    if parts == 1:
        return Recipe((_Writer(scan, scan.shape, length, target, _INPUT, _OUTPUT).launch(),))

    values = (
        Load(dtype, AffineAccess(0, 0, (length * inner, 1, inner))),
        Reduction(dtype, scan.operation, 0),
    )
    store = Store(1, AffineAccess(0, 0, (parts * inner, 1, 0)))
    sums = Fused((outer, inner, length), 1, values, (store,), (dtype,), (dtype,))
    totals = with_parts(sums, Operands((_INPUT,), (_SCRATCH,)), 2, span, {0: (0, inner)})
    launches = (
        fused.launch(totals, target),
        _Writer(scan, (outer, parts, inner), parts, target, _SCRATCH, _SCRATCH).launch(),
        _Writer(scan, scan.shape, span, target, _INPUT, _OUTPUT).launch(),
    )
    return Recipe(launches, outer * parts * inner * dtype.itemsize)


def _is_ordered(scan: Scan) -> bool:
    """Whether sums must be taken one after another, since each is rounded to 16 bits."""
    return widened(scan.dtype) != scan.dtype


def _parts(scan: Scan, target: Target) -> int:
    outer, length, inner = scan.shape
    team = group_size(target) if inner == 1 else 1
    spare = RESIDENT * target.compute_units // (outer * inner * team)
    parts = symbolic.least(spare, length // (team * _RUN * 4), symbolic.apply(math.isqrt, length))
    return parts if parts >= 4 and not _is_ordered(scan) else 1


class _Writer:
    """Scans each `span` of the middle axis. Later ones start from a total in scratch memory."""

    def __init__(
        self, scan: Scan, shape: Shape, span: int, target: Target, source: int, result: int
    ) -> None:
        self._scan, self._shape, self._span = scan, shape, span
        self._parts, self._group = ceil_divide(shape[1], span), group_size(target)
        self._kernel = kernel = KernelFunction(target, math.prod(shape) * self._group)
        self._source, self._result = (kernel.pointer(each, scan.dtype) for each in (source, result))
        self._inner = kernel.size(shape[2])
        # Combining with this changes nothing, not even -0.
        identity = np.array(1 if scan.operation.function is np.multiply else -0.0)
        stored = ir.stored(scan.dtype)
        self._identity = kernel.constant(identity.astype(scan.dtype).view(stored), ir.Type(stored))

    def launch(self) -> KernelRun:
        kernel, (outer, _, inner), group = self._kernel, self._shape, self._group
        slots, team = outer * self._parts * inner, 1
        item = kernel.group_id() * group + kernel.local_id()
        if inner == 1 and not _is_ordered(self._scan):
            team = min(group, power_of_two(ceil_divide(self._span, 2 * _RUN)))
            self._scan_in_teams(item, kernel.size(slots), kernel.size(log2(team)))
        else:
            with kernel.when(item < kernel.size(slots)):
                self._walk(item)
        return KernelRun(kernel, ceil_divide(slots * team, group), group)

    def _combine(self, *operands: Value) -> Value:
        return operations.apply(self._scan.operation, operands, self._scan.dtype, self._scan.dtype)

    def _read(self, pointer: Value, exists: Value) -> Value:
        return operations.loaded(load_if(exists, pointer, self._identity), self._scan.dtype)

    def _write(self, position: Value, value: Value, exists: Value | None = None) -> None:
        element = operations.to_store(value, self._scan.dtype)
        self._kernel.store(self._result + position, element, exists)

    def _locate(self, slot: Value) -> tuple[Value, Value, Value]:
        """A slot's first element, its length, and the total before it."""
        kernel, inner = self._kernel, self._inner
        parts, length, span = map(kernel.size, (self._parts, self._shape[1], self._span))
        row, part, column = unravel(slot, [0, parts, inner])
        before = operations.loaded(self._identity, self._scan.dtype)
        if self._parts > 1:
            totals = kernel.pointer(_SCRATCH, self._scan.dtype)
            before = self._read(totals + ((row * parts + part - 1) * inner + column), part != 0)
        start = (row * length + part * span) * inner + column
        return start, ir.lesser(span, length - part * span), before

    def _walk(self, slot: Value) -> None:
        """Adds one element after another."""
        kernel, (start, count, before) = self._kernel, self._locate(slot)
        running = kernel.variable(before)
        with kernel.loop(0, count) as step:
            at = start + step * self._inner
            element = operations.loaded(kernel.load(self._source + at), self._scan.dtype)
            running.set(total := self._combine(running.get(), element))
            self._write(at, total)

    def _scan_in_teams(self, item: Value, slots: Value, rounds: Value) -> None:
        """Each work-item scans a few elements, and learns its team's sums by exchanges."""
        kernel, team = self._kernel, 1 << rounds
        mailboxes = kernel.array(ir.U64, self._group, "local")
        wanted, member = item >> rounds, item & team - 1
        start, count, before = self._locate(ir.lesser(wanted, slots - 1))
        count, carried = ir.select(wanted < slots, count, 0), kernel.variable(before)
        with kernel.loop(0, kernel.size(self._span), team * _RUN) as base:
            places, sums = [base + member * _RUN + i for i in range(_RUN)], list[Value]()
            for place in places:
                element = self._read(self._source + (start + place), place < count)
                sums.append(self._combine(sums[-1], element) if sums else element)
            total, earlier = kernel.variable(sums[-1]), kernel.variable(carried.get())
            with kernel.loop(0, rounds) as round_:
                other = kernel.exchange(own := total.get(), gap := 1 << round_, mailboxes)
                so_far = earlier.get()
                earlier.set(ir.select(member & gap != 0, self._combine(so_far, other), so_far))
                total.set(self._combine(own, other))
            for place, sum_ in zip(places, sums, strict=True):
                self._write(start + place, self._combine(earlier.get(), sum_), place < count)
            carried.set(self._combine(carried.get(), total.get()))
