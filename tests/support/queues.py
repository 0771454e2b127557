"""Stalling an OpenCL queue."""

import contextlib

from treadle.devices.opencl.driver import cl


@contextlib.contextmanager
def held_up(s):
    """Within this, the first device's short tasks wait for a real event."""
    queue = s.devices[0]._queues.short.untimed
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
