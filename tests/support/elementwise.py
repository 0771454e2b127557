"""Operands for elementwise operations, and how far results are from the truth."""

import math

import ml_dtypes
import numpy as np

from support.oracle import BFLOAT16
from treadle.memory.info import COMPUTE_DTYPES, FLOAT_DTYPES
from treadle.workloads.reference.elementwise import ERF

DTYPES = sorted([*COMPUTE_DTYPES.built_in, BFLOAT16], key=str)
APPROXIMATE = {
    *("power", "float_power", "cbrt", "hypot", "exp", "exp2", "expm1", "log", "log2", "log10"),
    *("log1p", "logaddexp", "logaddexp2", "sin", "cos", "tan", "arcsin", "arccos", "arctan"),
    *("arctan2", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "erf"),
    *("deg2rad", "radians", "rad2deg", "degrees"),
}
SIGN_OF_ZERO_IS_FREE = {"maximum", "minimum", "fmax", "fmin", "sign"}


def edges(dtype):
    if dtype.kind == "b":
        return np.array([0, 1, 2, 255], np.uint8).view(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 8, 16, 31, 32, 63, 64, 127, 128, 255, 256, 2049, 65519, 65520]
        sizes += [2**24 + 1, 2**30 + 2**22 + 1, 2**31, 2**32, 2**53 + 1, 2**62 + 2**54 + 1]
        values = {*sizes, *[-size for size in sizes], limits.min, limits.max - 1, limits.max}
        return np.array(sorted(v for v in values if limits.min <= v <= limits.max), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 1e-8, 6e-8, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, math.pi, 7, 88.5, 89.2, 100, 128, 255.5]
    sizes += [709.5, 1000, 65519.9, 65520, 2**31, 2**32, 2**63, 2**64, 1e30, np.inf]
    sizes += [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, info.smallest_subnormal, info.tiny, info.max]
    sizes = np.array(sizes, np.float64)
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def operands(dtype):
    """Every pair of edge values, then random bits, then random values of everyday size."""
    rng, values = np.random.default_rng(0), edges(dtype)
    pairs = np.stack([np.repeat(values, len(values)), np.tile(values, len(values))])
    bits = np.frombuffer(rng.bytes(2 * 3001 * dtype.itemsize), dtype).reshape(2, -1)
    if dtype in FLOAT_DTYPES:
        bits = np.where(np.isnan(bits), values[-1], bits)  # Signalling NaNs upset C libraries.
    everyday = rng.normal(size=(2, 4000)) * rng.choice([0.5, 3, 30], (2, 4000))
    return np.concatenate([pairs, bits, everyday.astype(dtype)], axis=1)


def differences(found, wanted, signed_zeros=True):
    if found.dtype not in FLOAT_DTYPES:
        return found.view(f"u{found.itemsize}") != wanted.astype(f"u{found.itemsize}")
    same = (found == wanted) & ((np.signbit(found) == np.signbit(wanted)) | (not signed_zeros))
    return ~(same | np.isnan(found) & np.isnan(wanted))


def errors_in_ulp(operation, arguments, found):
    wide = [argument.astype(np.float64).astype(np.longdouble) for argument in arguments]
    if operation is ERF:
        true = np.array([math.erf(x) for x in wide[0]], np.longdouble)
    elif "power" in operation.name:  # glibc's long version takes -2**63 for odd.
        true = np.power(*wide, dtype=np.float64).astype(np.longdouble)
    else:
        true = operation.function(*wide)
    info = ml_dtypes.finfo(found.dtype)
    size = np.abs(true)
    if operation.name.startswith("logaddexp"):
        size = np.maximum(size, np.abs(np.maximum(*wide)))
    ulp = 2.0 ** (np.floor(np.log2(np.maximum(size, float(info.tiny)))) - info.nmant)
    errors = np.abs(found.astype(np.float64) - true) / ulp
    errors[(true == 0) & (np.signbit(found) != np.signbit(true))] = np.inf
    return np.where(differences(found, true.astype(np.float64).astype(found.dtype)), errors, 0)
