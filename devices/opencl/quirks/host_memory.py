"""A `USE_HOST_PTR` buffer that passes the probe still needn't be the host's memory itself."""

from typing import Any

from ..driver import cl, is_cpu


def has_host_memory(device: Any) -> bool:
    """ROCm pins such buffers, so a discrete card sees the host's writes, slowly, across its bus."""
    try:
        return is_cpu(device) or bool(device.host_unified_memory)
    except cl.Error:  # OpenCL 2.0 deprecates the question
        return False


def may_keep_copies(device: Any) -> bool:
    """Rusticl decides for each buffer whether to work on a copy, which only a map brings back.

    Each run makes its buffers anew, so the device does see what the host wrote before.
    """
    return not is_cpu(device)
