"""`td.workload`, `td.Kernel` and `td.Hints`."""

import math
import pickle

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, evaluate, sample
from treadle.errors import UnsupportedError, ValidationError
from treadle.memory.info import TensorInfo
from treadle.workloads.custom import workload
from treadle.workloads.graph import trace
from treadle.workloads.ir.extern import Kernel
from treadle.workloads.ir.hints import Hints

X = sample((6, 4))
KERNEL = Kernel(
    """
    kernel void spread(global const float *x, float by, global const float *y,
                       global float *low, global float *high) {
        size_t i = get_global_id(0);
        low[i] = x[i] - by;
        high[i] = y[i] + by;
    }""",
    "spread",
)


def infer_spread(x, by, y):
    return x, y


def spread_on_cpu(x, by, y, low, high):
    np.subtract(x, by, out=low)
    np.add(y, by, out=high)


spread = workload(infer=infer_spread, cpu=spread_on_cpu, opencl=KERNEL, hints=Hints())


def test_on_plain_arrays_it_runs_cpu():
    assert_same(pickle.loads(pickle.dumps(spread))(X, 2, -X), (X - 2, -X + 2))


def test_alone_and_between_built_in_work(check):
    check(spread, X, np.float32(2), X[::-1])
    check(lambda x: spread(x.T * 2, np.float32(3), X.T)[1].max(0) + 1, X)


def test_in_a_graph_in_a_pipeline(check):
    graph = trace(spread, X, np.float32(2), X)
    check(lambda x: graph(x + 7, np.float32(2), x), X)


def test_a_use_describes_itself():
    marker = object()
    call = spread.record((X, marker, X), {})
    use = call.dataflow.outputs[0].operands[0].workload
    assert use.arrange("ab", call.scalars) == ["a", marker, "b"]
    assert use.work_sizes(call.scalars) == ((24,), None)
    assert call.dataflow.cost == math.inf


def test_sizes_may_be_functions_of_the_arguments():
    kernel = Kernel("…", "k", global_size=lambda x, n: x.shape, local_size=lambda x, n: (n, 1))
    rows = workload(infer=lambda x, n: x, opencl=kernel)
    call = rows.record((X, 3), {})
    assert call.dataflow.outputs[0].operands[0].workload.work_sizes(call.scalars) == (
        (6, 4),
        (3, 1),
    )
    with pytest.raises(ValidationError, match="doesn't divide"):
        rows.record((X, 4), {})
    with pytest.raises(UnsupportedError, match="only an OpenCL kernel"):
        rows(X, 3)


def test_inputs_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        evaluate(workload(infer=lambda x: x, cpu=lambda x, out: x.fill(0)), X)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: workload(infer=infer_spread), "cpu="),
        (lambda: workload(infer=TensorInfo(3, "f4"), cpu=print), "infer"),
        (lambda: workload(infer=infer_spread, opencl="kernel void k() {}"), r"td\.Kernel"),
        (lambda: workload(infer=lambda x: x.shape, cpu=print)(X), "TensorInfo"),
        (lambda: workload(infer=lambda x: x, cpu=print, hints=Hints(2))(X), "split_axis"),
        (lambda: spread(X, by=2, y=X), "by position"),
        (lambda: Kernel("…", "k", local_size=0), "local_size"),
        (lambda: Kernel("…", "k", global_size=(1, 2, 3, 4)), "global_size"),
        (lambda: Hints(split_axis=(0, 0)), "split_axis"),
        (lambda: Hints(strategy="fast"), "strategy"),
        (lambda: Hints(min_size=0), "min_size"),
    ],
)
def test_mistakes_name_the_argument(mistake, words):
    with pytest.raises(ValidationError, match=words):
        mistake()


def test_complex_arrays_reach_a_workload(check):
    source = """
    kernel void turn(global const float2 *z, global float2 *turned, global float *real) {
        size_t i = get_global_id(0);
        turned[i] = (float2)(-z[i].y, z[i].x);
        real[i] = z[i].x;
    }"""

    def on_cpu(z, turned, real):
        turned.real, turned.imag, real[...] = -z.imag, z.real, z.real

    turn = workload(
        infer=lambda z: (z, TensorInfo(z.shape, "f4")), cpu=on_cpu, opencl=Kernel(source, "turn")
    )

    def body(z):
        turned, real = turn(turn(z)[0])
        return turned, real + 1

    z = X + 1j * X[::-1]
    for layout in (z, z.T[::-1]):
        check(body, layout)


def test_complex128_is_rearranged_for_a_workload():
    double = workload(infer=lambda z: z, cpu=lambda z, out: np.multiply(z, 2, out=out))
    z = (X + 1j * X[::-1]).astype("c16").T[::-1]
    with td.BlockingScheduler([td.Cpu()]) as scheduler:
        assert np.array_equal(scheduler.run(double, z, device="cpu"), 2 * z)
