import itertools

import numpy as np
import pytest

from support.oracle import assert_same, sample
from treadle.workloads.reference.axis_reduction import REDUCTIONS, reduce_axes
from treadle.workloads.reference.elementwise import UFUNCS


@pytest.mark.parametrize("shape", [(67, 3, 19), (1, 531, 8), (2, 3, 2), (3001, 1, 3)])
def test_folds_match_numpy_along_any_axes_in_any_layout(shape):
    x = sample(shape, "i4") | 1
    layouts = x, x.T, x[::-1, :, ::2], np.broadcast_to(x[:1], shape), x.astype(">i4")
    every_axes = [axes for n in range(4) for axes in itertools.combinations(range(3), n)]
    for (operation, ufunc), array, axes in itertools.product(
        REDUCTIONS.items(), layouts, every_axes
    ):
        result = reduce_axes(operation, array, axes)
        assert_same(result, ufunc.reduce(array, axes, "i4", keepdims=True))
        assert not np.may_share_memory(result, array)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(700, 9), (50, 257), (41, 1000), (3, 70_001), (18, 33, 600)])
def test_float_sums_are_tight_along_any_axis_in_any_layout(shape, dtype):
    x = np.full(shape, 0.1, dtype)
    layouts = x, x.T, x[::-1, 1:], x[..., ::2], np.broadcast_to(x[:1], shape)
    for array, axis in itertools.product(layouts, range(len(shape))):
        exact = x.flat[0] * array.shape[axis]
        error = abs(reduce_axes(UFUNCS[np.add], array, (axis,)) / exact - 1).max()
        assert error <= 3 * np.finfo(dtype).eps
