"""The access log, against a model that knows every byte."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.memory.ordering import access_log
from treadle.memory.ordering.access_log import Access, AccessLog
from treadle.memory.ordering.region import regions_of
from treadle.memory.ordering.shared_error import Failure
from treadle.runtime.priority import Priority

# Each byte holds its own position, so a view's values are the bytes that it touches.
MEMORY = np.arange(240, dtype=np.uint8)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@st.composite
def views(draw):
    shape = draw(st.sampled_from([(240,), (10, 24), (15, 16), (5, 6, 8)]))
    array = MEMORY.reshape(shape).view(draw(st.sampled_from(["u1", "u4"])))
    indices = [st.slices(n) | st.integers(0, n - 1) | st.just(slice(None)) for n in array.shape]
    return array[*map(draw, indices), ...]


def bytes_of(*arrays):
    return {byte for array in arrays for byte in array.tobytes()}


class Step(Access):
    def __init__(self, reads=(), writes=(), priority=Priority.MEDIUM):
        super().__init__(priority)
        self._views, self.is_writer = (reads, writes), bool(writes)
        self.read, self.written = bytes_of(*reads), bytes_of(*writes)
        self.has_begun = False

    def locate(self):
        self.reads, self.writes = (
            [region for view in views for region in regions_of(view)] for views in self._views
        )

    def begin(self):
        assert not self.has_begun
        self.has_begun = True

    def conflicts_with(self, other):
        return self.written & (other.read | other.written) or self.read & other.written


@seeded
@given(st.lists(views(), min_size=8, max_size=8))
def test_regions_overlap_exactly_when_their_bytes_do(arrays):
    pairs = [(region, bytes_of(array)) for array in arrays for region in regions_of(array)]
    for one, these in pairs:
        for other, those in pairs:
            assert one.overlaps(other) == bool(these & those)
            assert these >= those or not one.covers(other)


@seeded
@given(
    st.lists(views(), min_size=2, max_size=8),
    st.sampled_from([2, 5, 1000]),
    st.randoms(use_true_random=True),
)
def test_any_interleaving_is_as_if_in_order(arrays, crowd, rng):
    log, entered, live = AccessLog(), [], []
    #: For each step, the bytes that those before it left half written while it waited.
    poisoned = {}
    has_cancelled = has_failed = False

    def leave(step):
        nonlocal has_cancelled, has_failed
        live.remove(step)
        failure = step.poisoned_input() if step.has_begun else None
        if step.has_begun:
            assert failure or not poisoned[step] & step.read, "it read half-written bytes"
            assert has_failed or not failure
            failure = failure or (Failure(ValueError()) if rng.random() < 0.1 else None)
            for later in entered[entered.index(step) + 1 :]:
                poisoned[later] = (poisoned[later] - step.written) | (
                    step.written if failure else set()
                )
        has_cancelled |= not step.has_begun
        has_failed |= failure is not None
        for begin in log.leave(step, wrote=step.has_begun and not failure, failure=failure):
            begin()

    with mock.patch.object(access_log, "_MERGE_THRESHOLD", crowd):
        while len(entered) < 30 or live:
            if len(entered) < 30 and (not live or rng.random() < 0.7):
                step = Step(*(rng.choices(arrays, k=rng.randint(0, 2)) for _ in range(2)))
                entered.append(step)
                live.append(step)
                poisoned[step] = set()
                step.has_begun = log.enter(step)
            else:
                running = [step for step in live if step.has_begun]
                leave(rng.choice(running if rng.random() < 0.95 else live))
            for position, step in enumerate(live):
                is_free = not any(step.conflicts_with(other) for other in live[:position])
                assert is_free or not step.has_begun
                if position == 0 or (crowd > 100 and not has_cancelled):
                    assert step.has_begun == is_free
    assert log.is_empty


def test_edges_stay_linear_when_readers_of_all_mix_with_writers_of_parts():
    def edges(count):
        log, x = AccessLog(), np.zeros((count, 2), np.uint8)
        steps = [Step(writes=[x[n]]) if n % 2 else Step(reads=[x]) for n in range(count)]
        for step in steps:
            log.enter(step)
        return sum(len(step.awaited or ()) for step in steps)

    assert edges(2000) < 4.5 * edges(500)


def test_overwriting_half_written_bytes_mends_them_for_everyone():
    source, target = MEMORY[:8], MEMORY[8:16]
    failing, mending = Step([source], [target]), Step([], [target])
    # It waits for the failing step directly too, as it overwrites what that reads.
    reader, log = Step([target], [source]), AccessLog()
    for step in failing, mending, reader:
        log.enter(step)
    assert log.leave(failing, wrote=False, failure=Failure(ValueError())) == [mending.begin]
    assert log.leave(mending, wrote=True) == [reader.begin]
    assert reader.poisoned_input() is None


def test_predecessors_inherit_priority():
    log = AccessLog()
    first, apart, second = (Step(writes=[MEMORY[n:][:1]], priority=Priority.LOW) for n in (0, 1, 0))
    for step in first, apart, second, Step(reads=[MEMORY[:1]], priority=Priority.HIGH):
        log.enter(step)
    assert (first.priority, second.priority) == (Priority.HIGH, Priority.HIGH)
    assert apart.priority == Priority.LOW


def test_a_writer_waits_for_every_one_of_many_readers():
    log, writer = AccessLog(), Step(writes=[MEMORY[:1]])
    readers = [Step(reads=[MEMORY]) for _ in range(1000)]
    assert all(log.enter(reader) for reader in readers) and not log.enter(writer)
    assert not any(log.leave(reader, wrote=True) for reader in reversed(readers[1:]))
    assert log.leave(readers[0], wrote=True) == [writer.begin]
