"""Runs generated kernels with nothing but pyopencl, between guard bytes."""

import functools

import numpy as np
import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from support.dataflows import Case, run_case
from support.opencl_kernels import CPU_TARGET, GPU_TARGET, argument_values, build_kernel, queue_for
from treadle.devices.codegen.generate import refusal
from treadle.devices.opencl.launches import generate_grids
from treadle.memory.info import TensorInfo
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import Dataflow, apply
from treadle.workloads.passes.fusion import fuse

GUARD, FILLER = 256, 0xA5


class Runner:
    """Runs steps on one schedule. Operands start `skew` elements past an aligned address.

    A simulator, which notices reads beyond a buffer too, wants no `guard` bytes.
    """

    def __init__(self, is_cpu, skew=0, guard=GUARD):
        self.target = CPU_TARGET if is_cpu else GPU_TARGET
        self.skew, self.guard, self.queue, self._warm = skew, guard, queue_for(is_cpu), set()

    def __call__(self, workload, inputs, outputs, scalars):
        assert refusal(workload, self.target) is None
        phases, scratch_bytes = generate_grids(workload, self.target)
        arrays = [*inputs, *outputs, np.full(scratch_bytes + 1, FILLER, np.uint8)]
        skews = [self.skew] * (len(arrays) - 1) + [0]
        copies = {
            id(array): _Copy(self.queue, array, skew, self.guard)
            for array, skew in zip(arrays, skews, strict=True)
        }
        pointers = [copies[id(array)].pointer for array in arrays]
        for stage in phases:
            for launch in reversed(stage):
                kernel = self.bind(launch, pointers, scalars)
                cl.enqueue_nd_range_kernel(
                    self.queue, kernel, launch.global_size, launch.local_size
                )
        for array in outputs:
            copies.pop(id(array)).fetch_into(array)
        copies.pop(id(arrays[-1])).fetch_into(arrays[-1])
        for copy in copies.values():
            copy.fetch_into(None)

    def bind(self, launch, pointers, scalars):
        """The launch's kernel, with its arguments set."""
        kernel = build_kernel(self.queue, launch.source, self.target)
        values = argument_values(launch.arguments, pointers, scalars)
        if self.target.is_cpu and kernel not in self._warm:  # As a device finishes a build.
            self._warm.add(kernel)
            kernel.set_args(*[None if isinstance(v, cl.Buffer) else type(v)(0) for v in values])
            cl.enqueue_nd_range_kernel(self.queue, kernel, launch.local_size, launch.local_size)
        kernel.set_args(*values)
        return kernel

    def compute(self, build, *arrays, scalars=()):
        """The results of `build`, a function from input nodes to a list of nodes."""
        return run_case(case_of(build, *arrays, scalars=scalars), run=self)[1]


def launches_of(workload, target):
    return [each for phase in generate_grids(workload, target)[0] for each in phase]


def workloads_of(build, *arrays):
    dataflow = case_of(build, *arrays).dataflow
    layouts = (None,) * (len(arrays) + len(dataflow.roots))
    return [step.workload for step in fuse(dataflow, layouts).steps]


def case_of(build, *arrays, scalars=()):
    infos = tuple(TensorInfo(array.shape, array.dtype) for array in arrays)
    roots = build(*[apply(p.Input(index, info)) for index, info in enumerate(infos)])
    return Case(Dataflow(infos, tuple(roots)), list(arrays), list(scalars))


class _Copy:
    """An array in a buffer, in its own layout, with filler in its gaps and around it."""

    def __init__(self, queue, array, skew, guard):
        low, high = byte_bounds(array)
        before = guard + skew * array.itemsize
        start, size = before + array.ctypes.data - low, before + high - low + guard
        self.queue, self.bytes = queue, np.full(max(size, 1), FILLER, np.uint8)
        self.view = functools.partial(
            np.ndarray, array.shape, f"u{array.itemsize}", offset=start, strides=array.strides
        )
        self.view(self.bytes)[...] = array.view(f"u{array.itemsize}")
        buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self.bytes)
        self.pointer = (buffer, np.int64(start))

    def fetch_into(self, array):
        """Checks that nothing has changed but the elements, which go to `array`, if given."""
        after = np.empty_like(self.bytes)
        cl.enqueue_copy(self.queue, after, self.pointer[0])
        if array is not None:
            array.view(f"u{array.itemsize}")[...] = self.view(self.bytes)[...] = self.view(after)
        assert np.array_equal(after, self.bytes), "a kernel wrote outside its outputs"
