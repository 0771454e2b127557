"""A kernel being written: its parameters, the functions it calls and its body."""

import functools

import numpy as np

from ....memory.info import FLOAT_DTYPES, DType
from ....workloads.geometry import ceil_divide
from . import host
from .code import Scope, Term, indented
from .library import Function, library, read
from .recipe import ENTRY, Argument, CallScalar, Launch, Pointer, Target

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "ushort", 4: "float", 8: "double"}


@functools.cache
def ctype(dtype: DType) -> str:
    """The C type that holds a dtype. A bool is a byte, and a 16-bit float is its bits."""
    if dtype in FLOAT_DTYPES:
        return _FLOATS[dtype.itemsize]
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


@functools.cache
def _prelude(is_cpu: bool) -> str:
    features = f'#define HOST_FEATURES "{host.FEATURES}"\n' if is_cpu and host.HAS_AVX2 else ""
    return features + read("prelude.cl") + read("cpu_prelude.cl") * is_cpu


class Kernel:
    """Collects a source and its arguments together, so that they can't disagree.

    `reach` bounds every count and position; a GPU works with 32-bit ones where that is enough.
    """

    def __init__(self, target: Target, reach: int) -> None:
        self.target = target
        self.library = library(target.is_cpu and target.has_float64)
        #: Declarations, which touch no memory.
        self.head = Scope()
        self.body = Scope(self.head)
        self._index = np.int64 if target.is_cpu or reach >= 2**31 - 2**20 else np.int32
        self._parameters: dict[str, str] = {}
        self._scalars: dict[int, str] = {}
        self._arguments: list[Argument] = []
        self._definitions: dict[str, str] = {}

    def size(self, value: int) -> str:
        """A length, stride or offset, as an argument."""
        return self._number(self._index(value))

    def divide(self, dividend: str, divisor: int) -> tuple[Term, Term]:
        """The quotient and remainder of a count, without a GPU's slow division."""
        bits, shift = np.iinfo(self._index).bits, (divisor - 1).bit_length()
        factor = np.dtype(f"u{bits // 8}").type(ceil_divide(1 << bits - 1 + shift, divisor))
        scaled = f"mul_hi((Count){dividend} * 2, {self._number(factor)}) >> {self.size(shift)}"
        whole = self.body.define("Index", scaled, "x")
        return whole, self.body.define("Index", f"{dividend} - {whole} * {self.size(divisor)}", "x")

    def scalar(self, index: int, dtype: DType) -> str:
        # Not named by its index, so that the layers of a model share one source.
        name = self._scalars.setdefault(index, f"scalar{len(self._scalars)}")
        return self._parameter(ctype(dtype), name, CallScalar(index))

    def pointer(self, operand: int, dtype: DType, name: str = "") -> str:
        """The address of an operand's first element."""
        element = ctype(dtype)
        name = name or f"{element}s{operand}"
        if f"{name}_buffer" not in self._parameters:
            self._parameter("global char *", f"{name}_buffer", Pointer(operand))
            self._parameters[f"{name}_start"] = "long"
            self.head.add(
                f"global {element} *{name} = (global {element} *)({name}_buffer + {name}_start);"
            )
        return name

    def call(self, function: Function | str, *arguments: object) -> str:
        """A call of a function, which the source will then include."""
        return f"{self.name_of(function)}({', '.join(map(str, arguments))})"

    def name_of(self, function: Function | str) -> str:
        """The same for a call that is written elsewhere."""
        found = self.library.find(function) if isinstance(function, str) else function
        assert found, function
        self._include_function(found)
        return found.name

    def include(self, name: str, definitions: str) -> None:
        """Puts C before the kernel, once."""
        self._definitions.setdefault(name, definitions)

    def launch(self, groups: int, group_size: int) -> Launch:
        """The launch of a GPU kernel. A body with barriers must not return early.

        Where an early return skips a barrier, PoCL 7 sends a whole group down the branch that its
        first work-item takes after that barrier.
        """
        source = self._source(
            f"kernel __attribute__((reqd_work_group_size({group_size}, 1, 1)))",
            f"void {ENTRY}({self._signature()}) {{",
            *indented([*self.head.lines, *self.body.lines]),
            "}",
        )
        return Launch(source, (groups * group_size,), (group_size,), tuple(self._arguments))

    def launches(self, units: int, items: int, per_launch: int) -> tuple[Launch, ...]:
        """The launches of a CPU kernel, whose body does the units from `first` up to `last`."""
        signature, names = self._signature(), ", ".join(self._parameters)
        source = self._source(
            f"OUTLINED void work({signature}, long first, long last) {{",
            *indented([*self.head.lines, *self.body.lines]),
            "}",
            f"kernel void {ENTRY}({signature}, long start, long count) {{",
            f"  long first = start + count * get_global_id(0) / {items};",
            f"  long last = start + count * (get_global_id(0) + 1) / {items};",
            f"  if (first < last) work({names}, first, last);",
            "}",
        )
        launches: list[Launch] = []
        for start in range(0, units, per_launch):
            bounds = np.int64(start), np.int64(min(per_launch, units - start))
            launches.append(Launch(source, (items,), (1,), (*self._arguments, *bounds)))
        return tuple(launches)

    def _number(self, value: np.generic) -> str:
        # Not as an `Index`: a rehearsal reads each argument's size from the name of its type.
        return self._parameter(ctype(value.dtype), f"n{len(self._parameters)}", value)

    def _parameter(self, type_: str, name: str, argument: Argument) -> str:
        if name not in self._parameters:
            self._parameters[name] = type_
            self._arguments.append(argument)
        return name

    def _include_function(self, function: Function) -> None:
        if function.name not in self._definitions:
            for callee in function.callees:
                self._include_function(callee)
            self.include(function.name, function.source)

    def _signature(self) -> str:
        return ", ".join(f"{type_} {name}" for name, type_ in self._parameters.items())

    def _source(self, *lines: str) -> str:
        index = ctype(np.dtype(self._index))
        return "\n".join(
            [
                _prelude(self.target.is_cpu),
                f"typedef {index} Index;\ntypedef u{index} Count;",
                *self._definitions.values(),
                *lines,
            ]
        )
