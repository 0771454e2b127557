"""The table of elementwise operations. To add one, add a row."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np


@attrs.frozen(eq=False)
class Operation:
    name: str
    #: The NumPy implementation, called like a ufunc: `function(*operands, out=array)`, where `out`
    #: has the result's dtype and may be left out, except for the two casts.
    function: Callable[..., Any]
    #: Work per element, in additions.
    cost: int = 1


def _todo(*operands: Any, out: Any = None) -> Any:
    raise NotImplementedError


#: `astype`, but a float out of an integer's range saturates, and NaN gives 0.
CAST = Operation("cast", _todo)
#: As `CAST`, and integers clamp instead of wrapping.
SATURATE = Operation("saturate", _todo)
WHERE = Operation("where", _todo)
ERF = Operation("erf", _todo, 20)

#: Operands arrive in the dtypes of the ufunc's loop, and all in the same one.
UFUNCS: dict[np.ufunc, Operation] = {
    ufunc: Operation(ufunc.__name__, ufunc) for ufunc in (np.add, np.multiply, np.maximum, np.minimum)
}
