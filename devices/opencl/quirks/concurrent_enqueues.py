"""PoCL allocates a buffer's memory at its first command, without a lock.

Two threads that enqueue on one fresh buffer can crash it, so all threads take turns there.
"""

import threading
from typing import Any

# One for the process, as schedulers share contexts and may share buffers.
_pocl_lock = threading.Lock()


def enqueue_lock(device: Any) -> "threading.Lock | None":
    """The lock to hold while enqueueing any command, if the driver needs one."""
    return _pocl_lock if "PoCL" in device.platform.version else None
