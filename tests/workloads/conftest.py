import warnings

import pytest

import treadle as td
from support.oracle import checker


@pytest.fixture(scope="module")
def check(configuration):
    """`check(function, *args, tolerance=None)` compares a pipeline's result with NumPy's.

    On the pool it checks both ways in which work runs there: fused, and inline if it is tiny.
    """
    fused_pool = [td.Cpu(td.SchedulerType.SINGLE)]
    rosters = [configuration.devices, *([fused_pool] if configuration.device == "cpu" else [])]

    def run_on(scheduler):
        def run(work, *args):
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*runs as a plain function")
                return scheduler.run(work, *args, device=configuration.device)

        return run

    def check(function, *args, tolerance=None):
        results = [checker(run_on(s))(function, *args, tolerance=tolerance) for s in schedulers]
        return results[0]

    schedulers = [td.BlockingScheduler(devices) for devices in rosters]
    yield check
    for scheduler in schedulers:
        scheduler.close()
