"""Prints a function as LLVM IR: `void work(ptr arguments, i64 first_tile, i64 last_tile)`.

Each parameter is in the first bytes of its own eight in `arguments`.
"""

from collections.abc import Iterator

from .. import ir
from ..ir import Type, Value
from .llvm_threads import ThreadsPrinter
from .llvm_values import literal, name, spell, suffix, typed

ENTRY = "work"
#: Without masks, part of a longer vector is copied through memory, not moved lane by lane.
_FEW_LANES = 4


def print_llvm(function: ir.Function) -> str:
    return _Printer(function).module()


class _Printer(ThreadsPrinter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__()
        self._function = function
        #: These go in the entry block, from which LLVM promotes them to registers.
        self._allocations: list[str] = []
        #: The label after each open loop.
        self._exits: list[str] = []

    def module(self) -> str:
        function = self._function
        for parameter in function.parameters:
            slot = self.step(f"getelementptr i64, ptr %arguments, i64 {parameter.attribute}")
            self.lines.append(f"{name(parameter)} = load {spell(parameter.type)}, ptr {slot}")
        for array in function.arrays:
            elements = f"[{array.attribute} x {spell(Type(array.dtype))}]"
            self._allocations.append(f"{name(array)} = alloca {elements}, align 64")
        self._block(function.body)
        bits = 8 * function.target.vector_bytes
        return "\n".join(
            [
                f"define void @{ENTRY}(ptr %arguments, i64 %first, i64 %last) #0 {{",
                *self._allocations,
                *self.lines,
                "ret void",
                "}",
                *self.declarations.values(),
                f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}"'
                f' "prefer-vector-width"="{bits}" }}',
                "!0 = !{i32 1}",
                '!1 = !{!"branch_weights", i32 1, i32 2000}',
            ]
        )

    def print_first_tile(self, value: Value) -> str:
        return "freeze i64 %first"

    def print_last_tile(self, value: Value) -> str:
        return "freeze i64 %last"

    # Memory

    def print_variable(self, value: Value, initial: Value) -> None:
        self._allocations.append(f"{name(value)} = alloca {spell(value.type)}")
        self.lines.append(self.print_set(value, value, initial))

    def print_get(self, value: Value, variable: Value) -> str:
        return f"load {spell(value.type)}, ptr {name(variable)}"

    def print_set(self, statement: Value, variable: Value, value: Value) -> str:
        return f"store {typed(value)}, ptr {name(variable)}"

    def print_load(self, value: Value, pointer: Value, count: Value | None = None) -> str:
        type_, size = spell(value.type), value.dtype.itemsize
        if count is None:
            alignment = size * value.lanes if value.attribute else size
            return f"load {type_}, {typed(pointer)}, align {alignment}"
        zeros, function = f"{type_} zeroinitializer", f"llvm.masked.load.{suffix(value.type)}.p0"

        def masked() -> str:
            mask = self._mask(count, value.lanes)
            return self.call(type_, function, [typed(pointer), f"i32 {size}", mask, zeros])

        if self._can_mask(value):
            return masked()
        result = self._buffer(zeros, value)
        for is_whole in self._whole_or_part(count, value.lanes):
            if is_whole:
                text = self.print_load(value, pointer)
            elif 1 < value.lanes <= _FEW_LANES:
                text = masked()
            else:
                buffer = self._buffer(zeros, value)
                self.lines.append(self._copy(buffer, name(pointer), count, value))
                text = f"load {type_}, ptr {buffer}"
            self.lines.append(f"store {type_} {self.step(text)}, ptr {result}")
        return f"load {type_}, ptr {result}"

    def print_store(
        self, statement: Value, pointer: Value, value: Value, count: Value | None = None
    ) -> str:
        (is_aligned, is_streaming), size = statement.attribute, value.dtype.itemsize
        if count is None:
            alignment = min(64, size * value.lanes) if is_aligned else size
            hint = ", !nontemporal !0" * is_streaming
            return f"store {typed(value)}, {typed(pointer)}, align {alignment}{hint}"

        def masked() -> str:
            mask = self._mask(count, value.lanes)
            arguments = [typed(value), typed(pointer), f"i32 {size}", mask]
            return self.call("void", f"llvm.masked.store.{suffix(value.type)}.p0", arguments)

        if self._can_mask(value):
            return masked()
        for is_whole in self._whole_or_part(count, value.lanes):
            if is_whole:
                text = self.print_store(statement, pointer, value)
            elif 1 < value.lanes <= _FEW_LANES:
                text = masked()
            else:
                text = self._copy(name(pointer), self._buffer(typed(value), value), count, value)
            self.lines.append(text)
        return ""

    def print_gather(
        self, value: Value, pointer: Value, offsets: Value, count: Value | None = None
    ) -> str:
        function = f"llvm.masked.gather.{suffix(value.type)}.v{value.lanes}p0"
        zeros = f"{spell(value.type)} zeroinitializer"
        arguments = [*self._scattered(pointer, offsets, count), zeros]
        return self.call(spell(value.type), function, arguments)

    def print_scatter(
        self, _: Value, pointer: Value, offsets: Value, value: Value, count: Value | None = None
    ) -> str:
        function = f"llvm.masked.scatter.{suffix(value.type)}.v{value.lanes}p0"
        arguments = [typed(value), *self._scattered(pointer, offsets, count)]
        return self.call("void", function, arguments)

    def print_prefetch(self, statement: Value, pointer: Value) -> str:
        return self.call("void", "llvm.prefetch.p0", [typed(pointer), "i32 0", "i32 3", "i32 1"])

    def print_library(self, value: Value, *operands: Value) -> str:
        """A loop over the lanes, which builds much sooner than a call for each."""
        element = spell(Type(value.dtype))
        function = value.attribute + "f" * (value.dtype == ir.F32)
        buffers = [self._buffer(typed(each), each) for each in operands]
        before, top, after, following = *(self._label() for _ in range(3)), f"%n{value.number}"
        self.lines += [f"br label %{before}", f"{before}:", f"br label %{top}", f"{top}:"]
        lane = self.step(f"phi i64 [0, %{before}], [{following}, %{top}]")
        places = [self.step(f"getelementptr {element}, ptr {each}, i64 {lane}") for each in buffers]
        arguments = [f"{element} {self.step(f'load {element}, ptr {each}')}" for each in places]
        result = self.step(self.call(element, function, arguments))
        self.lines += [
            f"store {element} {result}, ptr {places[0]}",
            f"{following} = add i64 {lane}, 1",
        ]
        goes_on = self.step(f"icmp ult i64 {following}, {value.lanes}")
        self.lines += [f"br i1 {goes_on}, label %{top}, label %{after}", f"{after}:"]
        return f"load {spell(value.type)}, ptr {buffers[0]}"

    def print_fence(self, statement: Value) -> str:
        return "fence seq_cst"

    def _can_mask(self, value: Value) -> bool:
        """Elsewhere LLVM branches for every lane."""
        narrowest = self._function.target.masked_bytes
        return value.lanes > 1 and narrowest is not None and value.dtype.itemsize >= narrowest

    def _whole_or_part(self, count: Value, lanes: int) -> Iterator[bool]:
        """Two branches, which the caller writes: first for a `count` that takes every lane."""
        labels, after = (self._label(), self._label()), self._label()
        is_whole = self.step(f"icmp sge {typed(count)}, {lanes}")
        self.lines.append(f"br i1 {is_whole}, label %{labels[0]}, label %{labels[1]}")
        for label in labels:
            self.lines.append(f"{label}:")
            yield label == labels[0]
            self.lines.append(f"br label %{after}")
        self.lines.append(f"{after}:")

    def _clamped(self, count: Value, lanes: int) -> str:
        least = self.step(self.call("i64", "llvm.smax.i64", [typed(count), "i64 0"]))
        return self.step(self.call("i64", "llvm.smin.i64", [f"i64 {least}", f"i64 {lanes}"]))

    def _mask(self, count: Value | None, lanes: int) -> str:
        if count is None:
            return f"<{lanes} x i1> splat (i1 true)"
        if count.dtype == ir.BOOL:
            return typed(count)
        if self._function.target.masked_bytes == 1:  # Masks have registers, with a bit for a lane.
            wide = f"i{max(64, 2 * lanes)}"
            taken = self._clamped(count, lanes)
            taken = taken if wide == "i64" else self.step(f"zext i64 {taken} to {wide}")
            ones = self.step(f"add {wide} {self.step(f'shl {wide} 1, {taken}')}, -1")
            bits = self.step(f"trunc {wide} {ones} to i{lanes}")
            return f"<{lanes} x i1> {self.step(f'bitcast i{lanes} {bits} to <{lanes} x i1>')}"
        numbers = Type(ir.I32, lanes)
        taken = self.step(f"trunc i64 {self._clamped(count, lanes)} to i32")
        limit = self.step(self.spread("i32", taken, lanes))
        below = f"icmp slt {spell(numbers)} {literal(tuple(range(lanes)), numbers)}, {limit}"
        return f"<{lanes} x i1> {self.step(below)}"

    def _scattered(self, pointer: Value, offsets: Value, count: Value | None) -> list[str]:
        """The addresses, their alignment and their mask."""
        addresses = (
            f"<{offsets.lanes} x ptr> {self.step(self.print_offset(pointer, pointer, offsets))}"
        )
        return [addresses, f"i32 {pointer.dtype.itemsize}", self._mask(count, offsets.lanes)]

    def _buffer(self, contents: str, like: Value) -> str:
        self._allocations.append(
            f"{(buffer := f'%t{next(self.numbers)}')} = alloca {spell(like.type)}"
        )
        self.lines.append(f"store {contents}, ptr {buffer}")
        return buffer

    def _copy(self, target: str, source: str, count: Value, like: Value) -> str:
        nbytes = self.step(f"mul i64 {self._clamped(count, like.lanes)}, {like.dtype.itemsize}")
        arguments = [f"ptr {target}", f"ptr {source}", f"i64 {nbytes}", "i1 false"]
        return self.call("void", "llvm.memcpy.p0.p0.i64", arguments)

    # Control flow

    def print_loop(self, statement: Value, start: Value, stop: Value, step: Value) -> None:
        """The test is at the bottom, which saves a branch in each turn."""
        counter, body, _ = statement.attribute
        before, top, bottom, after = (self._label() for _ in range(4))
        following, at = f"%t{next(self.numbers)}", name(counter)
        self.lines += [f"br label %{before}", f"{before}:"]
        enters = self.step(f"icmp slt {typed(start)}, {name(stop)}")
        self.lines += [f"br i1 {enters}, label %{top}, label %{after}", f"{top}:"]
        self.lines.append(f"{at} = phi i64 [{name(start)}, %{before}], [{following}, %{bottom}]")
        self._loop_body(body, after)
        self.lines += [f"br label %{bottom}", f"{bottom}:"]
        self.lines.append(f"{following} = add nsw i64 {at}, {name(step)}")
        goes_on = self.step(f"icmp slt i64 {following}, {name(stop)}")
        self.lines += [f"br i1 {goes_on}, label %{top}, label %{after}", f"{after}:"]

    def print_forever(self, statement: Value) -> None:
        top, after = self._label(), self._label()
        self.lines += [f"br label %{top}", f"{top}:"]
        self._loop_body(statement.attribute, after)
        self.lines += [f"br label %{top}", f"{after}:"]

    def print_when(self, statement: Value, condition: Value) -> None:
        labels, after = [self._label() for _ in statement.attribute], self._label()
        then, otherwise = (*labels, after)[:2]
        weights = ", !prof !1" * statement.attribute[0].is_rare
        self.lines.append(f"br {typed(condition)}, label %{then}, label %{otherwise}{weights}")
        for label, block in zip(labels, statement.attribute, strict=True):
            self.lines.append(f"{label}:")
            self._block(block)
            self.lines.append(f"br label %{after}")
        self.lines.append(f"{after}:")

    def print_break(self, statement: Value) -> None:
        """Its attribute, which only this printer knows, is how many loops to leave."""
        after = self._exits[-(statement.attribute or 1)]
        self.lines += [f"br label %{after}", f"{self._label()}:"]

    def print_return(self, statement: Value) -> None:
        self.lines += ["ret void", f"{self._label()}:"]

    def _block(self, block: ir.Scope) -> None:
        for instruction in block.instructions:
            self.instruction(instruction)

    def _loop_body(self, body: ir.Scope, after: str) -> None:
        self._exits.append(after)
        self._block(body)
        self._exits.pop()

    def _label(self) -> str:
        return f"b{next(self.numbers)}"
