"""Dataflows that reach each part of the kernel generator."""

from unittest import mock

import numpy as np

from support.dataflows import cast, elementwise
from treadle.devices.codegen.schedules.gpu import teams
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import apply
from treadle.workloads.reference.elementwise import UFUNCS

F2, F4, F8, U1, I4, I8 = map(np.dtype, ["f2", "f4", "f8", "u1", "i4", "i8"])


def holding_rows():
    """Within this, a GPU keeps rows in registers, as it otherwise does only in large arrays."""
    return mock.patch.object(teams, "_HOLDING_BYTES", 0)


def streaming_stores():
    """Within this, a CPU's outputs bypass the caches, as otherwise only large ones do."""
    return mock.patch("treadle.devices.codegen.schedules.cpu.simd.caches._BYPASS_BYTES", 0)


def whole_numbers(shape, dtype=F4):
    """Sums of these are exact in any order."""
    return np.random.default_rng(0).integers(0, 8, shape).astype(dtype)


def reduction(ufunc, x, *axes):
    return apply(p.Reduce(UFUNCS[ufunc], axes), x)


def transpose(x, *axes):
    shape = tuple(x.info.shape[axis] for axis in axes)
    return apply(p.View(shape, (0,) * len(axes), axes, (1,) * len(axes)), x)


def photo(pixels):
    x = elementwise(np.multiply, cast(pixels, F4), apply(p.Scalar(0, F4)))
    return [cast(transpose(x, 2, 0, 1), F2), reduction(np.add, x, 0, 1)]


def softmax(x, axis=1):
    grown = elementwise(np.exp, elementwise(np.subtract, x, reduction(np.maximum, x, axis)))
    return [elementwise(np.divide, grown, reduction(np.add, grown, axis))]


def below_maximum(x, axis=1):
    """Two passes, like a softmax, but exact."""
    return [elementwise(np.subtract, x, reduction(np.maximum, x, axis))]


def stencil(x):
    shape = tuple(length - 2 for length in x.info.shape)
    starts = [(0, 1), (1, 0), (1, 2), (2, 1)]
    total, *others = [apply(p.View(shape, start, (0, 1), (1, 1)), x) for start in starts]
    for other in others:
        total = elementwise(np.add, total, other)
    return [total]
