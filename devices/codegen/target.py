"""What a schedule needs to know about the device that will run its kernels."""

import attrs


@attrs.frozen(kw_only=True, cache_hash=True)
class Target:
    #: Explicit vectors in long loops if true; coalesced work-groups of scalar work-items if false.
    is_cpu: bool
    compute_units: int

    # A CPU's vectors.
    #: The size of a vector register, and how many there are.
    vector_bytes: int = 16
    vector_registers: int = 16
    #: The most lanes that a value may have. One that is wider than a register takes several.
    max_lanes: int = 16
    #: The narrowest element of which one instruction moves part of a vector, if there is one.
    masked_bytes: int | None = None

    # Arithmetic.
    has_float64: bool = True
    #: Whether `fma` is an instruction. If not, it is exact but slow.
    has_fma: bool = True
    #: Whether `widen_half` and `narrow_half` may be used.
    has_half_conversions: bool = True
    #: Whether `scale`, `exponent` and `mantissa` are instructions, as in AVX-512.
    has_exponent_instructions: bool = False
    #: Whether `dot_pairs` is an instruction.
    has_bfloat16_dot: bool = False
    #: Whether dividing vectors of float32 takes longer than seven other instructions.
    divides_slowly: bool = False
    #: Whether float32 division and square root can be built correctly rounded.
    rounds_correctly: bool = True
    #: Whether float32 subnormals survive arithmetic.
    has_subnormals: bool = True

    # OpenCL's limits.
    max_group_size: int = 1
    local_memory: int = 0
    max_parameter_size: int = 1 << 30
