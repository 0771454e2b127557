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


def threads_used(s):
    threads = set()

    def note(x, out):
        threads.add(threading.current_thread())
        out[:] = x

    work = td.workload(infer=lambda x: x, cpu=note, hints=td.Hints(split_axis=0, min_size=1))
    assert s.run(work, np.arange(64)).tolist() == list(range(64))
    return threads | {s.run(threading.current_thread)}


@pytest.mark.parametrize("kind", [Type.SINGLE, Type.OPENMP])
def test_single_and_openmp_have_one_worker(kind):
    with td.BlockingScheduler([td.Cpu(type=kind)]) as s:
        assert len(threads_used(s)) == 1 and str(kind) in repr(s.devices[0])


def test_a_custom_pool_runs_everything_on_the_executor():
    with ThreadPoolExecutor(3, "mine") as executor:
        with td.BlockingScheduler([td.Cpu(type=Type.CUSTOM, executor=executor)]) as s:
            assert all(each.name.startswith("mine") for each in threads_used(s))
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


def test_blas_keeps_its_threads_while_a_scheduler_is_open_and_afterwards():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before, a = blas_threads(), np.ones((256, 256), np.float32)
        with td.BlockingScheduler([td.Cpu()]) as s:
            assert (s.run(td.pipeline(np.matmul), a, a, device="cpu") == 256).all()
            assert blas_threads() == s.run(blas_threads) == before
        assert blas_threads() == before and set(before.values()) == {2}


def test_openmp_gives_blas_its_threads_only_during_a_call():
    before = blas_threads()
    for threads in 1, 2:
        with td.BlockingScheduler([td.Cpu(Type.OPENMP, threads=threads)]) as s:
            assert blas_threads() == before
            assert set(s.run(blas_threads).values()) == {threads}
            with pytest.raises(ZeroDivisionError):
                s.run(divmod, 1, 0)
            assert blas_threads() == before
    with threadpoolctl.threadpool_limits(1, "blas"):
        assert set(blas_threads().values()) == {1}


@pytest.mark.parametrize(
    ("hints", "threads", "expected"),
    [
        (None, 4, [(10, 6)]),
        (td.Hints(0), 4, [(3, 6), (3, 6), (2, 6), (2, 6)]),
        (td.Hints(-1), 4, [(10, 2), (10, 2), (10, 1), (10, 1)]),
        (td.Hints(0, min_size=4), 4, [(5, 6), (5, 6)]),
        (td.Hints(0, min_size=11), 4, [(10, 6)]),
        (td.Hints(0, td.Strategy.DYNAMIC), 1, [(2, 6)] * 2 + [(1, 6)] * 6),
        (td.Hints((0, 1)), 4, [(5, 3)] * 4),
    ],
)
def test_hints_split_a_users_workload(hints, threads, expected):
    def add(x, whole, offset, out):
        assert whole.shape == (7,)
        shapes.append(out.shape)
        out += x + offset

    shapes, x, out = [], np.arange(60).reshape(10, 6), np.full((10, 6), 99)
    work = td.workload(infer=lambda x, *others: x, cpu=add, hints=hints)
    with td.BlockingScheduler([td.Cpu(threads=threads)]) as s:
        s.run(work, x, np.ones(7), 5, out=out)
    assert sorted(shapes, reverse=True) == expected and np.array_equal(out, x + 5)


def test_an_output_that_tiles_share_is_zeroed_once():
    def count(x, out, calls):
        with lock:
            calls += 1

    lock, outs = threading.Lock(), (np.full(8, 99.0), np.full((), 99.0))
    work = td.workload(infer=lambda x: (x, td.TensorInfo((), "f8")), cpu=count, hints=td.Hints(0))
    with td.BlockingScheduler([td.Cpu(threads=4)]) as s:
        s.run(work, np.ones(8), out=outs)
    assert not outs[0].any() and outs[1] == 4


def test_many_products_at_once_start_no_more_threads():
    a, product = np.ones((256, 256), np.float32), td.pipeline(np.matmul)
    before = len(os.listdir("/proc/self/task"))
    with td.BlockingScheduler([td.Cpu(threads=4)]) as s:
        jobs = [s.submit(work, a, a) for work in [product, np.matmul] * 32]
        during = len(os.listdir("/proc/self/task"))
        assert all((job.result() == 256).all() for job in jobs)
    assert during <= before + 4 + 3 + 6  # workers, helpers; background, reaper and builder
