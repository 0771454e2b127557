"""Folds as C."""

from collections.abc import Sequence

import numpy as np

from ....workloads.dtypes import widened
from ....workloads.fused import Fold
from . import operations
from .code import Scope, innermost
from .kernel import Kernel, ctype
from .points import Point


class Folder:
    """Spells one fold. With `ranked`, it compares floats as integers."""

    def __init__(self, kernel: Kernel, fold: Fold, ranked: bool = False) -> None:
        self._kernel, self._fold = kernel, fold
        self._working = widened(fold.dtype)
        is_float = self._working.kind == "f"
        self._ranked = ranked and is_float and fold.operation.name in ("maximum", "minimum")
        self._dtype = np.dtype(f"i{self._working.itemsize}") if self._ranked else self._working
        #: The type of what is combined.
        self.ctype = ctype(self._dtype)
        #: Whether a long run of these needs its rounding errors kept.
        self.is_float_sum = is_float and fold.operation.name == "add"

    @property
    def identity(self) -> str:
        name = self._fold.operation.name
        if name in ("add", "multiply"):
            return "0" if name == "add" else "1"
        return self._extreme(highest=name == "minimum")

    def operand(self, point: Point) -> str:
        text = operations.widen(
            self._kernel, point.value(self._fold.operand).text, self._fold.dtype
        )
        if self._ranked:
            nan = self._extreme(highest=self._fold.operation.name == "maximum")
            text = self._kernel.call(f"rank_{ctype(self._working)}", text, nan)
        return text

    def combine(self, *texts: str) -> str:
        """Pairwise."""
        if len(texts) == 1:
            return texts[0]
        middle = len(texts) // 2
        halves = [self.combine(*texts[:middle]), self.combine(*texts[middle:])]
        return operations.apply(
            self._kernel, self._fold.operation, halves, self._dtype, self._dtype
        )

    def declare(self, scope: Scope) -> tuple[str, str]:
        """Variables for a total and its error. Only a float sum has an error."""
        total = scope.variable(self.ctype, self.identity, "total")
        return total, scope.variable(self.ctype, "0", "error") if self.is_float_sum else ""

    def accumulate(self, total: str, error: str, text: str) -> str:
        """A statement that adds to a total."""
        if self.is_float_sum:
            return (
                self._kernel.call(f"accumulate_{self.ctype}", f"&{total}", f"&{error}", text) + ";"
            )
        return f"{total} = {self.combine(total, text)};"

    def settle(self, total: str, error: str) -> str:
        return (
            self._kernel.call(f"settle_{self.ctype}", total, error) if self.is_float_sum else total
        )

    def result(self, text: str) -> tuple[str, str]:
        """The C type and expression of the fold's value."""
        if self._ranked:
            text = self._kernel.call(f"unrank_{ctype(self._working)}", text)
        return ctype(self._fold.dtype), operations.narrow(self._kernel, text, self._fold.dtype)

    def _extreme(self, highest: bool) -> str:
        if self._dtype.kind == "b":
            return "1" if highest else "0"
        if self._dtype.kind == "f":
            return "INFINITY" if highest else "-INFINITY"
        limits = np.iinfo(self._dtype)
        return operations.literal(limits.max if highest else limits.min, self._dtype)


def fold_unrolled(row: Point, elements: Sequence[Point]) -> None:
    """Folds a row all of whose `elements` have code of their own."""
    kernel, space = row.layouts.kernel, row.layouts.space
    for index, fold in space.folds.items():
        folder = Folder(kernel, fold)
        text = folder.combine(*[folder.operand(element) for element in elements])
        if folder.is_float_sum:
            text = folder.combine(folder.identity, text)  # As in NumPy, no sum is -0.
        scope = innermost(element.value(fold.operand).scope for element in elements)
        result = scope.define(*folder.result(text))
        for point in (row, *elements):
            point.known[index] = result
