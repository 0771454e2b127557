"""Costly values that depend only on the column, which a CPU's tile computes once for all lines."""

from ....workloads.fused import Compute, operands_of
from .code import Scope, Term
from .kernel import ctype
from .points import Point
from .space import Space, needed
from .vectors import Vectors

#: The widest tile that has any.
WIDEST_SHARED = 2048
#: In additions: a division or a root.
_WORTH_SHARING = 4
_MOST_SHARED = 4


def shared_values(space: Space) -> list[int]:
    if space.fused.reduced or space.unrolled or not space.leading:
        return []
    values, varying = space.values, space.fused.varying

    def cost(index: int) -> int:
        steps = [values[i] for i in needed(values, [index]) if space.along in varying[i]]
        return sum(step.operation.cost for step in steps if isinstance(step, Compute))

    by_line = {index for index in space.live if space.leading[-1] in varying[index]}
    used = {operand for index in by_line for operand in operands_of(values[index])}
    used |= {store.value for store in space.fused.stores}
    return [i for i in sorted(used - by_line) if cost(i) >= _WORTH_SHARING][:_MOST_SHARED]


def share(vectors: Vectors, scope: Scope, point: Point, start: Term, count: Term) -> dict[int, str]:
    """Arrays of those values, for `count` columns from `start`."""
    arrays = {
        index: scope.array(ctype(vectors.space.values[index].dtype), WIDEST_SHARED, "shared")
        for index in shared_values(vectors.space)
    }
    for lanes in vectors.run(scope, [point], start, count, (), band=0) if arrays else ():
        for index, array in arrays.items():
            value = lanes.rows[0].value(index)
            lanes.position.scope.add(f"{array}[{lanes.position}] = {value};")
    return arrays
