"""The loop IR means the same on each kind of vector unit."""

import attrs
import numpy as np
import pytest

from support.codegen import bind
from treadle.devices.codegen import ir
from treadle.devices.codegen.host import host_target
from treadle.devices.codegen.recipe import Kernel


def new_kernel(masked_bytes=None):
    return Kernel(attrs.evolve(host_target(1), masked_bytes=masked_bytes), 0)


@pytest.mark.parametrize("masked_bytes", [1, 4, None])
@pytest.mark.parametrize("lanes", [1, 8, 64])
def test_a_count_keeps_a_vector_within_its_array(masked_bytes, lanes):
    k = new_kernel(masked_bytes)
    source, target, length = k.pointer(0, ir.U8), k.pointer(1, ir.F32), k.size(77)
    with k.loop(0, length + 2 * lanes, lanes) as at:
        x = k.load(source + at, lanes, length - at).convert(ir.F32)
        k.store(target + at, ir.select(x > 9, ir.sqrt(x), -x), length - at)
    x, y = np.arange(77, dtype=np.uint8), np.full(300, 7, np.float32)
    bind(k, [x, y])(0, 1)
    np.testing.assert_array_equal(y[:77], np.where(x > 9, np.sqrt(x, dtype="f4"), -1.0 * x))
    assert (y[77:] == 7).all()


def test_loops_branches_and_variables():
    k = new_kernel()
    steps = k.pointer(0, ir.I64)
    with k.loop(*k.tile_range()) as tile:
        number, count = k.variable(tile + 1), k.variable(k.as_index(0))
        with k.forever():
            k.break_if((n := number.get()) == 1)
            with k.when(n % 2 == 0):
                number.set(n >> 1)
            with k.otherwise():
                number.set(3 * n + 1)
            count.set(count.get() + 1)
        k.store(steps + tile, count.get())
    result = np.zeros(7, np.int64)
    bind(k, [result])(2, 7)
    assert result.tolist() == [0, 0, 7, 2, 5, 8, 16]


def test_lanes_are_gathered_shuffled_and_scattered():
    k = new_kernel(4)
    table, offsets = k.pointer(0, ir.F64), k.lane_numbers(ir.Type(ir.I32, 4))
    x = ir.library("cos", k.gather(table, offsets * 3, 3))
    k.scatter(k.pointer(1, ir.F64), offsets * 2, ir.shuffle([3, 2, 5, 0], x, x * 2))
    result = np.zeros(7)
    bind(k, [np.arange(7.0), result])(0, 1)
    np.testing.assert_allclose(result, [1, 0, np.cos(6), 0, 2 * np.cos(3), 0, 1], rtol=1e-15)


def test_a_value_cannot_outlive_its_block():
    k = new_kernel()
    with k.loop(0, 4) as at:
        twice = at * 2
    with pytest.raises(TypeError, match="after the end of its block"):
        k.store(k.pointer(0, ir.I64), twice)
