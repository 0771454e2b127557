"""Building the pool's kernels: off the loop, behind NumPy, and once for all processes."""

import mmap
import threading
import time

import anyio
import numpy as np
import pytest
from llvmlite import binding as llvm

import treadle as td
from support.frontends import PATIENCE, Gate, on_every_frontend
from support.processes import run_program
from treadle.devices.cpu.native import native_backend
from treadle.runtime.completion import Completion
from treadle.scheduler.planning import planner

X = np.arange(1 << 18, dtype=np.float32)
affine = td.pipeline(lambda x: x * 2 + 1)


def before_calls(monkeypatch, owner, name, action):
    function = getattr(owner, name)

    def wrapper(*args, **keywords):
        action(*args, **keywords)
        return function(*args, **keywords)

    monkeypatch.setattr(owner, name, wrapper)


async def run_until(s, condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            assert np.array_equal(await s.run(affine, X), X * 2 + 1)


async def has_kernel(s):
    with s.profile() as profile:
        assert np.array_equal(await s.run(affine, X), X * 2 + 1)
    return "NumPy" not in {event.name for event in profile.events}


@on_every_frontend
async def test_numpy_serves_free_jobs_until_the_kernel_is_built(open_scheduler, monkeypatch):
    gate, builds = Gate(), []
    before_calls(monkeypatch, native_backend, "load_code", lambda _: gate(builds.append(None)))
    async with open_scheduler([td.Cpu()]) as s:
        await run_until(s, lambda: builds)
        fixed, doomed = [await s.submit(affine, X, device="cpu") for _ in range(2)]
        doomed.cancel()
        await doomed.wait()
        assert not await has_kernel(s) and not fixed.done
        gate.open()
        assert np.array_equal(await fixed.result(), X * 2 + 1)
        with anyio.fail_after(PATIENCE):
            while not await has_kernel(s):
                pass
        assert s.stats().builds == 1


async def test_numpy_goes_on_serving_when_the_build_fails(monkeypatch, caplog):
    def fail(source):
        raise RuntimeError("injected")

    async with td.open_scheduler([td.Cpu()]) as s:
        with monkeypatch.context() as patch:
            patch.setattr(native_backend, "load_code", fail)
            await run_until(s, lambda: "injected" in caplog.text)
            assert not await has_kernel(s)
            with pytest.raises(td.DeviceError, match="injected"):
                await s.run(affine, X, device="cpu")
        assert np.array_equal(await s.run(affine, X, device="cpu"), X * 2 + 1)


async def test_numpy_takes_over_long_work_whose_build_fails(monkeypatch, caplog):
    def fail(source):
        raise RuntimeError("injected")

    def body(x):
        for _ in range(12):
            x = np.sin(x)
        return x

    x = np.linspace(0, 1, 1 << 20)
    monkeypatch.setattr(native_backend, "load_code", fail)
    async with td.open_scheduler([td.Cpu()]) as s:
        np.testing.assert_array_equal(await s.run(td.pipeline(body), x), body(x))
    assert "injected" in caplog.text


async def test_a_failure_to_plan_behind_numpy_is_logged(monkeypatch, caplog):
    def fail(*args):
        raise RuntimeError("injected")

    monkeypatch.setattr(planner, "plan_candidates", fail)
    async with td.open_scheduler([td.Cpu()]) as s:
        await run_until(s, lambda: "injected" in caplog.text)
        assert not await has_kernel(s)


@pytest.mark.parametrize("device", [None, "cpu"])
async def test_results_may_swap_their_inputs(device):
    a, b = np.arange(5.0), -np.arange(5.0)
    async with td.open_scheduler([td.Cpu()]) as s:
        await s.run(td.pipeline(lambda a, b: (b[::-1], a)), a, b, out=(a, b), device=device)
    assert (a.tolist(), b.tolist()) == ([-4, -3, -2, -1, 0], [0, 1, 2, 3, 4])


async def test_numpy_writes_a_result_early_only_where_no_input_is():
    a, b = np.arange(5.0), np.ones(5)
    async with td.open_scheduler([td.Cpu()]) as s:
        await s.run(td.pipeline(lambda a, b: (a + b, a * 3)), a, b, out=(a, b))
    assert (a.tolist(), b.tolist()) == ([1, 2, 3, 4, 5], [0, 3, 6, 9, 12])


async def test_planning_that_outlasts_the_pool_starts_no_thread(monkeypatch):
    gate, before = Gate(), set(threading.enumerate())
    before_calls(monkeypatch, planner, "plan_candidates", gate)
    async with td.open_scheduler([td.Cpu()]) as s:
        for _ in range(10):
            await s.run(affine, X)
        await gate.entered()
        close = s.devices[0].close
        monkeypatch.setattr(s.devices[0], "close", lambda: (close(), gate.open()))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("backend_name", ["trio", "asyncio"])
def test_the_loop_neither_builds_nor_blocks_nor_takes_large_memory(
    configuration, backend_name, monkeypatch
):
    loop, seen = threading.get_ident(), {}

    def note(name, is_costly=lambda *args: True):
        def action(*args, **keywords):
            if is_costly(*args, **keywords):
                seen.setdefault(name, set()).add(threading.get_ident())

        return action

    class Mapping(mmap.mmap):
        def __init__(self, *args, **keywords):
            note("mmap", lambda _, nbytes, *rest: nbytes > 8 << 20)(*args)

    def is_large(shape, dtype="f8", *rest, **options):
        return np.prod(shape) * np.dtype(dtype).itemsize > 8 << 20

    monkeypatch.setattr(mmap, "mmap", Mapping)
    for owner, name, *condition in [
        (planner, "plan_candidates"),
        (llvm, "create_mcjit_compiler"),
        (Completion, "block"),
        (time, "sleep", lambda seconds: seconds > 1e-4),
        (np, "empty", is_large),
        (np, "zeros", is_large),
    ]:
        before_calls(monkeypatch, owner, name, note(name, *condition))
    large, work = np.ones((1024, 8192), np.float32), td.pipeline(lambda x: x - x[::-1])

    async def main():
        async with configuration.open() as s:
            for device in None, configuration.device:
                for x in large[:4, :4], large:
                    for _ in range(3):
                        assert not (await s.run(work, x, device=device)).any()
                    async with s.memory.allocate(x.shape, x.dtype) as handle:
                        job = await s.submit(work, x, device=device)
                        await s.run(work, job, out=handle, device=device)
                        async with handle.map("r") as array:
                            assert not array.any()
                        await job.result()

    anyio.run(main, backend=backend_name)
    assert {"mmap", "plan_candidates", "create_mcjit_compiler"} <= seen.keys()
    assert not [name for name, threads in seen.items() if loop in threads]


COUNTS_COMPILES = """
    from llvmlite.binding import TargetMachine
    emit, compiled = TargetMachine.emit_object, []
    TargetMachine.emit_object = lambda *args: compiled.append(None) or emit(*args)
    with td.BlockingScheduler() as s:
        x = np.arange(1 << 20)
        assert (s.run(td.pipeline(lambda x: x * 2 + 1), x, device="cpu") == x * 2 + 1).all()
    print(len(compiled))
"""


def test_another_process_compiles_only_what_is_damaged_on_disk(tmp_path):
    assert int(run_program(COUNTS_COMPILES, tmp_path)) > 1
    assert int(run_program(COUNTS_COMPILES, tmp_path)) == 0
    cut, flipped, *_ = tmp_path.glob("treadle/kernels/*/*")
    cut.write_bytes(cut.read_bytes()[:-100])
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 0xFF
    flipped.write_bytes(data)
    assert int(run_program(COUNTS_COMPILES, tmp_path)) == 2


def test_the_interpreter_exits_cleanly_in_the_middle_of_a_build(tmp_path):
    script = """
        import threading
        from llvmlite.binding import TargetMachine
        emit, building = TargetMachine.emit_object, threading.Event()
        TargetMachine.emit_object = lambda *args: building.set() or emit(*args)
        sys.stderr, s, x = sys.stdout, td.BlockingScheduler(), np.ones(1 << 20)
        for function in np.sin, np.tan, np.exp, np.log:
            s.submit(td.pipeline(function), x, device="cpu")
        assert building.wait(60)
    """
    assert run_program(script, tmp_path) == ""
