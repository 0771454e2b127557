"""LLVM's spelling of the instructions in `ir.threads`."""

from ..host import processor
from ..ir import Value
from .llvm_values import LlvmValuePrinter, spell, typed


class ThreadsPrinter(LlvmValuePrinter):
    def print_arguments(self, value: Value) -> str:
        return "freeze ptr %arguments"

    def print_pointer(self, value: Value, address: Value) -> str:
        return f"inttoptr {typed(address)} to ptr"

    def print_atomic_load(self, value: Value, pointer: Value) -> str:
        size = value.dtype.itemsize
        return f"load atomic {spell(value.type)}, {typed(pointer)} seq_cst, align {size}"

    def print_store_release(self, statement: Value, pointer: Value, value: Value) -> str:
        return f"store atomic {typed(value)}, {typed(pointer)} release, align 8"

    def print_atomic_update(self, value: Value, pointer: Value, operand: Value) -> str:
        return f"atomicrmw {value.attribute} {typed(pointer)}, {typed(operand)} seq_cst"

    def print_compare_exchange(self, value: Value, *operands: Value) -> str:
        outcome = self.step(f"cmpxchg {', '.join(map(typed, operands))} seq_cst seq_cst")
        return f"extractvalue {{ i64, i1 }} {outcome}, 1"

    def print_call_address(self, value: Value, address: Value, *arguments: Value) -> str:
        function = self.step(self.print_pointer(address, address))
        result = spell(value.type) if value.lanes else "void"
        return f"call {result} {function}({', '.join(map(typed, arguments))})"

    def print_spin_hint(self, statement: Value) -> str | None:
        triple = processor().triple
        if triple.startswith("x86_64"):
            return self.call("void", "llvm.x86.sse2.pause", [])
        if triple.startswith(("aarch64", "arm64")):
            return self.call("void", "llvm.aarch64.hint", ["i32 1"])
        return None
