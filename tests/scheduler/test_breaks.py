"""A body runs exactly once for each job, whatever it needs the values of."""

import collections.abc
import contextlib
import copy
import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage
import trio

import treadle as td
from support.oracle import assert_same, sample

X = sample((6, 4))
#: A body's first job, the next that is recorded, a trial of the plain function, and one more.
JOBS = 4


@pytest.fixture(scope="module")
def s(configuration):
    with td.BlockingScheduler(configuration.devices) as scheduler:
        yield scheduler


@pytest.fixture
def pool():
    with td.BlockingScheduler([td.Cpu(threads=1)]) as scheduler:
        yield scheduler


def counted(body):
    def wrapper(*args):
        wrapper.calls += 1
        return body(*args)

    wrapper.calls = 0
    return wrapper


def writes_through_asarray(x):
    y = x + 1
    before, row = y * 2, y[1]
    np.asarray(y)[1] = 7
    y += 1
    return before, y, row


def keeps_a_copy_apart(x):
    y = x + 1
    twin = np.copy(y)
    np.put(y, [0, 5], 9)
    return y, twin


def keeps_views_across_a_break(x):
    y = x * 2
    column, flat = y[:, 1], y.ravel()
    if y.max() > 0:
        column += 1
    flat[0] = 5
    return y, column, flat


def writes_through_reshapes(x):
    shared, copied, dense = x + 1, x.T + 1, x.T.copy()
    for y in shared, copied, dense:
        y.reshape(-1)[3] = 0
    return shared, copied, dense


def keeps_a_view_at_a_computed_position(x):
    y = x * 2
    row = y[x.argmax() % 6]
    first = np.array(row[x.argmin() % 4, ...]), np.array(x[x.argmin() % 6])
    np.put(y, range(24), 1)
    row += 5
    return y, row, first


def has_numpys_layout(x):
    y = x.T * 2
    return y.ravel("K"), np.array(y.strides), y.T.view("u4")


def fills_an_ordinary_array(x):
    out = np.zeros((6, 4), "f4")
    for row in range(6):
        out[row] = x[row] * row
        out += x
    return out


def converges(x):
    while abs(x).max() > 0.01:
        x = x / 2
    return x


def picks(x):
    y = x[x > 0]
    y *= 2
    z = np.sort(y)
    y[0] = len(y)
    return y, z, x[x > 1]


def catches_errors_of_the_data(x):
    found = []
    for pick in (
        lambda: x[x > 100].max(),
        lambda: x[x.argmax() + 99],
        lambda: np.linalg.inv(x[:4] * 0),
    ):
        try:
            found.append(pick())
        except (ValueError, IndexError) as error:
            found.append(np.array(isinstance(error, IndexError)))
    with contextlib.suppress(ValueError):
        found.append(x.astype(int) ** x.astype(int))
    return found


def asks_for_errors(x):
    y = x * 0
    with np.errstate(divide="raise"):
        try:
            y = x / y
        except FloatingPointError:
            y = y + 3
    return y * 2


def asks_what_things_are(x):
    names = (
        "__len__",
        "__iter__",
        "__index__",
        "__setitem__",
        "is_integer",
        "tolist",
        "__array_interface__",
        "no",
    )
    kinds = collections.abc.Sized, collections.abc.Iterable, collections.abc.Hashable, np.ndarray
    values = x.max(), x.argmax(), x * 2, x[0, 0, ...]
    return np.array(
        [
            [np.iterable(v), *(hasattr(v, n) for n in names), *(isinstance(v, k) for k in kinds)]
            for v in values
        ]
    )


def shuffles(x):
    y = x * 2
    np.random.default_rng(0).shuffle(y)
    return y


def sets_a_shape(x):
    y = x * 2
    y.shape = (4, 6)
    return y + 1


def uses_threads(x):
    with ThreadPoolExecutor(2) as threads:
        return sum(threads.map(np.negative, x * 2))


def smooths(x):
    y = x * 1
    for _ in range(40):
        for i in range(1, len(y)):
            y[i] = 0.5 * y[i - 1] + 0.25 * x[i]
    return y


BODIES = [
    *(writes_through_asarray, keeps_a_copy_apart, keeps_views_across_a_break, converges, picks),
    *(writes_through_reshapes, has_numpys_layout, fills_an_ordinary_array, sets_a_shape, smooths),
    *(
        keeps_a_view_at_a_computed_position,
        catches_errors_of_the_data,
        asks_for_errors,
        asks_what_things_are,
    ),
    lambda x: x * float(x.max()) + x.argmax().item(),
    lambda x: x / max(x.max(), 1),
    lambda x: x[: x.argmax() % 5] * 2,
    lambda x: np.unique(x.round(), return_counts=True),
    lambda x: x[np.nonzero(x > 0)] + 1,
    lambda x: np.array([x * 2, x]) + x,
    lambda x: np.arange(9)[(x > 0).sum(0)],
    lambda x: scipy.ndimage.uniform_filter(x * 2) + x,
    lambda x: np.nextafter(x, 1) * 2,
    lambda x: x.sum(0, out=np.zeros(4, "f4")) > 99,
    lambda x: (x * 2).astype(">f4").view("u1"),
    lambda x: (x + np.ma.masked_less(X, 0)).filled(0),
    lambda x: np.array([len(f"{x.max():.1f} {x * 2} {x!r}"), 3.0 in x, hash(x.max()) % 9]),
    lambda x: pickle.loads(pickle.dumps(x * 2)) + copy.deepcopy(x),
    lambda x: np.apply_along_axis(lambda row: row * x[0], 1, x + 1),
    lambda x: td.softmax(np.asarray(x) * 0)[:, :1] + (x == None),  # noqa: E711
]


@pytest.mark.parametrize("body", BODIES)
def test_a_body_runs_once_and_gives_numpys_answer(s, configuration, body):
    counter, expected = counted(body), body(X)
    for job in range(1, JOBS + 1):
        assert_same(s.run(td.pipeline(counter), X, device=configuration.device), expected)
        assert counter.calls == job


@pytest.mark.parametrize(
    "body",
    [
        *BODIES,
        shuffles,
        uses_threads,
        lambda x: np.array(hashlib.sha256(x * 2).digest()[0]),
        lambda x: np.array(memoryview(x * 2).nbytes),
    ],
)
def test_so_it_does_with_one_worker_and_no_device_named(pool, body):
    counter, expected = counted(body), body(X)
    for job in range(1, JOBS + 1):
        assert_same(pool.run(td.pipeline(counter), X), expected)
        assert counter.calls == job


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("is_proxy", [False, True])
def test_a_shuffle_that_no_name_gives_away_is_refused(pool, is_proxy):
    def body(x):
        y = x * 2
        alias = np.asarray(y) if is_proxy else y
        getattr(np.random.default_rng(0), "SHUFFLE".lower())(y)
        return alias

    with pytest.raises(td.UnsupportedError, match=r"pass np\.asarray"):
        pool.run(td.pipeline(body), X)


def test_spectra_and_bins_on_both_sides_of_a_break(s, configuration):
    def body(samples, filters):
        frames = np.lib.stride_tricks.sliding_window_view(samples, 64)[::16] * np.hanning(64)
        spectrum = np.fft.rfft(frames)
        totals = np.zeros_like(filters[0])
        if (peak := float(abs(spectrum).max())) > 1:
            spectrum /= peak
        mel = np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ filters, 1e-10))
        np.add.at(totals, mel.argmax(1), mel.max(1))
        np.add.at(totals, np.flatnonzero(totals), 1)
        return mel, totals * 2, np.fft.irfft(spectrum)

    args = sample(1000, "f8"), abs(sample((33, 8), "f8"))
    for _ in range(JOBS):
        assert_same(s.run(td.pipeline(body), *args, device=configuration.device), body(*args), 1e-5)


def test_a_plain_calls_results_are_its_own_and_in_native_order(pool):
    kept = np.zeros(3)

    def body(x):
        np.random.default_rng(0).shuffle(twice := x * 2)
        return kept, twice, twice, x + 1, np.ones_like(x), (x + 2).T

    results = pool.run(td.pipeline(body), X.astype(">f4"))
    assert_same(results, body(X))
    assert all(each.flags.c_contiguous for each in results)
    assert results[0] is not kept and results[1] is not results[2]


def test_state_is_consumed_once(pool):
    def body(x, options, numbers, random):
        y = x * options.pop("gain", 1) + next(numbers) + random.random()
        return np.unique(y)

    ours, theirs = ((iter(range(9)), np.random.default_rng(1)) for _ in range(2))
    for _ in range(JOBS):
        options = {"gain": 3}
        assert_same(pool.run(td.pipeline(body), X, options, *ours), body(X, {"gain": 3}, *theirs))
        assert not options


def test_a_quick_body_that_breaks_for_the_first_time_runs_once_and_then_leaves_the_caller(pool):
    state, threads = {"breaks": False}, []

    @td.pipeline
    def body(x):
        threads.append(threading.get_ident())
        return x * float(x.max()) if state["breaks"] else x * 2

    while threading.get_ident() not in threads:
        pool.run(body, X)
    threads.clear()
    state["breaks"] = True
    earlier = pool.submit(td.pipeline(lambda x: x + 1), X)
    for _ in range(2):
        assert_same(pool.run(body, earlier), (X + 1) * float((X + 1).max()))
    assert [each == threading.get_ident() for each in threads] == [True, False]


def test_results_need_not_be_arrays(pool):
    class Own:
        def __init__(self, array):
            self.array = array

    count, label, names, own = pool.run(
        td.pipeline(lambda x: (int((x > 0).sum()), "a", (x * 2).astype(str), Own(x * 2))), X
    )
    assert (count, label) == ((X > 0).sum(), "a")
    assert np.array_equal(names, (X * 2).astype(str))
    assert_same(np.asarray(own.array), X * 2)


def test_what_a_body_that_broke_keeps_has_its_values(pool):
    kept = []

    @td.pipeline
    def body(x):
        kept.append(x * 2)
        y = x + float(x.max())
        kept.extend([y, y.min()])
        return y

    result = pool.run(body, X)
    assert_same([np.asarray(each) for each in kept], [X * 2, result, result.min()])


def test_numpys_error_state_around_the_job_holds(pool):
    work = td.pipeline(lambda x: 1 / (x * 0))
    for _ in range(JOBS):
        with np.errstate(all="ignore"):
            pool.run(work, X)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        pool.run(work, X)


@pytest.mark.parametrize(
    "write",
    [
        lambda total, keys: np.add.at(total, keys, 1),
        lambda total, keys: np.maximum.at(total[1:], keys, float(keys.max())),
        lambda total, keys: np.put(total, keys, 1),
        lambda total, keys: total.sort(),
    ],
)
def test_a_write_into_an_argument_needs_writes(pool, write):
    total, expected, keys = (
        np.arange(4.0, 0, -1) / 9,
        np.arange(4.0, 0, -1) / 9,
        np.array([0, 2, 2]),
    )
    for _ in range(JOBS):
        with pytest.raises(td.ValidationError, match="writes="):
            pool.run(td.pipeline(write), total, keys)
        assert_same(total, expected)
        pool.run(td.pipeline(write), total, keys, writes=[total])
        write(expected, keys)
        assert_same(total, expected)


def relaxes(a, steps):
    first = a.copy()
    for step in range(steps):
        a[1:-1] = 0.25 * (a[:-2] + a[2:])
        if step == 70:
            np.put(a, 0, a.max())
    return first - a


@pytest.mark.parametrize("as_handle", [False, True])
def test_written_arguments_across_cuts_and_breaks(s, configuration, as_handle):
    array, expected = sample(50_000), sample(50_000)
    given = s.memory.import_(array) if as_handle else array
    result = s.run(td.pipeline(relaxes), given, 200, writes=[given], device=configuration.device)
    assert_same(result, relaxes(expected, 200))
    assert_same(array, expected)


def test_a_container_that_writes_names_is_changed(pool):
    def body(state):
        state["a"] += 1
        state["b"] = state["a"] * 2

    state = {"a": (a := X.copy())}
    pool.run(td.pipeline(body), state, writes=[state])
    assert state["a"] is a and type(state["b"]) is np.ndarray
    assert_same(state, {"a": X + 1, "b": (X + 1) * 2})


def test_no_body_is_too_long(pool):
    @td.pipeline
    def body(x):
        for _ in range(120_000):
            x = -x
        return x

    assert_same(pool.run(body, X), X)


def test_a_break_waits_for_earlier_writes_and_holds_up_later_ones(pool):
    x, captured, gate = X.copy(), X.copy(), threading.Event()
    earlier = pool.submit(lambda x: (gate.wait(), x.fill(2)), x, writes=[x])
    job = pool.submit(td.pipeline(lambda x: x * float(x.max()) + captured), x)
    later = pool.submit(lambda a, b: (a.fill(0), b.fill(0)), x, captured, writes=[x, captured])
    gate.set()
    assert_same(job.result(), 4 + X)
    earlier.result(), later.result()


def test_a_slow_first_body_leaves_the_loop_free_and_submit_raises_its_mistake():
    gate, out = threading.Event(), np.zeros_like(X)

    @td.pipeline
    def body(x):
        gate.wait()
        return x + x.T

    async def main():
        async with td.open_scheduler([td.Cpu()]) as s, trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, gate.set)
            with pytest.raises(td.ValidationError, match="broadcast"):
                await s.submit(body, X, out=out)
            assert_same(await s.run(np.copy, out), np.zeros_like(X))

    trio.run(main)


def test_a_long_body_reads_its_variables_at_submit(pool):
    jobs = []
    for gain in range(JOBS):
        jobs.append(pool.submit(td.pipeline(lambda x: smooths(x) * gain), X))  # noqa: B023
    assert_same([job.result() for job in jobs], [smooths(X) * gain for gain in range(JOBS)])


def test_cancelling_stops_a_body_at_its_next_break_even_if_it_catches_errors(pool):
    @td.pipeline
    def body(x):
        while True:
            with contextlib.suppress(Exception):
                x = x * float(x.max() > 0)

    job = pool.submit(body, np.ones(1 << 20))
    job.cancel()
    with pytest.raises(td.JobCancelled):
        job.result()


def test_the_memory_limit_holds_across_a_break():
    def scaled(x, y):
        table = x[:, None] * y
        return (table / float(table.max())).max(1)

    x = np.arange(1.0, 2001)
    with td.BlockingScheduler([td.Cpu()], memory_limit=2 << 20) as s:
        assert_same(s.run(td.pipeline(scaled), x, x), scaled(x, x))
        with pytest.raises(td.OutOfMemoryError, match="unique"):
            s.run(td.pipeline(lambda x: np.unique(x[:, None] * x)), x)


def test_explain_shows_each_break_and_host_step_with_its_line(s, configuration):
    def body(x):
        y = np.sort(x * 2)
        if y.max() > 0:
            x += y
        return x * 3

    x, first = X.copy(), body.__code__.co_firstlineno
    text = str(s.explain(td.pipeline(body), x, writes=[x], device=configuration.device))
    assert f"host step sort (test_breaks.py:{first + 1})" in text
    assert f"break at {__file__}:{first + 2}: it branches" in text
    assert "kernel" in text.split("break at")[1]
    assert_same(x, X)


def test_calls_of_a_body_that_breaks_share_no_batch():
    async def main():
        async with td.open_scheduler([td.Cpu()]) as s, trio.open_nursery() as nursery:
            scaled = s.batched(td.pipeline(lambda x: x / float(x.max())))

            async def call(row):
                assert_same(await scaled(row), row / float(row.max()))

            for row in X:
                nursery.start_soon(call, row)

    trio.run(main)


def test_out_handles_and_jobs_hold_across_a_break(s, configuration):
    def body(x, y):
        z = x * np.asarray(y)[0] + y
        return z / float(z.max())

    work, options = td.pipeline(body), {"device": configuration.device}
    with s.memory.allocate(X.shape, X.dtype) as handle, s.memory.allocate(X.shape, X.dtype) as out:
        s.run(td.pipeline(np.negative), X, out=handle, **options)
        for _ in range(JOBS):
            earlier = s.submit(td.pipeline(np.square), X, **options)
            assert s.run(work, earlier, handle, out=out, **options) is out
            later = s.submit(work, out, s.submit(work, handle, earlier, **options), **options)
            assert_same(later.result(), body(body(X * X, -X), body(-X, X * X)))


def test_another_library_may_write_into_an_argument(s, configuration):
    def body(x):
        x *= 2
        before = x + 1
        scipy.ndimage.maximum_filter(np.array(x), 2, output=np.asarray(x))
        x += before

    ours, theirs = X.copy(), X.copy()
    with s.memory.allocate(X.shape, X.dtype) as handle:
        s.run(td.pipeline(np.copy), X, out=handle, device=configuration.device)
        for target in ours, handle:
            s.run(td.pipeline(body), target, writes=[target], device=configuration.device)
        body(theirs)
        assert_same((ours, s.run(np.copy, handle)), (theirs, theirs))


def test_a_stream_of_bodies_that_break(pool):
    rows = list(sample((40, 9)))
    with pool.map(td.pipeline(converges), rows) as results:
        assert_same(list(results), list(map(converges, rows)))
