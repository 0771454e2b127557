"""Running sums. A long one is cut into parts, each of which starts from the total before it."""

import math

import numpy as np

from ....memory.info import DType, Shape
from ....workloads.dtypes import widened
from ....workloads.fused import TINY, Access, Fold, Fused, Load, Store
from ....workloads.geometry import ceil_divide
from ....workloads.scan import Scan
from . import cpu, gpu, host, operations
from .code import Scope, Term, power_of_two, unravel
from .kernel import Kernel, ctype
from .recipe import Launch, Recipe, Target
from .space import Operands
from .splitting import PART_STEP, with_parts
from .teams import RESIDENT, group_size

_INPUT, _OUTPUT, _SCRATCH = range(3)
#: On a CPU: the neighbouring sums that run at once, and the most elements in one work-item.
_CPU_WIDTH, _CPU_ELEMENTS = 1024, 1 << 19
#: On a GPU: the elements that a work-item takes of a contiguous row at a time.
_GPU_RUN = 4


def generate(scan: Scan, target: Target) -> Recipe:
    dtype, (outer, length, inner) = scan.dtype, scan.shape
    span = PART_STEP * ceil_divide(length, PART_STEP * _parts(scan, target))
    parts = ceil_divide(length, span)
    if parts == 1:
        return Recipe((_Writer(scan, scan.shape, length, target, _INPUT, _OUTPUT).launches(),))

    values = (Load(dtype, Access(0, 0, (length * inner, 1, inner))), Fold(dtype, scan.operation, 0))
    store = Store(1, Access(0, 0, (parts * inner, 1, 0)))
    sums = Fused((outer, inner, length), 1, values, (store,), (dtype,), (dtype,))
    totals = with_parts(sums, Operands((_INPUT,), (_SCRATCH,)), 2, span, {0: (0, inner)})
    stages = (
        (cpu if target.is_cpu else gpu).schedule(totals, target),
        _Writer(scan, (outer, parts, inner), parts, target, _SCRATCH, _SCRATCH).launches(),
        _Writer(scan, scan.shape, span, target, _INPUT, _OUTPUT).launches(),
    )
    return Recipe(stages, outer * parts * inner * dtype.itemsize)


def _is_ordered(dtype: DType) -> bool:
    """Whether sums must be taken one after another, since each is rounded to 16 bits."""
    return widened(dtype) != dtype


def _parts(scan: Scan, target: Target) -> int:
    outer, length, inner = scan.shape
    if _is_ordered(scan.dtype):
        return 1
    if target.is_cpu:
        each_core = max(math.prod(scan.shape) // target.compute_units, _CPU_ELEMENTS // 16)
        return ceil_divide(length * min(inner, _CPU_WIDTH), min(each_core, _CPU_ELEMENTS))
    team = group_size(target) if inner == 1 else 1
    spare = RESIDENT * target.compute_units // (outer * inner * team)
    parts = min(spare, length // (team * _GPU_RUN * 4), math.isqrt(length))
    return parts if parts >= 4 else 1


class _Writer:
    """Scans each `span` of the middle axis. Later ones start from a total in scratch memory."""

    def __init__(
        self, scan: Scan, shape: Shape, span: int, target: Target, source: int, result: int
    ) -> None:
        dtype, self.operation = scan.dtype, scan.operation
        self.dtype, self.ctype, self.shape, self.span = dtype, ctype(dtype), shape, span
        self.parts = ceil_divide(shape[1], span)
        self.kernel = kernel = Kernel(target, math.prod(shape) * group_size(target))
        self.source = kernel.pointer(source, dtype, "source")
        self.result = kernel.pointer(result, dtype, "result")
        self.totals = kernel.pointer(_SCRATCH if self.parts > 1 else source, dtype, "totals")
        self.inner = kernel.size(shape[2])
        # Adding this changes nothing, not even -0.
        self.zero = "0x8000" if _is_ordered(dtype) else "-0.0f" if dtype.kind == "f" else "0"
        if scan.operation.function is np.multiply:
            self.zero = "1"

    def launches(self) -> tuple[Launch, ...]:
        kernel, (outer, _, inner) = self.kernel, self.shape
        if kernel.target.is_cpu:
            width = _CPU_WIDTH if inner > TINY else 1
            units = outer * self.parts * ceil_divide(inner, width)
            with kernel.body.loop("first", "last") as unit:
                self._walk(unit, width)
            size = math.prod(self.shape)
            duration = cpu.microseconds(
                2 * size * self.dtype.itemsize, size * (32 if width == 1 else 1)
            )
            return cpu.share_out(kernel, units, duration)
        group, slots = group_size(kernel.target), outer * self.parts * inner
        team = 1
        if inner == 1 and not _is_ordered(self.dtype):
            team = min(group, power_of_two(ceil_divide(self.span, 2 * _GPU_RUN)))
            self._scan_in_teams(kernel.size(slots), kernel.size(team), group)
        else:
            with kernel.body.block(f"if (get_global_id(0) < {kernel.size(slots)})") as scope:
                self._walk(scope.define("Index", "get_global_id(0)", "slot"), 1)
        return (kernel.launch(ceil_divide(slots * team, group), group),)

    def _add(self, first: object, second: object) -> str:
        operands = [str(first), str(second)]
        return operations.apply(self.kernel, self.operation, operands, self.dtype, self.dtype)

    def _read(self, position: str) -> str:
        return f"({self.source}[{position}]{' != 0' * (self.dtype.kind == 'b')})"

    def _locate(self, unit: Term, width: int) -> tuple[Term, Term, Term, str]:
        """A unit's first column, first element and length, and its total so far for a `{}` lane."""
        kernel, scope, inner = self.kernel, unit.scope, self.inner
        parts, length, span = map(kernel.size, (self.parts, self.shape[1], self.span))
        row, part, block = unravel(unit, [0, parts, kernel.size(ceil_divide(self.shape[2], width))])
        column = scope.define("Index", f"{block} * {width}", "column")
        start = scope.define("Index", f"({row} * {length} + {part} * {span}) * {inner} + {column}")
        count = scope.define("Index", f"LESSER({span}, {length} - {part} * {span})", "count")
        before = f"{self.totals}[({row} * {parts} + {part} - 1) * {inner} + {column} + {{}}]"
        return column, start, count, f"{part} ? {before} : {self.zero}"

    def _walk(self, unit: Term, width: int) -> None:
        """Adds one element after another, in `width` neighbouring columns at once."""
        scope = unit.scope
        column, start, count, before = self._locate(unit, width)
        lanes = (
            "1"
            if width == 1
            else scope.define("Index", f"LESSER({width}, {self.inner} - {column})")
        )
        hint = "" if width == 1 else f"VECTORIZE({host.VECTOR_BYTES // 4}, 1)"
        running = scope.array(self.ctype, width, "running")
        with scope.loop(0, lanes) as lane:
            lane.scope.add(f"{running}[{lane}] = {before.format(lane)};")
        with scope.loop(0, count) as step, step.scope.loop(0, lanes, hint=hint) as lane:
            at, sum_ = f"{start} + {step} * {self.inner} + {lane}", f"{running}[{lane}]"
            lane.scope.add(f"{self.result}[{at}] = {sum_} = {self._add(sum_, self._read(at))};")

    def _scan_in_teams(self, slots: str, team: str, group: int) -> None:
        """Each work-item scans a few elements, and learns its team's sums by exchanges."""
        kernel, body = self.kernel, self.kernel.body
        kernel.head.add(f"local ulong mailboxes[{group}];")
        wanted, member = unravel(body.define("Index", "get_global_id(0)"), [slots, team])
        _, start, count, before = self._locate(
            body.define("Index", f"LESSER({wanted}, {slots} - 1)"), 1
        )
        count = body.define("Index", f"{wanted} < {slots} ? {count} : 0", "count")
        carried = body.variable(self.ctype, before.format(0), "carried")
        with body.loop(0, kernel.size(self.span), f"{team} * {_GPU_RUN}") as base:
            scope: Scope = base.scope
            places = [f"{base} + {member} * {_GPU_RUN} + {i}" for i in range(_GPU_RUN)]
            sums: list[Term] = []
            for place in places:
                element = f"{place} < {count} ? {self._read(f'{start} + {place}')} : {self.zero}"
                sums.append(
                    scope.define(self.ctype, self._add(sums[-1], element) if sums else element)
                )
            total = scope.variable(self.ctype, sums[-1].text, "total")
            earlier = scope.variable(self.ctype, carried, "earlier")
            with scope.block(f"for (uint gap = 1; gap < {team}; gap *= 2)") as step:
                exchange = kernel.call(f"exchange_{self.ctype}", total, "gap", "mailboxes")
                other = step.define(self.ctype, exchange, "other")
                step.add(f"if ({member} & gap) {earlier} = {self._add(earlier, other)};")
                step.add(f"{total} = {self._add(total, other)};")
            for place, sum_ in zip(places, sums, strict=True):
                store = f"{self.result}[{start} + {place}] = {self._add(earlier, sum_)};"
                scope.add(f"if ({place} < {count}) {store}")
            scope.add(f"{carried} = {self._add(carried, total)};")
