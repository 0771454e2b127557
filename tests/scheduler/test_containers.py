"""Arrays are found in every kind of container, which is read at submit."""

import argparse
import collections
import collections.abc
import dataclasses
import functools
import threading
import types

import attrs
import numpy as np
import pytest
import trio

import treadle as td
from support.frontends import PATIENCE, Gate, on_every_frontend

POOL = [td.Cpu(threads=4)]
Pair = collections.namedtuple("Pair", "w n")


@dataclasses.dataclass
class Plain:
    w: object
    n: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object


@attrs.frozen
class Attributed:
    _w: object


class Lookup(collections.abc.Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


#: How to put a value in each kind of container, and how to get it out.
KINDS = {
    "ordered": (lambda w: collections.OrderedDict(w=w), lambda c: c["w"]),
    "default": (lambda w: collections.defaultdict(list, w=w), lambda c: c["w"]),
    "chain": (lambda w: collections.ChainMap({}, {"w": w}), lambda c: c["w"]),
    "values": (lambda w: {"w": w}.values(), lambda c: next(iter(c))),
    "items": (lambda w: collections.OrderedDict(w=w).items(), lambda c: dict(c)["w"]),
    "proxy": (lambda w: types.MappingProxyType({"w": w}), lambda c: c["w"]),
    "user dict": (lambda w: collections.UserDict(w=w), lambda c: c["w"]),
    "mapping": (lambda w: Lookup(w=w), lambda c: c["w"]),
    "user list": (lambda w: collections.UserList([w]), lambda c: c[0]),
    "deque": (lambda w: collections.deque([w], 3), lambda c: c[0]),
    "named tuple": (lambda w: Pair(w, 1), lambda c: c.w),
    "dataclass": (Plain, lambda c: c.w),
    "frozen": (Frozen, lambda c: c.w),
    "attrs": (Attributed, lambda c: c._w),
    "namespace": (lambda w: types.SimpleNamespace(w=w), lambda c: c.w),
    "argparse": (lambda w: argparse.Namespace(w=w), lambda c: c.w),
    "partial": (lambda w: functools.partial(dict, w=w), lambda c: c()["w"]),
    "deep": (lambda w: [[[[[[[[[[{0: w}]]]]]]]]]], lambda c: c[0][0][0][0][0][0][0][0][0][0][0]),
}
every_kind = pytest.mark.parametrize(("wrap", "get"), KINDS.values(), ids=KINDS)


def fill(gate, array, value):
    gate()
    array[...] = value


@every_kind
async def test_readers_get_the_write_before_them_and_not_the_one_after(wrap, get):
    gate, w = Gate(), np.zeros(3)
    body = td.pipeline(lambda c: get(c) + 0)
    async with td.open_scheduler(POOL) as s:
        await s.submit(fill, gate, w, 1, writes=[w])
        readers = [
            await s.submit(body.function, wrap(w)),
            await s.submit(body, wrap(w)),
            await s.submit(functools.partial(body, c=wrap(w))),
            await s.submit(td.trace(body, wrap(w)), wrap(w)),
            await s.submit(body, wrap(s.memory.import_(w))),
            await s.submit(body, wrap(await s.submit(np.copy, w))),
        ]
        await s.submit(lambda c: get(c).fill(2), box := wrap(w), writes=[box])
        gate.open()
        assert [(await each.result())[0] for each in readers] == [1] * len(readers)
    assert w[0] == 2


@pytest.mark.filterwarnings("ignore:.*it returns a type")
@every_kind
async def test_results_and_out_are_containers_too(wrap, get):
    x = np.arange(4.0)
    async with td.open_scheduler(POOL) as s:
        for work in (view := lambda a: wrap(a[1:]), td.pipeline(view)):
            result = await s.run(work, x)
            assert type(result) is type(wrap(x)) and get(result).tolist() == [1, 2, 3]
            assert not np.shares_memory(get(result), x)
            out = wrap(np.zeros(3))
            if not callable(out):
                assert await s.run(work, x, out=out) is out and get(out).tolist() == [1, 2, 3]


async def test_out_is_matched_by_name_at_any_depth_and_read_at_submit():
    gate, (a, b, c) = Gate(), np.zeros((3, 1))
    out = Lookup(second={"c": c, "b": b}, first=a)
    async with td.open_scheduler(POOL) as s:
        work = lambda x: {"first": x, "second": Plain({"b": x + 1, "c": x + 2}).w}  # noqa: E731
        job = await s.submit(work, await s.submit(gate, np.ones(1)), out=out)
        out["second"].clear()
        reader = await s.submit(np.copy, job["second"]["c"])
        gate.open()
        assert await reader.result() == 3
    assert [a, b, c] == [1, 2, 3]


@on_every_frontend
async def test_containers_are_read_at_submit(open_scheduler):
    gate, config, record = Gate(), {"scale": [0]}, Plain(None)
    work = lambda x, config, record: x * config["scale"][0] + record.n  # noqa: E731
    async with open_scheduler(POOL) as s:
        x, jobs = await s.submit(gate, np.ones(1)), []
        for n in range(3):
            config["scale"][0] = record.n = n
            jobs += [await s.submit(each, x, config, record) for each in (work, td.pipeline(work))]
        gate.open()
        assert [(await job.result())[0] for job in jobs] == [0, 0, 2, 2, 4, 4]


async def test_a_workload_reads_its_options_at_submit():
    gate, options = Gate(), {"scale": 2}
    scale = td.workload(
        infer=lambda x, _: x, cpu=lambda x, options, y: np.multiply(x, options["scale"], out=y)
    )
    async with td.open_scheduler(POOL) as s:
        job = await s.submit(scale, np.ones(1), options, after=[await s.submit(gate)])
        options["scale"] = 3
        gate.open()
        assert await job.result() == 2


async def test_a_stream_may_refill_one_item():
    def items():
        item = {}
        for item["n"] in range(20):
            yield item

    async with td.open_scheduler(POOL) as s, s.map(lambda item: item["n"], items()) as results:
        assert [n async for n in results] == list(range(20))


def test_a_graph_refuses_options_that_changed_since_it_was_traced():
    x, options = np.ones(1), Plain(None, 2)
    graph = td.trace(lambda x, options: x * options.n, x, options)
    assert graph(x, Plain(None, 2)) == 2
    options.n = 3
    with pytest.raises(td.ValidationError, match="trace it again"):
        graph(x, options)


async def test_what_jobs_change_in_a_container_reaches_the_caller_and_later_jobs():
    def step(state, log):
        state.w += state.rate
        state.steps += 1
        log.append(state.steps)

    gate, log, w = Gate(), [], np.zeros(1)
    state = types.SimpleNamespace(w=w, steps=0, rate=0)
    async with td.open_scheduler(POOL) as s:
        await s.submit(gate, w, writes=[w])
        for state.rate in (1, 10, 100):
            await s.submit(step, state, log, writes=[w])
        gate.open()
    assert (w[0], state.steps, log) == (111, 3, [1, 2, 3]) and state.w is w


async def test_a_job_does_not_see_what_a_later_one_changes():
    gate, config = Gate(), {"n": 1}
    async with td.open_scheduler(POOL) as s:
        early = await s.submit(lambda _, config: config["n"], await s.submit(gate), config)
        await s.run(lambda config: config.update(n=2), config)
        gate.open()
        assert (await early.result(), config["n"]) == (1, 2)


async def test_jobs_that_change_one_entry_at_once_must_share_the_container():
    def count(counts):
        meeting.wait(PATIENCE)
        with lock:
            counts["n"] += 1

    meeting, lock, counts = threading.Barrier(2), threading.Lock(), {"n": 0}
    async with td.open_scheduler(POOL) as s:
        for job in [await s.submit(count, counts, writes=[counts]) for _ in range(2)]:
            await job.result()
        assert counts["n"] == 2
        with pytest.raises(td.ValidationError, match="writes="):
            for job in [await s.submit(count, counts) for _ in range(2)]:
                await job.result()


async def test_a_channel_is_not_taken_for_a_container():
    send, receive = trio.open_memory_channel(2)
    send.send_nowait(np.ones(1))
    async with td.open_scheduler(POOL) as s:
        assert await s.run(id, receive) == id(receive)


@pytest.mark.parametrize("view", [dict.keys, dict.values, dict.items])
async def test_a_dicts_view_is_read_at_submit(view):
    gate, options = Gate(), {"a": 1}
    expected = list(view(options))
    async with td.open_scheduler([td.Cpu()]) as s:
        job = await s.submit(list, view(options), after=[await s.submit(gate)])
        options.clear()
        gate.open()
        assert await job.result() == expected
