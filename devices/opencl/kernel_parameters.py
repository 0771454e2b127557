"""What a kernel declares that it takes, and whether some arguments fit that."""

import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import ValidationError
from ...memory.allocation.memory_space import BlockView
from ...memory.info import DType
from .driver import cl

_DTYPES: dict[str, DType] = {
    name: np.dtype(code)
    for name, code in {
        "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
        "long": "i8", "ulong": "u8", "half": "f2", "float": "f4", "double": "f8",
    }.items()
}  # fmt: skip
_TYPE = re.compile(r"([a-z]+?)(2|3|4|8|16)?\*?")
#: An image is global too, and a driver may crash if it is given a buffer for one.
_OPAQUE = re.compile(r"\b(image[123]d\w*|sampler)_t$")


class KernelParameter(NamedTuple):
    declaration: str
    is_buffer: bool
    #: `None` for a type of the kernel's own, such as a struct.
    element: DType | None
    #: The lanes that a vector type takes up.
    lanes: int

    @property
    def alignment(self) -> int:
        return self.element.itemsize * self.lanes if self.element else 16


class KernelSignature:
    def __init__(self, kernel: Any) -> None:
        self.parameters = [_parameter(kernel, index) for index in range(kernel.num_args)]
        declarations = ", ".join(each.declaration for each in self.parameters)
        self._text = f"{kernel.function_name}({declarations})"

    def check(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with views as they are and scalars as the bytes of their declared type."""
        if len(arguments) != len(self.parameters):
            raise self._mismatch(f"it was given {len(arguments)} arguments, outputs included")
        return [self._fit(*pair) for pair in zip(self.parameters, arguments, strict=True)]

    def _fit(self, parameter: KernelParameter, value: Any) -> Any:
        element, declared = parameter.element, parameter.declaration
        if isinstance(value, BlockView):
            if not parameter.is_buffer or not _may_point_at(element, value.info.dtype):
                raise self._mismatch(f"`{declared}` was given an array of {value.info.dtype}")
            return value
        if "*" not in declared:
            if element is None or parameter.lanes > 1:
                if isinstance(value, np.generic | bytes):
                    return np.asarray(value).tobytes()  # pyright: ignore
            elif isinstance(
                value, np.bool_ | (numbers.Real if element.kind == "f" else numbers.Integral)
            ):
                try:
                    return element.type(np.asarray(value).item()).tobytes()  # pyright: ignore
                except OverflowError:
                    raise self._mismatch(f"`{declared}` can't hold {value}") from None
        raise self._mismatch(f"`{declared}` was given {value!r}")

    def _mismatch(self, detail: str) -> ValidationError:
        return ValidationError(f"the kernel's signature is {self._text}, but {detail}")


def _parameter(kernel: Any, index: int) -> KernelParameter:
    info, qualifiers = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    declared = kernel.get_arg_info(index, info.TYPE_NAME).rstrip("\0")
    space = kernel.get_arg_info(index, info.ADDRESS_QUALIFIER)
    if _OPAQUE.search(declared):
        raise ValidationError(
            f"the kernel {kernel.function_name} takes {declared}, but only buffers and numbers"
            " can be passed"
        )
    match = _TYPE.fullmatch(declared.replace("unsigned ", "u").replace(" ", ""))
    lanes = int(match[2] or 1) if match else 1
    return KernelParameter(
        f"{declared} {kernel.get_arg_info(index, info.NAME)}",
        space in (qualifiers.GLOBAL, qualifiers.CONSTANT),
        _DTYPES.get(match[1]) if match else None,
        4 if lanes == 3 else lanes,
    )


def _may_point_at(element: DType | None, dtype: DType) -> bool:
    """Bytes and unsigned integers may look at anything's bits; the rest must mean what it is."""
    if element is None or element.itemsize == 1:
        return True
    if dtype.kind == "c":
        dtype = np.finfo(dtype).dtype
    same_kind = element.kind == "u" or (element.kind == "f") == (dtype.kind == "f")
    return element.itemsize == dtype.itemsize and same_kind
