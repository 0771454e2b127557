"""Plans for a dataflow whose intermediates don't fit in memory, however each step is cut.

One tile goes through all the steps, then the next. A reduction along the tiles' axis prevents that,
so it gets a pass of its own first, which leaves a partial result for each tile.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs

from ....memory.allocation.liveness import Allocation
from ....memory.allocation.memory_space import MemorySpace
from ....memory.info import TensorInfo
from ....workloads.ir.dataflow import Dataflow, Node, apply, in_order
from ....workloads.ir.primitives import Elementwise, Input, Reduce, Reshape
from ....workloads.ir.scatter import ScatterReduce
from ..plan import Plan
from ..port import Port
from .assembly import Subplan, in_turn, keeps_tiles_apart, tile_parts
from .axes import Tiling, reduction_tilings, tilings

# Each pass computes again all that its reduction needs, so many would take too long.
_MOST_PASSES = 8


@attrs.frozen
class Oversized:
    host: MemorySpace
    #: The working memory that one tile should take.
    tile_bytes: int
    #: Plans each step by itself, as small as it must and can.
    plan_steps: Callable[[Dataflow, Sequence[Port]], Plan]
    fits: Callable[[Plan], bool]

    def plans(
        self, dataflow: Dataflow, ports: Sequence[Port], joins: frozenset[Node] = frozenset()
    ) -> Iterator[Plan]:
        """The quickest first. `joins` are the reductions that finish the passes so far."""
        yield (whole := self.plan_steps(dataflow, ports))
        input_count, fixed = len(dataflow.inputs), [self._fix(port) for port in ports]
        for tiling in tilings(dataflow):
            if keeps_tiles_apart(tiling, ports):
                for parts in self._tiles(tiling, fixed, whole):
                    yield in_turn(parts, dataflow, ports)
        found = len(joins) < _MOST_PASSES and self._first_pass(dataflow, fixed, joins)
        if not found:
            return
        reduction, tiles = found
        slot, kept, held = len(ports), len(tiles), len(tiles)
        parts = [Subplan(plan, [*places[:-1], (slot, places[-1][1])]) for plan, places in tiles]
        if isinstance(reduction.workload, ScatterReduce):
            parts, kept, held = self._accumulate(parts, reduction, slot), 1, 2
        rest, join = _after_pass(dataflow, reduction, kept)
        link = Allocation(self.host, held * reduction.info.nbytes)
        slots = [*range(input_count), slot, *range(input_count, len(ports))]
        rest_ports = [*fixed[:input_count], self._on_host, *fixed[input_count:]]
        for plan in self.plans(rest, rest_ports, joins | {join}):
            last = Subplan(plan, [(each, 0) for each in slots])
            yield in_turn([*parts, last], dataflow, ports, link)

    def _accumulate(self, tiles: Sequence[Subplan], scatter: Node, slot: int) -> list[Subplan]:
        """Joins each tile's bins to the first's at once: bins are too large to keep for each."""
        assert isinstance(scatter.workload, ScatterReduce)
        info, host = scatter.info, self._on_host
        inputs = (apply(Input(index, info)) for index in (0, 1))
        joined = apply(Elementwise(scatter.workload.operation, info.dtype), *inputs)
        ports = [host, host, host._replace(overlaps=((0, True),))]
        total, latest = (slot, 0), (slot, info.nbytes)
        plan = self.plan_steps(Dataflow((info, info), (joined,)), ports)
        parts = [tiles[0]]
        for tile in tiles[1:]:
            parts.append(Subplan(tile.plan, [*tile.places[:-1], latest]))
            parts.append(Subplan(plan, [total, latest, total]))
        return parts

    @property
    def _on_host(self) -> Port:
        return Port(frozenset([self.host]))

    def _fix(self, port: Port) -> Port:
        """All the parts must find a port in the same space."""
        spaces = self._on_host.spaces if port.is_movable else port.spaces
        return port._replace(spaces=spaces, is_movable=False, is_keepable=False)

    def _tiles(self, tiling: Tiling, ports: Sequence[Port], whole: Plan) -> Iterator[list[Subplan]]:
        most, count = tiling.units // tiling.least, whole.total_bytes // self.tile_bytes + 1
        for each in sorted({min(count * factor, most) for factor in (1, 4, 16)}):
            yield tile_parts(tiling, ports, each, self.plan_steps)

    def _first_pass(
        self, dataflow: Dataflow, ports: Sequence[Port], joins: frozenset[Node]
    ) -> tuple[Node, list[Subplan]] | None:
        """The first reduction whose tiles fit and whose partial results are small."""
        ports = [*ports[: len(dataflow.inputs)], self._on_host]
        reductions = (
            node
            for node in in_order(dataflow.roots)
            if isinstance(node.workload, Reduce | ScatterReduce)
            and node not in joins
            and 0 < node.info.nbytes <= self.tile_bytes // 2
        )
        for reduction in itertools.islice(reductions, _MOST_PASSES):
            head = Dataflow(dataflow.inputs, (reduction,))
            for tiling in reduction_tilings(head):
                fitting = None
                for parts in self._tiles(tiling, ports, self.plan_steps(head, ports)):
                    is_stacked = isinstance(reduction.workload, Reduce)
                    if is_stacked and len(parts) * reduction.info.nbytes > self.tile_bytes:
                        break
                    if all(self.fits(plan) for plan, _ in parts):
                        fitting = parts
                        # Passes share their allocations, so those that just fit alone may not.
                        if all(plan.total_bytes <= 2 * self.tile_bytes for plan, _ in parts):
                            break
                if fitting is not None:
                    return reduction, fitting
        return None


def _after_pass(dataflow: Dataflow, reduction: Node, count: int) -> tuple[Dataflow, Node]:
    """What is left, given the reduction's partial results as a last input; and their join in it."""
    assert isinstance(reduction.workload, Reduce | ScatterReduce)
    partials = TensorInfo((count, reduction.info.size), reduction.info.dtype)
    given = apply(Input(len(dataflow.inputs), partials))
    join = apply(Reduce(reduction.workload.operation, (0,)), given)
    made = {reduction: apply(Reshape(reduction.info.shape), join)}
    for node in in_order(dataflow.roots):
        if node is not reduction:
            made[node] = apply(node.workload, *(made[operand] for operand in node.operands))
    roots = tuple(made[root] for root in dataflow.roots)
    return Dataflow((*dataflow.inputs, partials), roots), join
