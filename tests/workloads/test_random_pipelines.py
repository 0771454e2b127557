import functools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import treadle as td
from support.oracle import assert_same
from support.pipelines import copied, new_state, pipelines

seeded = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@seeded
@given(case=pipelines())
def test_random_pipelines_give_numpys_bits(check, case):
    check(case, *case.arguments)


@pytest.fixture(scope="module")
def scheduler(configuration):
    with td.BlockingScheduler(configuration.devices) as s:
        yield s


@settings(seeded, max_examples=30)
@given(case=pipelines(with_effects=True))
def test_so_do_those_with_breaks_writes_loops_and_state(scheduler, configuration, case):
    ours, theirs = copied(case.arguments), copied(case.arguments)
    our_state, their_state = new_state(), new_state()
    writes = [each for each in ours if isinstance(each, np.ndarray)]
    # A function of its own, so that what was learnt of other cases doesn't make it a plain call.
    body = eval("lambda *arguments, state: case(*arguments, state=state)", {"case": case})
    work = functools.partial(td.pipeline(body), state=our_state)
    with np.errstate(all="ignore"):
        try:
            expected = case(*theirs, state=their_state)
        except (OverflowError, ValueError, IndexError):  # other state, other numbers and shapes
            return
        actual = scheduler.run(work, *ours, writes=writes, device=configuration.device)
    assert_same(actual, expected)
    assert_same([each.astype(each.dtype.newbyteorder("=")) for each in ours], theirs)
    assert next(our_state[0]) == next(their_state[0])
    assert our_state[1].random() == their_state[1].random()
