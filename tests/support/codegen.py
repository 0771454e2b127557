"""Runs the loop IR on this thread, with no scheduler."""

import ctypes

import numpy as np

from treadle.devices.codegen.printers.llvm import print_llvm
from treadle.devices.codegen.recipe import CallScalar, Pointer
from treadle.devices.cpu.compiler import load_code

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def bind(kernel, operands, scalars=()):
    """A function of the first and the last tile."""

    def word(argument):
        if isinstance(argument, Pointer):
            argument = np.uint64(operands[argument.operand].ctypes.data)
        elif isinstance(argument, CallScalar):
            argument = scalars[argument.index]
        return argument.tobytes().ljust(8, b"\0")

    code = load_code(print_llvm(kernel))
    work, arguments = _WORK(code.address), b"".join(map(word, kernel.arguments))
    return lambda first, last, _kept=(code, operands): work(arguments, first, last)
