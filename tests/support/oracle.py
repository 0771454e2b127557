"""The one comparison with NumPy that workload tests go through."""

import ml_dtypes
import numpy as np

from treadle.memory.info import COMPUTE_DTYPES, FLOAT_DTYPES
from treadle.workloads.ir.dataflow import Constant
from treadle.workloads.pipeline import Recordable, pipeline

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = sorted(
    [*COMPUTE_DTYPES.built_in, BFLOAT16], key=lambda dtype: (dtype in FLOAT_DTYPES, dtype.name)
)
FLOATS = [dtype for dtype in DTYPES if dtype in FLOAT_DTYPES]
INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu"]


def sample(shape, dtype="f4", seed=0):
    """Seeded values: floats around ±3, integers over their whole range."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype in FLOAT_DTYPES:
        return np.asarray(3 * random.standard_normal(shape)).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))


def evaluate(work, *args):
    """Records `work` and runs its dataflow with plain NumPy, with no scheduler and no fallback."""
    call = (work if isinstance(work, Recordable) else pipeline(work)).record(args, {})
    arrays = [each.array if isinstance(each, Constant) else each for each in call.tensors]
    with np.errstate(all="ignore"):
        results = call.dataflow.evaluate(arrays, call.scalars)
    call.dataflow.raise_failed_check(results)
    return call.assemble(results[: len(call.dataflow.outputs)])


def checker(run):
    """`check(function, *args, tolerance=None)`: compares `run(pipeline, *args)` with NumPy."""

    def check(function, *args, tolerance=None):
        with np.errstate(all="ignore"):
            expected = function(*args)
            actual = run(
                function if isinstance(function, Recordable) else pipeline(function), *args
            )
        assert_same(actual, expected, tolerance)
        _assert_fresh(list(_leaves(actual)), list(_leaves(args)))
        return actual

    return check


def assert_same(actual, expected, tolerance=None, where="result"):
    """The same containers, shapes, dtypes and bits, except for NaN payloads.

    A `tolerance` is float32's allowed error, relative to `max(1, abs(expected))`. It shrinks with
    float64's precision, and is at least two steps of a 16-bit float. Integers stay exact.
    """
    if isinstance(expected, tuple | list | dict):
        assert type(actual) is type(expected) and len(actual) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{where} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    )
    if actual.dtype.kind == "c":
        assert_same((actual.real, actual.imag), (expected.real, expected.imag), tolerance, where)
        return
    bits = f"u{actual.itemsize}"
    right = actual.view(bits) == expected.view(bits)
    if actual.dtype in FLOAT_DTYPES:
        with np.errstate(all="ignore"):
            got, wanted = actual.astype("f8"), expected.astype("f8")
            right |= np.isnan(got) & np.isnan(wanted)
            if tolerance is not None:
                allowed = _scaled(tolerance, actual.dtype) * np.maximum(1, abs(wanted))
                right |= np.isfinite(wanted) & (abs(got - wanted) <= allowed)
    assert right.all(), (
        f"{where} differs in {np.sum(~right)} of {right.size} places, first at "
        f"{np.argwhere(~right)[0]}: {actual[~right][:4]!r}, not {expected[~right][:4]!r}"
    )


def _scaled(tolerance, dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    return max(tolerance, 2 * step) if dtype.itemsize == 2 else tolerance * step * 2**23


def _leaves(value):
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _assert_fresh(results, arguments):
    others = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    for result in results:
        assert type(result) is np.ndarray and result.flags.c_contiguous and result.flags.writeable
        assert not any(np.may_share_memory(result, other) for other in others)
        others.append(result)
