"""Runs the loop IR on an OpenCL device, with nothing but pyopencl."""

import functools
import re

import numpy as np
import pyopencl as cl

from treadle.devices.codegen.printers.opencl import ENTRY, build_options, print_opencl
from treadle.devices.codegen.recipe import CallScalar, Pointer
from treadle.devices.codegen.target import Target
from treadle.devices.opencl import driver
from treadle.devices.opencl.discovery.survey import list_devices
from treadle.devices.opencl.quirks.pyopencl_private import build_program

_LIMITS = {"compute_units": 2, "max_group_size": 256, "max_parameter_size": 1024}
CPU_TARGET = Target(is_cpu=True, vector_bytes=64, vector_registers=32, **_LIMITS)
GPU_TARGET = Target(is_cpu=False, local_memory=32 << 10, **_LIMITS)


@functools.cache
def queue_for(is_cpu):
    """A GPU has no room for the private arrays of a CPU's schedule."""
    devices = [each.device for each in list_devices()]
    fitting = [device for device in devices if driver.is_cpu(device) == is_cpu]
    return cl.CommandQueue(_context((fitting or devices)[0]))


@functools.cache
def _context(device):
    """It is kept, since on Intel's runtime a queue doesn't hold on to it."""
    return cl.Context([device])


@functools.cache
def build_kernel(queue, source, target):
    if queue.device.type == cl.device_type.CPU:  # There a GPU's hints only slow the build.
        source = re.sub(r"#pragma unroll \d+", "#pragma unroll 1", source)
    program = build_program(queue.context, queue.device, source, build_options(target))
    return cl.Kernel(program, ENTRY)


def argument_values(arguments, pointers, scalars):
    """`pointers` has a buffer and an offset for each operand."""
    values = []
    for argument in arguments:
        if isinstance(argument, Pointer):
            values += pointers[argument.operand]
        else:
            scalar = scalars[argument.index] if isinstance(argument, CallScalar) else argument
            values.append(scalar.view(f"u{scalar.itemsize}"))
    return values


def bind(kernel, operands, scalars=()):
    """A CPU's kernel over dense arrays, as a function of the first and the last tile."""
    queue, (source, arguments) = queue_for(True), print_opencl(kernel)

    def work(first, last):
        flags = cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(queue.context, flags, hostbuf=array) for array in operands]
        values = argument_values(arguments, [(each, np.int64(0)) for each in buffers], scalars)
        tiles = np.int64(first), np.int64(last - first)
        build_kernel(queue, source, kernel.target)(queue, (4,), (1,), *values, *tiles)
        for array, buffer in zip(operands, buffers, strict=True):
            cl.enqueue_copy(queue, array, buffer)

    return work
