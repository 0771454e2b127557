"""Keeps other libraries' disk caches from costing more than time."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Generator
from typing import Any

import platformdirs

from .driver import cl

_POCL_SETTING = "POCL_CACHE_DIR"


@contextlib.contextmanager
def private_pocl_cache() -> Generator[None]:
    """PoCL reads its setting once, when devices are first listed. The user's own is respected.

    Its shared cache grows for ever, and it aborts the process if it loads a damaged file there.
    """
    if _POCL_SETTING in os.environ:
        yield
        return
    os.environ[_POCL_SETTING] = _private_folder()
    try:
        yield
    finally:
        os.environ.pop(_POCL_SETTING, None)


def create_kernel(program: Any, name: str) -> Any:
    try:
        return cl.Kernel(program, name)
    except cl.Error:
        raise
    except Exception:  # pyopencl keeps a helper for each kernel in a database, which won't open
        cl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)


@functools.cache
def _private_folder() -> str:
    try:  # the system's temporary folder comes second, as it may forbid running code
        parent = platformdirs.user_cache_dir("treadle", ensure_exists=True)
        folder = tempfile.mkdtemp(prefix="kernels-", dir=parent)
    except OSError:
        folder = tempfile.mkdtemp(prefix="treadle-kernels-")
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
