"""Validation that the options of several layers share."""

import numbers
from typing import Any

from ..errors import ValidationError


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValidationError(f"{name} must be a whole number of at least 1, not {value!r}")
