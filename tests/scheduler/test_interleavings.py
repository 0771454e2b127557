"""Any order of submitting, finishing, failing, cancelling, mapping and closing, against a model.

The model replays the calls one at a time, in the order in which they took their places. NaN stands
for bytes that a failed job may have left in any state. `TREADLE_PROGRAMS` sets how many to try.
"""

import os

import attrs
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import treadle as td
from support.stepped import close_stepped, open_stepped
from treadle.runtime.completion import Completion, spawn

LENGTH = 8
NBYTES = LENGTH * 8
WHOLE = slice(None)
#: Pairs of parts of one length.
PARTS = [
    [WHOLE, WHOLE, slice(None, None, -1)],
    [slice(4), slice(4, 8), slice(2, 6), slice(1, 8, 2)],
]
numbers = st.integers(0, 1000)


@td.pipeline
def blend(a, b, offset):
    return (a + 3 * b + offset) % 1009


@attrs.define(eq=False)
class Call:
    #: Each is a tensor's number and a slice, or an earlier call.
    inputs: list
    out: tuple | None
    offset: int
    job: td.Job | None = None
    #: For a map: what it saw, what ends it, and its task.
    seen: np.ndarray | None = None
    release: Completion | None = None
    task: Completion | None = None


class Interleavings(RuleBasedStateMachine):
    @initialize(max_jobs=st.sampled_from([1, 3, 100]), tensors=st.sampled_from([3, 4, 100]))
    def open(self, max_jobs, tensors):
        self.queue, self.calls, self.tasks, self.closed = [], [], [], {}
        self.max_jobs, self.limit = max_jobs, tensors * NBYTES
        self.core, self.s = open_stepped(self.queue, self.limit, max_jobs)
        self.array = np.zeros(LENGTH)
        self.tensors = [self.s.memory.allocate(LENGTH, "f8") for _ in range(3)]
        self.tensors += [self.s.memory.import_(self.array), self.array]
        self.has_trouble = False

    def place(self, number, group):
        return number % 5, PARTS[group][number // 5 % len(PARTS[group])]

    @rule(
        picks=st.tuples(*[numbers] * 6),
        group=st.integers(0, 1),
        priority=st.sampled_from(td.Priority),
    )
    def submit(self, picks, group, priority):
        a, b, out, device, chained, offset = picks
        call = Call([self.place(a, group), self.place(b, group)], None, offset)
        call.out = self.place(out, group) if out % 4 else None
        earlier = [
            each
            for each in self.calls
            if each.job and not each.out and each.inputs[1][1] in PARTS[group]
        ]
        if earlier and chained % 2:
            call.inputs[0] = earlier[chained // 2 % len(earlier)]
        options = {"device": [None, *self.s.devices][device % 4], "priority": priority}

        async def submit():
            try:
                first, second, target = map(self.argument, (*call.inputs, call.out))
                call.job = await self.s.submit(blend, first, second, offset, out=target, **options)
            except td.ClosedError:
                assert self.closed
            else:
                self.calls.append(call)

        self.tasks.append(spawn(submit()))

    def argument(self, source):
        return (
            source.job
            if isinstance(source, Call)
            else source and self.tensors[source[0]][source[1]]
        )

    @precondition(lambda self: self.tasks)
    @rule(which=numbers, steps=st.integers(1, 6))
    def step(self, which, steps):
        for task in one_of(self.queue, which) * steps:
            if task in self.queue:
                task.step()

    @precondition(lambda self: self.tasks)
    @rule(which=numbers)
    def fail(self, which):
        self.has_trouble = True
        for task in one_of(self.queue, which):
            task.end(td.DeviceError("injected"))

    @precondition(lambda self: self.tasks)
    @rule(which=numbers)
    def cancel(self, which):
        self.has_trouble = True
        for job in one_of([call.job for call in self.calls if call.job], which):
            job.cancel()

    @rule(which=numbers, group=st.integers(0, 1), write=st.booleans())
    def map(self, which, group, write):
        number, part = self.place(which, group)
        if number == 4 or number in self.closed:
            return
        call = Call([(number, part)], (number, part) if write else None, which)

        async def visit():
            async with self.tensors[number][part].map("rw" if write else "r") as array:
                call.seen = array.copy()
                await call.release
                assert np.array_equal(array, call.seen), "a job wrote into an open map"
                if write:
                    array[:] = which

        call.release = Completion()
        self.calls.append(call)
        call.task = spawn(visit())

    @precondition(lambda self: self.open_maps())
    @rule(which=numbers)
    def unmap(self, which):
        self.open_maps()[which % len(self.open_maps())].release.finish()

    def open_maps(self):
        return [call for call in self.calls if call.release and not call.release.done]

    @precondition(lambda self: len(self.tasks) > 3 and not self.closed)
    @rule(number=st.integers(2, 3))
    def close(self, number):
        self.closed.setdefault(number, spawn(self.tensors[number].aclose()))

    @invariant()
    def stays_within_its_limits(self):
        stats = self.s.stats()
        assert stats.peak_bytes <= self.limit and stats.jobs_pending <= self.max_jobs

    def teardown(self):
        if not hasattr(self, "core"):
            return
        try:
            self.finish_and_compare()
        finally:
            self.core.cancel_all()
            self.run_dry()
            close_stepped(self.core)

    def run_dry(self):
        for call in self.open_maps():
            call.release.finish()
        while self.queue:
            self.queue[0].step()

    def finish_and_compare(self):
        for number in range(4):
            self.map(number, 0, write=False)
        self.run_dry()
        results = {call: spawn(call.job.result()) for call in self.calls if call.job}
        self.run_dry()
        for task in (*self.tasks, *self.closed.values()):
            assert task.done, "a call never ended"
            task.unwrap()
        model = [np.zeros(LENGTH) for _ in range(4)]
        model.append(model[3])
        values = {}
        for call in self.calls:
            outcome = results.get(call, call.task)
            assert outcome.done, "a job or a map never ended"
            if outcome.error is not None:
                if not (
                    self.has_trouble and isinstance(outcome.error, td.DeviceError | td.JobCancelled)
                ):
                    raise outcome.error
                if call.out and call.job:
                    model[call.out[0]][call.out[1]] = np.nan
                continue
            inputs = [values[x] if isinstance(x, Call) else model[x[0]][x[1]] for x in call.inputs]
            if call.task:
                assert_agrees(call.seen, inputs[0])
            values[call] = call.offset if call.task else blend(*inputs, call.offset)
            if call.out:
                model[call.out[0]][call.out[1]] = values[call]
            elif call.job:
                assert_agrees(outcome.value, values[call])
        assert_agrees(self.array, model[3])
        for handle in self.tensors[:3]:
            spawn(handle.aclose()).unwrap()
        assert (self.s.stats().bytes_in_use, self.s.stats().jobs_pending) == (0, 0)


def one_of(items, which):
    """Preconditions can't ask what there is: placement measures time, so that varies."""
    return [items[which % len(items)]] if items else []


def assert_agrees(actual, expected):
    known = ~np.isnan(expected)
    assert np.array_equal(actual[known], expected[known]), f"{actual}, not {expected}"


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(
    max_examples=int(os.environ.get("TREADLE_PROGRAMS", "300")),
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
