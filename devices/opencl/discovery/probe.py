"""Tries a device's first kernels. It runs as a script, in a process that is free to crash.

Its arguments are the positions of the platform and the device.
"""

import sys
import uuid
from typing import Any

import numpy as np

from ..abilities import target_of
from ..driver import cl
from ..quirks.pyopencl_private import build_program, create_kernel
from .probe_results import ProbeResult, answer
from .survey import list_devices

# A new name each time, or a cached build would hide that the driver can't make one.
_NAME = f"advance_{uuid.uuid4().hex}"
_ADVANCE = f"kernel void {_NAME}(global int *x) {{ x[get_global_id(0)] += 1; }}"
# Compilers have shortcuts of their own for vectors, reciprocals and constant divisors.
_DIVIDE = """
kernel void divide(global const T *x, global const T *y, global T *out) {
    size_t i = get_global_id(0), n = get_global_size(0);
    out[i] = x[i] / y[i];
    out[i + n] = 1.0f / x[i];
    out[i + 2 * n] = x[i] / 255.0f;
    out[i + 3 * n] = sqrt(x[i]);
}
"""


def probe(device: Any) -> ProbeResult:
    context = cl.Context([device])  # Intel's queues don't keep theirs alive
    queue = cl.CommandQueue(context)
    kernel = _build(queue, _ADVANCE, _NAME)

    values = np.arange(64, dtype=np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    kernel(queue, (64,), (1,), buffer)
    cl.enqueue_copy(queue, values, buffer)
    if not np.array_equal(values, np.arange(64) + 1):
        return ProbeResult("its first kernel gave a wrong result")

    shared = np.zeros(65, np.int32)[1:]  # aligned to its elements and no further
    buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=shared)
    kernel(queue, (64,), (1,), buffer).wait()
    shared += 10
    kernel(queue, (64,), (1,), buffer).wait()

    target = target_of(device)
    # A processor divides exactly or roughly. A GPU may be so nearly exact as to pass a sample.
    is_in_doubt = target.is_cpu and target.has_subnormals and not target.rounds_correctly
    is_exact = is_in_doubt and all(divides_exactly(queue, lanes) for lanes in (1, 16))
    return ProbeResult(None, bool((shared == 12).all()), is_exact)


def divides_exactly(queue: Any, lanes: int) -> bool:
    """Whether division and square roots give NumPy's bits, on floats of every magnitude."""
    kernel = _build(queue, f"typedef float{lanes if lanes > 1 else ''} T;{_DIVIDE}", "divide")
    x, y = np.random.default_rng(0).integers(1 << 32, size=(2, 1 << 18), dtype="u4").view("f4")
    with np.errstate(all="ignore"):
        expected = np.stack([x / y, 1 / x, x / 255, np.sqrt(x)])
    found = np.zeros_like(expected)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, 0, a) for a in (x, y, found)]
    kernel(queue, (x.size // lanes,), None, *buffers)
    cl.enqueue_copy(queue, found, buffers[-1])
    return np.array_equal(found, expected, equal_nan=True)


def _build(queue: Any, source: str, name: str) -> Any:
    return create_kernel(build_program(queue.context, queue.device, source, []), name)


if __name__ == "__main__":
    position = tuple(map(int, sys.argv[1:]))
    answer(probe(next(each.device for each in list_devices() if each.position == position)))
