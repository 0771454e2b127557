"""The processor that this process runs on, as LLVM and the CPU schedule see it."""

import functools
import os
from typing import Any, NamedTuple

import attrs
import llvmlite.binding  # pyright: ignore[reportMissingTypeStubs]

from ...errors import ValidationError
from .target import Target

llvm: Any = llvmlite.binding

#: Names an older level of x86-64 to build for, so that machines of several ages give the same bits.
_SETTING = "TREADLE_CPU"
_AVX2 = frozenset(["avx2", "fma", "f16c"])
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_LEVELS = {"x86-64": frozenset[str](), "x86-64-v3": _AVX2, "x86-64-v4": _AVX512}


class Processor(NamedTuple):
    triple: str
    name: str
    #: In LLVM's spelling, beyond those that the name implies.
    features: str
    #: For one core.
    target: Target


@functools.cache
def processor() -> Processor:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    present = frozenset(name for name, is_present in features.items() if is_present)
    if not (level := os.environ.get(_SETTING)):
        name = llvm.get_host_cpu_name()
        return Processor(triple, name, features.flatten(), _target(triple, present))
    known = [name for name, needs in _LEVELS.items() if "sse2" in present and needs <= present]
    if level not in known:
        raise ValidationError(f"{_SETTING} is {level!r}, but this processor can only be {known}")
    return Processor(triple, level, "", _target(triple, _LEVELS[level]))


def host_target(cores: int) -> Target:
    return attrs.evolve(processor().target, compute_units=cores)


def _target(triple: str, features: frozenset[str]) -> Target:
    cpu = functools.partial(Target, is_cpu=True, compute_units=1, max_lanes=256)
    if triple.startswith(("aarch64", "arm64")):
        return cpu(vector_registers=32)
    if features >= _AVX512:
        return cpu(
            vector_bytes=64,
            vector_registers=32,
            masked_bytes=1,
            has_exponent_instructions=True,
            has_bfloat16_dot="avx512bf16" in features,
            divides_slowly="sse4a" not in features,  # which only AMD's have
        )
    if features >= _AVX2:
        return cpu(vector_bytes=32, masked_bytes=4)
    return cpu(has_fma=False, has_half_conversions=False)
