"""Bodies of small operations, which become native code once that has matched NumPy."""

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same

DECAY = 0.5


def smooth(y, count):
    for i in range(1, count):
        y[i] = DECAY * y[i - 1] + y[i]
    return y[::2], y[0]


def chaotic(x):
    state = x.copy()
    for _ in range(2000):
        state[0] = (np.sum(x * state[0]) * 3) % 1
    return state


def status(s, work, *args, **options):
    """Runs jobs until the function's kernel has been built and judged."""
    for _ in range(200):
        s.run(work, *args, **options)
        if "compiled" in (text := s.explain(work, *args, **options).lines[0]) and "yet" not in text:
            return text
    raise AssertionError(text)


def test_a_compiled_body_follows_its_variables_and_raises_numpys_errors(monkeypatch):
    work, y = td.pipeline(smooth), np.zeros(3000)
    with td.BlockingScheduler([td.Cpu()]) as s:
        assert "(compiled to native code)" in status(s, work, y, 3000, writes=[y])
        for decay in 0.5, 0.5, 0.25, 0.25:
            monkeypatch.setitem(globals(), "DECAY", decay)
            ours, theirs = np.arange(3000.0), np.arange(3000.0)
            result = s.run(work, ours, 3000, writes=[ours])
            assert_same([result, ours], [smooth(theirs, 3000), theirs])
            assert not np.shares_memory(result[0], ours)
        with pytest.raises(IndexError, match="index 3000 is out of bounds"):
            s.run(work, ours, 3001, writes=[ours])
        smooth(theirs, 3000)
        assert_same(ours, theirs)


def squares(count):
    table = np.zeros(count, np.int64)
    for i in range(count):
        table[i] = i * i % 7
    return table


def test_a_body_that_is_given_no_array_is_compiled_too():
    work = td.pipeline(squares)
    with td.BlockingScheduler([td.Cpu()]) as s:
        assert "(compiled to native code)" in status(s, work, 200_000)
        assert_same(s.run(work, 200_001), squares(200_001))


def test_a_body_that_magnifies_rounding_stays_with_numpy():
    work, x = td.pipeline(chaotic), np.random.default_rng(0).random(100)
    with td.BlockingScheduler([td.Cpu()]) as s:
        assert "its results would differ" in status(s, work, x)
        assert_same(s.run(work, x), chaotic(x))
