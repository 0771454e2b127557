"""The CPU pool's presets, and the threads of the libraries under it."""

import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import treadle as td

Type = td.SchedulerType


def blas_threads():
    found = threadpoolctl.threadpool_info()
    return {each["filepath"]: each["num_threads"] for each in found if each["user_api"] == "blas"}


def thread_names(s):
    names = set()

    def note(x, out):
        names.add(threading.current_thread().name)
        out[:] = x

    work = td.workload(infer=lambda x: x, cpu=note, hints=td.Hints(split_axis=0, min_size=1))
    assert s.run(work, np.arange(64)).tolist() == list(range(64))
    return names | {s.run(lambda: threading.current_thread().name)}


@pytest.mark.parametrize("kind", [Type.SINGLE, Type.OPENMP])
def test_single_and_openmp_have_one_worker(kind):
    with td.BlockingScheduler([td.Cpu(type=kind)]) as s:
        assert len(thread_names(s)) == 1 and str(kind) in repr(s.devices[0])


def test_a_custom_pool_runs_everything_on_the_executor():
    with ThreadPoolExecutor(3, "mine") as executor:
        with td.BlockingScheduler([td.Cpu(type=Type.CUSTOM, executor=executor)]) as s:
            assert all(name.startswith("mine") for name in thread_names(s))
        assert executor.submit(int).result() == 0
    with (
        td.BlockingScheduler([td.Cpu(executor=executor)]) as s,
        pytest.raises(RuntimeError, match="shutdown"),
    ):
        s.run(int)
    with ProcessPoolExecutor() as processes, pytest.raises(td.ValidationError, match="threads"):
        td.Cpu(executor=processes)


def test_affinity_binds_the_workers_alone():
    allowed = os.sched_getaffinity(0)
    with td.BlockingScheduler([td.Cpu(affinity=[max(allowed)])]) as s:
        assert s.run(os.sched_getaffinity, 0) == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed


def test_blas_is_limited_while_any_scheduler_is_open():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        first, second = td.BlockingScheduler([td.Cpu()]), td.BlockingScheduler([td.Cpu()])
        first.close()
        assert set(second.run(blas_threads).values()) == {1}
        second.close()
        assert blas_threads() == before
    with td.BlockingScheduler([td.Cpu(Type.OPENMP, threads=2)]) as s:
        assert set(s.run(blas_threads).values()) == {2}


def test_many_products_at_once_start_no_more_threads():
    a, product = np.ones((256, 256), np.float32), td.pipeline(np.matmul)
    before = len(os.listdir("/proc/self/task"))
    with td.BlockingScheduler([td.Cpu(threads=4)]) as s:
        jobs = [s.submit(work, a, a) for work in [product, np.matmul] * 32]
        during = len(os.listdir("/proc/self/task"))
        assert all((job.result() == 256).all() for job in jobs)
    assert during <= before + 4 + 5  # the workers, then the chores and the janitor
