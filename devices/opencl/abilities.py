"""What a device can compute, and so what it refuses."""

from typing import Any

from ..codegen.target import Target
from .driver import cl, is_cpu
from .quirks.division import advertises_exact_division


def target_of(device: Any, divides_exactly: bool = False) -> Target:
    """`divides_exactly` is the probe's finding, which counts whatever the driver advertises."""
    vector_bytes = min(max(4 * device.native_vector_width_float, 16), 64)
    return Target(
        is_cpu=is_cpu(device),
        compute_units=device.max_compute_units,
        vector_bytes=vector_bytes,
        vector_registers=32 if vector_bytes == 64 else 16,
        has_fma=not is_cpu(device) or bool(device.single_fp_config & cl.device_fp_config.FMA),
        max_group_size=device.max_work_group_size,
        local_memory=device.local_mem_size,
        has_float64="cl_khr_fp64" in device.extensions,
        rounds_correctly=divides_exactly or advertises_exact_division(device),
        has_subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        max_parameter_size=device.max_parameter_size,
    )


def refused_work(target: Target) -> tuple[str, ...]:
    """The kinds of built-in work for which the device can't give NumPy's answer."""
    abilities = {
        "float32 and bfloat16 arithmetic (it flushes subnormals to zero)": target.has_subnormals,
        "float32 division and square roots (not correctly rounded)": target.rounds_correctly,
        "float64": target.has_float64,
    }
    return tuple(work for work, is_able in abilities.items() if not is_able)
