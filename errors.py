"""Every exception that Treadle raises of its own."""


class TreadleError(Exception):
    """The base of all of Treadle's errors."""


class ValidationError(TreadleError, ValueError):
    """An argument, shape, dtype or option is wrong. Nothing has run."""


class UnsupportedError(TreadleError):
    """The work is valid, but none of the devices that it may use can run it."""


class MemoryImportError(TreadleError):
    """The memory can't be imported, or not in the way that was asked for."""


class MemoryExportError(TreadleError):
    """The handle's memory can't be given out as that source."""


class OutOfMemoryError(TreadleError, MemoryError):
    """The work needs more memory at once than the limit or the device allows."""


class DeviceError(TreadleError):
    """A driver failed, a kernel didn't build, or a worker process died."""


class ClosedError(TreadleError):
    """The scheduler or handle is closed, or belongs to the process that forked this one."""


class JobCancelled(TreadleError):
    """The job, or one that it depends on, was cancelled."""


class Busy(TreadleError):
    """There is no room for another job, and the caller chose not to wait."""
