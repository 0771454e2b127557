"""The three ways in which every result must come out the same."""

import os
from typing import NamedTuple

import treadle as td


class Configuration(NamedTuple):
    name: str
    devices: list
    #: The `device=` that puts work on the device under test.
    device: str
    #: Whether that device uses the host's memory in place.
    shares_host: bool

    def open(self, **options):
        return td.open_scheduler(self.devices, **options)


def opencl_shares_host():
    """False where the best OpenCL device is a GPU. With no device, this fails: nothing skips."""
    with td.BlockingScheduler([td.OpenCL()]) as scheduler:
        return td.MemorySource.MALLOC in scheduler.devices[0].import_flags


POOL = Configuration("pool", [td.Cpu()], "cpu", True)
#: Set where the pool's code for another processor is under test.
_POOL_ONLY = "TREADLE_TEST_POOL_ONLY" in os.environ
OPENCL = Configuration(
    "opencl", [td.Cpu(), td.OpenCL()], "opencl", _POOL_ONLY or opencl_shares_host()
)
SEPARATE = Configuration("separate", [td.Cpu(), td.OpenCL(unified=False)], "opencl", False)
CONFIGURATIONS = [POOL] if _POOL_ONLY else [POOL, OPENCL, SEPARATE]
