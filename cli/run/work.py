"""The `WORK` of `treadle run`: finding it, and passing it a file's arrays."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ...errors import TreadleError, ValidationError
from ...interop.onnx import load_onnx
from ...memory.info import Array

Work = Callable[..., Any]


def load_work(spelling: str) -> Work:
    source, _, name = spelling.rpartition(":")
    is_model = spelling.lower().endswith(".onnx")
    if not (is_model or (source and name)):
        raise ValidationError(
            f"WORK must be file.py:name, module:name or model.onnx, not {spelling}"
        )
    try:
        if is_model:
            return load_onnx(spelling)
        work = operator.attrgetter(name)(_import(source))
    except Exception as error:
        raise ValidationError(f"can't load {spelling}: {one_line(error)}") from error
    if not callable(work):
        raise ValidationError(f"{spelling} is a {type(work).__name__}, not a pipeline or function")
    return work


def _import(source: str) -> ModuleType:
    """As `python` would: a file finds its neighbours, and a module may be in the current folder."""
    if not source.lower().endswith(".py"):
        sys.path.insert(0, "")
        return importlib.import_module(source)
    sys.path.insert(0, str(Path(source).resolve().parent))
    loader = importlib.machinery.SourceFileLoader("__work__", source)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def bind(work: Work, contents: Array | dict[str, Array]) -> tuple[Work, list[Array]]:
    """An archive's arrays go by name if they are named after parameters, and else in order."""
    if not isinstance(contents, dict):
        return work, [contents]
    parameters = _parameter_names(work)
    strangers = [name for name in contents if name not in parameters]
    if not strangers:
        return functools.partial(work, **contents), []
    misplaced = [name for at, name in enumerate(contents) if parameters.get(name, at) != at]
    if misplaced:
        raise ValidationError(
            f"its array {misplaced[0]!r} is named after a parameter but {strangers[0]!r} is not,"
            f" so their order is unclear: the parameters are {', '.join(parameters)}"
        )
    return work, list(contents.values())


def _parameter_names(work: Work) -> dict[str, int]:
    """With the position of each."""
    if (inputs := getattr(work, "inputs", None)) is not None:  # a model's needn't be identifiers
        return {each.name: at for at, each in enumerate(inputs)}
    try:
        parameters = inspect.signature(work).parameters.values()
    except ValueError:  # some built-in functions don't say
        return {}
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {each.name: at for at, each in enumerate(parameters) if each.kind in named}


def one_line(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message if isinstance(error, TreadleError) else f"{type(error).__name__}: {message}"
