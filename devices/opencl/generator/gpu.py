"""The schedule for GPUs: neighbouring work-items take neighbouring chunks of the vector axis.

A chunk is a few elements. Where sizes and addresses allow, they are consecutive, and move in packs
of up to 16 bytes. Elsewhere they are spread out, so that each single access is still coalesced.
A slot is what shares its folds: a row, or a chunk of rows. A team of work-items sweeps each slot.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from ....workloads.fused import Fused, Store
from .code import Scope, Term, ceil_divide, power_of_two, unravel
from .folds import Folder, unrolled_writes
from .kernel import Kernel, ctype
from .packs import Packer
from .points import Coordinate, Layouts, Point, write
from .recipe import Launch, Recipe, Target
from .space import Operands, Pass, Space, needed
from .splitting import in_two_stages

#: Work-items that a compute unit needs in order to hide the latency of memory.
RESIDENT = 2048
#: Chunks that a work-item sweeps, unless the device would be idle or the team is at its largest.
_CHUNKS_EACH = 4
_TILE_SIDE = 64
_UNROLL = 2
_FOLD_CHUNK = 8
_MAP_CHUNK = 4


def group_size(target: Target) -> int:
    return min(256, power_of_two(target.max_group_size + 1) // 2)


def generate(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = Space(fused, operands)
    if space.has_sweeps and len(space.passes) == 1 and space.folds:
        teams = _Teams(space, target)
        spare = RESIDENT * target.compute_units // (teams.slots * teams.size)
        parts = min(spare, teams.chunks_each // _CHUNKS_EACH)
        if spare >= 3 and teams.chunks_each >= 4 * _CHUNKS_EACH:
            return in_two_stages(space, max(parts, 8), lambda stage: schedule(stage, target))
    return Recipe((schedule(space, target),))


def schedule(space: Space, target: Target) -> tuple[Launch, ...]:
    side = _tile_side(space, target)
    return (_transpose(space, target, side) if side else _Writer(space, target).launch(),)


class _Teams:
    """How a space's work is shared among work-items."""

    def __init__(self, space: Space, target: Target) -> None:
        moving = [s.dtype.itemsize for s in space.streams if s.access.strides[space.along]]
        wanted = (
            _FOLD_CHUNK if space.along_row else 8 if min(moving, default=4) <= 2 else _MAP_CHUNK
        )
        #: Elements in a chunk.
        self.width = min(wanted, max(1, 32 // power_of_two(space.size(space.unrolled))))
        chunks = ceil_divide(space.shape[space.along], self.width)
        self.slots = space.size(space.leading) * (1 if space.along_row else chunks)
        steps = space.size(space.reduced) * (chunks if space.along_row else 1)

        # Neighbouring work-items should together touch whole lines of memory.
        group = group_size(target)
        if space.along_row:
            size, largest = max(min(4, steps), steps // _CHUNKS_EACH), group
        else:
            size, largest = (
                steps // (8 * _CHUNKS_EACH),
                max(1, group // power_of_two(min(chunks, 16))),
            )
        to_fill = ceil_divide(RESIDENT * target.compute_units, self.slots)
        self.size = min(power_of_two(max(size, min(to_fill, steps))), largest)
        self.chunks_each = ceil_divide(steps, self.size)


class _Writer:
    def __init__(self, space: Space, target: Target) -> None:
        self.space, self.group = space, group_size(target)
        self.teams = _Teams(space, target)
        self.kernel = Kernel(target, space.reach * (self.group if space.has_sweeps else 1))
        self.layouts = Layouts(self.kernel, space)
        self.packer = Packer(self.layouts, self.teams.width)

    def launch(self) -> Launch:
        space, kernel, body = self.space, self.kernel, self.kernel.body
        slots = kernel.size(self.teams.slots)
        if space.has_sweeps:
            self._fold(body, slots)
        else:
            slot = body.define("Index", "get_global_id(0)", "slot")
            with body.block(f"if ({slot} < {slots})") as scope:
                self._map(scope, *self._place(Term(slot.text, scope)))
        self.packer.declare()
        return kernel.launch(
            ceil_divide(self.teams.slots * self.teams.size, self.group), self.group
        )

    def _chunks(self, point: Point | None = None) -> str:
        width = self.teams.width
        return f"(({self.layouts.length(self.space.along, point)} + {width - 1}) / {width})"

    def _place(self, slot: Term) -> tuple[Point, Term]:
        """A slot's point, and its chunk if it is a chunk of rows."""
        space = self.space
        lengths = [self.layouts.length(axis) for axis in space.leading]
        coordinates = unravel(slot, lengths if space.along_row else [*lengths, self._chunks()])
        point = Point(self.layouts, {}).at(dict(zip(space.leading, coordinates, strict=False)))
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
        start = scope.define("Index", f"{Packer.ALIGNED} ? {chunk} * {width} : {chunk}", "x")
        step = scope.define("Index", f"{Packer.ALIGNED} ? 1 : {self._chunks(point)}", "step")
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
        with scope.branches(self._is_packed(chunk)) as branches:
            for branch, packed in zip(branches, (True, False), strict=True):
                rows = self._rows(branch, point, chunk, packed)
                elements = [row.elements() for row in rows]
                if packed:
                    self.packer.load(
                        branch, [p for each in elements for p in each], self.space.live
                    )
                    for row, (first, *_) in zip(rows, elements, strict=True):
                        self._share_row_loads(row, first)
                writes = [
                    w for pair in zip(rows, elements, strict=True) for w in unrolled_writes(*pair)
                ]
                self._write(branch, writes, packed)

    def _share_row_loads(self, row: Point, element: Point) -> None:
        for index, load in self.space.loads.items():
            if index in element.known and not any(load.access.strides[self.space.first_reduced :]):
                row.known[index] = element.known[index]

    def _fold(self, body: Scope, slots: str) -> None:
        space = self.space
        team = self.kernel.size(self.teams.size)
        self.kernel.head.add(f"local ulong mailboxes[{self.group}];")
        per_group = body.define("Index", f"{self.group} / (Count){team}", "slots")
        item = body.define("Index", "get_local_id(0)", "item")
        if space.along_row:
            (mine, member), gap = unravel(item, [per_group, team]), "1"
        else:
            (member, mine), gap = unravel(item, [team, per_group]), per_group.text
        wanted = body.define("Index", f"get_group_id(0) * {per_group} + {mine}", "slot")
        # Work-items beyond the last slot sweep nothing, but must reach the barriers.
        active = body.define("bool", f"{wanted} < {slots}", "active")
        point, chunk = self._place(body.define("Index", f"LESSER({wanted}, {slots} - 1)", "slot"))
        rows = self._rows(body, point, chunk, packed=False)

        for pass_ in space.passes:
            folders = {index: Folder(self.kernel, space.folds[index]) for index in pass_.folds}
            sums = {
                (number, index): folder.declare(body)
                for number in range(len(rows))
                for index, folder in folders.items()
            }
            for scope, elements, packed in self._sweep(
                body, point, chunk, rows, member, team, active
            ):
                self._visit(scope, elements, pass_, folders, sums, packed)
            if not sums:
                continue
            for (_, index), (total, error) in sums.items():
                if error:
                    body.add(f"{total} = {folders[index].settle(total, error)};")
            with body.block(f"for (uint gap = {gap}; gap < {gap} * {team}; gap *= 2)") as step:
                for (_, index), (total, _) in sums.items():
                    folder = folders[index]
                    other = self.kernel.call(f"exchange_{folder.ctype}", total, "gap", "mailboxes")
                    step.add(f"{total} = {folder.combine(total, other)};")
            for (number, index), (total, _) in sums.items():
                rows[number].known[index] = body.define(*folders[index].result(total))
        with body.block(f"if ({active} && {member} == 0)") as scope:
            write(scope, [(row, store) for row in rows for store in space.row_stores])

    def _sweep(
        self,
        body: Scope,
        point: Point,
        chunk: Term,
        rows: list[Point],
        member: Term,
        team: str,
        active: Term,
    ) -> Iterator[tuple[Scope, list[list[Point]], bool]]:
        """Loops over a slot's packed chunks, and then its others, with the elements of each row."""
        space, width = self.space, self.teams.width
        lengths = [self.layouts.length(axis, point) for axis in space.reduced]
        lengths += [self._chunks(point)] * space.along_row
        steps = body.define("Index", f"{active} ? {' * '.join(lengths)} : 0", "steps")
        if space.along_row:
            length = self.layouts.length(space.along, point)
            whole = f"{length} % {width} ? LESSER({length} / {width}, {steps}) : {steps}"
            packed_steps = body.define("Index", f"!{Packer.ALIGNED} ? 0 : {whole}", "steps")
        else:
            packed_steps = body.define("Index", f"{self._is_packed(chunk)} ? {steps} : 0", "steps")
        step = body.variable("Index", member.text, "step")
        for stop, packed in [(packed_steps, True), (steps, False)]:
            hint = f'_Pragma("unroll {_UNROLL if packed else 1}")'
            with body.block(f"{hint} for (; {step} < {stop}; {step} += {team})") as scope:
                coordinates = unravel(Term(step, scope), lengths)
                outer = dict(zip(space.reduced, coordinates, strict=False))
                placed = rows
                if packed and not space.along_row:
                    placed = self._rows(body, point, chunk, packed)
                    for twin, row in zip(placed, rows, strict=True):
                        twin.known |= row.known
                lanes = [
                    self._lanes(scope, row.at(outer), coordinates[-1], packed)
                    if space.along_row
                    else [row.at(outer)]
                    for row in placed
                ]
                yield (
                    scope,
                    [[p for lane in each for p in lane.elements()] for each in lanes],
                    packed,
                )

    def _visit(
        self,
        scope: Scope,
        elements: list[list[Point]],
        pass_: Pass,
        folders: dict[int, Folder],
        sums: dict[tuple[int, int], tuple[str, str]],
        packed: bool,
    ) -> None:
        space, points = self.space, [point for each in elements for point in each]
        if packed:
            self.packer.load(scope, points, needed(space.values, space.roots(pass_), space.folds))
        for (number, index), sum_ in sums.items():
            folder = folders[index]
            operands = [
                f"({point.guard} ? {folder.operand(point)} : {folder.identity})"
                if point.guard and space.along_row
                else folder.operand(point)
                for point in elements[number]
            ]
            scope.add(folder.accumulate(*sum_, folder.combine(*operands)))
        self._write(scope, [(point, store) for point in points for store in pass_.stores], packed)


def _tile_side(space: Space, target: Target) -> int:
    """The side of the tiles in which loads are turned round, or 0 if there are none."""
    size = sum(load.dtype.itemsize for load in space.transposed_loads.values())
    room = min(target.local_memory, 20 << 10)
    fitting = [side for side in (_TILE_SIDE, 32, 16) if 0 < size * side * (side + 1) <= room]
    return fitting[0] if fitting and group_size(target) >= fitting[0] else 0


def _transpose(space: Space, target: Target, side: int) -> Launch:
    """Reads tiles into local memory along one axis, and works on them along the other."""
    kernel, group = Kernel(target, space.reach), group_size(target)
    layouts, body = Layouts(kernel, space), kernel.body
    *outer, across = space.leading
    axes = [across, space.along]
    counts = [space.shape[axis] for axis in outer] + [
        ceil_divide(space.shape[a], side) for a in axes
    ]
    number = body.define("Index", "get_group_id(0)", "tile")
    *coordinates, first, second = unravel(number, list(map(kernel.size, counts)))
    corner = Point(layouts).at(dict(zip(outer, coordinates, strict=True)))
    starts = dict(zip(axes, (first, second), strict=True))
    near = body.define("Index", f"get_local_id(0) % {side}", "near")
    tiles = {index: body.name("tile") for index in space.transposed_loads}
    for index, load in space.transposed_loads.items():
        kernel.head.add(f"local {ctype(load.dtype)} {tiles[index]}[{side}][{side + 1}];")

    @contextlib.contextmanager
    def sweep(far_axis: int, near_axis: int) -> Iterator[tuple[Term, Point]]:
        with body.loop(0, side, group // side, "UNROLL") as step:
            far = step.scope.define("Index", f"{step} + get_local_id(0) / {side}", "far")
            wanted = {
                axis: at.scope.define("Index", f"{starts[axis]} * {side} + {at}", "x")
                for axis, at in [(far_axis, far), (near_axis, near)]
            }
            guard = " && ".join(f"{at} < {layouts.length(axis)}" for axis, at in wanted.items())
            held = {
                axis: at.scope.define("Index", f"LESSER({at}, {layouts.length(axis)} - 1)", "x")
                for axis, at in wanted.items()
            }
            yield far, corner.at(held, guard)

    with sweep(space.along, across) as (far, point):
        for index, tile in tiles.items():
            far.scope.add(f"{tile}[{near}][{far}] = {point.value(index)};")
    body.add("barrier(CLK_LOCAL_MEM_FENCE);")
    with sweep(across, space.along) as (far, point):
        for index, tile in tiles.items():
            point.take(index, f"{tile}[{far}][{near}]", far.scope)
        write(far.scope, unrolled_writes(point, [point]))
    return kernel.launch(math.prod(counts), group)
