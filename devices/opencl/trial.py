"""Tries a device's first kernel. It runs as a script, in a process that is free to crash.

Its arguments are the positions of the platform and the device. Its last line of output says
whether kernels and the host see each other's writes to host memory with no call in between.
"""

import sys
import uuid
from typing import Any

import numpy as np

from .caches import create_kernel
from .discovery import list_devices
from .driver import build_program, cl

# A new name each time, or a cached build would hide that the driver can't make one.
_NAME = f"advance_{uuid.uuid4().hex}"
_SOURCE = f"kernel void {_NAME}(global int *x) {{ x[get_global_id(0)] += 1; }}"


def main(*position: int) -> None:
    device = next(each.device for each in list_devices() if each.position == position)
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    kernel = create_kernel(build_program(context, device, _SOURCE, []), _NAME)

    def step(buffer: Any) -> None:
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (64,), (1,)).wait()

    values = np.arange(64, dtype=np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    step(buffer)
    cl.enqueue_copy(queue, values, buffer)
    if not np.array_equal(values, np.arange(64) + 1):
        sys.exit("its first kernel gave a wrong result")

    shared = np.zeros(65, np.int32)[1:]  # aligned to its elements and no further
    buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=shared)
    step(buffer)
    shared += 10
    step(buffer)
    print("coherent" if (shared == 12).all() else "separate")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
