"""Drivers that differ from the one at hand, through stand-ins that behave as theirs do."""

import ctypes
import math
import threading
import time
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

import treadle as td
import treadle.cli
from support.configurations import OPENCL, SEPARATE
from treadle.devices.opencl import buffer_space, executables, program_cache
from treadle.devices.opencl.discovery import opening, probe, survey
from treadle.devices.opencl.discovery.probe_results import ProbeResult
from treadle.devices.opencl.driver import cl
from treadle.devices.opencl.quirks import division, host_memory, unknown_cpu

FLOATS = cl.device_fp_config
EXACT = FLOATS.CORRECTLY_ROUNDED_DIVIDE_SQRT
SOURCE = """kernel void twice(global const int *x, global int *y) {
    y[get_global_id(0)] = 2 * x[get_global_id(0)];
}"""


def twice(**sizes):
    return td.workload(infer=lambda x: x, opencl=td.Kernel(SOURCE, "twice", **sizes))


def pretend(monkeypatch, **changes):
    """Changes what the generator is told about the device."""
    target_of = opening.target_of
    monkeypatch.setattr(opening, "target_of", lambda *a: attrs.evolve(target_of(*a), **changes))


def cpu_driver(name, version, floats, extensions):
    platform = SimpleNamespace(name=name)
    limits = dict.fromkeys(["max_work_group_size", "local_mem_size", "max_parameter_size"], 1024)
    return SimpleNamespace(
        name="a CPU",
        version="OpenCL 3.0",
        type=cl.device_type.CPU,
        platform=platform,
        driver_version=version,
        single_fp_config=floats,
        extensions=extensions,
        max_compute_units=2,
        native_vector_width_float=8,
        **limits,
    )


def test_drivers_are_ranked_by_what_they_can_do(monkeypatch):
    drivers = [
        cpu_driver("rusticl", "22.3.6", 0, ""),
        cpu_driver("Intel", "2026.22", FLOATS.DENORM, "cl_khr_fp64"),
        cpu_driver("old PoCL", "3.0", FLOATS.DENORM | EXACT, "cl_khr_fp64"),
        cpu_driver("new PoCL", "7.1", FLOATS.DENORM | EXACT, "cl_khr_fp64"),
    ]
    found = [survey.FoundDevice(each, (index, 0)) for index, each in enumerate(drivers)]
    monkeypatch.setattr(survey, "_ask_the_drivers", lambda: found)
    assert survey.list_devices() == found[::-1]


@pytest.mark.parametrize(
    ("version", "is_renamed"),
    [
        ("OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic", True),
        ("OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-znver3", False),
        ("OpenCL 3.0 of another vendor for x86_64-generic", False),
    ],
)
def test_only_a_pocl_that_does_not_know_the_processor_is_told_its_name(version, is_renamed):
    other, name = ctypes.create_string_buffer(b"pthread"), ctypes.create_string_buffer(b"generic")
    record = (ctypes.c_void_p * 200)(7, ctypes.addressof(other), ctypes.addressof(name))
    stand_in = SimpleNamespace(version=version, int_ptr=ctypes.addressof(record))
    unknown_cpu.name_the_processor(stand_in)
    assert other.value == b"pthread"
    assert name.value in ((b"skx", b"haswell", b"x86-64") if is_renamed else (b"generic",))


@pytest.mark.wheel_pocl
def test_the_probe_tells_exact_division_from_rough(monkeypatch):
    queue = cl.CommandQueue(survey.context_of(survey.choose(None)[0].device, "opencl:0"))
    assert probe.divides_exactly(queue, 16)
    monkeypatch.setattr(probe, "_DIVIDE", probe._DIVIDE.replace("/ 255.0f", "* (1 / 255.0f)"))
    assert not probe.divides_exactly(queue, 16)


@pytest.mark.wheel_pocl
@pytest.mark.parametrize("is_exact", [True, False])
def test_division_that_is_not_advertised_is_used_if_it_is_exact(monkeypatch, is_exact):
    build = program_cache.build_program

    def strict_build(context, on, code, options):
        assert not any("correctly-rounded" in each for each in options)
        return build(context, on, code, options)

    monkeypatch.setattr(program_cache, "build_program", strict_build)
    monkeypatch.setattr(cl.Device, "single_fp_config", FLOATS.DENORM)
    monkeypatch.setattr(survey.FoundDevice, "probe", lambda *_: ProbeResult(None, True, is_exact))
    x, scale = np.arange(256, dtype=np.float32), td.pipeline(lambda x: x / 255)
    with td.BlockingScheduler([td.OpenCL()]) as s:
        assert not division.advertises_exact_division(survey.choose(None)[0].device)
        if is_exact:
            assert np.array_equal(s.run(scale, x), x / 255)
        else:
            with pytest.raises(td.UnsupportedError, match="not correctly rounded"):
                s.run(scale, x)


def test_devices_says_what_each_refuses(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # the listing is remembered
    monkeypatch.setattr(survey.FoundDevice, "probe", lambda *_: ProbeResult(None))
    pretend(monkeypatch, has_subnormals=False, has_float64=False, rounds_correctly=True)
    treadle.cli.main(["devices"])
    output = capsys.readouterr().out
    assert "refuses: float32 and bfloat16 arithmetic" in output and "refuses: float64" in output
    assert "division" not in output


def test_stress_leaves_out_work_that_a_device_refuses(monkeypatch, capsys):
    pretend(monkeypatch, has_subnormals=False)
    monkeypatch.setattr("treadle.cli.stress.random_program._DTYPES", ["f4"])
    assert treadle.cli.main(["stress", "--device=opencl", "--operations=12", "--seed=1"]) == 0
    assert "no wrong byte" in capsys.readouterr().out


@pytest.mark.parametrize("is_integrated", [True, False])
def test_a_discrete_card_that_sees_host_memory_does_not_share_it(monkeypatch, is_integrated):
    monkeypatch.setattr(host_memory, "is_cpu", lambda device: False)
    monkeypatch.setattr(cl.Device, "host_unified_memory", is_integrated)
    monkeypatch.setattr(survey.FoundDevice, "probe", lambda *_: ProbeResult(None, is_coherent=True))
    with td.BlockingScheduler([td.OpenCL()]) as s:
        assert (td.MemorySource.MALLOC in s.devices[0].import_flags) == is_integrated


@pytest.fixture
def driver_that_copies(monkeypatch):
    """A device that passes for sharing host memory, but works on copies until they are mapped.

    A discrete GPU's driver really does that. On a CPU, a stand-in does.
    """
    monkeypatch.setattr(host_memory, "has_host_memory", lambda device: True)
    monkeypatch.setattr(survey.FoundDevice, "probe", lambda *_: ProbeResult(None, is_coherent=True))
    if not OPENCL.shares_host:
        return
    wrap, map_buffer, copies = buffer_space.BufferSpace.wrap, cl.enqueue_map_buffer, {}

    def wrap_a_copy(self, memory):
        buffer = wrap(self, copy := memory.copy())
        copies[buffer.int_ptr] = memory, copy
        return buffer

    def copy_back(queue, buffer, flags, offset, shape, dtype, **options):
        mapped = map_buffer(queue, buffer, flags, offset, shape, dtype, **options)
        mapped[1].wait()
        memory, copy = (each[offset : offset + shape[0]] for each in copies[buffer.int_ptr])
        memory[:] = copy
        return mapped

    monkeypatch.setattr(host_memory, "is_cpu", lambda device: False)
    monkeypatch.setattr(buffer_space.BufferSpace, "wrap", wrap_a_copy)
    monkeypatch.setattr(cl, "enqueue_map_buffer", copy_back)


def test_results_reach_host_memory_that_the_driver_copies(driver_that_copies):
    x = np.arange(3000, dtype=np.int32).reshape(30, 100)
    step, double = td.pipeline(lambda x: x * 3 + 1), twice()
    mixed = td.pipeline(lambda x: double(x - x.max(0)) + 1)
    with td.BlockingScheduler([td.OpenCL(unified=True)]) as s:
        for work, expected in (step, x * 3 + 1), (double, x * 2), (mixed, (x - x[-1]) * 2 + 1):
            assert np.array_equal(s.run(work, x), expected)
            around = np.full(x.size + 2, -1, np.int32)
            s.run(work, x, out=around[1:-1].reshape(x.shape))
            assert around.tolist() == [-1, *expected.ravel(), -1]
        y = x.copy()
        for _ in range(3):
            expected = y * 3 + 1
            s.run(step, y, out=y)
            assert np.array_equal(y, expected)
            y -= 7


@pytest.mark.parametrize("memory_limit", [None, 1 << 15])
def test_a_driver_that_copies_leaves_the_gaps_of_an_output_alone(
    driver_that_copies, monkeypatch, memory_limit
):
    x, both = np.arange(20_000, dtype=np.int32), np.zeros(40_000, np.int32)
    launch, launches = cl.enqueue_nd_range_kernel, []

    def write_the_gaps_meanwhile(*arguments):
        launches.append(arguments)
        both[1::2] += 1
        return launch(*arguments)

    with td.BlockingScheduler([td.OpenCL(unified=True)], memory_limit=memory_limit) as s:
        s.run(step := td.pipeline(lambda x: x * 3 + 1), x * 0, out=both[::2])
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", write_the_gaps_meanwhile)
        s.run(step, x, out=both[::2])
    assert np.array_equal(both[::2], x * 3 + 1)
    assert launches and np.all(both[1::2] == len(launches))


def test_chunks_keep_each_others_results_on_a_driver_that_copies(driver_that_copies):
    x = np.arange(200_000, dtype=np.int32)
    with td.BlockingScheduler([td.OpenCL(unified=True)], memory_limit=1 << 17) as s:
        found = s.run(td.pipeline(lambda x: x * 3 + 1), x.astype(x.dtype.newbyteorder()))
        assert s.stats().launches > 3
    assert np.array_equal(found, x * 3 + 1)


def test_pocl_is_never_given_two_commands_at_once(monkeypatch):
    """It can crash if two threads are the first to use one buffer."""
    entered, overlaps = threading.Lock(), []

    def watched(enqueue):
        def call(*arguments, **options):
            if not entered.acquire(blocking=False):
                overlaps.append(enqueue)
                return enqueue(*arguments, **options)
            try:
                time.sleep(0.002)  # room for another thread to come in
                return enqueue(*arguments, **options)
            finally:
                entered.release()

        return call

    x, double = np.ones(3 << 20, np.int32), twice()
    with td.BlockingScheduler([td.OpenCL(unified=False)]) as s:
        if "Portable Computing Language" not in s.devices[0].description:
            pytest.skip("other drivers take commands from any number of threads")
        for name in "enqueue_copy", "enqueue_fill_buffer", "enqueue_nd_range_kernel":
            monkeypatch.setattr(cl, name, watched(getattr(cl, name)))
        for job in [s.submit(double, x) for _ in range(3)]:
            assert np.array_equal(job.result(), x * 2)
    assert not overlaps


@pytest.fixture
def hungry_kernels(monkeypatch):
    """Kernels that need so many registers that only 64 work-items fit in a group."""
    launch, ask = cl.enqueue_nd_range_kernel, cl.Kernel.get_work_group_info

    def strict_launch(queue, kernel, global_size, local_size, *rest):
        assert math.prod(local_size or ()) <= 64
        return launch(queue, kernel, global_size, local_size, *rest)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", strict_launch)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *a: min(ask(*a), 64))
    pretend(monkeypatch, is_cpu=False)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 3 + 1, lambda x: x.T + 1, np.sum, lambda x: x.max(1), np.cumsum],
    ids=["map", "transpose", "sum", "rows", "scan"],
)
def test_a_kernel_that_needs_many_registers_gets_a_smaller_group(hungry_kernels, function):
    x, work = np.arange(1 << 18, dtype=np.int32).reshape(512, -1), td.pipeline(function)
    with td.BlockingScheduler(SEPARATE.devices) as s:
        for _ in range(2):
            assert np.array_equal(s.run(work, x, device="opencl"), function(x))


def test_a_smaller_group_may_need_more_scratch_than_was_planned(hungry_kernels, monkeypatch):
    generate, allocate, needs, allocated = (
        executables.generate_grids,
        buffer_space.BufferSpace.allocate,
        [],
        [],
    )

    def spy(self, nbytes):
        allocated.append(nbytes)
        return allocate(self, nbytes)

    def frugal_at_first(workload, target):
        phases, scratch_bytes = generate(workload, target)
        if target.max_group_size > 64:
            return phases, 1
        needs.append(scratch_bytes)
        return phases, scratch_bytes

    x = np.arange(1 << 18, dtype=np.int32)
    with td.BlockingScheduler([td.OpenCL()]) as s:
        monkeypatch.setattr(executables, "generate_grids", frugal_at_first)
        monkeypatch.setattr(buffer_space.BufferSpace, "allocate", spy)
        assert [s.run(td.pipeline(np.sum), x) for _ in range(2)] == [x.sum()] * 2
    assert needs[-1] > 1 and allocated.count(needs[-1]) == 2


def test_a_users_group_is_checked_against_the_kernels_limit(hungry_kernels):
    x = np.arange(256, dtype=np.int32)
    with td.BlockingScheduler([td.OpenCL()]) as s:
        assert np.array_equal(s.run(twice(local_size=64), x), x * 2)
        with pytest.raises(td.ValidationError, match=r"exceeds the 64 work-items .* twice"):
            s.run(twice(local_size=128), x)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "i2"])
def test_a_device_without_float64_transposes_integers(monkeypatch, dtype):
    pretend(monkeypatch, has_float64=False)
    a = np.arange(300 * 200).astype(dtype).reshape(300, 200)
    with td.BlockingScheduler(OPENCL.devices) as s:
        found = s.run(td.pipeline(lambda a: a.T + 1), a, device=["opencl", "cpu"])
    assert np.array_equal(found, a.T + 1)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_a_kernels_arguments_fit_the_devices_limit(monkeypatch, is_cpu):
    enqueue = program_cache.BuiltKernel.enqueue

    def strict_enqueue(self, queue, numbers, buffers, *rest):
        assert sum(len(bytes(each)) for each in numbers[1::2]) + 8 * len(buffers[1::2]) <= 1024
        return enqueue(self, queue, numbers, buffers, *rest)

    monkeypatch.setattr(program_cache.BuiltKernel, "enqueue", strict_enqueue)
    pretend(monkeypatch, is_cpu=is_cpu, max_parameter_size=1024)
    whole = np.arange(6**6, dtype=np.int32).reshape((6,) * 6)
    arrays = [np.roll(whole, n).swapaxes(n % 5, 5)[(slice(0, 6, 2),) * 6] for n in range(23)]
    with td.BlockingScheduler(OPENCL.devices) as s:
        found = s.run(td.pipeline(lambda *a: sum(a[1:], a[0])), *arrays, device=["opencl", "cpu"])
    assert np.array_equal(found, sum(arrays))
