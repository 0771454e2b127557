"""Worker processes that are cancelled, crash or lose their parent, and what they leave behind."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import PATIENCE, eventually, on_every_frontend
from support.processes import run_program


def hold(note):
    """Writes its process's id in a file, and runs until that is removed."""
    note.with_suffix(".new").write_text(str(os.getpid()))
    note.with_suffix(".new").rename(note)
    while note.exists():
        time.sleep(0.002)
    return os.getpid()


async def holder_of(note):
    await eventually(note.exists)
    return int(note.read_text())


def has_ended(pid, patience=0):
    try:
        process = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([process], [], [], patience)[0])
    finally:
        os.close(process)


def segments():
    names = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/self/fd/{fd}"))
    return sum("memfd:" in each for each in names + Path("/proc/self/maps").read_text().split("\n"))


@on_every_frontend
async def test_cancelling_kills_that_worker_alone(open_scheduler, tmp_path):
    async with open_scheduler([td.Processes(2)]) as s:
        doomed, spared = [await s.submit(hold, tmp_path / name) for name in "ab"]
        killed, living = [await holder_of(tmp_path / name) for name in "ab"]
        doomed.cancel()
        with pytest.raises(td.JobCancelled):
            await doomed.result()
        assert has_ended(killed)
        assert await s.run(os.getpid) not in (killed, living)
        (tmp_path / "b").unlink()
        assert await spared.result() == living


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_timeout_kills_the_worker_and_what_it_started(backend, tmp_path):
    def work(note):
        child = subprocess.Popen(["sleep", "600"])
        note.with_name("child").write_text(str(child.pid))
        hold(note)

    async def main():
        async with td.open_scheduler([td.Processes(1)]) as s:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(s.run, work, tmp_path / "a")
                worker = await holder_of(tmp_path / "a")
                tasks.cancel_scope.deadline = anyio.current_time()
            assert has_ended(worker)
            assert has_ended(int((tmp_path / "child").read_text()), PATIENCE)

    anyio.run(main, backend=backend)


async def test_waiting_jobs_go_by_priority_and_can_be_cancelled_at_no_cost(tmp_path):
    async with td.open_scheduler([td.Processes(1)]) as s:
        first = await s.submit(hold, tmp_path / "a")
        worker = await holder_of(tmp_path / "a")
        low = await s.submit(time.monotonic, priority=td.Priority.LOW)
        high = await s.submit(time.monotonic, priority=td.Priority.HIGH)
        (await s.submit(os.abort)).cancel()
        (tmp_path / "a").unlink()
        assert await high.result() < await low.result()
        assert await first.result() == await s.run(os.getpid) == worker


def exit_and_leave_a_fork():
    if os.fork():
        os._exit(3)
    time.sleep(600)


async def test_a_crash_fails_its_own_job_only(tmp_path):
    async with td.open_scheduler([td.Processes(2)]) as s:
        bystander = await s.submit(hold, tmp_path / "a")
        living = await holder_of(tmp_path / "a")
        with pytest.raises(td.DeviceError, match="killed by SIGSEGV, while it ran string_at"):
            await s.run(ctypes.string_at, 1, 8)
        with pytest.raises(td.DeviceError, match="exited with status 3"):
            await s.run(exit_and_leave_a_fork)
        os.kill(await s.run(os.getpid), signal.SIGKILL)  # an idle worker has no job to fail
        assert await s.run(abs, -1) == 1
        (tmp_path / "a").unlink()
        assert await bystander.result() == living


def test_a_worker_that_cannot_start_is_an_error(monkeypatch):
    with td.BlockingScheduler([td.Processes(1)]) as s:
        for program, message in ("/bin/false", "status 1, before"), ("/missing", "can't start"):
            monkeypatch.setattr(sys, "executable", program)
            with pytest.raises(td.DeviceError, match=message):
                s.run(os.getpid)


def test_only_a_results_own_memory_outlives_the_scheduler(tmp_path):
    def work(x, path):
        sys.left_open = open(path, "w")  # noqa: SIM115
        sys.left_open.write("flushed")
        return os.getpid(), -x

    before = segments()
    with td.BlockingScheduler([td.Processes(1)]) as s:
        worker, result = s.run(work, np.ones(300_000), tmp_path / "log")
    assert has_ended(worker) and (tmp_path / "log").read_text() == "flushed"
    assert set(result) == {-1}
    del result
    assert segments() <= before


def test_results_can_outnumber_descriptors_and_survive_a_fork():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with td.BlockingScheduler([td.Processes(1)]) as s:
            first = s.run(np.full, 1 << 20, 7, np.int8)
            reader, writer = os.pipe()
            if not (child := os.fork()):
                os.read(reader, 1)
                os._exit(int(first.max()))
            del first
            kept = [s.run(np.full, 1 << 20, each, np.int8) for each in range(70)]
            os.write(writer, b".")
        assert [each.max() for each in kept] == list(range(70))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_program(script, None) == "7\n"


UNGUARDED = """
    import os, sys, treadle as td

    def spin():
        os.write(1, b"%d\\n" % os.getpid())
        sum(range(10**15))  # which never lets go of the GIL

    s = td.BlockingScheduler([td.Processes(2)]).__enter__()
    job = s.submit(spin)
    try:
        os.write(1, b"%d\\n" % s.run(os.getpid))
        job.result()
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_no_worker_outlives_a_script_or_prints_a_traceback(ending, tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(UNGUARDED))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], process_group=0, **pipes
    ) as ran:
        try:
            workers = {int(ran.stdout.readline()) for _ in range(2)}
        finally:
            os.killpg(ran.pid, ending)  # as a terminal does
        assert ran.communicate(timeout=PATIENCE) == (b"", b"")
    assert len(workers) == 2 and all(has_ended(each, PATIENCE) for each in workers)


def test_nothing_is_loaded_or_started_until_processes_are_named():
    script = """
        with td.BlockingScheduler() as s:
            s.run(abs, 1)
            print({"cloudpickle", "tblib", "treadle.devices.processes.worker"} & set(sys.modules))
    """
    assert run_program(script, None) == "set()\n"
