"""How the pool runs a workload: with NumPy, in windows that its threads take one at a time."""

from ...errors import UnsupportedError
from ...workloads.ir.extern import Custom
from ...workloads.ir.fused_step import Fused
from ...workloads.ir.product_step import Product
from ...workloads.ir.program import Launchable
from ...workloads.ir.scan_step import Scan
from .customs import CustomRoutine
from .kernels import prepare_kernel
from .products import ProductRoutine
from .routine import Routine
from .scans import ScanRoutine


def prepare(workload: Launchable, threads: int) -> Routine:
    """The windows depend on `threads`, but the results don't on which thread runs which."""
    if isinstance(workload, Fused):
        return prepare_kernel(workload, threads)
    if isinstance(workload, Product):
        return ProductRoutine(workload, threads)
    if isinstance(workload, Scan):
        return ScanRoutine(workload, threads)
    if isinstance(workload, Custom):
        return CustomRoutine(workload, threads)
    raise UnsupportedError(f"the CPU pool can't run {workload.name}")
