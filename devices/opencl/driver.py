"""pyopencl, with its errors as ours."""

import contextlib
from collections.abc import Generator
from typing import Any

import pyopencl

from ...errors import DeviceError, OutOfMemoryError

#: Its stubs leave much unknown, so its objects are `Any` here.
cl: Any = pyopencl


@contextlib.contextmanager
def driver_errors(doing: str) -> Generator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemoryError(f"{doing}: the device is out of memory ({error})") from error
    except cl.Error as error:
        raise DeviceError(f"{doing}: {error}") from error


def is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def label_of(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()} {device.driver_version})"


def identity_of(device: Any) -> str:
    """Names the device, its driver and their versions, for the keys of the store."""
    return f"{label_of(device)} {device.version} {device.platform.version}"
