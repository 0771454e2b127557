"""Runs the loop IR on this thread, with no scheduler."""

import ctypes
import functools

import numpy as np

from treadle.devices.codegen.generate import generate
from treadle.devices.codegen.host import host_target
from treadle.devices.codegen.printers.llvm import print_llvm
from treadle.devices.codegen.recipe import CallScalar, Pointer
from treadle.devices.cpu.compiler import load_code
from treadle.devices.cpu.user_tiles import UserTiles
from treadle.workloads.ir.extern import Custom

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


_loaded = functools.lru_cache(1024)(load_code)


@functools.lru_cache(256)
def _code_of(kernel):
    return _loaded(print_llvm(kernel))


@functools.lru_cache(256)
def recipe_of(workload):
    return generate(workload, host_target(2))


def run_step(workload, inputs, outputs, scalars):
    """Runs each launch's second half first, as nothing may depend on the order of tiles."""
    if isinstance(workload, Custom):
        for phase in UserTiles(workload, 2).phases(inputs, outputs, scalars):
            for tile in reversed(range(phase.tiles)):
                phase.run(tile)
        return
    recipe = recipe_of(workload)
    memory = np.full(recipe.scratch_bytes + 64, 77, np.uint8)
    scratch = memory[-memory.ctypes.data % 64 :]
    for launch in recipe.launches:
        work, middle = bind(launch.kernel, [*inputs, *outputs, scratch], scalars), launch.tiles // 2
        work(middle, launch.tiles)
        if middle:
            work(0, middle)


def bind(kernel, operands, scalars=()):
    """A function of the first and the last tile."""

    def word(argument):
        if isinstance(argument, Pointer):
            argument = np.uint64(operands[argument.operand].ctypes.data)
        elif isinstance(argument, CallScalar):
            argument = scalars[argument.index]
        return argument.tobytes().ljust(8, b"\0")

    code = _code_of(kernel)
    work, arguments = _WORK(code.address), b"".join(map(word, kernel.arguments))
    return lambda first, last, _kept=(code, operands): work(arguments, first, last)
