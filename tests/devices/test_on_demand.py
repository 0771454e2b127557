"""A default scheduler opens GPUs at once, and a CPU's OpenCL driver only for work that needs it."""

import threading

import numpy as np
import pytest
import trio

import treadle as td
from support.configurations import OPENCL
from support.frontends import PATIENCE
from support.processes import run_program
from treadle.devices import roster
from treadle.devices.opencl import installed
from treadle.devices.opencl.discovery import opening, survey

pytestmark = pytest.mark.skipif(not OPENCL.shares_host, reason="for machines without a GPU")

X = np.arange(1 << 18, dtype=np.int32)
SOURCE = "kernel void one(global const int *x, global int *y) { y[get_global_id(0)] = 1; }"
one = td.workload(infer=lambda x: x, opencl=td.Kernel(SOURCE, "one"))
step = td.pipeline(lambda x: x * 3 + 1)


def devices_of(s, work, x=X, **options):
    with s.profile() as profile:
        s.run(work, x, **options)
    return {event.device for event in profile.events if event.kind == "compute"}


def test_a_default_program_loads_no_driver_even_to_list_it(tmp_path):
    script = """
        started = []
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        with td.BlockingScheduler() as s, s.profile():
            s.run(td.pipeline(np.sum), np.ones(1 << 20))
            s.memory.import_(np.ones(8), copy=False)
            print(repr(s), len(started), s.devices[1].name, len(started), "pyopencl" in sys.modules)
            listed = s.devices[1]
            s.run(td.pipeline(np.negative), np.ones(8), device=listed)
            opened = s.devices[1]
            print(len({(each.description, each.import_flags) for each in (listed, opened)}) == 1)
    """
    assert run_program(script, tmp_path) == "<BlockingScheduler on cpu> 0 opencl:0 1 False\nTrue\n"
    assert run_program(script, tmp_path) == "<BlockingScheduler on cpu> 0 opencl:0 0 False\nTrue\n"


@pytest.mark.parametrize("device", ["opencl", "opencl:0", ["opencl", "cpu"]], ids=str)
def test_only_work_that_names_the_driver_runs_there(device):
    with td.BlockingScheduler() as s:
        assert devices_of(s, step, device=device) == {"opencl:0"}
        assert all(devices_of(s, step) == {"cpu"} for _ in range(30))


def test_a_workload_with_only_a_kernel_opens_the_driver_for_itself_alone():
    with td.BlockingScheduler() as s:
        with pytest.raises(td.UnsupportedError):
            s.run(one, X, device="cpu")
        assert "opencl" not in repr(s)
        assert devices_of(s, td.pipeline(lambda x: one(x) + x)) == {"cpu", "opencl:0"}


async def test_memory_calls_open_the_driver():
    async with td.open_scheduler() as s:
        buffer = await s.memory.import_(X).export(td.MemorySource.CL_BUFFER)
    async with td.open_scheduler() as s:
        handle = s.memory.import_(buffer, shape=X.shape, dtype=X.dtype, copy=False)
        assert np.array_equal(await s.run(step, handle), X * 3 + 1)
    async with td.open_scheduler() as s:
        assert s.memory.allocate(8, "f4", td.MemorySource.CL_BUFFER).shape == (8,)
    async with td.open_scheduler() as s:
        assert s.memory.can_import(X, device="opencl")


async def test_the_loop_goes_on_while_the_driver_loads_and_closing_waits_for_it(monkeypatch):
    began, may_end, open_working = threading.Event(), threading.Event(), opening.open_working
    closed = []

    def slowly(*arguments):
        began.set()
        assert may_end.wait(PATIENCE)
        (device,), left_out = open_working(*arguments)
        device.close = lambda close=device.close: closed.append(close())
        return [device], left_out

    monkeypatch.setattr(opening, "open_working", slowly)
    async with td.open_scheduler() as s:
        job = await s.submit(step, X, device="opencl")
        assert await trio.to_thread.run_sync(began.wait, PATIENCE)
        assert np.array_equal(await s.run(step, X), X * 3 + 1)
        job.cancel()
        may_end.set()
    assert len(closed) == 1


def test_a_driver_that_fails_to_load_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(survey, "_ask_the_drivers", list)
    with td.BlockingScheduler() as s:
        with pytest.raises(td.UnsupportedError, match="no OpenCL driver has a device"):
            s.run(step, X, device="opencl")
        assert devices_of(s, step, device=["opencl", "cpu"]) == {"cpu"}
        assert [device.name for device in s.devices] == ["cpu"]


def test_a_gpu_is_opened_at_once_and_the_cpus_driver_takes_what_it_refuses(monkeypatch, tmp_path):
    found = survey.choose(None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(roster, "may_have_gpu", lambda: True)
    monkeypatch.setattr(opening, "survey", lambda *_: [found])  # once as the GPU, once as the CPU
    with td.BlockingScheduler() as s:
        assert devices_of(s, step, device="opencl") == {"opencl:0"}
        assert "opencl:1" not in repr(s)
        s._core.devices[1].refusal = lambda workload: "it is only a stand-in"
        assert devices_of(s, step, X[:100], device="opencl") == {"opencl:1"}


@pytest.mark.parametrize(
    ("library", "has_node", "expected"),
    [
        (None, True, False),
        ("libpocl.so.2", False, False),
        ("/opt/intel/libintelocl.so", False, False),
        ("libRusticlOpenCL.so.1", False, False),
        ("libRusticlOpenCL.so.1", True, True),
        ("libnvidia-opencl.so.1", False, True),
        ("libmali.so", False, True),
    ],
)
def test_gpus_are_sought_only_where_one_may_be(monkeypatch, tmp_path, library, has_node, expected):
    if library:
        (tmp_path / "vendor.icd").write_text(library + "\n")
    if has_node:
        (tmp_path / "renderD128").touch()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setattr(installed, "_GPU_NODES", [str(tmp_path / "renderD*")])
    assert installed.may_have_gpu() == expected
