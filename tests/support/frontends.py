"""Runs one async test under trio, under asyncio, and against the blocking scheduler."""

import contextlib
import functools
import inspect
import threading

import anyio
import attrs
import pytest

import treadle as td

#: Only a test that is failing waits this long.
PATIENCE = 30


def on_every_frontend(test):
    """The test's first parameter is a function like `td.open_scheduler`."""
    signature = inspect.signature(test)
    _, *others = signature.parameters.values()

    @pytest.mark.parametrize("frontend", ["trio", "asyncio", "blocking"])
    def run(frontend, **fixtures):
        opener = _open_blocking if frontend == "blocking" else td.open_scheduler
        backend = "asyncio" if frontend == "asyncio" else "trio"
        anyio.run(functools.partial(test, opener, **fixtures), backend=backend)

    first = inspect.Parameter("frontend", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = signature.replace(parameters=[first, *others])
    run.pytestmark += getattr(test, "pytestmark", [])
    return run


class Gate:
    """A function that holds its worker until the test opens it."""

    def __init__(self):
        self._entered = threading.Event()
        self._opened = threading.Event()

    def __call__(self, *arguments):
        self._entered.set()
        assert self._opened.wait(PATIENCE), "the gate was never opened"
        return arguments[0] if arguments else None

    async def entered(self):
        assert await anyio.to_thread.run_sync(self._entered.wait, PATIENCE)

    def open(self):
        self._opened.set()


async def eventually(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.001)


async def _in_thread(function, *args, **kwargs):
    call = functools.partial(function, *map(_unwrap, args), **_unwrap(kwargs))
    return await anyio.to_thread.run_sync(call, limiter=anyio.CapacityLimiter(1))


def _unwrap(value):
    if isinstance(value, _Job):
        return value.job
    if type(value) in (list, tuple) and any(isinstance(each, _Job) for each in value):
        return type(value)(map(_unwrap, value))
    if type(value) is dict and value:
        return {key: _unwrap(each) for key, each in value.items()}
    return value


@contextlib.asynccontextmanager
async def _entered(manager):
    value = await _in_thread(manager.__enter__)
    try:
        yield value
    except BaseException as error:
        await _in_thread(manager.__exit__, type(error), error, error.__traceback__)
        raise
    await _in_thread(manager.__exit__, None, None, None)


@contextlib.asynccontextmanager
async def _open_blocking(*args, **kwargs):
    async with _entered(td.BlockingScheduler(*args, **kwargs)) as scheduler:
        yield _Scheduler(scheduler)


class _Scheduler:
    """Makes each blocking call on a thread of its own."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.run = functools.partial(_in_thread, scheduler.run)
        self.explain = functools.partial(_in_thread, scheduler.explain)

    def __getattr__(self, name):
        return getattr(self._scheduler, name)

    async def submit(self, *args, **options):
        return _Job(await _in_thread(self._scheduler.submit, *args, **options))

    def batched(self, *args, **options):
        return _Batched(self._scheduler.batched(*args, **options))

    @contextlib.asynccontextmanager
    async def map(self, work, *args, **options):
        work = list(map(_unwrap_stage, work)) if type(work) is list else _unwrap_stage(work)
        async with _entered(self._scheduler.map(work, *args, **options)) as results:
            yield _Results(results)


class _Batched:
    def __init__(self, batched):
        self.batched = batched

    def __call__(self, *args, **options):
        return _in_thread(self.batched, *args, **options)


def _unwrap_stage(stage):
    if isinstance(stage, td.Stage):
        return attrs.evolve(stage, work=_unwrap_stage(stage.work))
    return stage.batched if isinstance(stage, _Batched) else stage


class _Results:
    def __init__(self, results):
        self._results = results

    def __getattr__(self, name):
        return getattr(self._results, name)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (result := await _in_thread(next, self._results, self)) is self:
            raise StopAsyncIteration
        return result


class _Job:
    def __init__(self, job):
        self.job = job
        self.cancel = job.cancel
        self.result = functools.partial(_in_thread, job.result)
        self.wait = functools.partial(_in_thread, job.wait)

    @property
    def done(self):
        return self.job.done

    def __getitem__(self, key):
        return _Job(self.job[key])
