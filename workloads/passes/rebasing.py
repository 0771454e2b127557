"""A kernel without its operands' offsets, so that the iterations of a loop share one build."""

from typing import NamedTuple

import attrs

from ..ir.steps.fused_step import AffineAccess, Fused, Load, Parameter, Store, Value
from ..ir.steps.program import Launchable


class Rebased(NamedTuple):
    #: Its accesses start at offset 0, and its scalars are numbered from 0.
    workload: Launchable
    #: By operand, inputs first: the bytes to add to its address.
    shifts: dict[int, int]
    #: The call's index for each of its scalars, if they were numbered anew.
    scalars: dict[int, int]


def rebased(workload: Launchable) -> Rebased:
    if not isinstance(workload, Fused):
        return Rebased(workload, {}, {})
    first_output, dtypes = len(workload.inputs), (*workload.inputs, *workload.outputs)
    accesses = [(load.access.buffer, load.access) for load in workload.loads]
    accesses += [(first_output + each.access.buffer, each.access) for each in workload.stores]
    starts: dict[int, int] = {}
    for operand, access in accesses:
        starts[operand] = min(starts.get(operand, access.offset), access.offset)
    numbers: dict[int, int] = {}

    def moved(access: AffineAccess, first: int = 0) -> AffineAccess:
        offset = access.offset - starts[first + access.buffer]
        return AffineAccess(access.buffer, offset, access.strides)

    def renumbered(value: Value) -> Value:
        if isinstance(value, Parameter):
            return Parameter(value.dtype, numbers.setdefault(value.index, len(numbers)))
        if isinstance(value, Load):
            return Load(value.dtype, moved(value.access), value.displacement)
        return value

    values = tuple(map(renumbered, workload.values))
    stores = tuple(Store(each.value, moved(each.access, first_output)) for each in workload.stores)
    return Rebased(
        attrs.evolve(workload, values=values, stores=stores),
        {operand: start * dtypes[operand].itemsize for operand, start in starts.items()},
        {number: index for index, number in numbers.items()},
    )
