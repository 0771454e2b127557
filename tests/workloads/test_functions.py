"""The `td` functions: on arrays against independent references, then recorded against that."""

import itertools

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import scipy.stats

from support.oracle import FLOATS, assert_same, sample
from treadle.errors import ValidationError
from treadle.workloads import functions as td

IMAGES = sample((2, 4, 9, 11))
REFERENCES = {
    td.relu: lambda x: x * (x > 0),
    td.leaky_relu: lambda x: np.maximum(x, x / 100),
    td.elu: lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
    td.sigmoid: scipy.special.expit,
    td.silu: lambda x: x * scipy.special.expit(x),
    td.softplus: lambda x: np.logaddexp(x, 0),
    td.hard_sigmoid: lambda x: np.clip(x + 3, 0, 6) / 6,
    td.hard_swish: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    td.erf: scipy.special.erf,
    td.gelu: lambda x: x * scipy.stats.norm.cdf(x),
    td.softmax: lambda x: scipy.special.softmax(x, -1),
    td.log_softmax: lambda x: scipy.special.log_softmax(x, -1),
    td.layer_norm: lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5),
    td.rms_norm: lambda x: x / np.sqrt(np.mean(x**2, 1)[:, None] + 1e-5),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_and_normalisations(check, dtype):
    x = sample((5, 33), dtype)
    x[0, :2] = 1000, -1000
    results = check(lambda x: [function(x) for function in REFERENCES], x, tolerance=2e-6)
    expected = [reference(x.astype("f8")).astype(dtype) for reference in REFERENCES.values()]
    assert_same(results, expected, tolerance=2e-6)


def test_options_of_activations_and_normalisations(check):
    x, weight, bias = sample((5, 8)), sample(8, seed=1), sample(8, seed=2)
    gelu, normal, shares = check(
        lambda x: (td.gelu(x, True), td.layer_norm(x, weight, bias, (0, 1), 0), td.softmax(x, 0)),
        x,
        tolerance=1e-5,
    )
    assert 1e-5 < abs(gelu - td.gelu(x)).max() < 1e-3
    assert_same(normal, scipy.stats.zscore(x, None) * weight + bias, tolerance=1e-5)
    assert_same(shares, scipy.special.softmax(x, 0), tolerance=1e-5)


def test_cast_clamps(check):
    def body(f, i):
        return td.cast(f, "i1"), td.cast(i, "u1"), td.cast(i, "u1", saturate=True), td.cast(i, "i8")

    results = check(body, np.array([np.nan, 1e9, -np.inf, -1.9]), np.array([-1, 300, 7]))
    expected = [[0, 127, -128, -1], [255, 44, 7], [0, 255, 7], [-1, 300, 7]]
    assert [result.tolist() for result in results] == expected


def test_quantisation(check):
    def body(x):
        rows = td.quantize(x, [1, 0.5], [0, 10], "u1", axis=0)
        return td.quantize(x, 1, 1), rows, td.dequantize(rows, [1, 0.5], [0, 10], axis=0)

    whole, rows, back = check(body, np.array([[0.5, 1.5, 2.5, 999], [-1, -9, 1.25, 3]], "f4"))
    assert whole.tolist() == [[1, 3, 3, 127], [0, -8, 2, 4]]
    assert rows.tolist() == [[0, 2, 2, 255], [8, 0, 12, 16]]
    assert_same(back, np.array([[0, 2, 2, 255], [-1, -5, 1, 3]], "f4"))


@pytest.mark.parametrize(
    ("shape", "stride", "padding", "dilation", "groups"),
    [
        ((3, 4, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1),
        ((6, 2, 2, 3), (2, 3), ((0, 1), (2, 0)), (2, 1), 2),
        ((6, 2, 4, 4), (3, 4), ((0, 0), (1, 1)), (1, 1), 2),
        ((4, 1, 3, 3), (2, 2), ((1, 1), (1, 1)), (1, 2), 4),
        ((5, 4, 1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1), 1),
    ],
)
def test_conv2d(check, shape, stride, padding, dilation, groups):
    weight, bias = sample(shape, seed=1) / 9, sample(shape[0], seed=2)
    result = check(
        td.conv2d, IMAGES, weight, bias, stride, padding, dilation, groups, tolerance=1e-5
    )
    padded = np.pad(IMAGES.astype("f8"), ((0, 0), (0, 0), *padding))
    count, depth, height, width = shape
    spans = np.subtract(padded.shape[2:], np.multiply(dilation, (height - 1, width - 1)))
    expected = np.empty((2, count, *-(-spans // stride)), "f4")
    for n, f, row, column in np.ndindex(expected.shape):
        group = padded[n, f // (count // groups) * depth :][:depth]
        patch = group[:, row * stride[0] :: dilation[0], column * stride[1] :: dilation[1]]
        expected[n, f, row, column] = (patch[:, :height, :width] * weight[f]).sum() + bias[f]
    assert_same(result, expected, tolerance=1e-5)


def test_pooling(check):
    def body(x, i):
        means = td.avg_pool2d(x, 3, 2, 1), td.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        return td.max_pool2d(x, 3, 2, 1), *means, td.max_pool2d(i, 2)

    i = sample((4, 6), "i1")
    peaks, padded_means, means, blocks = check(body, IMAGES, i, tolerance=1e-6)
    assert peaks.shape == (2, 4, 5, 6)
    for row, column in itertools.product(range(5), range(6)):
        window = IMAGES[
            ..., max(2 * row - 1, 0) : 2 * row + 2, max(2 * column - 1, 0) : 2 * column + 2
        ]
        assert_same(peaks[..., row, column], window.max((2, 3)))
        assert_same(padded_means[..., row, column], window.sum((2, 3)) / 9, tolerance=1e-6)
        assert_same(means[..., row, column], window.mean((2, 3)), tolerance=1e-6)
    assert_same(blocks, i.reshape(2, 2, 3, 2).max((1, 3)))


@pytest.mark.parametrize(("mode", "order"), [("nearest", 0), ("bilinear", 1)])
def test_resize(check, mode, order):
    def body(x, photo):
        return td.resize(x, (5, 23), mode), td.resize(photo, (5, 23), mode, axes=(0, 1))

    def zoom(x, factors):
        return scipy.ndimage.zoom(x, factors, order=order, mode="nearest", grid_mode=True)

    photo = sample((9, 11, 3), "u1")
    planes, pixels = check(body, IMAGES, photo)
    assert_same(planes, zoom(IMAGES, (1, 1, 5 / 9, 23 / 11)), tolerance=1e-5)
    assert pixels.dtype == "u1"
    assert abs(pixels - zoom(photo.astype("f8"), (5 / 9, 23 / 11, 1))).max() <= 0.501


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: td.cast(x, "c8"), "dtype"),
        (lambda x: td.softmax(x, 4), "axis 4"),
        (lambda x: td.layer_norm(x[0, 0, 0], x[0, 0]), "weight"),
        (lambda x: td.quantize(x, [1, 2]), "axis="),
        (lambda x: td.quantize(x, [1, 2], axis=1), "axis 1 has 4"),
        (lambda x: td.dequantize(x, 1), "integers"),
        (lambda x: td.conv2d(x, np.ones((2, 3, 1, 1))), "4 channels"),
        (lambda x: td.conv2d(x, np.ones((2, 4, 1, 1)), stride=0), "stride"),
        (lambda x: td.max_pool2d(x, 10), "window spans"),
        (lambda x: td.resize(x, 4, "cubic"), "mode"),
    ],
)
def test_mistakes_name_the_argument(mistake, words):
    with pytest.raises(ValidationError, match=words):
        mistake(IMAGES)
