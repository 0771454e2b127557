"""The vector instructions of this machine's processor, which a CPU device runs on.

A driver's compiler may be older than the processor and not know it, so kernels name the features.
"""

import importlib

_PRESENT: dict[str, bool] = importlib.import_module(
    "numpy._core._multiarray_umath"
).__cpu_features__
_AVX2 = {"AVX2": "avx2", "FMA3": "fma", "F16C": "f16c"}
_AVX512 = {name: name.lower() for name in ["AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"]}
_EXTRAS = {"AVX512VBMI": "avx512vbmi"}

HAS_AVX2 = all(map(_PRESENT.get, _AVX2))
HAS_AVX512 = HAS_AVX2 and all(map(_PRESENT.get, _AVX512))
VECTOR_BYTES = 64 if HAS_AVX512 else 32

_USED = _AVX2 | _AVX512 | _EXTRAS if HAS_AVX512 else _AVX2
#: In Clang's spelling.
FEATURES = ",".join(spelling for name, spelling in _USED.items() if _PRESENT.get(name))


def can_mask(itemsize: int, is_run: bool) -> bool:
    """Whether one instruction can move some lanes of a vector, to or from a run or far apart."""
    return itemsize >= 4 or (is_run and HAS_AVX512)
