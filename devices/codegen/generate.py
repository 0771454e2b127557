"""From a built-in workload to the kernels that run it on a target. Nothing here compiles.

Data movement, casts, comparisons, integer arithmetic and `+ - * / sqrt` give NumPy's bits. A float
sum adds short runs of values, and joins the runs pairwise or with compensation, so its error does
not grow with its length.
"""

import numpy as np

from ...memory.info import DType, is_bfloat16
from ...workloads.ir.scatter import Scatter
from ...workloads.ir.steps.fused_step import AffineAccess, Compute, Fused, Reduction
from ...workloads.ir.steps.product_step import Product
from ...workloads.ir.steps.scan_step import Scan
from ...workloads.passes.remapping import rewrite
from ...workloads.reference.dtypes import widened
from ...workloads.reference.elementwise import CAST, SATURATE, WHERE
from .recipe import Recipe
from .schedules.space import Operands
from .target import Target

#: Rows of the table whose float versions divide or take a root, and must round as NumPy does.
_DIVIDING = {"divide", "floor_divide", "reciprocal", "sqrt"}


def generate(workload: Fused | Product | Scan | Scatter, target: Target) -> Recipe:
    """The launches that run a workload for which there is no `refusal`."""
    # A program imports only the schedules of the devices that it has.
    if target.is_cpu:
        from .schedules.cpu import fused, scan
        from .schedules.cpu.products import product
    else:
        from .schedules.gpu import fused, product, scan
    if isinstance(workload, Product):
        return product.schedule(workload, target)
    if isinstance(workload, Scan):
        return scan.schedule(workload, target)
    if isinstance(workload, Scatter):
        from .schedules import scatter_schedule

        return scatter_schedule.schedule(workload, target, fused.launch)
    operands = Operands.in_order(len(workload.inputs), len(workload.outputs))
    return fused.schedule(workload if workload.shape else _with_an_axis(workload), operands, target)


def refusal(workload: Fused | Product | Scan | Scatter, target: Target) -> str | None:
    """Why a device can't give NumPy's answer for a workload, if it can't."""
    fused = workload.epilogue if isinstance(workload, Product) else workload
    values = () if isinstance(fused, Scan | Scatter) else fused.values
    dtypes: set[DType] = {value.dtype for value in values}
    #: Those that arithmetic is done in.
    computed: set[DType] = set()
    if not isinstance(workload, Fused):
        dtypes.add(workload.dtype)
        computed.add(workload.dtype)
    for value in values:
        if isinstance(value, Reduction):
            computed.add(value.dtype)
        elif isinstance(value, Compute) and value.operation is not WHERE:
            given, name = values[value.operands[-1]].dtype, value.operation.name
            working = widened(given)
            computed |= {given, value.dtype}
            if value.operation not in (CAST, SATURATE) and working.kind not in value.operation.code:
                return f"{name} has no kernel for {given}"
            if name in _DIVIDING and working == np.float32 and not target.rounds_correctly:
                return f"its float32 {name} is not correctly rounded"
    if np.dtype(np.float64) in dtypes and not target.has_float64:
        return "it has no float64"
    if not target.has_subnormals and any(each == "f4" or is_bfloat16(each) for each in computed):
        return "it flushes float32 subnormals to zero"
    if isinstance(workload, Product) and not target.is_cpu:
        from .schedules.gpu.product import fitting_tiles

        if workload.is_paired:
            return "only the pool multiplies pairs of bfloat16s"
        if not fitting_tiles(workload.dtype, target):
            return "its work-groups are too small for a matrix product"
    return None


def _with_an_axis(fused: Fused) -> Fused:
    """A kernel of shape `()` as one of shape `(1,)`: a schedule needs an axis to run along."""
    values, stores = rewrite(
        fused.values, fused.stores, lambda a: AffineAccess(a.buffer, a.offset, (0,))
    )
    return Fused((1,), 0, values, stores, fused.inputs, fused.outputs)
