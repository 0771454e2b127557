"""What a user drops is let go: work with all that it holds, and a scheduler itself."""

import functools
import gc
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref

import numpy as np
import onnx
import pytest
import trio

import treadle as td
from support.frontends import PATIENCE, Gate
from treadle.devices.opencl.program_cache import ProgramCache

X = np.ones(1000, np.float32)
TABLE_BYTES = 8 << 20
COPY = """__kernel void copy(__global const float *x, __global float *y) {
    y[get_global_id(0)] = x[get_global_id(0)];
}"""


def workload(table):
    def cpu(x, out):
        out[...] = x * table[0]

    kernel = td.Kernel(COPY, "copy", global_size=lambda x: x.size * int(table[0]))
    return td.workload(infer=lambda x: td.TensorInfo(x.shape, table.dtype), cpu=cpu, opencl=kernel)


def pipeline(table):
    inner = workload(table)
    return td.pipeline(lambda x: inner(x) * table[: len(x)])


def graph(table):
    return td.trace(pipeline(table), X)


def graph_in_a_pipeline(table):
    inner = td.trace(td.pipeline(lambda x: (x[:1] * table)[: len(x)]), X)
    outer = graph(table)
    return td.pipeline(lambda x: outer(inner(x * 1)))


def partial(table):
    return functools.partial(td.pipeline(lambda table, x: x * table[: len(x)]), table)


def local_class(table):
    class Scale:
        def __call__(self, x):
            return x * table[: len(x)]

    return td.pipeline(Scale())


def model(table):
    proto = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        m (float[N] x) => (float[N] y) { index = Cast <to = 7> (x)  y = Gather(table, index) }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return td.load_onnx(proto)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        gc.collect()


@pytest.fixture
def tables():
    """Counts the large NumPy arrays that are alive, whoever copied them."""

    def count():
        only_numpy = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        traces = tracemalloc.take_snapshot().filter_traces(only_numpy).traces
        return sum(trace.size >= TABLE_BYTES for trace in traces)

    tracemalloc.start()
    yield count
    tracemalloc.stop()


@pytest.mark.parametrize(
    "make", [workload, pipeline, graph, graph_in_a_pipeline, partial, local_class, model]
)
def test_what_work_holds_goes_with_it(configuration, make, tables):
    with td.BlockingScheduler(configuration.devices) as s:
        work = make(np.ones(TABLE_BYTES // 4, np.float32))
        assert np.ravel(s.run(work, X, device=configuration.device)).tolist() == X.tolist()
        assert tables()
        del work
        wait_until(lambda: not tables())  # a worker may still be on its way out of the job


def test_a_dropped_scheduler_warns_finishes_its_jobs_and_leaves_no_thread():
    before, gate = set(threading.enumerate()), Gate()
    s = td.BlockingScheduler([td.Cpu()])
    job, negate = s.submit(gate, 5), s.batched(np.negative)
    del s
    assert negate(1) == -1
    with pytest.warns(ResourceWarning, match="never closed"):
        del negate
    gate.open()
    assert job.result() == 5
    wait_until(lambda: before.issuperset(threading.enumerate()))


def test_a_dropped_scheduler_does_not_hold_up_the_exit():
    script = """import time, treadle as td
td.BlockingScheduler([td.Cpu()]).submit(time.sleep, 3600)
print(td.BlockingScheduler([td.Cpu()]).run(abs, -1))"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


async def test_a_job_cancelled_during_a_build_lets_go_of_its_arguments_at_once(monkeypatch):
    started, gate, build = threading.Event(), threading.Event(), ProgramCache._build

    def slow_build(*args):
        started.set()
        gate.wait()
        return build(*args)

    monkeypatch.setattr(ProgramCache, "_build", slow_build)
    async with td.open_scheduler() as s:
        try:
            x = np.ones(1000, np.float32)
            watched = weakref.ref(x)
            async with trio.open_nursery() as nursery:
                negate = td.pipeline(lambda x: -x)
                nursery.start_soon(lambda x: s.run(negate, x, device="opencl"), x)
                await trio.to_thread.run_sync(started.wait)
                await trio.sleep(0.05)
                nursery.cancel_scope.cancel()
            del x
            with trio.fail_after(PATIENCE):
                while watched() is not None:
                    gc.collect()
                    await trio.sleep(0.01)
        finally:
            gate.set()
