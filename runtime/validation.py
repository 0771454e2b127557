"""Validation that the options of several layers share."""

import math
import numbers
from typing import Any

from ..errors import ValidationError


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValidationError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValidationError(f"{name} must be a number of seconds, not {value!r}")
    return float(value)
