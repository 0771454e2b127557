import pytest

from support.oracle import checker, evaluate


@pytest.fixture(scope="session")
def check():
    """`check(function, *args, tolerance=None)` compares a pipeline's result with NumPy's."""
    return checker(evaluate)
