import itertools

import numpy as np
import pytest

from support.oracle import assert_same, sample
from treadle.workloads.folding import FOLDS, fold


@pytest.mark.parametrize("shape", [(67, 3, 19), (1, 531, 8), (2, 3, 2), (3001, 1, 3)])
def test_folds_match_numpy_along_any_axes_in_any_layout(shape):
    x = sample(shape, "i4") | 1
    layouts = x, x.T, x[::-1, :, ::2], np.broadcast_to(x[:1], shape), x.astype(">i4")
    every_axes = [axes for n in range(4) for axes in itertools.combinations(range(3), n)]
    for (operation, ufunc), array, axes in itertools.product(FOLDS.items(), layouts, every_axes):
        result = fold(operation, array, axes)
        assert_same(result, ufunc.reduce(array, axes, "i4", keepdims=True))
        assert not np.may_share_memory(result, array)
