"""Complex numbers in pipelines, on every device."""

import itertools

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, checker, evaluate, sample

DTYPES = [np.dtype("c8"), np.dtype("c16")]
both = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def numbers(shape, dtype="c8", seed=0):
    return (sample(shape, "f8", seed) + 1j * sample(shape, "f8", seed + 100)).astype(dtype)


def grid(values, dtype):
    return np.array([complex(*pair) for pair in itertools.product(values, repeat=2)], dtype)


@pytest.fixture(scope="module")
def run(configuration):
    with td.BlockingScheduler(configuration.devices) as scheduler:
        yield lambda body, *args: scheduler.run(
            td.pipeline(body), *args, device=configuration.device
        )


def moved(z, x):
    y = z.copy()
    y[1:3, ::2] = 2j
    imaginary = y.imag
    y.real[0] = x[0]
    y.imag += 1
    y[y.real > 2] = 0
    return (
        *(z, z.T, z[::-1, 1], z[1, 2], z[[2, 0]], np.concatenate([z, x]), np.pad(z, 1), y),
        *(imaginary, z.real, x.imag, z.conj(), -z, z - 1, z + x, np.where(x > 0, z, 1j)),
        *(z.astype("c8"), z.astype("c16"), z.astype(bool), x.astype("c16"), np.zeros_like(z)),
        z[:0] + 1j,
    )


@both
def test_movement_and_casts_are_exact(check, dtype):
    z, x = numbers((5, 37), dtype), sample((5, 37))
    check(moved, z, x)
    checker(evaluate)(moved, z, x)
    check(lambda z: (z.ravel(), z + 1), z.T[::-1])
    check(lambda z: z + 1, z.astype(dtype.newbyteorder()))


def test_promotion_is_numpys():
    operands = [1j, np.complex64(2j), np.complex128(2j), 2, 0.5, np.float64(3), np.array([1j])]
    for dtype, other in itertools.product(["?", "u1", "i4", "f2", "f4", "f8", "c8"], operands):

        def body(x, other=other):
            return x * other, np.add(other, x), np.where(x == 1, x, other), x == other

        checker(evaluate)(body, np.arange(3).astype(dtype))


@both
def test_formulas(check, dtype):
    def body(z, w, x, scale):
        return (
            *(z * w * scale, z / w, x * np.exp(1j * x), abs(z) ** 2, np.angle(z, deg=True)),
            *(z**2, z**3, z**-1, z**0.5, (z / 4) ** 5, z**-2, z**0),
        )

    z, w = numbers((3, 41), dtype), numbers(41, dtype, 1)
    check(body, z, w, sample(41), 0.5 - 2j, tolerance=2e-5)


@both
def test_sums_and_products(check, dtype):
    def body(z, w, x):
        return (
            *(z.sum(), z.mean(0), z.cumsum(1), np.linalg.norm(z, axis=1), np.vdot(z, z + 1)),
            *(z @ w, z @ x, x.T @ w, np.einsum("ij,jk->ki", z, w)),
        )

    check(
        body, numbers((9, 300), dtype), numbers((300, 7), dtype), sample((300, 7)), tolerance=1e-3
    )


@both
def test_comparisons(check, dtype):
    z = grid([0, 1, -1, np.inf, np.nan], dtype)
    check(lambda a, b: (a == b, a != b, a < b, a <= b, a > b, a >= b), z[:, None], z)
    check(lambda z: (np.isnan(z), np.isinf(z), np.isfinite(z), z.any()), z)


def assert_close(actual, expected, z):
    """Within the documented bound, with the same infinities, NaNs and signs of zero."""
    limits = np.finfo(expected.dtype)
    parts = np.array([expected.real, expected.imag], "g")
    size = np.hypot(*np.where(np.isfinite(parts), parts, 0))
    for got, wanted in (actual.real, expected.real), (actual.imag, expected.imag):
        right = abs(got - wanted) <= 8 * (limits.eps * size + limits.smallest_subnormal)
        right |= (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        # C leaves a sign open where the operand isn't finite, and the other part is NaN or zero.
        is_open = ~np.isfinite(z) & (np.isnan(expected) | (expected == 0) | np.isnan(z))
        right |= is_open & (abs(got) == abs(wanted))
        right &= is_open | np.isnan(wanted) | (got != 0) | (np.signbit(got) == np.signbit(wanted))
        assert right.all(), (z[~right][:4], actual[~right][:4], expected[~right][:4])


@both
@pytest.mark.parametrize("ufunc", [np.exp, np.sqrt, np.log, np.sin, np.cos, np.absolute])
def test_functions_at_special_and_extreme_values(run, dtype, ufunc):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, 1e-20, 0.6, 0.8, 1, 3, np.log(limits.max) + 0.2]
    sizes += [1e4, limits.max, np.inf]
    z = np.append(grid([*sizes, *np.negative(sizes), np.nan], dtype), numbers(500, dtype))
    with np.errstate(all="ignore"):
        assert_close(run(lambda z: ufunc(z), z), ufunc(z), z)


@both
def test_arithmetic_at_special_values(check, dtype):
    z = grid([0.0, -0.0, 1, -2, np.inf, np.nan], dtype)
    check(lambda a, b: (a * b, a / b, np.reciprocal(b), b * 2, b**3), z[:, None], z, tolerance=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        *(np.tanh, np.max, np.prod, np.var, np.sign, np.nansum, np.nan_to_num, np.argmax),
        *(
            lambda z: z**1.5,
            lambda z: 2**z,
            lambda z: np.correlate(z, z),
            lambda z: np.isclose(z, 1),
        ),
        lambda z: z[z.real > 0].max(),
        lambda z: np.interp(z.real, [0, 1], [1j, 2j]),
        lambda z: np.prod(z.real, dtype="c8"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*plain function")
def test_the_rest_gives_numpys_answer(body):
    z = numbers(20)
    with td.BlockingScheduler([td.Cpu()]) as scheduler:
        assert_same(scheduler.run(td.pipeline(lambda z: body(z)), z, device="cpu"), body(z), 1e-5)


def test_complex_arrays_stream_within_a_limit(configuration):
    z = numbers((600, 500), "c16")

    def body(z):
        return z.conj() - z[::-1].real, (z - z.mean()).imag

    with td.BlockingScheduler(configuration.devices, memory_limit=1 << 20) as scheduler:
        result = scheduler.run(td.pipeline(body), z, device=configuration.device)
    assert_same(result, body(z), 1e-5)
