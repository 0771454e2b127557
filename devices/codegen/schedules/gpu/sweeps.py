"""A GPU kernel that loops over rows.

A slot is what shares its reductions: a row, or a chunk of rows. A team of work-items sweeps each.
The body has barriers, so it never returns early: after an early return, PoCL 7 sends a whole group
down the branch that its first work-item takes.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from .....workloads.ir.steps.geometry import ceil_divide
from ... import ir
from ...ir import Value
from ...recipe import KernelFunction, KernelRun
from ...target import Target
from ..points import Coordinate, Layouts, unravel, write
from ..reductions import Accumulator, Reducer
from ..space import Pass, Space, needed
from .chunks import Chunks, Form
from .indices import divide, log2
from .teams import WARP, Teams, group_size, most_at_once
from .work_items import ItemPoint, load_if

#: Sweeps are unrolled to so many elements, whose loads are then on their way together.
_AHEAD_ALONG = {Form.PACKED: 16, Form.SPREAD: 16, Form.ANY: 1}
_AHEAD_ACROSS = {Form.PACKED: 64, Form.SPREAD: 32, Form.ANY: 16}


def launch(space: Space, target: Target) -> KernelRun:
    teams = Teams(space, target)
    writer = (_HeldRows if teams.holds_rows else _SweptRows)(space, target, teams)
    kernel, group = writer.kernel, group_size(target)
    for pass_ in space.passes:
        writer.write_pass(pass_)
    with kernel.when(writer.is_active & (writer.member == 0)):
        write([(row, store) for row in writer.rows for store in space.row_stores])
    return KernelRun(kernel, ceil_divide(teams.slots * teams.size, group), group)


class _Team:
    """A work-item's place in its team, and the team's slot."""

    rows: list[ItemPoint]

    def __init__(self, space: Space, target: Target, teams: Teams) -> None:
        self.space, self.teams, group = space, teams, group_size(target)
        self.kernel = kernel = KernelFunction(target, max(space.reach, teams.slots * teams.size))
        self.layouts = Layouts(kernel, space)
        self.reducers = {i: Reducer(kernel, each) for i, each in space.reductions.items()}
        self._mailboxes = kernel.array(ir.U64, group, "local")
        # Constants make a held row's addresses and exchanges cheap enough to run at memory's speed.
        number = kernel.as_index if teams.holds_rows else kernel.size
        self._rounds, slot_bits = number(log2(teams.size)), number(log2(group // teams.size))
        self.size, item = 1 << self._rounds, kernel.local_id()
        # `_gap` is how far apart in the group the members of a team are.
        if space.along_row:
            mine, self.member, self._gap = item >> self._rounds, item & self.size - 1, 1
        else:
            self._gap = 1 << slot_bits
            self.member, mine = item >> slot_bits, item & self._gap - 1
        wanted, slots = (kernel.group_id() << slot_bits) + mine, kernel.size(teams.slots)
        #: False beyond the last slot. Such work-items sweep nothing, but must reach the barriers.
        self.is_active: Value = wanted < slots
        self.slot = ir.lesser(wanted, slots - 1)

    def reduce_chunk(self, index: int, points: Sequence[ItemPoint]) -> Value:
        reducer = self.reducers[index]
        operands = [
            ir.select(point.guard, reducer.operand(point), reducer.identity())
            if point.guard is not None and self.space.along_row
            else reducer.operand(point)
            for point in points
        ]
        return reducer.combine(*operands)

    def share(self, totals: dict[tuple[int, int], Value]) -> None:
        """Gives all members the reductions, from each one's totals by row and by value."""
        kernel = self.kernel
        if not totals:
            return
        variables = {key: kernel.variable(total) for key, total in totals.items()}
        with kernel.loop(0, self._rounds, unroll=self._rounds.known or 1) as round_:
            for (_, index), variable in variables.items():
                other = kernel.exchange(own := variable.get(), self._gap << round_, self._mailboxes)
                variable.set(self.reducers[index].combine(own, other))
        for (row, index), variable in variables.items():
            self.rows[row].known[index] = self.reducers[index].result(variable.get())


class _HeldRows(_Team):
    """Each member holds some elements of a row in its registers, through all the passes."""

    def __init__(self, space: Space, target: Target, teams: Teams) -> None:
        super().__init__(space, target, teams)
        row, length = ItemPoint(self.layouts).in_row(self.slot), self.layouts.length(space.along)
        # Beyond a row's end nothing is loaded, unless a gather needs a real index there.
        gathers = any(load.displacement is not None for load in space.loads.values())
        self._own = {
            i: v for i, v in space.loads.items() if v.access.strides[space.along] and not gathers
        }
        rest = ir.select(self.is_active, length - self.member, 0)
        self.rows, self._points = [row], list[ItemPoint]()
        for shift in range(0, teams.width * teams.size, teams.size):
            clamped = ir.lesser(self.member + shift, length - 1) if gathers else None
            at = Coordinate(self.member, shift) if clamped is None else clamped
            self._points.append(row.at({space.along: at}).guarded(shift < rest))

    def write_pass(self, pass_: Pass) -> None:
        space, points = self.space, self._points
        for index in needed(space.values, space.roots(pass_), points[0].known):
            for point in points if index in self._own else ():
                assert point.guard is not None
                point.take(index, load_if(point.guard, point.pointer(self._own[index]), 1))
        totals = {(0, index): self.reduce_chunk(index, points) for index in pass_.reductions}
        for key, total in totals.items():
            if self.reducers[key[1]].is_float_sum:
                totals[key] = total + 0  # As in NumPy, no sum is -0.
        self.share(totals)
        for point in points:
            point.known |= self.rows[0].known
        write([(point, store) for point in points for store in pass_.stores])


class _SweptRows(_Team):
    """Each pass is a loop over the slot's chunks."""

    def __init__(self, space: Space, target: Target, teams: Teams) -> None:
        super().__init__(space, target, teams)
        self._chunks = chunks = Chunks(self.layouts, teams.width)
        outer = self._chunk = self.slot
        if not space.along_row:
            outer, chunk = divide(self.kernel, self.slot, teams.abreast)
            self.is_active &= chunk < chunks.count()
            self._chunk = ir.lesser(chunk, chunks.count() - 1)
        self._point = ItemPoint(self.layouts).in_row(outer)
        self.rows = chunks.rows(self._point, self._chunk, Form.ANY)

    def write_pass(self, pass_: Pass) -> None:
        space, roots = self.space, self.space.roots(pass_)
        accumulators = {
            (row, index): Accumulator(self.reducers[index])
            for row, index in itertools.product(range(len(self.rows)), pass_.reductions)
        }
        for elements, form in self._sweep():
            points, assumptions = [point for each in elements for point in each], list[Value]()
            if form is Form.PACKED:
                self._chunks.packer.load(points, needed(space.values, roots, space.reductions))
            for point, root in itertools.product(points, roots):
                point.assumptions = None if form is Form.ANY else assumptions
                point.value(root)
            if assumptions:  # The last loop takes no shortcuts, and goes on from this step.
                self.kernel.break_if(~functools.reduce(Value.__and__, assumptions))
            for (row, index), accumulator in accumulators.items():
                accumulator.add(self.reduce_chunk(index, elements[row]))
            self._chunks.write([(p, store) for p in points for store in pass_.stores], form)
        self.share({key: accumulator.total() for key, accumulator in accumulators.items()})

    def _sweep(self) -> Iterator[tuple[list[list[ItemPoint]], Form]]:
        """A loop over a slot's chunks of each form in turn, with each row's elements."""
        space, kernel, chunks = self.space, self.kernel, self._chunks
        lengths = [self.layouts.length(axis, self._point) for axis in space.reduced]
        if space.along_row:
            lengths.append(chunks.count(self._point))
        steps = ir.select(self.is_active, functools.reduce(operator.mul, lengths), 0)
        next_step = kernel.variable(self.member)
        for form in *chunks.quick_forms, Form.ANY:
            ahead = (_AHEAD_ALONG if space.along_row else _AHEAD_ACROSS)[form]
            turns = max(1, most_at_once(space, ahead) // self.teams.width)
            start, stop = next_step.get(), self._last_step(form, steps)
            # The branch keeps in the loads that leave the loop: they may need this form.
            with kernel.when(start < stop), kernel.loop(start, stop, self.size, turns) as step:
                rows = chunks.rows(self._point, self._chunk, form)
                for twin, row in zip(rows, self.rows, strict=True):
                    twin.known |= row.known
                coordinates = unravel(step, lengths)
                outer = dict(zip(space.reduced, coordinates, strict=False))
                points = [[row.at(outer)] for row in rows]
                if space.along_row:
                    points = [chunks.points(row, coordinates[-1], form) for (row,) in points]
                yield [[e for point in row for e in point.elements()] for row in points], form
                next_step.set(step + self.size)

    def _last_step(self, form: Form, steps: Value) -> Value:
        """Where the steps end that are sure to have this form."""
        if form is Form.ANY:
            return steps
        if not self.space.along_row:
            return ir.select(self._chunks.has_form(self._chunk, form), steps, 0)
        length, width = self.layouts.length(self.space.along, self._point), self.teams.width
        packer = self._chunks.packer
        holds, count = (
            (packer.is_aligned, 1) if form is Form.PACKED else (~packer.is_packable, WARP)
        )
        whole = ir.lesser(length >> log2(width) & -count, steps)
        return ir.select(holds, ir.select(length & count * width - 1 != 0, whole, steps), 0)
