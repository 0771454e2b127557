import pytest

import treadle as td
from support.oracle import checker


@pytest.fixture(scope="module")
def check(configuration):
    """`check(function, *args, tolerance=None)` compares a pipeline's result with NumPy's.

    On the pool it checks both ways in which work runs there: with NumPy, as a free job does at
    first, and compiled.
    """

    def run_on(device):
        def run(work, *args):
            work.record(args, {})  # which raises if the body would break
            return s.run(work, *args, device=device)

        return run

    def check(function, *args, tolerance=None):
        if configuration.device == "cpu":
            checker(run_on(None))(function, *args, tolerance=tolerance)
        return checker(run_on(configuration.device))(function, *args, tolerance=tolerance)

    with td.BlockingScheduler(configuration.devices) as s:
        yield check
