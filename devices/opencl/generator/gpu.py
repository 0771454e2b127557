"""The schedule for GPUs: neighbouring work-items take neighbouring chunks of the vector axis.

A chunk is a few elements. Where sizes and addresses allow, they are consecutive, and move in packs
of up to 16 bytes. Elsewhere they are spread out, so that each single access is still coalesced.
A slot is what shares its folds: a row, or a chunk of rows. A team of work-items sweeps each slot.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....workloads.fused import Fused, Store
from . import gpu_tiles
from .code import Scope, Term, ceil_divide, unravel
from .folds import Folder, fold_unrolled
from .kernel import Kernel
from .packs import Packer
from .points import Coordinate, Layouts, Point, write, writes_of
from .recipe import Launch, Recipe, Target
from .space import Operands, Pass, Space, needed
from .splitting import in_two_stages
from .teams import Teams, group_size


def generate(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = Space(fused, operands)
    if space.can_split and (parts := Teams(space, target).parts) > 1:
        return in_two_stages(space, parts, lambda stage: schedule(stage, target))
    return Recipe((schedule(space, target),))


def schedule(space: Space, target: Target) -> tuple[Launch, ...]:
    tiled = gpu_tiles.schedule(space, target, group_size(target))
    return (tiled or _Writer(space, target).launch(),)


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
        self.packer = Packer(self.layouts, self.teams.width)

    def launch(self) -> Launch:
        space, kernel, body = self.space, self.kernel, self.kernel.body
        slots = kernel.size(self.teams.slots)
        if space.has_sweeps:
            slot = self._join_team(slots)
            if self.teams.holds_rows:
                self._fold_held(slot)
            else:
                for pass_ in space.passes:
                    self._fold(slot, pass_)
            with body.block(f"if ({slot.active} && {slot.member} == 0)") as scope:
                write(scope, [(row, store) for row in slot.rows for store in space.row_stores])
        else:
            with body.block(f"if (get_global_id(0) < {slots})") as scope:
                self._map(scope, *self._place(scope.define("Index", "get_global_id(0)", "slot")))
        self.packer.declare()
        items = self.teams.slots * self.teams.size
        return kernel.launch(ceil_divide(items, self.group), self.group)

    def _chunks(self, point: Point | None = None) -> str:
        width = self.teams.width
        return f"(({self.layouts.length(self.space.along, point)} + {width - 1}) / {width})"

    def _place(self, slot: Term) -> tuple[Point, Term]:
        """A slot's point, and its chunk if it is a chunk of rows."""
        space = self.space
        lengths = [self.layouts.length(axis) for axis in space.leading]
        coordinates = unravel(slot, lengths if space.along_row else [*lengths, self._chunks()])
        point = Point(self.layouts).at(dict(zip(space.leading, coordinates, strict=False)))
        return point, slot if space.along_row else coordinates[-1]

    def _is_packed(self, chunk: Term) -> str:
        length = self.layouts.length(self.space.along)
        return f"{Packer.ALIGNED} && {chunk} < {length} / {self.teams.width}"

    def _lanes(self, scope: Scope, point: Point, chunk: Term, packed: bool) -> list[Point]:
        """The points of a chunk."""
        along, width = self.space.along, self.teams.width
        if packed:
            start = scope.define("Index", f"{chunk} * {width}", "x")
            return [point.at({along: Coordinate(start, lane)}) for lane in range(width)]
        length = self.layouts.length(along, point)
        # The order of a sum must not depend on where its operands happen to lie.
        together = Packer.PACKABLE if self.space.along_row else Packer.ALIGNED
        start = scope.define("Index", f"{together} ? {chunk} * {width} : {chunk}", "x")
        step = scope.define("Index", f"{together} ? 1 : {self._chunks(point)}", "step")
        lanes = [point.at({along: start})]
        for lane in range(1, width):
            exists = scope.define("bool", f"{lane} * {step} < {length} - {start}", "exists")
            at = scope.define("Index", f"{exists} ? {start} + {lane} * {step} : {start}", "x")
            lanes.append(point.at({along: at}, exists.text))
        return lanes

    def _rows(self, scope: Scope, point: Point, chunk: Term, packed: bool) -> list[Point]:
        lanes = [point] if self.space.along_row else self._lanes(scope, point, chunk, packed)
        return [row for lane in lanes for row in lane.rows()]

    def _write(self, scope: Scope, writes: Sequence[tuple[Point, Store]], packed: bool) -> None:
        (self.packer.write if packed else write)(scope, writes)

    def _map(self, scope: Scope, point: Point, chunk: Term) -> None:
        space = self.space
        with scope.branches(self._is_packed(chunk)) as branches:
            for branch, packed in zip(branches, (True, False), strict=True):
                rows = self._rows(branch, point, chunk, packed)
                elements = [row.elements() for row in rows]
                if packed:
                    self.packer.load(branch, [p for each in elements for p in each], space.live)
                writes: list[tuple[Point, Store]] = []
                for row, each in zip(rows, elements, strict=True):
                    fold_unrolled(row, each)
                    writes += writes_of(row, each, space.fused.stores)
                self._write(branch, writes, packed)

    def _join_team(self, slots: str) -> _Slot:
        body, team = self.kernel.body, self.kernel.size(self.teams.size)
        self.kernel.head.add(f"local ulong mailboxes[{self.group}];")
        per_group = body.define("Index", f"{self.group} / (Count){team}", "slots")
        item = body.define("Index", "get_local_id(0)", "item")
        if self.space.along_row:
            (mine, member), gap = unravel(item, [per_group, team]), "1"
        else:
            (member, mine), gap = unravel(item, [team, per_group]), per_group.text
        wanted = body.define("Index", f"get_group_id(0) * {per_group} + {mine}", "slot")
        active = body.define("bool", f"{wanted} < {slots}", "active")
        point, chunk = self._place(body.define("Index", f"LESSER({wanted}, {slots} - 1)", "slot"))
        rows = self._rows(body, point, chunk, packed=False)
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
        for lane in range(self.teams.width):
            at = body.define("Index", f"{slot.member} + {lane} * {slot.team}", "x")
            exists = body.define("bool", f"{slot.active} && {at} < {length}", "exists")
            inside = body.define("Index", f"LESSER({at}, {length} - 1)", "x")
            points.append(point := row.at({space.along: inside}, exists.text))
            for index, load in own.items():
                point.take(index, f"({exists} ? {point.element(load)} : 0)", body)
        for pass_ in space.passes:
            sums = self._declare_sums(slot, pass_)
            for sum_ in sums:
                body.add(f"{sum_.total} = {self._chunk_fold(sum_.folder, points)};")
            self._combine_in_team(slot, sums)
            for point in points:
                point.known |= row.known
            write(body, [(point, store) for point in points for store in pass_.stores])

    def _fold(self, slot: _Slot, pass_: Pass) -> None:
        space, sums = self.space, self._declare_sums(slot, pass_)
        for scope, elements, packed in self._sweep(slot):
            points = [point for each in elements for point in each]
            if packed:
                wanted = needed(space.values, space.roots(pass_), space.folds)
                self.packer.load(scope, points, wanted)
            for row, _, folder, total, error in sums:
                scope.add(folder.accumulate(total, error, self._chunk_fold(folder, elements[row])))
            self._write(scope, [(p, store) for p in points for store in pass_.stores], packed)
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

    def _sweep(self, slot: _Slot) -> Iterator[tuple[Scope, list[list[Point]], bool]]:
        """A loop over a slot's packed chunks, then one over the rest, with each row's elements."""
        space, body, width = self.space, self.kernel.body, self.teams.width
        lengths = [self.layouts.length(axis, slot.point) for axis in space.reduced]
        if space.along_row:
            lengths.append(self._chunks(slot.point))
        steps = body.define("Index", f"{slot.active} ? {' * '.join(lengths)} : 0", "steps")
        if space.along_row:
            length, packed_rows = self.layouts.length(space.along, slot.point), slot.rows
            whole = f"{length} % {width} ? LESSER({length} / {width}, {steps}) : {steps}"
            packed_steps = body.define("Index", f"!{Packer.ALIGNED} ? 0 : {whole}", "steps")
        else:
            packed_steps = body.define("Index", f"{self._is_packed(slot.chunk)} ? {steps} : 0")
            packed_rows = self._rows(body, slot.point, slot.chunk, packed=True)
            for twin, row in zip(packed_rows, slot.rows, strict=True):
                twin.known |= row.known

        step = body.variable("Index", slot.member.text, "step")
        for stop, rows, packed in [(packed_steps, packed_rows, True), (steps, slot.rows, False)]:
            hint = f'_Pragma("unroll {2 if packed else 1}")'
            with body.block(f"{hint} for (; {step} < {stop}; {step} += {slot.team})") as scope:
                coordinates = unravel(Term(step, scope), lengths)
                outer = dict(zip(space.reduced, coordinates, strict=False))
                lanes = [[row.at(outer)] for row in rows]
                if space.along_row:
                    lanes = [self._lanes(scope, row, coordinates[-1], packed) for (row,) in lanes]
                yield scope, [[p for lane in row for p in lane.elements()] for row in lanes], packed
