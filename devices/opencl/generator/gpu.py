"""The schedule for GPUs: neighbouring work-items take neighbouring chunks of the vector axis.

A slot is what shares its folds: a row, or a chunk of rows. A team of work-items sweeps each slot.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....workloads.fused import Fused
from ....workloads.geometry import ceil_divide
from . import gpu_maps, gpu_tiles
from .chunks import Chunks, Form
from .code import Scope, Term, unravel
from .folds import Folder
from .kernel import Kernel
from .packs import Packer
from .points import Coordinate, Layouts, Point, write
from .recipe import Launch, Recipe, Target
from .space import Operands, Pass, Space, needed
from .splitting import in_two_stages
from .teams import WARP, Teams, group_size, most_at_once

#: Sweeps are unrolled to so many elements, whose loads are then on their way together.
_AHEAD_ALONG = {Form.PACKED: 16, Form.SPREAD: 16, Form.ANY: 1}
_AHEAD_ACROSS = {Form.PACKED: 64, Form.SPREAD: 32, Form.ANY: 16}


def generate(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = Space(fused, operands)
    if space.can_split and (parts := Teams(space, target).parts) > 1:
        return in_two_stages(space, parts, lambda stage: schedule(stage, target))
    return Recipe((schedule(space, target),))


def schedule(space: Space, target: Target) -> tuple[Launch, ...]:
    if space.has_sweeps:
        return (_Writer(space, target).launch(),)
    tiled = gpu_tiles.schedule(space, target, group_size(target))
    return (tiled or gpu_maps.schedule(space, target),)


class _Slot(NamedTuple):
    """A work-item's place in a kernel with sweeps."""

    point: Point
    #: Which chunk of rows it is, if it is one.
    chunk: Term
    rows: list[Point]
    #: False beyond the last slot. Such work-items sweep nothing, but must reach the barriers.
    active: Term
    team: str
    member: Term
    #: How far apart in the group the members of a team are.
    gap: str


class _Sum(NamedTuple):
    """A work-item's share of one fold of one row."""

    #: A position in the slot's rows, and one in the values.
    row: int
    value: int
    folder: Folder
    total: str
    error: str


class _Writer:
    def __init__(self, space: Space, target: Target) -> None:
        self.space, self.group = space, group_size(target)
        self.teams = Teams(space, target)
        self.kernel = Kernel(target, max(space.reach, self.teams.slots * self.teams.size))
        self.layouts = Layouts(self.kernel, space)
        self.chunks = Chunks(self.layouts, self.teams.width)

    def launch(self) -> Launch:
        space, slot = self.space, self._join_team()
        if self.teams.holds_rows:
            self._fold_held(slot)
        else:
            for pass_ in space.passes:
                self._fold(slot, pass_)
        with self.kernel.body.block(f"if ({slot.active} && {slot.member} == 0)") as scope:
            write(scope, [(row, store) for row in slot.rows for store in space.row_stores])
        self.chunks.packer.declare()
        items = self.teams.slots * self.teams.size
        return self.kernel.launch(ceil_divide(items, self.group), self.group)

    def _join_team(self) -> _Slot:
        kernel, body, size = self.kernel, self.kernel.body, self.teams.size
        kernel.head.add(f"local ulong mailboxes[{self.group}];")
        # Constants make a held row's addresses and exchanges cheap enough to run at memory's speed.
        number = str if self.teams.holds_rows else kernel.size
        slots, team, per_group = (
            kernel.size(self.teams.slots),
            number(size),
            number(self.group // size),
        )
        item = body.define("Index", "get_local_id(0)", "item")
        if self.space.along_row:
            (mine, member), gap = unravel(item, [per_group, team]), "1"
        else:
            (member, mine), gap = unravel(item, [team, per_group]), per_group
        wanted = body.define("Index", f"get_group_id(0) * {per_group} + {mine}", "slot")
        active = body.define("bool", f"{wanted} < {slots}", "active")
        outer = chunk = body.define("Index", f"LESSER({wanted}, {slots} - 1)", "slot")
        if not self.space.along_row:
            outer, chunk = kernel.divide(outer.text, self.teams.abreast)
            active = body.define("bool", f"{active} && {chunk} < {self.chunks.count()}", "active")
            chunk = body.define("Index", f"LESSER({chunk}, {self.chunks.count()} - 1)", "chunk")
        point = Point(self.layouts).in_row(outer)
        rows = self.chunks.rows(body, point, chunk, Form.ANY)
        return _Slot(point, chunk, rows, active, team, member, gap)

    def _fold_held(self, slot: _Slot) -> None:
        """All the passes over a row of which each member holds some elements throughout."""
        space, body, (row,) = self.space, self.kernel.body, slot.rows
        length, points = self.layouts.length(space.along), list[Point]()
        # Beyond a row's end nothing is loaded, unless a gather needs a real index there.
        gathers = any(load.displacement is not None for load in space.loads.values())
        own = {
            i: v for i, v in space.loads.items() if v.access.strides[space.along] and not gathers
        }
        rest = body.define("Index", f"{slot.active} ? {length} - {slot.member} : 0", "rest")
        for lane in range(self.teams.width):
            at = Coordinate(slot.member, lane * self.teams.size)
            if gathers:
                at = body.define("Index", f"LESSER({slot.member} + {at.shift}, {length} - 1)", "x")
            points.append(row.at({space.along: at}, f"{lane} * {slot.team} < {rest}"))
        for pass_ in space.passes:
            for index in needed(space.values, space.roots(pass_), points[0].known):
                for point in points if index in own else ():
                    point.take(index, f"({point.guard} ? {point.element(own[index])} : 1)", body)
            sums = self._declare_sums(slot, pass_)
            for sum_ in sums:
                body.add(f"{sum_.total} = {self._chunk_fold(sum_.folder, points)};")
            self._combine_in_team(slot, sums)
            for point in points:
                point.known |= row.known
            write(body, [(point, store) for point in points for store in pass_.stores])

    def _fold(self, slot: _Slot, pass_: Pass) -> None:
        space, sums = self.space, self._declare_sums(slot, pass_)
        for scope, elements, form in self._sweep(slot):
            points = [point for each in elements for point in each]
            hopes = None if form is Form.ANY else list[str]()
            for point in points:
                point.hopes = hopes
            if form is Form.PACKED:
                wanted = needed(space.values, space.roots(pass_), space.folds)
                self.chunks.packer.load(scope, points, wanted)
            for point, root in itertools.product(points, space.roots(pass_)):
                point.value(root)
            if hopes:  # The last loop takes no shortcuts, and goes on from this step.
                scope.add(f"if (!({' & '.join(hopes)})) break;")
            for row, _, folder, total, error in sums:
                scope.add(folder.accumulate(total, error, self._chunk_fold(folder, elements[row])))
            self.chunks.write(scope, [(p, store) for p in points for store in pass_.stores], form)
        for _, _, folder, total, error in sums:
            if folder.is_float_sum:
                self.kernel.body.add(f"{total} = {folder.settle(total, error)};")
        self._combine_in_team(slot, sums)

    def _declare_sums(self, slot: _Slot, pass_: Pass) -> list[_Sum]:
        return [
            _Sum(row, index, folder, *folder.declare(self.kernel.body))
            for row in range(len(slot.rows))
            for index in pass_.folds
            for folder in [Folder(self.kernel, self.space.folds[index])]
        ]

    def _chunk_fold(self, folder: Folder, points: Sequence[Point]) -> str:
        operands = [
            f"({point.guard} ? {folder.operand(point)} : {folder.identity})"
            if point.guard and self.space.along_row
            else folder.operand(point)
            for point in points
        ]
        return folder.combine(*operands)

    def _combine_in_team(self, slot: _Slot, sums: Sequence[_Sum]) -> None:
        """Afterwards, every member of a team knows the folds."""
        body = self.kernel.body
        if not sums:
            return
        header = f"for (uint gap = {slot.gap}; gap < {slot.gap} * {slot.team}; gap *= 2)"
        with body.block(header) as step:
            for _, _, folder, total, _ in sums:
                other = self.kernel.call(f"exchange_{folder.ctype}", total, "gap", "mailboxes")
                step.add(f"{total} = {folder.combine(total, other)};")
        for row, index, folder, total, _ in sums:
            slot.rows[row].known[index] = body.define(*folder.result(total))

    def _sweep(self, slot: _Slot) -> Iterator[tuple[Scope, list[list[Point]], Form]]:
        """A loop over a slot's chunks of each form in turn, with each row's elements."""
        space, body, chunks = self.space, self.kernel.body, self.chunks
        lengths = [self.layouts.length(axis, slot.point) for axis in space.reduced]
        if space.along_row:
            lengths.append(chunks.count(slot.point))
        steps = body.define("Index", f"{slot.active} ? {' * '.join(lengths)} : 0", "steps")
        step = body.variable("Index", slot.member.text, "step")
        for form in *chunks.quick_forms, Form.ANY:
            ahead = (_AHEAD_ALONG if space.along_row else _AHEAD_ACROSS)[form]
            turns = max(1, most_at_once(space, ahead) // self.teams.width)
            stop = body.define("Index", self._last_step(slot, form, steps), "stop")
            rows = chunks.rows(body, slot.point, slot.chunk, form)
            for twin, row in zip(rows, slot.rows, strict=True):
                twin.known |= row.known
            header = f'_Pragma("unroll {turns}") for (; {step} < {stop}; {step} += {slot.team})'
            with body.block(header) as scope:
                coordinates = unravel(Term(step, scope), lengths)
                outer = dict(zip(space.reduced, coordinates, strict=False))
                lanes = [[row.at(outer)] for row in rows]
                if space.along_row:
                    lanes = [chunks.points(scope, row, coordinates[-1], form) for (row,) in lanes]
                yield scope, [[p for lane in row for p in lane.elements()] for row in lanes], form

    def _last_step(self, slot: _Slot, form: Form, steps: Term) -> str:
        """Where the steps end that are sure to have this form."""
        if form is Form.ANY:
            return steps.text
        if not self.space.along_row:
            return f"{self.chunks.has_form(slot.chunk, form)} ? {steps} : 0"
        length, width = self.layouts.length(self.space.along, slot.point), self.teams.width
        holds, count = (Packer.ALIGNED, 1) if form is Form.PACKED else (f"!{Packer.PACKABLE}", WARP)
        whole = f"LESSER({length} / {count * width} * {count}, {steps})"
        return f"!({holds}) ? 0 : {length} % {count * width} ? {whole} : {steps}"
