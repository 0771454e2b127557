"""The canonical form of a step, so that equivalent steps share one compiled kernel."""

from collections.abc import Sequence

from ....memory.info import DType, Shape, Strides
from ...ir.steps.fused_step import AffineAccess, Fused
from ...ir.steps.geometry import coalesce, pick, touched
from ...ir.steps.product_step import Product
from ...ir.steps.program import Step
from ..remapping import NOWHERE, accesses_of, dtypes_of, rewrite
from .lowering import PRODUCT


def canonical(step: Step) -> Step:
    """The step with its dimensions sorted and coalesced, and its buffers numbered from 0."""
    if isinstance(step.workload, Fused) and not step.workload.shift:
        return _canonical_kernel(step.workload)
    if isinstance(step.workload, Product):
        return _canonical_product(step.workload)
    return step


def _canonical_kernel(kernel: Fused) -> Step:
    shape, layouts = kernel.shape, [access.strides for access in accesses_of(kernel)]
    # Dimensions are sorted by the access that touches the most elements; stores win ties.
    guides = sorted(layouts, key=lambda strides: -touched(shape, strides))

    def arrange(dimensions: range) -> tuple[list[int], list[int]]:
        order = sorted(dimensions, key=lambda each: [-abs(strides[each]) for strides in guides])
        return coalesce(shape, order, layouts)

    row_lengths, rows = arrange(range(len(kernel.rows)))
    reduced_lengths, reduced = arrange(range(len(kernel.rows), len(shape)))
    inputs, _ = dtypes_of(kernel.values, kernel.stores)
    shape = (*row_lengths, *reduced_lengths)
    kernel, outputs = _numbered(kernel, shape, len(reduced), rows + reduced, inputs)
    return Step(kernel, tuple(inputs), outputs)


def _canonical_product(product: Product) -> Step:
    *batch, rows, columns = range(len(product.shape))
    left, right, epilogue = product.left, product.right, product.epilogue
    # Strides over the product's dimensions. If the right operand is shared, batch and rows merge.
    layouts: list[Strides] = [left.strides, (*right.strides[:-2], 0, 0)]
    layouts += [access.strides for access in accesses_of(epilogue)]
    lengths, kept = coalesce(product.shape, [*batch, rows], layouts)
    if not kept or (right.strides[kept[-1]] and kept[-1] != rows):
        lengths, kept = [*lengths, 1], [*kept, rows]

    read, _ = dtypes_of(epilogue.values, epilogue.stores)
    del read[PRODUCT]
    inputs = {left.buffer: product.dtype, right.buffer: product.dtype, **read}
    shape, order = (*lengths, product.shape[-1]), [*kept, columns]
    epilogue, outputs = _numbered(epilogue, shape, 0, order, {**inputs, PRODUCT: product.dtype})
    left = AffineAccess(0, left.offset, pick(left.strides, order))
    right_strides = pick(right.strides, [*kept[:-1], rows, columns])
    right = AffineAccess(list(inputs).index(right.buffer), right.offset, right_strides)
    product = Product(product.dtype, shape, product.depth, left, right, epilogue, product.is_paired)
    return Step(product, tuple(inputs), outputs)


def _numbered(
    kernel: Fused, shape: Shape, reduced: int, order: Sequence[int], inputs: dict[int, DType]
) -> tuple[Fused, tuple[int, ...]]:
    """The kernel with renumbered buffers and the dimensions in `order`, and its outputs."""
    _, outputs = dtypes_of(kernel.values, kernel.stores)
    numbers = {NOWHERE: NOWHERE}
    for buffers in inputs, outputs:
        numbers.update({buffer: number for number, buffer in enumerate(buffers)})

    def move(access: AffineAccess) -> AffineAccess:
        return AffineAccess(numbers[access.buffer], access.offset, pick(access.strides, order))

    values, stores = rewrite(kernel.values, kernel.stores, move)
    dtypes = tuple(inputs.values()), tuple(outputs.values())
    return Fused(shape, reduced, values, stores, *dtypes), tuple(outputs)
