"""The operations that complex ufuncs are lowered to, whose operands are all real parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...memory.info import Array
from .dtypes import complex_of
from .elementwise import Operation


def combine(real: Array, imaginary: Array, *, out: Array | None = None) -> Array:
    """Unlike `real + 1j * imaginary`, it keeps infinities and the signs of zeros."""
    if out is None:
        out = np.empty(np.broadcast(real, imaginary).shape, complex_of(real.dtype))
    out.real, out.imag = real, imaginary
    return out


#: Makes a complex number of its parts. No kernel sees it.
COMPLEX = Operation("complex", combine)


def _on_parts(ufunc: np.ufunc, cost: int, part: int) -> Operation:
    """One part of a ufunc, given its operands' parts. Its code is in `maths.complexes`."""

    def function(*parts: Array, out: Array | None = None) -> Array:
        result = ufunc(*map(combine, parts[::2], parts[1::2]))
        return np.positive((result.real, result.imag)[part], out=out)

    def code(k: Any, *parts: Any) -> Any:
        return getattr(k.complexes, ufunc.__name__)(*parts)[part]

    return Operation(f"complex_{ufunc.__name__}", function, cost, {"f": code})


_COSTS = {
    np.multiply: 2,
    np.square: 2,
    np.divide: 8,
    np.reciprocal: 6,
    np.sqrt: 15,
    np.exp: 30,
    np.log: 35,
    np.sin: 50,
    np.cos: 50,
}
#: For each ufunc, the operations that give the real and the imaginary part of its result.
BY_PART: dict[Callable[..., Any], tuple[Operation, Operation]] = {
    ufunc: (_on_parts(ufunc, cost, 0), _on_parts(ufunc, cost, 1)) for ufunc, cost in _COSTS.items()
}
#: The ufuncs that act on each part alone.
PARTWISE = frozenset([np.add, np.subtract, np.negative, np.positive, np.rint])
#: All the ufuncs that are recorded for complex operands.
LOWERED = frozenset(
    [
        *(*BY_PART, *PARTWISE, np.conjugate, np.absolute, np.isnan, np.isinf, np.isfinite),
        *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    ]
)
