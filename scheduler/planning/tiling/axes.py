"""Finds an axis along which a whole dataflow can run a tile at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from ....memory.info import Shape, TensorInfo
from ....workloads.ir.dataflow import Dataflow, Node, Workload, apply, in_order
from ....workloads.ir.extern import Custom, Result
from ....workloads.ir.primitives import (
    Concatenate,
    CumSum,
    Elementwise,
    Input,
    MatMul,
    Part,
    Reduce,
    Reshape,
    Take,
    View,
)
from ....workloads.ir.scatter import ScatterReduce
from ....workloads.ir.update import Update

#: The axis along which a tensor is cut, or `None` if every tile needs all of it.
Axis: TypeAlias = int | None


class _Inseparable(Exception):
    """Tiles along that axis depend on each other."""


@attrs.frozen
class Tiling:
    """Every cut axis has `units` equal parts, and a root's part needs only that part of others."""

    dataflow: Dataflow
    #: For each input, then each root.
    axes: tuple[Axis, ...]
    units: int
    #: The fewest units that a tile may have.
    least: int
    #: For each way in which a node is needed, how its operands are. Readers come first.
    _needs: dict[tuple[Node, Axis], Sequence[Axis]]

    def narrow(self, units: int) -> Dataflow:
        """The dataflow of a tile of this many units."""
        made: dict[tuple[Node, Axis], Node] = {}
        for (node, axis), axes in reversed(self._needs.items()):
            if axis is None:
                made[node, axis] = node
                continue
            operands = [made[each] for each in zip(node.operands, axes, strict=True)]
            made[node, axis] = apply(self._narrow_workload(node, axis, operands, units), *operands)
        inputs, count = self.dataflow.inputs, len(self.dataflow.inputs)
        infos = zip(inputs, self.axes[:count], strict=True)
        roots = zip(self.dataflow.roots, self.axes[count:], strict=True)
        return Dataflow(
            tuple(self.narrow_info(*each, units) for each in infos),
            tuple(made[each] for each in roots),
        )

    def narrow_info(self, info: TensorInfo, axis: Axis, units: int) -> TensorInfo:
        shape = list(info.shape)
        if axis is not None and shape[axis] > 1:  # or it is a reduction along the axis
            shape[axis] = shape[axis] * units // self.units
        return TensorInfo(shape, info.dtype)

    def _narrow_workload(
        self, node: Node, axis: int, operands: Sequence[Node], units: int
    ) -> Workload:
        workload, info = node.workload, self.narrow_info(node.info, axis, units)
        if isinstance(workload, Input | Result):
            return attrs.evolve(workload, info=info)
        if isinstance(workload, Reshape | View):
            return attrs.evolve(workload, shape=info.shape)
        if not isinstance(workload, Custom):
            return workload
        definition = workload.definition
        if definition.has_sizes:
            definition = attrs.evolve(definition, opencl=None)  # its sizes may be the whole's
        outputs = tuple(self.narrow_info(each, axis, units) for each in workload.output_infos)
        inputs = tuple(operand.info for operand in operands)
        return attrs.evolve(
            workload, definition=definition, input_infos=inputs, output_infos=outputs
        )


def tilings(dataflow: Dataflow) -> Iterator[Tiling]:
    """One for each axis of the roots that works, the outermost first."""
    shapes = [root.info.shape for root in dataflow.roots]
    largest = max(shapes, key=math.prod, default=())
    choices: dict[Sequence[Axis], None] = {}
    for axis, length in enumerate(largest):
        choices[tuple(_if_long(shape, axis) for shape in shapes)] = None
        # Or each tile computes all of the roots that have another length there.
        alike = [shape if shape[axis : axis + 1] == (length,) else () for shape in shapes]
        choices[tuple(_if_long(shape, axis) for shape in alike)] = None
    return _workable(dataflow, choices)


def reduction_tilings(dataflow: Dataflow) -> Iterator[Tiling]:
    """For a dataflow whose one root is a reduction: tiles along an axis that it reduces."""
    (root,) = dataflow.roots
    assert isinstance(root.workload, Reduce | ScatterReduce)
    shape = root.operands[0].info.shape
    return _workable(dataflow, ([axis] for axis in root.workload.axes if shape[axis] > 1))


def row_axes(dataflow: Dataflow, rows: int) -> dict[int, Axis] | None:
    """How each input that is used must be cut, if the outputs can be computed a row at a time."""
    outputs = dataflow.outputs
    if any(output.info.shape[:1] != (rows,) for output in outputs):
        return None
    try:
        found = _along(Dataflow(dataflow.inputs, outputs), [0] * len(outputs))
    except _Inseparable:
        return None
    used = [node.workload.index for node in in_order(outputs) if isinstance(node.workload, Input)]
    return {index: found.axes[index] for index in used} if found.units == rows else None


def _workable(dataflow: Dataflow, choices: Iterable[Sequence[Axis]]) -> Iterator[Tiling]:
    for root_axes in choices:
        try:
            found = _along(dataflow, root_axes)
        except _Inseparable:
            continue
        if found.units >= 2 * found.least:
            yield found


def _along(dataflow: Dataflow, root_axes: Sequence[Axis]) -> Tiling:
    order = in_order(dataflow.roots)
    wanted: dict[Node, set[Axis]] = {node: set() for node in order}
    for root, axis in zip(dataflow.roots, root_axes, strict=True):
        wanted[root].add(axis)
    needs: dict[tuple[Node, Axis], Sequence[Axis]] = {}
    input_axes: list[Axis] = [None] * len(dataflow.inputs)
    units, least = 0, 1
    for node in reversed(order):
        workload = node.workload
        if isinstance(workload, Input):
            input_axes[workload.index], *others = wanted[node]
            if others:
                raise _Inseparable
        for axis in wanted[node]:
            axes = [None] * len(node.operands) if axis is None else _operand_axes(node, axis)
            needs[node, axis] = axes
            for operand, each in zip(node.operands, axes, strict=True):
                wanted[operand].add(each)
            if axis is None:
                continue
            if isinstance(workload, Custom) and workload.definition.hints:
                least = max(least, workload.definition.hints.min_size)
            elif node.info.shape[axis] > 1:
                units = math.gcd(units, node.info.shape[axis])
    return Tiling(dataflow, (*input_axes, *root_axes), units, least, needs)


def _operand_axes(node: Node, axis: int) -> Sequence[Axis]:
    shape, shapes = node.info.shape, [operand.info.shape for operand in node.operands]
    match node.workload:
        case Input():
            return []
        case Elementwise():
            return [_if_long(each, axis + len(each) - len(shape)) for each in shapes]
        case Reduce() | Result() | Part():
            return [axis]
        case ScatterReduce() if axis == 0:
            return [0, 0]
        case Concatenate(along) | CumSum(along) if along != axis:
            return [axis] * len(shapes)
        case Update() if shapes[1][axis] == shape[axis]:
            return [axis, axis, None][: len(shapes)]
        case MatMul() if axis >= len(shape) - 2:
            return [None, axis] if axis == len(shape) - 1 else [axis, None]
        case MatMul():
            return [_if_long(each, axis) for each in shapes]
        case Take(along) if along <= axis < along + len(shapes[1]):
            return [None, axis - along]
        case Take(along):
            return [axis if axis < along else axis + 1 - len(shapes[1]), None]
        case Reshape():
            return [_axis_after(math.prod(shape[:axis]), shapes[0])]
        case View() as view:
            return [_viewed_axis(view, axis, shapes[0])]
        case Custom() as custom:
            return _split_arguments(custom, axis)
        case _:
            raise _Inseparable


def _if_long(shape: Shape, axis: int) -> Axis:
    return axis if 0 <= axis < len(shape) and shape[axis] > 1 else None


def _axis_after(outer: int, shape: Shape) -> int:
    """The axis whose predecessors have this many elements."""
    for axis, length in enumerate(shape):
        if length > 1 and math.prod(shape[:axis]) == outer:
            return axis
    raise _Inseparable


def _viewed_axis(view: View, axis: int, viewed: Shape) -> Axis:
    source = view.axes[axis]
    if source is None:
        return None
    walkers = [each for each, length in zip(view.axes, view.shape, strict=True) if length > 1]
    if (view.steps[axis], view.shape[axis], walkers.count(source)) != (1, viewed[source], 1):
        raise _Inseparable
    return source


def _split_arguments(custom: Custom, axis: int) -> Sequence[Axis]:
    """As on the pool, the arrays that are as long as the first output are split with it."""
    hints, first = custom.definition.hints, custom.output_infos[0]
    if hints is None or axis not in hints.axes(first.ndim):
        raise _Inseparable

    def is_split(info: TensorInfo) -> bool:
        return info.shape[axis : axis + 1] == (first.shape[axis],)

    if not all(map(is_split, custom.output_infos)):
        raise _Inseparable
    return [axis if is_split(info) else None for info in custom.input_infos]
