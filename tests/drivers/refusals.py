"""A pytest plugin that skips a test when the device refuses it for a documented reason."""

import re

import pytest

import treadle as td

DOCUMENTED = re.compile("not correctly rounded|flushes float32 subnormals|has no float64")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except td.UnsupportedError as error:
        if reason := DOCUMENTED.search(str(error)):
            pytest.skip(reason[0])
        raise
