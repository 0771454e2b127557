"""The loop IR means the same through both printers, and on each kind of vector unit."""

import attrs
import numpy as np
import pytest

from support import codegen, opencl_kernels
from treadle.devices.codegen import ir
from treadle.devices.codegen.host import host_target
from treadle.devices.codegen.recipe import KernelFunction


@pytest.fixture(params=["llvm", "opencl"])
def bind(request):
    return (codegen if request.param == "llvm" else opencl_kernels).bind


def new_kernel(masked_bytes=None):
    return KernelFunction(attrs.evolve(host_target(1), masked_bytes=masked_bytes), 0)


@pytest.mark.parametrize(
    ("bind", "masked_bytes", "lanes"),
    [("llvm", masked, lanes) for masked in (1, 4, None) for lanes in (1, 8, 64)]
    + [("opencl", None, lanes) for lanes in (1, 16)],
    indirect=["bind"],
)
def test_a_count_keeps_a_vector_within_its_array(bind, masked_bytes, lanes):
    k = new_kernel(masked_bytes)
    source, target, length = k.pointer(0, ir.U8), k.pointer(1, ir.F32), k.size(77)
    with k.loop(0, length + 2 * lanes, lanes) as at:
        x = k.load(source + at, lanes, length - at).convert(ir.F32)
        k.store(target + at, ir.select(x > 9, ir.sqrt(x), -x), length - at)
    x, y = np.arange(77, dtype=np.uint8), np.full(300, 7, np.float32)
    bind(k, [x, y])(0, 1)
    np.testing.assert_array_equal(y[:77], np.where(x > 9, np.sqrt(x, dtype="f4"), -1.0 * x))
    assert (y[77:] == 7).all()


def test_loops_branches_and_variables(bind):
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


def test_lanes_are_gathered_shuffled_and_scattered(bind):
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


@pytest.mark.parametrize("lanes", [1, 16])
def test_integers_wrap_and_conditions_suit_any_width(bind, lanes):
    k, rng = new_kernel(), np.random.default_rng(0)
    dtypes = [ir.I8, ir.U16, ir.I32, ir.I64]
    arrays = [np.frombuffer(rng.bytes(16 * each.itemsize), each).copy() for each in dtypes]
    expected, is_odd = [], arrays[0] & 1 == 1
    with k.loop(0, 16, lanes) as at:
        odd = k.load(k.pointer(0, ir.I8) + at, lanes) & 1 == 1
        for number, a in enumerate(arrays):
            place = k.pointer(number, a.dtype) + at
            x = k.load(place, lanes)
            grows = (x * x > x) ^ ~odd
            k.store(place, ir.select(grows, x << 3, -x) + (odd < grows).convert(a.dtype))
            grown = (a * a > a) ^ ~is_odd
            expected.append(np.where(grown, a << 3, -a) + (is_odd < grown))
    bind(k, arrays)(0, 1)
    for array, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(array, wanted, strict=True)


@pytest.mark.parametrize("lanes", [1, 16])
def test_floats_are_rounded_at_every_step(bind, lanes):
    k, x = new_kernel(), np.random.default_rng(0).standard_normal(16, np.float32)
    with k.loop(0, 16, lanes) as at:
        a = k.load(k.pointer(0, ir.F32) + at, lanes)
        bits = ir.narrow_half(a)
        k.store(k.pointer(1, ir.U16) + at, bits)
        with k.when(ir.any_lane(a == a)):
            k.store(k.pointer(0, ir.F32) + at, (a * a - 1) / ir.widen_half(bits))
        with k.when(ir.any_lane(a == float("inf"))):
            k.store(k.pointer(0, ir.F32) + at, a)
    result, halves = x.copy(), np.zeros(16, np.float16)
    bind(k, [result, halves])(0, 1)
    np.testing.assert_array_equal(halves, x.astype(np.float16))
    np.testing.assert_array_equal(result, (x * x - 1) / halves)


def test_arguments_beyond_a_devices_limit_go_into_the_source():
    k = KernelFunction(opencl_kernels.CPU_TARGET, 0)
    k.store(k.pointer(0, ir.I64), sum(k.size(number) for number in range(-20, 280)))
    assert len(opencl_kernels.print_opencl(k).arguments) == 1024 // 8 - 3
    total = np.zeros(1, np.int64)
    opencl_kernels.bind(k, [total])(0, 1)
    assert total[0] == sum(range(-20, 280))
