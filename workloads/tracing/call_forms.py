"""Normalising the arguments of a NumPy call to the one form that its handler takes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

#: Options that change nothing for plain arrays in host memory.
_IGNORED = ("subok", "device")


def misfit(handler: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Why the arguments don't fit the handler's signature, if they don't."""
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def respell(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Normalises a call: required arguments by position, options by name, and no defaults."""
    try:
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return list(args), dict(kwargs)
    required: list[Any] = []
    options: dict[str, Any] = {}
    for name, value in given.items():
        parameter = signature.parameters[name]
        kind, default = parameter.kind, parameter.default
        if kind is parameter.VAR_POSITIONAL:
            required += value
        elif kind is parameter.VAR_KEYWORD:
            options |= value
        elif kind is parameter.POSITIONAL_ONLY or default is parameter.empty:
            required.append(value)
        elif not (
            value is default or (type(value) is str and value == default) or name in _IGNORED
        ):
            options[name] = value
    return required, options
