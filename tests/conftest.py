import gc
import signal
import threading

import pytest

from support.configurations import CONFIGURATIONS


@pytest.fixture(params=CONFIGURATIONS, ids=lambda each: each.name, scope="module")
def configuration(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def _collections_are_quick():
    """Many tests collect garbage, which would search all that JAX and earlier tests have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_scheduler_is_left_open():
    yield
    assert not [each.name for each in threading.enumerate() if each.name.startswith("treadle")]


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A shell starts a background command with it ignored, here and in the processes we start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
