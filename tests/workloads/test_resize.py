"""`td.resize` against Pillow."""

import functools

import numpy as np
import pytest
from PIL import Image

import treadle as td
from support.oracle import assert_same, sample

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
modes = pytest.mark.parametrize("mode", FILTERS)


def pillows(image, size, mode):
    return np.asarray(Image.fromarray(image).resize(size[::-1], FILTERS[mode]))


@modes
@pytest.mark.parametrize("size", [(1, 1), (9, 16), (31, 20), (50, 64), (70, 7), (100, 150)])
def test_antialiasing_is_pillows(mode, size):
    photo, plane = sample((31, 64, 3), "u1"), sample((31, 64))
    assert_same(td.resize(photo, size, mode, (0, 1), antialias=True), pillows(photo, size, mode))
    assert_same(td.resize(plane, size, mode, antialias=True), pillows(plane, size, mode), 1e-5)


def test_bicubic_without_antialiasing_keeps_its_width():
    plane = sample((8, 12))
    assert_same(td.resize(plane, (20, 30), "bicubic"), pillows(plane, (20, 30), "bicubic"), 1e-5)
    assert_same(td.resize(plane, (8, 4), "bicubic"), plane[:, 1::3], 1e-6)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "f2", "f8"])
def test_other_dtypes_keep_a_flat_image(dtype):
    image = np.full((2, 9, 14), 100).astype(dtype)
    assert_same(td.resize(image, (4, 20), "bicubic", antialias=True), image[:, :4, [0] * 20], 1e-6)


@modes
def test_on_each_device(check, mode):
    def body(photo, planes):
        return (
            td.resize(photo, (24, 40), mode, (0, 1), antialias=True),
            td.resize(planes, (50, 9), mode, antialias=True),
        )

    check(body, sample((75, 131, 3), "u1"), sample((2, 30, 41)), tolerance=1e-5)


def test_photos_of_new_sizes_share_their_kernels():
    work = td.pipeline(lambda x: td.resize(x, (64, 64), "bicubic", (0, 1), antialias=True))
    with td.BlockingScheduler([td.Cpu()]) as s:
        for height, width in np.random.default_rng(0).integers(40, 900, (30, 2)):
            photo = sample((height, width, 3), "u1")
            assert_same(s.run(work, photo, device="cpu"), pillows(photo, (64, 64), "bicubic"))
        assert s.stats().builds <= 6


def test_a_remembered_resize_brings_its_own_weights():
    """The second of two calls finds them among the inputs, where another pipeline has none."""

    def shrink(x):
        return td.resize(x, (5, 6), antialias=True)

    def only_second(a, b, scalars):
        return sum([a[0, 0]] + [0.5] * scalars) + shrink(b)

    a, b = sample((2, 20, 30))
    with td.BlockingScheduler([td.Cpu()]) as s:
        for _ in range(2):
            both = s.run(td.pipeline(lambda a, b: shrink(a) + shrink(b)), a, b)
            assert_same(both, shrink(a) + shrink(b), 1e-5)
            for scalars in range(8):
                work = td.pipeline(functools.partial(only_second, scalars=scalars))
                assert_same(s.run(work, a, b), only_second(a, b, scalars), 1e-5)
