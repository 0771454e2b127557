"""Each of a GPU's tiles for matrix products, which otherwise only large products would reach."""

from unittest import mock

import numpy as np
import pytest

from support.dataflows import check_case
from support.kernels import transpose, whole_numbers
from support.recipes import Runner, case_of
from treadle.devices.codegen.schedules.gpu import product
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import apply


@pytest.mark.parametrize("tile", product.TILES, ids=str)
def test_ragged_edges_and_slabs(tile):
    def plain(a, b):
        return [apply(p.MatMul(), a, b)]

    def turned(a, b):
        return plain(transpose(a, 0, 2, 1), transpose(b, 0, 2, 1))

    with mock.patch.object(product, "TILES", (tile,)):
        for depth in 3, tile.depth, 2 * tile.depth + 1:
            a, b = whole_numbers((1, 259, depth)), whole_numbers((1, depth, 131)) + 1
            check_case(case_of(plain, a, b), run=Runner(False))
        a, b = (np.ascontiguousarray(each.transpose(0, 2, 1)) for each in (a, b))
        check_case(case_of(turned, a, b), run=Runner(False))
