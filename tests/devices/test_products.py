"""Matrix products at the edges of their tiles and panels."""

import numpy as np
import pytest

import treadle as td

SHAPES = [(1, 1, 2), (7, 129, 16), (9, 256, 32), (13, 300, 33), (130, 5, 64), (131, 130, 129)]
#: Few rows, for which a tile is several panels wide.
SHAPES += [(2, 70, 1000), (16, 100, 777), (45, 33, 400)]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
async def test_narrow_and_wide_products_in_both_layouts(configuration, dtype):
    random, multiply = np.random.default_rng(0), td.pipeline(np.matmul)
    async with configuration.open() as s:
        for rows, depth, columns in SHAPES:
            # Small integers, so that every order of summation is exact.
            a = random.integers(-9, 9, (rows, depth)).astype(dtype)
            b = random.integers(-9, 9, (depth, columns)).astype(dtype)
            for right in b, np.asfortranarray(b):
                product = await s.run(multiply, a, right, device=configuration.device)
                assert np.array_equal(product, a @ b), (rows, depth, columns)
