"""Prints a kernel as OpenCL C.

A pointer is two parameters: a buffer, and a `long` count of bytes to the first element. A CPU's
kernel has two more, its first tile and a count of tiles, which its work-items share evenly. With
null buffers and all else zero, it touches no memory.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .. import ir
from ..ir import Type, Value
from ..recipe import KernelFunction, OpenArgument, Pointer, SizeArgument
from ..target import Target
from .opencl_values import OpenCLValuePrinter, lane, literal, name, spell

ENTRY = "run"

# Standard OpenCL has no streaming store, and drivers ignore its `prefetch`.
_CACHE_HINTS = """\
#if defined(__clang__) && defined(__x86_64__)
#define STREAM(place, a) __builtin_nontemporal_store(a, place)
#define FENCE() __builtin_ia32_sfence()
#define PREFETCH(place) __builtin_prefetch((const void *)(size_t)(place))
#else
#define STREAM(place, a) *(place) = a
#define FENCE()
#define PREFETCH(place)
#endif"""

_EXCHANGE = """\
static inline $T exchange_$T($T a, uint gap, local ulong *mailboxes) {
#ifdef __NV_CL_C_VERSION
  if (gap < 32) {
    union { $T value; uint words[2]; } parcel = {a};
#pragma unroll
    for (int i = 0; i < (sizeof($T) + 3) / 4; i++)
      asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(parcel.words[i]) : "r"(gap));
    return parcel.value;
  }
#endif
  local $T *boxes = (local $T *)mailboxes;
  barrier(CLK_LOCAL_MEM_FENCE);
  boxes[get_local_id(0)] = a;
  barrier(CLK_LOCAL_MEM_FENCE);
  return boxes[get_local_id(0) ^ gap];
}"""


class Printed(NamedTuple):
    source: str
    #: The kernel's, without any that were written into the source to keep within the limit.
    arguments: tuple[OpenArgument, ...]


def print_opencl(kernel: KernelFunction, group_size: int = 1) -> Printed:
    return _Printer(kernel).program(kernel.arguments, group_size)


def build_options(target: Target) -> list[str]:
    """What every printed source must be built with."""
    return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * target.rounds_correctly]


class _Printer(OpenCLValuePrinter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(function)
        self._lines: list[str] = []
        self._indent = "  "

    def program(self, arguments: list[OpenArgument], group_size: int) -> Printed:
        function, target = self.function, self.function.target
        # Each takes up to eight bytes with its padding, and so do a CPU's last two.
        words = len(arguments) + sum(isinstance(each, Pointer) for each in arguments) + 2
        excess = words - target.max_parameter_size // 8
        passed, parameters = list[OpenArgument](), dict[str, str]()
        for argument, parameter in zip(arguments, function.parameters, strict=True):
            own, type_ = name(parameter), spell(parameter.type)
            if excess > 0 and isinstance(argument, np.generic | SizeArgument):
                self._add(f"const {type_} {own} = {literal(argument.item(), parameter.type)};")
                excess -= 1
                continue
            passed.append(argument)
            if isinstance(argument, Pointer):
                parameters |= {f"{own}_buffer": "global char *", f"{own}_start": "long"}
                self._add(f"{type_}{own} = ({type_})({own}_buffer + {own}_start);")
            else:
                parameters[own] = type_
        for array in function.arrays:
            elements = f"{spell(Type(array.dtype))} {name(array)}[{array.attribute}]"
            self._add(f"{array.type.space} {elements} __attribute__((aligned(64)));")
        self._statements(function.body)
        signature = [f"{type_} {own}" for own, type_ in parameters.items()]
        if target.is_cpu:
            lines = _over_tiles(signature, parameters, self._lines, 8 * target.vector_bytes)
        else:
            size = f"__attribute__((reqd_work_group_size({group_size}, 1, 1)))"
            lines = [f"kernel {size} void {ENTRY}({', '.join(signature)}) {{", *self._lines, "}"]
        pragmas = ["#pragma OPENCL FP_CONTRACT OFF"]
        pragmas += ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * target.has_float64
        return Printed("\n".join([*pragmas, *self.definitions, *lines, ""]), tuple(passed))

    def print_first_tile(self, value: Value) -> str:
        return "first"

    def print_last_tile(self, value: Value) -> str:
        return "last"

    def print_group_id(self, value: Value) -> str:
        return "get_group_id(0)"

    def print_local_id(self, value: Value) -> str:
        return "get_local_id(0)"

    def print_exchange(self, value: Value, *operands: Value) -> str:
        self.define(_EXCHANGE.replace("$T", spell(value.type)))
        return f"exchange_{spell(value.type)}({', '.join(map(name, operands))})"

    def print_barrier(self, statement: Value) -> str:
        return "barrier(CLK_LOCAL_MEM_FENCE)"

    # Memory

    def print_variable(self, value: Value, initial: Value) -> str:
        return name(initial)

    print_get = print_variable

    def print_set(self, statement: Value, variable: Value, value: Value) -> str:
        return f"{name(variable)} = {name(value)}"

    def print_load(self, value: Value, pointer: Value, count: Value | None = None) -> str:
        whole = self._place(pointer, value.type, is_aligned=value.attribute)
        if count is None:
            return whole
        if value.lanes == 1:
            return f"{name(count)} > 0 ? {whole} : 0"
        part = self._lanes_of(value, literal(0, value.type), value.type)
        self._add(f"if ({name(count)} >= {value.lanes}) {part}.whole = {whole};")
        self._copy_lanes(f"{part}.lanes", name(pointer), count)
        return f"{part}.whole"

    def print_store(
        self, statement: Value, pointer: Value, value: Value, count: Value | None = None
    ) -> str | None:
        is_aligned, is_streaming = statement.attribute
        place = self._place(pointer, value.type, is_aligned)
        if is_streaming:
            self.define(_CACHE_HINTS)
            return f"STREAM(&{place}, {name(value)})"
        if count is None:
            return f"{place} = {name(value)}"
        if value.lanes == 1:
            return f"if ({name(count)} > 0) {place} = {name(value)}"
        part = self._lanes_of(statement, name(value), value.type)
        self._add(f"if ({name(count)} >= {value.lanes}) {place} = {name(value)};")
        self._copy_lanes(name(pointer), f"{part}.lanes", count)
        return None

    def print_gather(
        self, value: Value, pointer: Value, offsets: Value, count: Value | None = None
    ) -> str:
        elements = [f"{name(pointer)}[{lane(offsets, i)}]" for i in range(value.lanes)]
        if count is not None:
            zero = literal(0, Type(value.dtype))
            elements = [
                f"({spell(Type(value.dtype))})({name(count)} > {i} ? {each} : {zero})"
                for i, each in enumerate(elements)
            ]
        return f"({spell(value.type)})({', '.join(elements)})"

    def print_scatter(
        self, _: Value, pointer: Value, offsets: Value, value: Value, count: Value | None = None
    ) -> None:
        for i in range(value.lanes):
            guard = "" if count is None else f"if ({name(count)} > {i}) "
            self._add(f"{guard}{name(pointer)}[{lane(offsets, i)}] = {lane(value, i)};")

    def print_prefetch(self, statement: Value, pointer: Value) -> str:
        self.define(_CACHE_HINTS)
        return f"PREFETCH({name(pointer)})"

    def print_fence(self, statement: Value) -> str:
        self.define(_CACHE_HINTS)
        return "FENCE()"

    def _place(self, pointer: Value, type_: Type, is_aligned: bool) -> str:
        """What is at a pointer, as something that can be assigned."""
        spelled, space, origin = spell(type_), pointer.type.space, pointer
        while origin.op == "offset":
            origin = origin.operands[0]
        if type_.lanes == 1 and (is_aligned or origin.op != "bitcast"):
            return f"*{name(pointer)}"
        if is_aligned:
            return f"*({space} {spelled} *){name(pointer)}"
        # Quicker than `vload`, which a driver may do a lane at a time.
        attributes = "__attribute__((packed, may_alias))"
        self.define(f"typedef struct {attributes} {{ {spelled} whole; }} loose_{spelled};")
        return f"(({space} loose_{spelled} *){name(pointer)})->whole"

    def _lanes_of(self, owner: Value, initial: str, type_: Type) -> str:
        """Declares a vector whose lanes can be indexed."""
        members = f"{spell(type_)} whole; {spell(Type(type_.dtype))} lanes[{type_.lanes}];"
        self._add(f"union {{ {members} }} part{owner.number} = {{{initial}}};")
        return f"part{owner.number}"

    def _copy_lanes(self, target: str, source: str, count: Value) -> None:
        loop = f"for (int i = 0; i < {name(count)}; i++) {target}[i] = {source}[i];"
        self._add(f'else _Pragma("unroll 1") {loop}')

    # Control flow

    def print_loop(self, statement: Value, start: Value, stop: Value, step: Value) -> None:
        counter, body, unroll = statement.attribute
        if self.function.target.is_cpu:
            # Vectors are explicit, and Intel's vectoriser loses a loop's store to a fixed address.
            self._add("#pragma clang loop vectorize(disable)")
        if unroll:
            known = start.known, stop.known, step.known
            is_whole = None not in known and len(range(*known)) <= unroll
            self._add("#pragma unroll" if is_whole else f"#pragma unroll {unroll}")
        at = name(counter)
        first = f"{spell(counter.type)} {at} = {name(start)}"
        self._block(f"for ({first}; {at} < {name(stop)}; {at} += {name(step)})", body)

    def print_forever(self, statement: Value) -> None:
        self._block("for (;;)", statement.attribute)

    def print_when(self, statement: Value, condition: Value) -> None:
        headers = f"if ({name(condition)})", "else"
        for header, block in zip(headers, statement.attribute, strict=False):
            self._block(header, block)

    def print_break(self, statement: Value) -> str:
        return "break"

    def print_return(self, statement: Value) -> str:
        return "return"

    def _block(self, header: str, block: ir.Scope) -> None:
        self._add(f"{header} {{")
        self._indent += "  "
        self._statements(block)
        self._indent = self._indent[:-2]
        self._add("}")

    def _statements(self, block: ir.Scope) -> None:
        for value in block.instructions:
            if text := self.expression(value):
                declaration = f"{spell(value.type)} {name(value)} = " if value.lanes else ""
                self._add(f"{declaration}{text};")

    def _add(self, line: str) -> None:
        self._lines.append(self._indent + line)


def _over_tiles(
    signature: list[str], names: Iterable[str], body: list[str], bits: int
) -> list[str]:
    """The body is a function of its own, which a driver's loops over work-items then leave be."""
    inner, outer = (
        ", ".join([*signature, more])
        for more in ("long first, long last", "long start, long count")
    )
    return [
        "#if defined(__clang__) && defined(__x86_64__)",  # which would halve the widest vectors
        f"__attribute__((min_vector_width({bits})))",
        "#endif",
        f"static __attribute__((noinline)) void work({inner}) {{",
        *body,
        "}",
        # The hint keeps Intel's compiler from vectorising it again, across work-items.
        f"kernel __attribute__((vec_type_hint(float16))) void {ENTRY}({outer}) {{",
        "  long item = get_global_id(0), items = get_global_size(0);",
        "  long first = start + count * item / items, last = start + count * (item + 1) / items;",
        f"  if (first < last) work({', '.join([*names, 'first', 'last'])});",
        "}",
    ]
