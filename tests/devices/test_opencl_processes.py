"""OpenCL and the process: being killed, forking, and probes that give no answer."""

import signal
import sys

import numpy as np
import pytest

import treadle as td
from support.processes import run_program
from treadle.devices import kernel_store
from treadle.devices.opencl import program_cache
from treadle.devices.opencl.discovery import probe_results
from treadle.devices.opencl.quirks import pocl_folder

X = np.arange(8, dtype=np.float32)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Shared, so that the device is probed once."""
    return tmp_path_factory.mktemp("cache")


@pytest.mark.wheel_pocl
def test_a_killed_process_leaves_its_kernels_and_no_folder_for_good(cache):
    job = """
        s = td.BlockingScheduler([td.OpenCL()])
        if os.environ["STORED"]:  # nothing can be linked from here on
            os.environ["PATH"] = ""
        print(s.run(td.pipeline(lambda x: x * x + 1), np.arange(4)).tolist(), flush=True)
    """
    killed = job + "    os.kill(os.getpid(), signal.SIGKILL)"
    assert run_program(killed, cache, -signal.SIGKILL, STORED="") == "[1, 2, 5, 10]\n"
    assert len(list(cache.glob("treadle/*"))) == 2
    assert run_program(job, cache, STORED="yes") == "[1, 2, 5, 10]\n"
    assert [path.name for path in cache.glob("treadle/*")] == ["kernels"]


def test_pocls_folder_outlasts_the_handlers_of_open_schedulers(cache):
    script = """
        import atexit, glob
        folders = os.environ["XDG_CACHE_HOME"] + "/treadle/treadle-pocl-*"
        atexit.register(lambda: print(len(glob.glob(folders))))
        s = td.BlockingScheduler([td.OpenCL()])
    """
    assert run_program(script, cache) == "1\n"


def test_a_living_processes_folder_is_kept(tmp_path):
    first, second = (pocl_folder._claim_folder_in(tmp_path) for _ in range(2))
    assert set(map(str, tmp_path.iterdir())) == {first, second}


def test_pocl_does_not_work_in_a_cache_that_others_may_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert pocl_folder._own_folder.__wrapped__().startswith(str(tmp_path))
    tmp_path.chmod(0o777)
    assert not pocl_folder._own_folder.__wrapped__().startswith(str(tmp_path))


def constant(source):
    text = source + "\nkernel void fill(global float *x, global float *y) { *y = VALUE; }"
    fill = td.workload(infer=lambda x: x, opencl=td.Kernel(text, "fill"))
    with td.BlockingScheduler([td.OpenCL()]) as s:
        return s.run(fill, X[:1])[0]


def test_a_binary_that_the_driver_rejects_is_built_anew(monkeypatch):
    monkeypatch.setattr(program_cache, "binary_of", lambda program, device: b"")
    load = kernel_store.load
    monkeypatch.setattr(kernel_store, "load", lambda key: b"junk" if "VALUE" in key else load(key))
    assert constant("#define VALUE 3") == 3


def test_a_kernel_that_includes_a_file_is_not_stored(tmp_path, monkeypatch):
    saved = []
    (tmp_path / "value.h").write_text("#define VALUE 4")
    monkeypatch.setattr(kernel_store, "save", lambda key, data: saved.append(key))
    assert constant(f'# include "{tmp_path}/value.h"') == 4
    assert not saved


@pytest.mark.parametrize("treadle_comes", ["before", "after"])
def test_a_child_leaves_out_a_driver_that_its_parent_used(cache, treadle_comes):
    script = f"""
        import os, numpy as np, pyopencl as cl
        {"import treadle" * (treadle_comes == "before")}
        cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1])).finish()
        if os.fork():
            os._exit(os.wait()[1] and 1)
        import treadle as td, signal
        signal.alarm(60)
        with td.BlockingScheduler() as s:
            print(s.run(td.pipeline(np.sum), np.ones(1 << 20)), len(s.devices))
        try:
            td.BlockingScheduler([td.OpenCL()])
        except td.ClosedError as error:
            print(error)
    """
    output = run_program(script, cache)
    assert output.startswith("1048576.0 1\n") and "does not survive a fork" in output


def test_a_child_may_be_the_first_to_use_a_driver(cache):
    script = """
        import pyopencl
        if os.fork():
            os._exit(os.wait()[1] and 1)
        with td.BlockingScheduler([td.OpenCL()]) as s:
            print(s.devices[0].name)
    """
    assert run_program(script, cache) == "opencl:0\n"


@pytest.fixture
def interpreter(tmp_path, monkeypatch):
    """Makes a shell script the interpreter that probes run in."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def replace(script):
        (path := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(path))

    return replace


@pytest.mark.parametrize("script", ["kill -ABRT $$", "echo coherent", "exit 0"])
def test_a_probe_needs_a_positive_answer_even_where_exits_go_unseen(interpreter, script):
    interpreter(script)
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert "its probe failed" in probe_results.probe_result("a driver", (0, 0)).fault
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.parametrize("executable", ["", None, "/no/such/python"])
def test_without_an_interpreter_only_this_process_leaves_opencl_out(
    interpreter, monkeypatch, executable
):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(td.DeviceError, match=r"sys\.executable|couldn't start"):
        td.BlockingScheduler([td.OpenCL()])
    assert probe_results.probe_result("a driver", (0, 0)).fault
    interpreter("""echo "treadle's answer: [null, true, false]" """)
    assert probe_results.probe_result("a driver", (0, 0)).fault is None


def test_opencl_works_without_linuxs_calls():
    script = """
        import os, sys, numpy as np, treadle as td
        del os.sched_yield, os.register_at_fork, os.killpg
        for name in [name for name in sys.modules if name.startswith("treadle.devices.opencl.")]:
            del sys.modules[name]
        with td.BlockingScheduler([td.OpenCL()]) as s:
            print(sum(s.run(td.pipeline(np.negative), np.ones(4))[0] for _ in range(20)))
    """
    assert run_program(script, cache=None) == "-20.0\n"
