"""A fault at each allocation, build, copy, launch and completion in turn, on real OpenCL."""

import gc
import itertools
import os
import subprocess
import sys
import threading

import attrs
import numpy as np
import pytest

import treadle as td
from treadle.devices.opencl import program_cache
from treadle.devices.opencl.discovery.survey import context_of, list_devices
from treadle.devices.opencl.driver import cl
from treadle.devices.opencl.running.command_batch import CommandBatch
from treadle.memory.allocation.host_space import Pages

#: This kind of pool runs nothing on the calling thread.
DEVICES = [td.Cpu(td.SchedulerType.SINGLE), td.OpenCL(unified=False)]
X = np.arange(1 << 17, dtype=np.int32).reshape(256, -1)


@td.pipeline
def two_steps(x):
    return (x - x.max(0)) * 3


@td.pipeline
def one_step(x):
    return x * 5 + 1


def driver_error():
    try:
        cl.enqueue_copy(cl.CommandQueue(CONTEXT), np.empty(2), cl.Buffer(CONTEXT, 0, 1))
    except cl.Error as error:
        return error


CONTEXT = context_of(list_devices()[0].device, "opencl:0")
SITES = {
    "host allocation": (Pages, "of", lambda: td.OutOfMemoryError("injected")),
    "device allocation": (cl, "Buffer", driver_error),
    "pinning": (cl, "enqueue_map_buffer", driver_error),
    "build": (program_cache, "build_program", driver_error),
    "upload": (CommandBatch, "upload", driver_error),
    "download": (CommandBatch, "download", driver_error),
    "launch": (cl, "enqueue_nd_range_kernel", driver_error),
    "completion": (CommandBatch, "conclude", driver_error),
}


def inject(patch, site, failing):
    """Makes the calls whose numbers are in `failing` fail. Returns a list of those that did."""
    owner, name, make_error = SITES[site]
    original, error, numbers, struck = getattr(owner, name), make_error(), itertools.count(), []

    def faulty(*args, **kwargs):
        if (number := next(numbers)) in failing:
            struck.append(number)
            raise error.with_traceback(None)
        return original(*args, **kwargs)

    patch.setattr(owner, name, faulty)
    return struck


def favour_opencl(s):
    pool = s.devices[0]
    pool.speed = attrs.evolve(pool.speed, latency=10.0)
    pool.estimate = lambda workload: 1000.0


@pytest.mark.parametrize("site", SITES)
def test_a_bound_job_fails_clearly_and_the_others_are_right(site):
    def outcome(job, expected):
        try:
            assert np.array_equal(job.result(), expected)
        except (td.DeviceError, td.OutOfMemoryError) as error:
            assert str(error)
            return False
        return True

    for nth in itertools.count():
        with td.BlockingScheduler(DEVICES, memory_limit=X.nbytes * 3 // 2) as s:
            with pytest.MonkeyPatch.context() as patch:
                struck = inject(patch, site, [nth])
                calls = [(two_steps, "opencl"), (one_step, "opencl"), (two_steps, "cpu")]
                jobs = [(s.submit(work, X, device=device), work(X)) for work, device in calls]
                assert sum(not outcome(*each) for each in jobs) <= len(struck)
            for work, device in calls:
                assert np.array_equal(s.run(work, X, device=device), work(X))
            del jobs
            gc.collect()
            assert (s.stats().bytes_in_use, s.stats().jobs_pending) == (0, 0)
        if not struck:
            break
    assert nth > 0


@pytest.mark.parametrize(
    "site", [site for site in SITES if site not in ("host allocation", "build")]
)
def test_a_free_job_finishes_elsewhere(site):
    for nth in itertools.count():
        with td.BlockingScheduler(DEVICES) as s, pytest.MonkeyPatch.context() as patch:
            favour_opencl(s)
            s.explain(two_steps, X).plan.build().block()
            struck = inject(patch, site, [nth])
            assert np.array_equal(s.run(two_steps, X), two_steps(X))
        if not struck:
            break
    assert nth > 0


def test_a_job_that_moves_elsewhere_runs_its_body_once(monkeypatch):
    bodies = []
    counted = td.pipeline(lambda x: bodies.append(None) or x * 5 + 1)
    with td.BlockingScheduler(DEVICES) as s:
        favour_opencl(s)
        s.explain(counted, X).plan.build().block()
        bodies.clear()
        struck = inject(monkeypatch, "launch", [0])
        assert np.array_equal(s.run(counted, X), X * 5 + 1)
    assert len(struck) == len(bodies) == 1


def test_a_job_that_has_written_is_not_run_twice(monkeypatch):
    with td.BlockingScheduler(DEVICES) as s:
        favour_opencl(s)
        x = X.copy()
        s.explain(one_step, x, out=x).plan.build().block()
        inject(monkeypatch, "completion", [0])
        with pytest.raises(td.DeviceError):
            s.run(one_step, x, out=x)


def test_a_device_that_keeps_failing_is_retired_with_one_line(monkeypatch, caplog):
    with td.BlockingScheduler(DEVICES) as s:
        favour_opencl(s)
        s.explain(one_step, X).plan.build().block()
        struck = inject(monkeypatch, "launch", range(1000))
        for _ in range(10):
            assert np.array_equal(s.run(one_step, X), one_step(X))
    assert len(struck) == 3
    assert [record.message[:22] for record in caplog.records] == ["opencl:0 keeps failing"]


def test_a_thread_that_cannot_start_loses_no_job(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with td.BlockingScheduler([td.Cpu(threads=4)]) as s:
        s.run(int)
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            assert [s.run(abs, -n) for n in range(8)] == list(range(8))
            assert np.array_equal(s.run(two_steps, X), two_steps(X))


USE_OPENCL = """
import numpy as np, treadle as td
with td.BlockingScheduler() as s:
    print(s.run(td.pipeline(np.sum), np.ones(5), device="opencl"))
"""


def start_with_cache(folder):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    command = [sys.executable, "-c", USE_OPENCL]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, cwd="/")


def test_a_shared_corrupt_or_unwritable_cache_costs_only_time(tmp_path):
    for process in [start_with_cache(tmp_path) for _ in range(3)]:
        assert process.communicate()[0] == "5.0\n"
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in files:
        path.write_bytes(b"\xff\x00 not what was written")
    for process in start_with_cache(tmp_path), start_with_cache(files[0] / "beneath a file"):
        assert process.communicate()[0] == "5.0\n"
