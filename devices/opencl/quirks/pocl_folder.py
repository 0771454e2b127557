"""Gives PoCL a working folder for this process alone.

PoCL's shared cache grows for ever, and a damaged file there aborts the process. Kernels pass
between processes through the kernel store instead. A process holds a lock on its folder while it
lives, so the next one can tell which folders were left by processes that were killed.
"""

import atexit
import contextlib
import functools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import platformdirs

_SETTING = "POCL_CACHE_DIR"
_PREFIX = "treadle-pocl-"

#: The process that claimed each folder.
_owners: dict[str, int] = {}


@contextlib.contextmanager
def private_pocl_folder() -> Generator[None]:
    """PoCL reads its setting once, when devices are first listed. The user's own is respected."""
    folder = None if _SETTING in os.environ or sys.platform == "win32" else _own_folder()
    if folder is None:
        yield
        return
    os.environ[_SETTING] = folder
    try:
        yield
    finally:
        os.environ.pop(_SETTING, None)


@functools.cache
def _own_folder() -> str | None:
    with contextlib.suppress(OSError):
        cache = platformdirs.user_cache_path("treadle")
        cache.mkdir(0o700, parents=True, exist_ok=True)
        if _is_safe_for_code(cache.resolve()):
            return _claim_folder_in(cache)
    with contextlib.suppress(OSError):  # this comes second, as it may forbid running code
        return _claim_folder_in(Path(tempfile.gettempdir()))
    return None


def _is_safe_for_code(folder: Path) -> bool:
    """Whether no other user could put a folder of theirs in the place of one of ours there."""
    return all(
        status.st_uid in (0, os.geteuid())
        and (status.st_mode & stat.S_ISVTX or not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
        for status in map(os.stat, (folder, *folder.parents))
    )


def _claim_folder_in(parent: Path) -> str:
    for other in parent.glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):
            lock = _lock(other)
            shutil.rmtree(other, ignore_errors=True)
            os.close(lock)
    while True:
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        try:
            _lock(folder)  # held until the process ends
            os.stat(folder)
        except (BlockingIOError, FileNotFoundError):  # another process took it for a leftover
            continue
        except OSError:  # the file system has no locks
            os.rmdir(folder)
            raise
        _owners[folder] = os.getpid()
        return folder


def _lock(folder: str | Path) -> int:
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@atexit.register
def _tidy_up() -> None:
    """An orderly exit needn't leave a folder for the next process.

    This is registered before any scheduler's own handler, so it runs after builds have stopped.
    """
    for folder, owner in _owners.items():
        if owner == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)
