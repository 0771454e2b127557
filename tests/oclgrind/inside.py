"""Generated kernels under Oclgrind, which reports races and accesses beyond a buffer.

`make kernels` runs this. Oclgrind only prints what it finds, so anything printed fails the test.
"""

import contextlib
from unittest import mock

import attrs
import numpy as np
import pytest

from support.dataflows import cast, check_case, elementwise
from support.kernels import (
    F2,
    F4,
    I8,
    U1,
    below_maximum,
    holding_rows,
    photo,
    reduction,
    stencil,
    transpose,
    whole_numbers,
)
from support.recipes import Runner, case_of, workloads_of
from treadle.devices.codegen.schedules.cpu.simd import costs
from treadle.devices.opencl.launches import grid_launches
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import apply


class Simulator(Runner):
    """It has small groups and many cores, so that small arrays are shared out as large ones are."""

    def __init__(self, is_cpu, capfd):
        super().__init__(is_cpu, guard=0)
        assert "Oclgrind" in self.queue.device.name
        self.target = attrs.evolve(self.target, compute_units=4, max_group_size=64)
        self._capfd = capfd

    def __call__(self, *step):
        with mock.patch.object(costs, "_BANDWIDTHS", [(np.inf, 2e8)]):
            super().__call__(*step)
        findings = self._capfd.readouterr().err
        assert not findings, findings[:2000]

    def check(self, build, *arrays, scalars=()):
        check_case(case_of(build, *arrays, scalars=scalars), run=self)


@pytest.fixture(params=[True, False], ids=["cpu", "gpu"])
def simulator(request, capfd):
    return Simulator(request.param, capfd)


def doubled(x):
    return [elementwise(np.add, x, x)]


def transposed(x):
    return doubled(transpose(x, 1, 0))


@pytest.mark.parametrize("skew", [0, 1])
def test_elementwise_work(simulator, skew):
    simulator.skew = skew
    for length in 5, 256, 1027:
        simulator.check(doubled, whole_numbers(length))
    for shape in [(9, 64), (5, 301), (70, 7), (130, 5)]:
        row = whole_numbers(shape[1], F2)
        simulator.check(lambda x, y: [elementwise(np.add, x, y)], whole_numbers(shape, F2), row)


def test_stencil(simulator):
    for shape in [(5, 66), (7, 290)]:
        simulator.check(stencil, whole_numbers(shape))


def test_tiles_with_edges(simulator):
    for shape in [(64, 64), (67, 35), (9, 70), (270, 17), (17, 131)]:
        simulator.check(transposed, whole_numbers(shape))


def test_channels(simulator):
    for size in [(8, 8), (23, 53)]:
        simulator.check(photo, whole_numbers((*size, 3), U1), scalars=[F4.type(0.5)])
    simulator.check(lambda x: [cast(transpose(x, 1, 0), U1)], whole_numbers((3, 150)))


def test_gather(simulator):
    def build(table, indices):
        return doubled(apply(p.Take(0), table, indices))

    simulator.check(build, whole_numbers((8, 45)), whole_numbers(20, I8))


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_whole_and_in_parts(simulator, axis):
    for shape in [(20, 32), (37, 11), (2, 8300), (700, 6), (6, 1101)]:
        simulator.check(lambda x: [reduction(np.add, x, axis)], whole_numbers(shape))


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (doubled, [(1027,)]),
        (below_maximum, [(150, 5), (37, 21), (5, 64), (3, 701)]),
        (lambda x: below_maximum(x, 0), [(10, 150)]),
    ],
    ids=["elements", "rows", "columns"],
)
@pytest.mark.parametrize("holds", [False, True], ids=["swept", "held"])
def test_in_place(simulator, build, shapes, holds):
    for x in map(whole_numbers, shapes):
        (workload,) = workloads_of(build, x)
        (wanted,) = case_of(build, x).dataflow.evaluate([x], [])
        assert workload.may_share(0, 0)
        with holding_rows() if holds else contextlib.nullcontext():
            simulator(workload, [x], [x], ())
        np.testing.assert_array_equal(x, wanted)


def test_running_sums(simulator):
    for shape in [(7, 5, 1), (1, 4200, 1), (2, 300, 3)]:
        simulator.check(lambda x: [apply(p.CumSum(1), x)], whole_numbers(shape))


@pytest.mark.parametrize("group", [64, 256])
def test_matrix_products(simulator, group):
    simulator.target = attrs.evolve(simulator.target, max_group_size=group)
    for rows, depth, columns in [(5, 7, 9), (35, 17, 33), (1, 70, 9), (2, 35, 330)]:
        a, b = whole_numbers((1, rows, depth)), whole_numbers((1, depth, columns))
        simulator.check(lambda a, b: [apply(p.MatMul(), a, b)], a, b)
    a, b = whole_numbers((1, 5, 11)), whole_numbers((1, 21, 11))
    simulator.check(lambda a, b: [apply(p.MatMul(), a, transpose(b, 0, 2, 1))], a, b)


def planted(right, wrong):
    """Within this, sources have `wrong` in place of `right`."""

    def spoil(launch, target):
        (grid,) = grid_launches(launch, target)
        assert right in grid.source
        return [attrs.evolve(grid, source=grid.source.replace(right, wrong))]

    return mock.patch("treadle.devices.opencl.launches.grid_launches", spoil)


def test_a_planted_race_is_found(capfd):
    with planted("barrier(CLK_LOCAL_MEM_FENCE);", ""), pytest.raises(AssertionError, match="race"):
        Simulator(False, capfd).check(transposed, whole_numbers((20, 20)))


def test_a_planted_overrun_is_found(simulator):
    shifted = planted("_start)", "_start + 4)")
    with shifted, pytest.raises(AssertionError, match=r"Invalid (read|write)"):
        simulator.check(doubled, whole_numbers(5))
