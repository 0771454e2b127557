"""Memory that a job reaches in other ways than as a plain array among its arguments."""

import array
import contextvars
import gc
import io
import mmap
import queue
import traceback
import weakref

import numpy as np
import pytest

import treadle as td
from support.frontends import Gate, on_every_frontend

POOL = [td.Cpu(threads=4)]
WEIGHTS = np.zeros(3)


def fill(gate, target, value):
    gate()
    np.asarray(target)[...] = value


class Model:
    def __init__(self, w):
        self.layers = [{"w": w}]

    @property
    def total(self):
        return self.layers[0]["w"].sum()

    @td.pipeline
    def forward(self, x):
        return x * self.total / 3


def helper(x):
    return x * (WEIGHTS + 0)


def capturing(w):
    """Pipelines that multiply by `w`, and their further arguments."""
    model, view = Model(w), w[::-1]
    weak, flat, get, boxed = weakref.ref(w), w.flat, w.__getitem__, np.array([None, None])
    listed, generated = iter([w]), (each for each in [w])
    variable = contextvars.ContextVar("w", default=None)
    variable.set(w)

    def tagged(x):
        return x * tagged.w.max()

    boxed[0] = tagged.w = w
    return [
        (td.pipeline(tagged),),
        (td.pipeline(lambda x: x * weak().max()),),
        (td.pipeline(lambda x: x * flat[0]),),
        (td.pipeline(lambda x: x * get(0)),),
        (td.pipeline(lambda x, boxed: x * boxed[0].max()), boxed),
        (td.pipeline(lambda x: x * next(listed).max()),),
        (td.pipeline(lambda x: x * next(generated).max()),),
        (td.pipeline(lambda x: x * variable.get().max()),),
        (td.pipeline(lambda x: x * w),),
        (td.pipeline(lambda x: x * float(view[0])),),
        (td.pipeline(lambda x, w=w: x * w.max()),),
        (td.pipeline(lambda x: helper(x)),),
        (td.pipeline(lambda x: model.forward(x)),),
        (td.pipeline(lambda x, model: x * model.total / 3), model),
        (td.pipeline(lambda x, buffer: x * np.asarray(buffer)), memoryview(w)),
        (model.forward,),
        (td.workload(infer=lambda x: x, cpu=lambda x, y: np.multiply(x, w, out=y)),),
    ]


@pytest.mark.parametrize("option", ["writes", "out"])
@on_every_frontend
async def test_a_captured_array_is_ordered_like_an_argument(open_scheduler, option):
    gate, w, x = Gate(), WEIGHTS, np.ones(3)
    w[:] = 0
    async with open_scheduler(POOL) as s:
        if option == "writes":
            await s.submit(fill, gate, w, 5, writes=[w])
        else:
            await s.submit(gate, np.full(3, 5.0), out=w)
        jobs = [await s.submit(work, x, *more) for work, *more in capturing(w)]
        await s.submit(np.full, 3, 9.0, out=w)
        gate.open()
        assert [(await job.result())[0] for job in jobs] == [5] * len(jobs)


async def test_a_later_write_waits_for_a_body_that_has_yet_to_run():
    gate, w = Gate(), np.ones(1)
    async with td.open_scheduler(POOL) as s:
        x = await s.submit(gate, np.ones(1))
        late = await s.submit(td.pipeline(lambda x: x * w), x)
        plain = await s.submit(td.pipeline(lambda x: np.asarray(x) * w), np.ones(1), after=[x])
        writer = await s.submit(np.zeros, 1, out=w, priority=td.Priority.HIGH)
        await s.run(int)
        assert not writer.done
        gate.open()
        assert await late.result() == await plain.result() == 1


async def test_a_body_that_waits_for_a_captured_array_runs_once():
    gate, w, runs = Gate(), np.zeros(1), 0

    @td.pipeline
    def body(x):
        nonlocal runs
        runs += 1
        return x + w

    async with td.open_scheduler(POOL) as s:
        await s.submit(fill, gate, w, 1, writes=[w])
        jobs = [await s.submit(body, np.zeros(1)), await s.submit(body, np.ones(1), out=w)]
        assert "body" in str(await s.explain(body, np.ones(1)))
        gate.open()
        assert [await job.result() for job in jobs] == [1, 2]
    assert runs == 3


async def test_a_capture_that_cannot_be_ordered_is_an_error():
    gate, w, scale = Gate(), np.zeros(1), 1
    (hidden := queue.SimpleQueue()).put(w)
    async with td.open_scheduler(POOL) as s:
        await s.submit(fill, gate, w, 1, writes=[w])
        with pytest.raises(td.ValidationError, match="pending job writes"):
            await s.run(td.pipeline(lambda x: x + hidden.get()), np.ones(1))
        with pytest.raises(td.ValidationError, match="pending job writes"):
            td.trace(lambda x: x + w.sum(), w)
        job = await s.submit(td.pipeline(lambda x: x + w * scale), np.ones(1))
        scale = 2
        gate.open()
        with pytest.raises(td.ValidationError, match=r"'scale'.*assigned meanwhile"):
            await job.result()


class Producer:
    def __init__(self, memory):
        self.memory = memory

    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def __array__(self, dtype=None, copy=None):
        return self.memory


@pytest.mark.parametrize("wrap", [memoryview, Producer, lambda w: array.array("d", w)])
async def test_buffers_and_dlpack_producers_are_tracked(wrap):
    gate, tensor = Gate(), wrap(np.zeros(2))
    async with td.open_scheduler(POOL) as s:
        await s.submit(fill, gate, tensor, 1, writes=[tensor])
        by_array = await s.submit(np.sum, np.asarray(tensor))
        itself = await s.submit(lambda box: box[0], [tensor])
        await s.submit(np.full, 2, 7.0, out=tensor)
        gate.open()
    assert await by_array.result() == 2 and np.asarray(tensor)[0] == 7
    assert type(copy := await itself.result()) is type(tensor) and np.asarray(copy)[0] == 1


async def test_pytorch_tensors_are_tracked_and_keep_their_sign():
    torch = pytest.importorskip("torch")
    gate, tensor = Gate(), torch.zeros(2, requires_grad=True)
    async with td.open_scheduler(POOL) as s:
        await s.submit(lambda t: gate(t).detach().add_(1), tensor, writes=[tensor])
        best = await s.submit(lambda t: t.detach().max(0), tensor)
        gate.open()
        assert (await best.result()).values == 1
        with pytest.raises(td.MemoryImportError, match="resolve_neg"):
            s.memory.import_(torch.tensor([1 + 2j]).conj().imag)


@pytest.mark.parametrize("mask", [np.ma.nomask, [True, False]])
async def test_a_mask_is_read_only_too(mask):
    def hide(values):
        values.mask = [True, True]

    values = np.ma.array([1.0, 2.0], mask=mask)
    async with td.open_scheduler(POOL) as s:
        with pytest.raises(td.ValidationError, match=r"mask.*writes="):
            await s.run(hide, values)
        (await s.run(np.negative, values)).mask = True
        assert values[1] == 2
        await s.run(hide, values, writes=[values])
    assert values.count() == 0


@pytest.mark.parametrize("role", ["argument", "pipeline", "out", "import"])
async def test_a_buffer_cannot_be_closed_under_a_job(role):
    gate, mapping = Gate(), mmap.mmap(-1, 4096)
    x = np.ndarray(4, np.uint8, memoryview(mapping))
    async with td.open_scheduler(POOL) as s:
        after = [await s.submit(gate)]
        handle = s.memory.import_(x) if role == "import" else None
        if role == "out":
            job = await s.submit(np.ones, 4, np.uint8, out=x, after=after)
        else:
            work = td.pipeline(np.sum) if role == "pipeline" else np.sum
            job = await s.submit(work, handle or x[1:], after=after)
        with pytest.raises(BufferError):
            mapping.close()
        gate.open()
        await job.wait()
        if handle:
            await handle.aclose()
        mapping.close()
        with pytest.raises(td.ValidationError, match="is gone"):
            await s.run(np.sum, x)


@pytest.mark.parametrize(
    "work",
    [
        np.ndarray.sort,
        lambda x: x.data.cast("B").__setitem__(0, 1),
        io.BytesIO(b"a").readinto,
        lambda x: np.dot(np.eye(2), x, out=x),
    ],
)
async def test_an_error_about_a_read_only_argument_names_the_option(work):
    async with td.open_scheduler(POOL) as s:
        with pytest.raises((ValueError, TypeError)) as caught:
            await s.run(work, np.ones(2))
    assert "writes=" in str(caught.value)


def fail(x, *_):
    raise IndexError


take = td.pipeline(lambda x, index: x[index])
#: Work that fails, and what it takes after the array that is watched.
FAILURES = {
    "function": (fail, lambda s: None),
    "with a handle": (fail, lambda s: s.memory.allocate(1, "f4")),
    "body": (td.pipeline(fail), lambda s: None),
    "late body": (td.pipeline(fail), lambda s: s.submit(int)),
    "short": (take, lambda s: np.array([9])),
    "on the pool": (take, lambda s: np.full(500_000, 9)),
}


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("submits", [False, True])
@pytest.mark.parametrize(("work", "other"), FAILURES.values(), ids=FAILURES)
def test_a_failed_job_lets_go_of_its_arguments_without_a_collection(work, other, submits):
    with td.BlockingScheduler(POOL) as s:
        alive, has_failed = weakref.ref(x := np.ones(3)), False
        try:
            s.submit(work, x, other(s)).result() if submits else s.run(work, x, other(s))
        except IndexError:
            has_failed = True
        del x
    assert has_failed and alive() is None


@pytest.mark.usefixtures("_no_collector")
async def test_an_error_from_run_keeps_its_variables_for_as_long_as_it_is_held():
    async with td.open_scheduler(POOL) as s:
        alive = weakref.ref(x := np.ones(3))
        try:
            await s.run(fail, x)
        except IndexError as error:
            assert list(traceback.walk_tb(error.__traceback__))[-1][0].f_locals["x"].size == 3
        del x
    assert alive() is None
