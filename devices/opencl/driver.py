"""pyopencl, and its habits that the rest of the package shouldn't have to know."""

import contextlib
import os
import time
from collections.abc import Generator
from typing import Any

import pyopencl

from ...errors import DeviceError, OutOfMemoryError
from .generator.recipe import Target

#: Its stubs leave much unknown, so its objects are `Any` here.
cl: Any = pyopencl

_LONGEST_NAP = 0.002
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_COMPLETE = cl.command_execution_status.COMPLETE


@contextlib.contextmanager
def driver_errors(doing: str) -> Generator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemoryError(f"{doing}: the device is out of memory ({error})") from error
    except cl.Error as error:
        raise DeviceError(f"{doing}: {error}") from error


def is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def target_of(device: Any) -> Target:
    single = device.single_fp_config
    return Target(
        is_cpu=is_cpu(device),
        compute_units=device.max_compute_units,
        max_group_size=device.max_work_group_size,
        local_memory=device.local_mem_size,
        has_float64="cl_khr_fp64" in device.extensions,
        rounds_correctly=bool(single & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        has_subnormals=bool(single & cl.device_fp_config.DENORM),
    )


def build_program(context: Any, device: Any, source: str, options: list[str]) -> Any:
    """Builds beneath `Program.build`, which turns a compiler's chatter into Python warnings."""
    program = cl._cl._Program(context, source)
    try:
        program._build(options=" ".join(options).encode(), devices=[device])
    except cl.Error as error:
        log = program.get_build_info(device, cl.program_build_info.LOG).strip()
        raise DeviceError(f"the kernel doesn't build on {device.name}:\n{log or error}") from None
    return program


def doze_until(event: Any) -> None:
    """Waits without `Event.wait`, in which a GPU's driver spins a core for as long as it takes."""
    start = time.perf_counter()
    while event.get_info(_STATUS) > _COMPLETE:
        time.sleep(min((time.perf_counter() - start) / 16, _LONGEST_NAP))
    event.wait()  # raises, if it failed


def spin_until(event: Any, seconds: float) -> bool:
    """Whether it ends within so long. Meanwhile a CPU driver's threads may have this core."""
    deadline = time.perf_counter() + seconds
    while event.get_info(_STATUS) > _COMPLETE:
        if time.perf_counter() >= deadline:
            return False
        os.sched_yield()
    return True
