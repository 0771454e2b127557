"""What the generator is told about a device, and what it hands back."""

from typing import TypeAlias

import attrs
import numpy as np

#: The name of the kernel function in every generated source.
ENTRY = "run"


@attrs.frozen
class Target:
    """What the generator needs to know about a device."""

    #: Long vector loops in groups of one work-item if true; coalesced work-groups if false.
    is_cpu: bool
    compute_units: int
    max_group_size: int
    local_memory: int
    has_float64: bool
    #: Whether float32 division and square root can be built correctly rounded.
    rounds_correctly: bool
    #: Whether float32 subnormals survive arithmetic.
    has_subnormals: bool
    #: The most bytes that one kernel's arguments may take. OpenCL promises 1,024.
    max_parameter_size: int = 1024


@attrs.frozen
class Pointer:
    """Two kernel arguments: a buffer, and a `long` count of bytes to the operand's first element.

    That address is aligned to the element, and no further.
    """

    #: Counts the step's inputs, then its outputs, then the recipe's scratch memory, which is
    #: aligned to 128 bytes.
    operand: int


@attrs.frozen
class CallScalar:
    """One kernel argument: the bytes of the call's scalar at `index`."""

    index: int


Argument: TypeAlias = Pointer | CallScalar | np.generic


@attrs.frozen(eq=False)
class Launch:
    """One run of a kernel.

    To finish a build, a CPU device launches it with null buffers and all other arguments
    zero, which must touch no memory.
    """

    #: Keys the build, so it holds no size, offset or scalar that varies from call to call.
    source: str
    #: On a CPU, the same for every launch of one source.
    global_size: tuple[int, ...]
    #: The same for every launch of one source.
    local_size: tuple[int, ...]
    arguments: tuple[Argument, ...]


@attrs.frozen(eq=False)
class Recipe:
    """How to run one workload."""

    #: Stages run in order; the launches of one stage are independent. On a CPU a launch lasts
    #: about a millisecond, so that priorities and cancellation act between launches.
    stages: tuple[tuple[Launch, ...], ...]
    scratch_bytes: int = 0
