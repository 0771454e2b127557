"""Lets an old PoCL build kernels on a processor that is newer than its compiler.

There LLVM calls the processor "generic", PoCL hands that name to Clang, and Clang rejects it, so
every build fails (pocl/pocl#1049). The PoCL of pyopencl's wheel does this on AMD's Zen 5, and has
no setting for the name. So we change it where this process's PoCL keeps it: in a string that its
device record points to. The device must still pass its probe afterwards.
"""

import contextlib
import ctypes
import importlib
import os
import struct
from typing import Any

_FEATURES: dict[str, bool] = importlib.import_module(
    "numpy._core._multiarray_umath"
).__cpu_features__
_HAS_AVX2 = all(map(_FEATURES.get, ["AVX2", "FMA3", "F16C"]))
_HAS_AVX512 = _HAS_AVX2 and _FEATURES.get("AVX512_SKX")
_UNKNOWN = b"generic\0"
# No longer than the name that it replaces. It has the vector width of the library of built-ins
# that PoCL chooses, or the two would pass vectors differently.
_KNOWN = b"skx\0" if _HAS_AVX512 else b"haswell\0" if _HAS_AVX2 else b"x86-64\0"
_RECORD = struct.Struct("200P")


def name_the_processor(device: Any) -> None:
    version = device.version
    if "pocl" not in version.lower() or "x86_64" not in version or not version.endswith("-generic"):
        return
    # Through this file, a word that is no pointer gives an error instead of a crash.
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        for word in _RECORD.unpack(os.pread(memory.fileno(), _RECORD.size, device.int_ptr)):
            with contextlib.suppress(OSError, OverflowError):
                if os.pread(memory.fileno(), len(_UNKNOWN), word) == _UNKNOWN:
                    ctypes.memmove(word, _KNOWN, len(_KNOWN))
                    return
