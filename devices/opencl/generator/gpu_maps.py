"""A GPU kernel without sweeps: each work-item computes one chunk."""

from ....workloads.fused import Store
from ....workloads.geometry import ceil_divide
from .chunks import Chunks, Form
from .code import Scope, Term
from .folds import fold_unrolled
from .kernel import Kernel
from .points import Layouts, Point, writes_of
from .recipe import Launch, Target
from .space import Space
from .teams import Teams, band_width, group_size


def schedule(space: Space, target: Target) -> Launch:
    group, width = group_size(target), Teams(space, target).width
    rows, count = space.size(space.leading), ceil_divide(space.shape[space.along], width)
    kernel = Kernel(target, space.reach)
    layouts, body = Layouts(kernel, space), kernel.body
    chunks, point = Chunks(layouts, width), Point(layouts)
    if space.leading:
        across = band_width(space, count, group)
        groups = ceil_divide(rows, group // across) * ceil_divide(count, across)
        band, block = kernel.divide("get_group_id(0)", ceil_divide(count, across))
        down, near = kernel.divide("get_local_id(0)", across)
        height = kernel.size(group // across)
        row = body.define("Index", f"{band} * {height} + {down}", "row")
        chunk = body.define("Index", f"{block} * {kernel.size(across)} + {near}", "chunk")
        body.add(f"if ({down} >= {height} || {row} >= {kernel.size(rows)}) return;")
        point = point.in_row(row)
    else:
        groups, chunk = ceil_divide(count, group), body.define("Index", "get_global_id(0)", "chunk")
    body.add(f"if ({chunk} >= {chunks.count()}) return;")

    for form in chunks.quick_forms:
        with body.block(f"if ({chunks.has_form(chunk, form)})") as scope:
            hopes: list[str] = []
            writes = _compute(chunks, scope, point, chunk, form, hopes)
            with scope.block(f"if ({' & '.join(hopes) or 'true'})") as fulfilled:
                chunks.write(fulfilled, writes, form)
                fulfilled.add("return;")
    chunks.write(body, _compute(chunks, body, point, chunk, Form.ANY, None), Form.ANY)
    chunks.packer.declare()
    return kernel.launch(groups, group)


def _compute(
    chunks: Chunks, scope: Scope, point: Point, chunk: Term, form: Form, hopes: list[str] | None
) -> list[tuple[Point, Store]]:
    """Computes all that a chunk stores."""
    space, rows = point.layouts.space, chunks.rows(scope, point, chunk, form)
    elements = [row.elements() for row in rows]
    points = [point for each in elements for point in each]
    for each in *rows, *points:
        each.hopes = hopes
    if form is Form.PACKED:
        chunks.packer.load(scope, points, space.live)
    writes: list[tuple[Point, Store]] = []
    for row, each in zip(rows, elements, strict=True):
        fold_unrolled(row, each)
        writes += writes_of(row, each, space.fused.stores)
    for place, store in writes:
        place.value(store.value)
    return writes
