"""Intel's CPU runtime rounds float32 division and square roots correctly, but doesn't say so.

The probe finds that out. OpenCL forbids the build option that asks for it on such a device.
"""

from collections.abc import Sequence
from typing import Any

from ..driver import cl

_OPTION = "-cl-fp32-correctly-rounded-divide-sqrt"


def advertises_exact_division(device: Any) -> bool:
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def allowed_options(device: Any, options: Sequence[str]) -> list[str]:
    return [each for each in options if each != _OPTION or advertises_exact_division(device)]
