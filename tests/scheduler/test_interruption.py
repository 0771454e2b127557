"""However a call is interrupted, it ends only after the job's last write."""

import asyncio
import os
import selectors
import signal
import subprocess
import sys
import textwrap
import threading
import time

import anyio
import numpy as np
import pytest
import trio
import trio.testing

import treadle as td
from support.frontends import Gate
from support.threads import until_idle

POOL = [td.Cpu(threads=2)]


def slow_writer(interrupt):
    """Interrupts its caller, and writes well after that."""

    def write(array):
        interrupt()
        time.sleep(0.05)
        array[:] = 1

    return write


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


async def test_a_trio_cancellation_waits_for_the_function():
    gate, scope = Gate(), trio.CancelScope()

    async def call():
        with scope:
            await s.run(gate)

    async with td.open_scheduler(POOL) as s, trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await gate.entered()
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        has_returned = not nursery.child_tasks
        gate.open()
    assert scope.cancelled_caught and not has_returned


async def test_a_call_that_is_cancelled_already_starts_nothing():
    async with td.open_scheduler(POOL) as s:
        for call in s.run, s.submit:
            with trio.CancelScope() as scope:
                scope.cancel()
                await call(pytest.fail, "this must not run")
            assert scope.cancelled_caught
        with trio.testing.assert_checkpoints():
            await s.run(td.pipeline(np.negative), np.ones(2))


async def test_cancelling_result_only_stops_waiting():
    gate = Gate()
    async with td.open_scheduler(POOL) as s:
        job = await s.submit(gate, 7)
        with trio.move_on_after(0.001):
            await job.result()
        gate.open()
        assert await job.result() == 7


def test_a_second_asyncio_cancellation_waits_too():
    async def main():
        async with td.open_scheduler(POOL) as s:
            task = asyncio.create_task(s.run(gate := Gate()))
            await gate.entered()
            for _ in range(10):
                task.cancel()
                await asyncio.sleep(0)
            has_returned = task.done()
            gate.open()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert not has_returned

    asyncio.run(main())


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "aio"])
def test_ctrl_c_waits_for_the_function(run):
    x, seen = np.zeros(4), []

    async def main():
        async with td.open_scheduler(POOL) as s:
            try:
                await s.run(slow_writer(press_ctrl_c), x, writes=[x])
            finally:
                seen.append(x.all())

    with pytest.raises(KeyboardInterrupt):
        run(main)
    assert seen == [True]


def test_ctrl_c_twice_waits_for_a_blocking_call():
    x = np.zeros(4)

    def twice():
        for _ in range(2):
            time.sleep(0.02)
            press_ctrl_c()

    with td.BlockingScheduler(POOL) as s:
        with pytest.raises(KeyboardInterrupt):
            s.run(slow_writer(twice), x, writes=[x])
        assert x.all()


def run_script(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment, cwd="/"
    )
    assert done.returncode == 0, done.stderr
    return done


def test_importing_starts_nothing_and_a_forked_child_is_told_to_spawn():
    done = run_script("""
        import os, sys, threading, warnings, treadle as td
        assert threading.active_count() == 1 and not {"pyopencl", "ml_dtypes"} & set(sys.modules)
        warnings.simplefilter("ignore", DeprecationWarning)
        with td.BlockingScheduler() as s:
            s.memory.allocate(1, "u1", td.MemorySource.CL_BUFFER)  # which loads a driver
            if os.fork() == 0:
                for use in lambda: s.run(int), lambda: td.BlockingScheduler([td.OpenCL()]):
                    try:
                        use()
                    except td.ClosedError as error:
                        print(error, flush=True)
                with td.BlockingScheduler() as own:
                    print(own.run(int, "7"), len(own.devices), flush=True)
                os._exit(0)
            os.wait()
            s.run(int)
    """)
    first, second, third = done.stdout.splitlines()
    assert "spawn" in first and "spawn" in second and third == "7 1"


def test_the_interpreter_exits_cleanly_with_work_in_flight():
    done = run_script("""
        import numpy as np, treadle as td
        s, x = td.BlockingScheduler(), np.ones(1 << 22, np.float32)
        work = td.pipeline(lambda a: np.sin(a) + 1)
        s.run(work, x, device="opencl")
        for device in ["opencl", "cpu"] * 200:
            s.submit(work, x, out=x, device=device)
        s.submit(td.pipeline(lambda a: np.tan(a) * 3), x + 1, device="opencl")
    """)
    assert done.stderr == ""


async def test_closing_leaves_no_thread_and_an_idle_scheduler_does_nothing(configuration):
    before = set(threading.enumerate())
    async with configuration.open() as s:
        kept = await s.run(td.pipeline(np.negative), np.ones(100), device=configuration.device)
        await until_idle(set(threading.enumerate()) - before)
    assert set(threading.enumerate()) <= before and kept[0] == -1


def test_the_loop_sleeps_while_an_anyio_scope_waits_for_a_running_job():
    class CountingSelector(selectors.DefaultSelector):
        passes = 0

        def select(self, timeout=None):
            self.passes += 1
            return super().select(timeout)

    async def main():
        gate, scope = Gate(), anyio.CancelScope()

        async def doomed():
            with scope:
                await s.run(gate)

        async with td.open_scheduler([td.Cpu()]) as s, anyio.create_task_group() as tasks:
            tasks.start_soon(doomed)
            await gate.entered()
            scope.cancel()
            before = selector.passes
            await anyio.sleep(0.1)
            passes = selector.passes - before
            gate.open()
        assert scope.cancelled_caught and passes < 20

    selector = CountingSelector()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(main())
