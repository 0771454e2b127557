"""A GPU kernel without sweeps: each work-item computes one chunk."""

import functools

from .....workloads.ir.steps.fused_step import Store
from .....workloads.ir.steps.geometry import ceil_divide
from ... import ir
from ...ir import Value
from ...recipe import KernelFunction, KernelRun
from ...target import Target
from ..points import Layouts, writes_of
from ..reductions import reduce_unrolled
from ..space import Space
from .chunks import Chunks, Form
from .indices import divide
from .teams import Teams, band_width, group_size
from .work_items import ItemPoint


def launch(space: Space, target: Target) -> KernelRun:
    group, width = group_size(target), Teams(space, target).width
    rows, count = space.size(space.leading), ceil_divide(space.shape[space.along], width)
    kernel = KernelFunction(target, space.reach)
    layouts = Layouts(kernel, space)
    chunks, point = Chunks(layouts, width), ItemPoint(layouts)
    if space.leading:
        across = band_width(space, count, group)
        groups = ceil_divide(rows, group // across) * ceil_divide(count, across)
        band, block = divide(kernel, kernel.group_id(), ceil_divide(count, across))
        down, near = divide(kernel, kernel.local_id(), across)
        height = kernel.size(group // across)
        row, chunk = band * height + down, block * kernel.size(across) + near
        with kernel.when((down >= height) | (row >= kernel.size(rows))):
            kernel.return_()
        point = point.in_row(row)
    else:
        groups, chunk = ceil_divide(count, group), kernel.group_id() * group + kernel.local_id()
    with kernel.when(chunk >= chunks.count()):
        kernel.return_()

    for form in chunks.quick_forms:
        with kernel.when(chunks.has_form(chunk, form)):
            assumptions = [kernel.constant(True, ir.Type(ir.BOOL))]
            writes = _compute(chunks, point, chunk, form, assumptions)
            with kernel.when(functools.reduce(Value.__and__, assumptions)):
                chunks.write(writes, form)
                kernel.return_()
    chunks.write(_compute(chunks, point, chunk, Form.ANY, None), Form.ANY)
    return KernelRun(kernel, groups, group)


def _compute(
    chunks: Chunks, point: ItemPoint, chunk: Value, form: Form, assumptions: list[Value] | None
) -> list[tuple[ItemPoint, Store]]:
    """Computes all that a chunk stores."""
    point.assumptions = assumptions
    space, rows = point.space, chunks.rows(point, chunk, form)
    elements = [row.elements() for row in rows]
    if form is Form.PACKED:
        chunks.packer.load([point for each in elements for point in each], space.live)
    writes: list[tuple[ItemPoint, Store]] = []
    for row, each in zip(rows, elements, strict=True):
        reduce_unrolled(row, each)
        writes += writes_of(row, each, space.fused.stores)
    for place, store in writes:
        place.value(store.value)
    return writes
