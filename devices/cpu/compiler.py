"""Turns LLVM IR into machine code in this process. Objects are kept on disk as they are built."""

import functools
from typing import Any, NamedTuple

from .. import kernel_store
from ..codegen.host import llvm, processor
from ..codegen.printers.llvm import ENTRY


class MachineCode(NamedTuple):
    """A loaded function, which stays at its address for as long as this lives."""

    address: int
    engine: Any


def load_code(source: str) -> MachineCode:
    """Blocks while it compiles, without the GIL. Any thread may call."""
    key = repr((processor()[:3], llvm.llvm_version_info, _PASSES, source))
    if (compiled := kernel_store.load(key)) is None:
        kernel_store.save(key, compiled := _compile(source))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
    engine.finalize_object()
    return MachineCode(engine.get_function_address(ENTRY), engine)


#: Vectors are explicit and invariants hoisted, so little is left but selecting instructions.
_PASSES = ("sroa", "simplify_cfg", "dead_code_elimination")


def _compile(source: str) -> bytes:
    machine = _machine()
    # A context of its own, as the shared one keeps every constant that it has seen.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


def _machine() -> Any:
    """A new one each time, as an engine takes its own with it."""
    _, name, features, _ = processor()
    return _architecture().create_target_machine(name, features, opt=2, jit=True)


@functools.cache
def _architecture() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(processor().triple)
