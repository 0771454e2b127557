"""`batched`."""

import contextvars
import functools
import types

import anyio
import numpy as np
import onnx
import pytest
import trio
import trio.testing

import treadle as td
from support.frontends import Gate, eventually, on_every_frontend

POOL = [td.Cpu(threads=4)]
on_both_loops = pytest.mark.parametrize("backend", ["trio", "asyncio"])


@td.pipeline
def square(x):
    return x * x


async def gather(call, inputs):
    results = [None] * len(inputs)

    async def one(index):
        try:
            results[index] = await call(inputs[index])
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(inputs)):
            tasks.start_soon(one, index)
    return results


@on_every_frontend
async def test_calls_of_one_shape_share_a_job(open_scheduler):
    shapes = []

    def work(batch):
        shapes.append(batch.shape)
        return batch * 2, {"total": batch.sum(axis=1)}

    inputs = [np.full(2 + index % 2, index) for index in range(16)]
    async with open_scheduler(POOL) as s:
        results = await gather(s.batched(work, max_size=4, max_delay=60), inputs)
    assert sorted(shapes) == [(4, 2), (4, 2), (4, 3), (4, 3)]
    for given, (doubled, rest) in zip(inputs, results, strict=True):
        assert doubled.tolist() == (given * 2).tolist() and rest["total"] == given.sum()
        assert doubled.base is None


@on_every_frontend
async def test_a_lone_call_runs_after_the_delay(open_scheduler, configuration):
    async with open_scheduler(configuration.devices) as s:
        call = s.batched(square, max_size=8, max_delay=0.001, device=configuration.device)
        assert (await call(np.float32([3]))).tolist() == [9]
        with pytest.raises(td.ValidationError, match="one row for each call"):
            await s.batched(np.ravel, max_delay=0)(np.ones(3))


@on_every_frontend
async def test_a_bad_input_spares_the_rest_of_its_batch(open_scheduler):
    tenfold_below_nine = td.pipeline(lambda index: index * 10 ** (1 - index // 9 * 2))
    async with open_scheduler(POOL) as s:
        results = await gather(
            s.batched(tenfold_below_nine, max_size=4, max_delay=60), [1, 9, 2, 3]
        )
    assert isinstance(results.pop(1), ValueError) and results == [10, 20, 30]


@on_every_frontend
async def test_waiting_calls_are_bounded(open_scheduler):
    gate = Gate()
    async with open_scheduler(POOL) as s, anyio.create_task_group() as tasks:
        call = s.batched(gate, max_size=2, max_delay=60, max_waiting=2, wait=False)
        tasks.start_soon(gather, call, [1, 2])
        await gate.entered()
        with pytest.raises(td.Busy, match="max_waiting"):
            await call(3)
        gate.open()


@on_both_loops
@pytest.mark.parametrize("is_running", [False, True])
def test_a_cancelled_caller_spares_the_others(backend, is_running):
    async def main():
        gate, results, scope = Gate(), [], anyio.CancelScope()

        async def doomed():
            with scope:
                await call(1)

        async def other(number):
            results.append(await call(number))

        async with td.open_scheduler(POOL) as s, anyio.create_task_group() as tasks:
            call = s.batched(gate, max_size=2 if is_running else 3, max_delay=60)
            tasks.start_soon(doomed)
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(other, 2)
            await (gate.entered() if is_running else anyio.wait_all_tasks_blocked())
            scope.cancel()
            await eventually(lambda: scope.cancelled_caught)
            gate.open()
            for number in () if is_running else (3, 4):
                tasks.start_soon(other, number)
        return sorted(results)

    assert anyio.run(main, backend=backend) == ([2] if is_running else [2, 3, 4])


async def answers(work, inputs):
    """What one full batch gives its callers."""
    async with td.open_scheduler(POOL) as s:
        return await gather(s.batched(work, max_size=len(inputs), max_delay=60), inputs)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "work",
    [
        lambda x: [x + 1, x - 1],
        list,
        lambda x: {"nested": [{"a": x}, {"b": x}]},
        lambda x: [types.SimpleNamespace(a=x), types.SimpleNamespace(b=x)],
        td.pipeline(lambda x: [x + 1, x - 1]),
    ],
)
async def test_a_list_that_holds_arrays_is_refused(work, size):
    for error in await answers(work, [np.full(2, n) for n in range(size)]):
        assert isinstance(error, td.ValidationError)
        assert "td.Each" in str(error) and "tuple" in str(error)


async def test_each_gives_every_caller_a_copy_of_its_entry():
    def work(batch):
        return batch, td.Each({"head": row[: row[0]]} for row in batch)

    results = await answers(work, [np.full(3, n) for n in (1, 2, 3)])
    assert [entry["head"].tolist() for _, entry in results] == [[1], [2, 2], [3, 3, 3]]
    assert all(entry["head"].base is None for _, entry in results)
    for error in await answers(lambda batch: td.Each("abc"), [1, 2]):
        assert "for 2 calls it returned 3 entries" in str(error)


async def test_a_pipeline_may_return_each():
    work = td.pipeline(lambda batch: td.Each(row * 2 for row in batch))
    np.testing.assert_array_equal(await answers(work, [[1, 2], [3, 4]]), [[2, 4], [6, 8]])


async def test_a_square_list_of_lists_never_crosses_callers():
    assert await answers(lambda x: x.tolist(), [[1, 2], [3, 4]]) == [[1, 2], [3, 4]]
    errors = await answers(lambda x: [x.tolist(), (-x).tolist()], [1, 2])
    assert all(isinstance(each, td.ValidationError) for each in errors)


@on_every_frontend
@pytest.mark.parametrize("kind", [lambda work: work, td.pipeline], ids=["function", "pipeline"])
async def test_work_runs_in_the_context_that_made_the_batcher(open_scheduler, kind):
    tenant = contextvars.ContextVar("tenant")

    async def as_tenant(number):
        tenant.set(number)
        return await call(number)

    async with open_scheduler(POOL) as s:
        tenant.set(100)
        call = s.batched(kind(lambda x: x + tenant.get()), max_size=2, max_delay=60)
        assert await gather(as_tenant, [1, 2]) == [101, 102]


def model(body):
    header = '<ir_version: 9, opset_import: ["": 18]> m (float[N, 4] x) => (float[N, 4] y)'
    return td.load_onnx(onnx.parser.parse_model(f"{header} {{ {body} }}"))


ROWS = np.random.default_rng(0).uniform(1, 2, (4, 4)).astype("f4") * np.float32(
    [[1], [3], [9], [27]]
)
SQUARE = np.arange(16, dtype="f4").reshape(4, 4)
MIXING = {
    "mean": td.pipeline(lambda x: x - x.mean(axis=0)),
    "max": td.pipeline(lambda x: x / x.max()),
    "one output of two": td.pipeline(lambda x: (x + 1, x.cumsum(axis=0))),
    "flip": td.pipeline(lambda x: x[::-1]),
    "roll": td.pipeline(lambda x: np.roll(x, 1)),
    "first": td.pipeline(lambda x: x - x[0]),
    "gram": td.pipeline(lambda x: x @ x.T @ x),
    "transpose": td.pipeline(lambda x: x.T.reshape(x.shape)),
    "count": td.pipeline(lambda x: x / len(x) + 4),
    "count in an array": td.pipeline(lambda x: x / np.full(4, len(x))),
    "counted ones": td.pipeline(lambda x: x / np.ones_like(x).sum()),
    "position": td.pipeline(lambda x: x + np.arange(len(x))[:, None]),
    "partial": functools.partial(td.pipeline(lambda w, x, *, k: x @ w * k - x.min()), SQUARE, k=2),
    "graph": td.pipeline(
        lambda x: td.trace(lambda y: y - y.mean(), td.TensorInfo(x.shape, "f4"))(x)
    ),
    "graph of one row": td.trace(lambda x: x - x.mean(), ROWS[:1]),
    "workload": td.workload(infer=lambda x: x, cpu=lambda x, out: np.subtract(x, x.max(), out)),
    "onnx": model("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)"),
    "onnx size": model("n = Size(x)  f = Cast <to = 1> (n)  y = Div(x, f)"),
}
INDEPENDENT = {
    "softmax": td.pipeline(lambda x: td.softmax(x @ SQUARE / 100)),
    "argmax": td.pipeline(lambda x: (x.argmax(axis=1), x.mean(axis=1))),
    "lookup": functools.partial(td.pipeline(lambda t, x: t[x.astype("i8") % 4]), SQUARE),
    "zeros": td.pipeline(lambda x: np.concatenate([x, np.zeros(x.shape, "f4")], axis=1)),
    "convolution": td.pipeline(
        lambda x: td.conv2d(x.reshape(-1, 1, 2, 2), SQUARE.reshape(4, 1, 2, 2), padding=1)
    ),
    "workload": td.workload(
        infer=lambda x: x, cpu=lambda x, out: np.negative(x, out), hints=td.Hints(0)
    ),
    "onnx": model("y = Softmax(x)"),
}


@pytest.mark.parametrize(
    "work, is_shared",
    [pytest.param(work, False, id=f"mixing {name}") for name, work in MIXING.items()]
    + [pytest.param(work, True, id=name) for name, work in INDEPENDENT.items()],
)
async def test_a_callers_answer_is_that_of_a_batch_of_one(work, is_shared):
    async with td.open_scheduler(POOL) as s:
        call = s.batched(work, max_size=4, max_delay=60)
        for _ in range(2):
            for row, answer in zip(ROWS, await gather(call, ROWS), strict=True):
                alone = work(row[None])
                pairs = (
                    zip(answer, alone, strict=True) if type(alone) is tuple else [(answer, alone)]
                )
                for got, expected in pairs:
                    np.testing.assert_allclose(got, expected[0], rtol=1e-4, atol=1e-5)
        assert s.stats().launches == (2 if is_shared else 8)


async def test_a_graph_that_was_traced_for_full_batches_runs_them_unless_it_mixes_rows():
    for error in await answers(td.trace(MIXING["mean"], ROWS), ROWS):
        assert "mix the rows" in str(error)
    np.testing.assert_array_equal(await answers(td.trace(square, ROWS), ROWS), ROWS * ROWS)


@pytest.mark.parametrize("kind", [lambda work: work, td.pipeline], ids=["function", "pipeline"])
async def test_a_shape_error_says_that_every_argument_is_stacked(kind):
    async with td.open_scheduler(POOL) as s:
        search = s.batched(kind(lambda query, matrix: query @ matrix.T), max_delay=0)
        with pytest.raises(ValueError) as raised:
            await search(np.ones(3), np.ones((5, 3)))
    assert "Every argument" in str(raised.value) and "functools.partial" in str(raised.value)


def test_the_delay_is_on_the_loops_clock():
    async def main():
        async with td.open_scheduler(POOL) as s, trio.open_nursery() as nursery:
            nursery.start_soon(s.batched(square, max_delay=3600), 3)
            for seconds, launches in (3599, 0), (1, 1):
                await trio.testing.wait_all_tasks_blocked()
                clock.jump(seconds)
                await trio.testing.wait_all_tasks_blocked()
                assert s.stats().launches == launches

    trio.run(main, clock=(clock := trio.testing.MockClock()))


def pad(calls):
    rows = np.zeros((len(calls), max(len(x) for (x,) in calls)))
    for row, (x,) in zip(rows, calls, strict=True):
        row[: len(x)] = x
    return ({"rows": rows},)


@on_every_frontend
async def test_collate_pads_ragged_calls_and_keeps_callers_apart(open_scheduler):
    inputs = [np.ones(n) for n in (1, 2, 3, 4)]
    async with open_scheduler(POOL) as s:
        options = {"collate": pad, "max_size": 4, "max_delay": 30}
        total = s.batched(td.pipeline(lambda batch: batch["rows"].sum(1)), **options)
        assert await gather(total, inputs) == [1, 2, 3, 4] and s.stats().launches == 1
        mixing = td.pipeline(lambda batch: batch["rows"].sum(1) - batch["rows"].sum())
        assert await gather(s.batched(mixing, **options), inputs) == [0, 0, 0, 0]


@on_every_frontend
async def test_calls_share_a_batch_by_key_and_a_bad_one_fails_alone(open_scheduler):
    def collate(calls):
        return ([text + "!" if text != "bad" else 1 / 0 for (text,) in calls],)

    async with open_scheduler(POOL) as s:
        options = {"collate": collate, "key": len, "max_size": 2, "max_delay": 30}
        call = s.batched(lambda texts: td.Each((each, len(texts)) for each in texts), **options)
        *found, bad = await gather(call, ["a", "bb", "c", "dd", "yes", "bad"])
        assert found == [("a!", 2), ("bb!", 2), ("c!", 2), ("dd!", 2), ("yes!", 1)]
        assert isinstance(bad, ZeroDivisionError)
        for options, message in [({"collate": list}, "a tuple"), ({"key": lambda x: []}, "hash")]:
            with pytest.raises(td.ValidationError, match=message):
                await s.batched(abs, max_size=1, **options)(1)


async def test_a_key_divides_calls_that_could_be_stacked():
    async with td.open_scheduler(POOL) as s:
        call = s.batched(lambda x: x * 0 + x.sum(), key=lambda n: n, max_size=2, max_delay=30)
        assert await gather(call, [1, 5, 1, 5]) == [2, 10, 2, 10]


@pytest.mark.parametrize("max_jobs", [1, 100])
async def test_a_batch_has_the_priority_of_its_most_urgent_call(max_jobs):
    gate, order = Gate(), []
    async with (
        td.open_scheduler([td.Cpu(threads=1)], max_jobs=max_jobs) as s,
        trio.open_nursery() as nursery,
    ):
        call = s.batched(
            lambda x: order.append("batch"), max_size=2, max_delay=0 if max_jobs == 1 else 30
        )
        await s.submit(gate)
        await gate.entered()
        for _ in range(3):
            nursery.start_soon(s.run, order.append, "other")
        for priority in (td.Priority.LOW, td.Priority.HIGH):
            nursery.start_soon(functools.partial(call, 1, priority=priority))
            await trio.testing.wait_all_tasks_blocked()
        gate.open()
        with pytest.raises(td.ValidationError, match="priority must be"):
            await call(1, priority=2)
    assert order == ["batch", "other", "other", "other"]
