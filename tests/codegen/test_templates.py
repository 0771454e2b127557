"""A template that serves other sizes gives what generating for those would."""

import numpy as np
import pytest

import treadle as td
from support.opencl_kernels import GPU_TARGET
from treadle.devices.codegen.generate import generate
from treadle.devices.codegen.host import host_target
from treadle.devices.codegen.printers.llvm import print_llvm
from treadle.devices.codegen.printers.opencl import print_opencl
from treadle.devices.codegen.symbolic import Tape
from treadle.devices.codegen.templates import printed
from treadle.workloads.passes.fusion import fuse


def added_at(x):
    total = np.zeros_like(x[0])
    np.add.at(total, x[:, 0].astype(np.int32), x[:, 1])
    return total


def every_sixth(x):
    y = x + 1
    y[:, ::6] = 0
    return y


BODIES = {
    "a stencil": lambda x: x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1],
    "steps": lambda x: x[::2, ::-3] * 2,
    "a store with gaps": every_sixth,
    "a transposition": lambda x: x.T + 1,
    "along rows": lambda x: x - x.max(1, keepdims=True),
    "across rows": lambda x: x.sum(0),
    "a product": lambda x: x @ x.T + 1,
    "a scan": lambda x: x.cumsum(1),
    "a scatter": added_at,
}


def spell(launch):
    if launch.kernel.target.is_cpu:
        return print_llvm(launch.kernel), launch.kernel.arguments
    return print_opencl(launch.kernel, launch.group_size)


def workloads_of(body, shape):
    dataflow = td.pipeline(body).record((np.empty(shape, "f4"),), {}).dataflow
    layouts = (None,) * (len(dataflow.inputs) + len(dataflow.roots))
    return [step.workload for step in fuse(dataflow, layouts).steps]


def check(workload, target):
    fresh, found = generate(workload, target), printed(workload, target, spell)
    assert found.scratch_bytes == fresh.scratch_bytes
    for own, other in zip(found.launches, fresh.launches, strict=True):
        source, arguments = spell(other)
        assert own[2:] == (other.tiles, other.group_size, other.seconds)
        assert (own.source, repr(own.arguments)) == (source, repr(tuple(arguments)))


@pytest.mark.parametrize("target", [host_target(4), GPU_TARGET], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", BODIES)
def test_text_and_arguments_are_those_of_a_fresh_kernel(name, target):
    rng = np.random.default_rng(0)
    for shape in np.exp(rng.uniform(1, 8, (6, 2))).astype(int) + 1:
        for nearby in shape, shape + 1, np.add(shape, [0, 16]):
            for workload in workloads_of(BODIES[name], nearby):
                check(workload, target)


def test_photos_of_many_sizes_are_generated_for_a_few_times():
    spelled = []

    def count(launch):
        spelled.append(launch)
        return spell(launch)

    for height, width in np.random.default_rng(0).integers(200, 900, (40, 2)):
        for workload in workloads_of(lambda x: (x / 255).mean((0, 1)), (height, width, 3)):
            printed(workload, host_target(2), count)
    assert 0 < len(spelled) <= 8


def test_a_comparison_guards_on_its_outcome_and_any_other_use_on_the_value():
    tape = Tape([10, 20, 30])
    free, compared, hashed = tape.inputs
    total = free * 2 + compared
    assert compared > 15 and {30: True}[hashed]
    tape.close()
    assert tape.replay([1, 16, 30])[total.place] == 18
    assert tape.replay([10, 15, 30]) is None
    assert tape.replay([10, 20, 31]) is None
