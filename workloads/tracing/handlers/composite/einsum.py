"""`np.einsum`, as matrix products taken from left to right."""

import math
from collections import Counter
from typing import Any

import numpy as np

from ....reference.dtypes import widened
from ...registry import implements
from ...tracers.recording import current
from ...tracers.tracer import as_tracer, fresh
from ..pointwise import computable

#: Labels for the axes that `...` stands for.
_SPARE = "".join(map(chr, range(0x100, 0x140)))


def _labels(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = _SPARE[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare)


def _grouped(x: Any, labels: str, *groups: str) -> Any:
    """`x` with one axis for each group of labels, summed over those that are in none."""
    kept = [labels.index(label) for label in "".join(groups)]
    rest = [axis for axis in range(x.ndim) if axis not in kept]
    lengths = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    return x.transpose(kept + rest).sum(tuple(range(len(kept), x.ndim)), x.dtype).reshape(lengths)


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        current().refuse("einsum is recorded only with its subscripts as text")
    arrays: list[Any] = [as_tracer(operand) for operand in operands]
    # A call on tiny arrays lets NumPy validate the subscripts.
    np.einsum(subscripts, *(np.zeros((1,) * array.ndim) for array in arrays))
    terms, wanted = _labels(subscripts, [array.ndim for array in arrays])
    if any(len(set(term)) < len(term) for term in terms):
        current().refuse("einsum is not recorded with a label twice in one operand")
    if len(arrays) == 1 and len(wanted) == len(terms[0]):
        return arrays[0].transpose([terms[0].index(label) for label in wanted])
    lengths: dict[str, int] = {}
    for term, array in zip(terms, arrays, strict=True):
        for label, length in zip(term, array.shape, strict=True):
            (lengths[label],) = np.broadcast_shapes(lengths.get(label, 1), length)
    dtype = computable(np.result_type(*arrays))
    x, *others = (
        np.broadcast_to(array.astype(dtype).astype(widened(dtype)), [lengths[n] for n in term])
        for term, array in zip(terms, arrays, strict=True)
    )
    labels = terms[0]
    for position, other in enumerate(others, 1):
        term, needed = terms[position], wanted + "".join(terms[position + 1 :])
        batch = "".join(n for n in labels if n in term and n in needed)
        inner = "".join(n for n in labels if n in term and n not in needed)
        rows = "".join(n for n in labels if n not in term and n in needed)
        columns = "".join(n for n in term if n not in labels and n in needed)
        a, b = _grouped(x, labels, batch, rows, inner), _grouped(other, term, batch, inner, columns)
        labels = batch + rows + columns
        # Without rows or columns this is a dot product, which fuses if written as a sum.
        x = a @ b if rows or columns else (a[:, 0] * b[..., 0]).sum(1, a.dtype)
        x = x.reshape([lengths[label] for label in labels])
    return fresh(_grouped(x, labels, *wanted).astype(dtype).node)
