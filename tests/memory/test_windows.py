"""A dataflow's windows compute what it does."""

import numpy as np
import pytest

import treadle as td
from treadle.scheduler.planning.tiling.axes import tilings
from treadle.workloads.ir.dataflow import Constant

X = np.random.default_rng(0).integers(0, 4, (6, 4, 10))
W = np.arange(100).reshape(10, 10)

#: Each with the axes of `X` along which it can be cut.
CASES = [
    (lambda x: x * W[0] + 1, [0, 1, 2]),
    (lambda x: x - x.max(axis=1, keepdims=True), [0, 2]),
    (lambda x: np.cumsum(x, axis=0), [1, 2]),
    (lambda x: x @ W @ W, [0, 1, None]),
    (lambda x: x @ x.transpose(0, 2, 1), [0]),
    (lambda x: (x.reshape(24, 10) @ W).reshape(6, 40), [0]),
    (lambda x: x.transpose(2, 0, 1)[:, ::-1], [2, 1]),
    (lambda x: x[1:] - x[:-1], [1, 2]),
    (lambda x: np.concatenate([x, -x], axis=1), [0, 2]),
    (lambda x: (x.sum(axis=2), x + 1), [0, 1]),
    (lambda x: np.broadcast_to(x, (2, 6, 4, 10)), [None, 0, 1, 2]),
    (lambda x: np.take(x, [3, 0], axis=1), [0, None, 2]),
    (lambda x: x - x.sum(), []),
    (lambda x: x.sum(), []),
]


@pytest.mark.parametrize(("function", "axes"), CASES)
def test_each_window_is_that_part_of_the_whole(function, axes):
    call = td.pipeline(function).record((X,), {})
    inputs = [each.array if isinstance(each, Constant) else each for each in call.tensors]
    whole = [*inputs, *call.dataflow.evaluate(inputs, call.scalars)]
    found = list(tilings(call.dataflow))
    assert [each.axes[0] for each in found] == axes
    for tiling in found:
        for unit in range(tiling.units):
            parts = [
                array if axis is None else np.split(array, tiling.units, axis)[unit]
                for array, axis in zip(whole, tiling.axes, strict=True)
            ]
            results = tiling.narrow(1).evaluate(parts[: len(inputs)], call.scalars)
            for result, expected in zip(results, parts[len(inputs) :], strict=True):
                assert np.array_equal(result, expected)
