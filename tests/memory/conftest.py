import contextlib
import os

import pytest

from treadle.memory.sources.descriptor import create_memfd


@pytest.fixture
async def s(configuration):
    async with configuration.open() as scheduler:
        yield scheduler


@pytest.fixture
def device(configuration):
    return configuration.device


@pytest.fixture
def memfd():
    """`memfd(data)` is a descriptor of those bytes, until the test ends."""
    with contextlib.ExitStack() as stack:

        def make(data, flags=0):
            fd = create_memfd("test", flags)
            stack.callback(os.close, fd)
            os.write(fd, bytes(data))
            return fd

        yield make
