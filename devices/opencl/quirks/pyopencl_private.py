"""Every use of pyopencl's private names. They are why pyproject.toml bounds its version."""

import ctypes
import functools
from typing import Any

from ....errors import DeviceError
from ..driver import cl

#: These take positions and values in turn. The public `set_arg` learns that a number is no buffer
#: from C++ exceptions, which takes 7 µs an argument.
set_numbers = cl.Kernel._set_arg_buf_multi
set_buffers = cl.Kernel._set_arg_multi


def build_program(context: Any, device: Any, code: str | bytes, options: list[str]) -> Any:
    """Builds source, or a binary.

    `Program.build` would turn a compiler's chatter into Python warnings, leave a file behind for
    each error, and keep an unbounded cache of its own.
    """
    arguments = (code,) if isinstance(code, str) else ([device], [code])
    program = cl._cl._Program(context, *arguments)
    try:
        program._build(options=" ".join(options).encode(), devices=[device])
    except cl.Error as error:
        log = program.get_build_info(device, cl.program_build_info.LOG).strip()
        raise DeviceError(f"the kernel doesn't build on {device.name}:\n{log or error}") from None
    return program


def create_kernel(program: Any, name: str) -> Any:
    try:
        return cl.Kernel(program, name)
    except cl.Error:
        raise
    except Exception:  # pyopencl keeps a helper for each kernel in a database, which won't open
        cl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)


def binary_of(program: Any, device: Any) -> bytes:
    """PoCL compiles when first asked for this, and pyopencl would hold the GIL meanwhile."""
    devices = program.get_info(cl.program_info.DEVICES)
    if (get_program_info := _get_program_info()) is not None:
        sizes = (ctypes.c_size_t * len(devices))()
        query = cl.program_info.BINARY_SIZES
        get_program_info(program.int_ptr, query, ctypes.sizeof(sizes), sizes, None)
    return program.get_info(cl.program_info.BINARIES)[devices.index(device)]


@functools.cache
def _get_program_info() -> Any | None:
    """`clGetProgramInfo`, from the loader that pyopencl is linked to. `None` on Windows."""
    function = getattr(ctypes.CDLL(cl._cl.__file__), "clGetProgramInfo", None)
    if function is not None:
        pointer = ctypes.c_void_p
        function.argtypes = [pointer, ctypes.c_uint, ctypes.c_size_t, pointer, pointer]
    return function
