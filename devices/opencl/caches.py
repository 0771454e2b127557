"""Keeps other libraries' disk caches from costing more than time."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import zipfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import platformdirs

from .driver import cl

_POCL_SETTING = "POCL_CACHE_DIR"
#: Every process unpacks them all, so only the latest used.
_KEPT_PROGRAMS = 64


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
    """It starts with the last process's kernels, from an archive whose checksums vouch for them."""
    shared = platformdirs.user_cache_path("treadle")
    try:  # the system's temporary folder comes second, as it may forbid running code
        shared.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="kernels-", dir=shared))
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="treadle-kernels-"))
    try:
        with zipfile.ZipFile(shared / "kernels.zip") as archive:
            archive.extractall(folder)
    except Exception:  # missing, or damaged in any of many ways
        shutil.rmtree(folder)
        folder.mkdir(0o700)
    atexit.register(_put_away, folder, shared / "kernels.zip", _libraries(folder), os.getpid())
    return str(folder)


def _libraries(folder: Path) -> set[Path]:
    return set(folder.glob("*/*/*/*/*.so"))


def _put_away(folder: Path, archive: Path, unpacked: set[Path], owner: int) -> None:
    if os.getpid() != owner:
        return
    with contextlib.suppress(OSError):
        if _libraries(folder) - unpacked:
            stamps = sorted(folder.glob("*/*/last_accessed"), key=lambda each: each.stat().st_mtime)
            with zipfile.ZipFile(folder / archive.name, "w") as draft:
                for stamp in stamps[-_KEPT_PROGRAMS:]:
                    for path in stamp.parent.rglob("*"):
                        draft.write(path, path.relative_to(folder))
            os.replace(folder / archive.name, archive)
    shutil.rmtree(folder, ignore_errors=True)
