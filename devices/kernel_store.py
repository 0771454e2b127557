"""Compiled kernels and probe results on disk, shared by all of the user's processes.

Each entry is one file: a checksum of its key and data, then the data. Files are replaced whole, so
nothing needs a lock. Any trouble with the folder only makes an entry missing.
"""

import contextlib
import hashlib
import os
import stat
import time
from pathlib import Path

import platformdirs

#: Entries are spread over 16 folders with a sixteenth of this each, so that a save scans few files.
MAX_BYTES = 128 << 20
_FOLDERS = 16
_DISK_BLOCK = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DRAFT_SUFFIX = ".draft"
_ABANDONED_AFTER_SECONDS = 60


def load(key: str) -> bytes | None:
    """What was last saved under `key`, unless it was evicted, damaged or open to other users."""
    path = _path_of(key)
    try:
        with open(path, "rb", opener=_open_entry) as file:
            if not _is_private_file(os.fstat(file.fileno())):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by this time
    return data


def save(key: str, data: bytes) -> None:
    """Stores `data` under `key` if it can, and evicts the least recently used entries."""
    path = _path_of(key)
    draft = path.with_name(os.urandom(8).hex() + _DRAFT_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb", opener=_open_entry) as file:
            file.write(_checksum(path, data) + data)
        os.replace(draft, path)
        _evict(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _path_of(key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return platformdirs.user_cache_path("treadle") / "kernels" / name[0] / name


def _checksum(path: Path, data: bytes) -> bytes:
    """Covers the file's name too, so that an entry is no good under another key."""
    return hashlib.sha256(path.name.encode() + data).digest()


def _open_entry(path: str, flags: int) -> int:
    """Follows no link and waits for no pipe that was left in an entry's place."""
    flags |= getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    return os.open(path, flags, 0o600)


def _is_private_file(status: os.stat_result) -> bool:
    """Entries are run as code, so only this user may have written them."""
    if os.name != "posix":  # there, the user's cache folder is private
        return True
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not others_may_write


def _evict(folder: Path) -> None:
    files: list[tuple[float, int, str]] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another process may be evicting too
                status = entry.stat(follow_symlinks=False)
                files.append((status.st_mtime, max(status.st_size, _DISK_BLOCK), entry.path))
    room = MAX_BYTES // _FOLDERS
    abandoned_before = time.time() - _ABANDONED_AFTER_SECONDS
    for used, size, path in sorted(files, reverse=True):
        if size > room or (path.endswith(_DRAFT_SUFFIX) and used < abandoned_before):
            with contextlib.suppress(OSError):
                os.unlink(path)
        else:
            room -= size
