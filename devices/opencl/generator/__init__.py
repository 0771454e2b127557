"""Turns built-in workloads into OpenCL C. Nothing here calls a driver.

Data movement, casts, comparisons, integer arithmetic and `+ - * / sqrt` give NumPy's bits. On a CPU
device other functions are within 6 ulp of the true value. On a GPU, OpenCL's own bounds hold: 2 to
6 ulp, and 16 for `pow` and `erf`. `logaddexp` has that error in its larger operand's ulp.

A float sum adds runs of at most 16 values, and joins the runs pairwise or with compensation. So
its error is within 32 roundings of the sum of magnitudes, whatever its length.
"""

import numpy as np

from ....memory.info import DType, is_bfloat16
from ....workloads.dtypes import widened
from ....workloads.elementwise import CAST, SATURATE, WHERE
from ....workloads.fused import Access, Compute, Fold, Fused, Load, Store
from ....workloads.product import Product
from ....workloads.rewriting import rewrite
from ....workloads.scan import Scan
from . import cpu, gpu, product, scan
from .recipe import Recipe, Target
from .space import Operands
from .thin_products import as_sum, is_thin

#: Rows of the table whose float versions divide or take a root, and must round as NumPy does.
_DIVIDING = {"divide", "floor_divide", "reciprocal", "sqrt"}


def generate(workload: Fused | Product | Scan, target: Target) -> Recipe:
    """The launches that run a workload for which there is no `refusal`."""
    if isinstance(workload, Product) and target.is_cpu and is_thin(workload):
        workload = as_sum(workload)
    if isinstance(workload, Product):
        return product.generate(workload, target)
    if isinstance(workload, Scan):
        return scan.generate(workload, target)
    if not workload.shape:
        workload = _with_an_axis(workload)
    operands = Operands.in_order(len(workload.inputs), len(workload.outputs))
    return (cpu if target.is_cpu else gpu).generate(workload, operands, target)


def warm_up(target: Target) -> None:
    """Reads and parses what every source needs, so that a first job doesn't wait for that."""
    dtype, access = np.dtype(np.float32), Access(0, 0, (1,))
    copy = Fused((1024,), 0, (Load(dtype, access),), (Store(0, access),), (dtype,), (dtype,))
    generate(copy, target)


def refusal(workload: Fused | Product | Scan, target: Target) -> str | None:
    """Why a device can't give NumPy's answer for a workload, if it can't."""
    fused = workload.epilogue if isinstance(workload, Product) else workload
    values = () if isinstance(fused, Scan) else fused.values
    dtypes: set[DType] = {value.dtype for value in values}
    #: Those that arithmetic is done in.
    computed: set[DType] = set()
    if not isinstance(workload, Fused):
        dtypes.add(workload.dtype)
        computed.add(workload.dtype)
    for value in values:
        if isinstance(value, Fold):
            computed.add(value.dtype)
        elif isinstance(value, Compute) and value.operation is not WHERE:
            given, name = values[value.operands[-1]].dtype, value.operation.name
            working = widened(given)
            computed |= {given, value.dtype}
            if (
                value.operation not in (CAST, SATURATE)
                and working.kind not in value.operation.code
            ):
                return f"{name} has no OpenCL version for {given}"
            if name in _DIVIDING and working == np.float32 and not target.rounds_correctly:
                return f"its float32 {name} is not correctly rounded"
    if np.dtype(np.complex128) in dtypes:
        return "it can't rearrange complex128: pass the array in C order"
    if np.dtype(np.float64) in dtypes and not target.has_float64:
        return "it has no float64"
    if not target.has_subnormals and any(each == "f4" or is_bfloat16(each) for each in computed):
        return "it flushes float32 subnormals to zero"
    if isinstance(workload, Product) and not product.fits(target):
        return "its work-groups are too small for a matrix product"
    return None


def build_options(target: Target) -> list[str]:
    """What every generated source must be built with."""
    return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * target.rounds_correctly]


def _with_an_axis(fused: Fused) -> Fused:
    """A kernel of shape `()` as one of shape `(1,)`: a schedule needs an axis to run along."""
    values, stores = rewrite(fused.values, fused.stores, lambda a: Access(a.buffer, a.offset, (0,)))
    return Fused((1,), 0, values, stores, fused.inputs, fused.outputs)
