"""The error function, which NumPy lacks, to within 5 ulp."""

from collections.abc import Sequence

import numpy as np

from ...memory.info import Array

# erf(x) = tanh(x P(x²)): a minimax fit on [0, 4], highest power first. Beyond it, erf rounds to 1.
SINGLE = (
    *(1.41856901e-07, -5.66854806e-06, 8.76377089e-05, -0.000619785453, -0.000191830099),
    *(0.102769054, 1.12837923),
)
# erf(x) = 1 - exp(-x (x + P(x / (x + 3)))): a Chebyshev fit on [0, 6].
DOUBLE = (
    *(-8.641411470168245, 53.97071038350014, -157.61780514383784, 285.26930555551655),
    *(-358.0908141451806, 330.6505871374891, -232.19262303158888, 126.19665103738403),
    *(-53.63534401556687, 18.130201170639218, -4.9093365030288405, 0.8671983425332198),
    *(-0.11665617145595479, 0.17719725918299944, 0.02981272632394926, -0.16868040221847055),
    *(-0.1447427755761508, 0.11837083940664321, 0.2432981031947536, -0.16518725313683788),
    *(-1.0901406828974345, 1.1283791670955128),
)


def erf(x: Array, *, out: Array | None = None) -> Array:
    """The error function of an array of floats, in its dtype."""
    if out is None:
        out = np.empty_like(x)
    if x.dtype == np.float64:
        size = np.minimum(np.abs(x), 6)
        exponent = _polynomial(DOUBLE, size / (size + 3))
        exponent += size
        exponent *= -size
        return np.copysign(np.expm1(exponent), x, out=out)
    clipped = np.clip(x.astype(np.float32, copy=False), -4, 4)
    argument = _polynomial(SINGLE, clipped * clipped)
    argument *= clipped
    return np.tanh(argument, out=out, casting="unsafe")


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total
