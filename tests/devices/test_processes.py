"""Functions in real worker processes: their arguments, results and errors."""

import collections
import dataclasses
import functools
import os
import sys
import threading
import time
import traceback
import types

import ml_dtypes
import numpy as np
import pytest

import treadle as td
from support.frontends import on_every_frontend

#: Elements in an array that is pickled, and in one that travels in shared memory.
SIZES = [12, 600_000]


@pytest.fixture(scope="module")
def s():
    with td.BlockingScheduler([td.Cpu(), td.Processes(1)]) as scheduler:
        yield scheduler


@pytest.fixture
def run(s):
    return functools.partial(s.run, device="process")


def add_one(x):
    x += 1


@td.pipeline
def double(x):
    return x * 2


@on_every_frontend
async def test_a_default_scheduler_uses_processes_only_where_they_are_named(open_scheduler):
    async with open_scheduler() as s:
        assert await s.run(os.getpid) == os.getpid()
        worker = await s.run(lambda: os.getpid(), device="process")
        assert worker != os.getpid() == await s.run(os.getpid)

        x = np.arange(SIZES[1])
        first = await s.submit(add_one, x, writes=[x], device="process")
        second = await s.submit(double, x)
        third = await s.submit(lambda y: y + 1, second, after=first, device="process")
        np.testing.assert_array_equal(await third.result(), np.arange(SIZES[1]) * 2 + 3)

        async with s.map(lambda n: (n, os.getpid()), range(5), device="process") as results:
            pairs = [each async for each in results]
        assert [n for n, _ in pairs] == list(range(5))
        assert os.getpid() not in [pid for _, pid in pairs]

        batched = s.batched(lambda rows: rows + os.getpid(), device="process")
        assert await batched(np.zeros(1, int)) not in (0, os.getpid())
    assert not os.path.exists(f"/proc/{worker}")


def test_they_are_listed_when_given_and_take_no_other_work(s):
    assert [each.name for each in s.devices] == ["cpu", "process"]
    assert s.run(os.getpid) == os.getpid()
    assert s.run(os.getpid, device=["process", "cpu"]) != os.getpid()
    assert s.run(double, np.ones(2), device=["process", "cpu"]).tolist() == [2, 2]
    assert "on process" in str(s.explain(os.getpid, device="process"))
    with pytest.raises(td.UnsupportedError, match="only plain functions"):
        s.run(double, np.ones(2), device="process")


def test_a_stream_sends_its_plain_functions_there_and_its_pipelines_elsewhere(s, run):
    expected = [2 * run(os.getpid)] * 3

    def work(_):
        return np.array(os.getpid())

    with s.map([work, double], range(3), device="process") as results:
        assert list(results) == expected
    with s.map([td.Stage(work, device="process"), double], range(3)) as results:
        assert list(results) == expected


def test_a_stage_that_crashes_or_times_out_fails_that_item_alone(s):
    def work(item):
        return os._exit(1) if item == "crash" else time.sleep(item)

    with s.map(td.Stage(work, device="process"), [0, "crash", 0], outcomes=True) as results:
        assert [type(each.error) for each in results] == [type(None), td.DeviceError, type(None)]
    stage = td.Stage(work, device="process", timeout=0.05)
    with s.map(stage, [600], outcomes=True) as results:
        assert [isinstance(each.error, TimeoutError) for each in results] == [True]


def test_a_scheduler_has_only_the_devices_that_it_was_given():
    with td.BlockingScheduler([td.Cpu()]) as s, pytest.raises(td.UnsupportedError, match="'cpu'"):
        s.run(os.getpid, device="process")
    with td.BlockingScheduler([td.Processes(1)]) as s:
        assert s.run(os.getpid) != os.getpid()
    with pytest.raises(td.ValidationError, match="workers"):
        td.Processes(0)


LAYOUTS = {
    "dense": lambda x: x,
    "fortran": lambda x: x.reshape(3, -1).T,
    "reversed": lambda x: x[::-2],
    "broadcast": lambda x: np.broadcast_to(x, (2, len(x))),
    "empty": lambda x: x[:0],
    "no axes": lambda x: x[1, ...],
    "swapped": lambda x: x.astype(">i4"),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "dates": lambda x: x.astype("M8[s]"),
    "records": lambda x: x.view("i4,i4"),
    "objects": lambda x: x[:9000].astype(object),
    "masked": lambda x: np.ma.masked_less(x, 3),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_arrives_read_only_and_comes_back_as_the_callers_own(run, layout, size):
    x = LAYOUTS[layout](np.arange(size))
    was_writable, y = run(lambda x: (x.flags.writeable, x), x)
    assert not was_writable and y.flags.writeable and not np.may_share_memory(x, y)
    assert (type(y), y.dtype, y.shape) == (type(x), x.dtype, x.shape)
    assert y.tolist() == x.tolist()


@pytest.mark.parametrize("size", SIZES)
def test_writes_and_out_reach_the_callers_memory(run, size):
    x, expected = np.zeros((size, 2)), np.tile([0.0, 1.0], (size, 1))
    column = x[:, 1]
    run(add_one, column, writes=[column])
    np.testing.assert_array_equal(x, expected)
    assert run(np.negative, x, out=x) is x
    np.testing.assert_array_equal(x, -expected)
    with pytest.raises(ValueError, match="writes="):
        run(add_one, x)


@pytest.mark.parametrize("size", SIZES)
def test_a_write_shows_in_an_argument_that_overlaps(run, size):
    def work(head, whole):
        head += 1
        return whole.sum()

    x = np.zeros(size)
    head = x[: size // 2]
    assert run(work, head, x[::-1], writes=[head]) == size // 2 == x.sum()


def test_buffers_and_masks_are_written_back(run):
    def work(buffer, view, masked):
        buffer[0], view[1], masked[0] = 1, 2, np.ma.masked

    given = bytearray(2), memoryview(bytearray(2)), np.ma.array([1, 2])
    run(work, *given, writes=given)
    assert [list(given[0]), list(given[1]), given[2].tolist()] == [[1, 0], [0, 2], [None, 2]]


@pytest.mark.parametrize("source", [td.MemorySource.MALLOC, td.MemorySource.SHARED])
def test_a_handle_is_copied_unless_it_is_shared(s, run, source):
    with s.memory.allocate((4, SIZES[1]), np.int8, source) as handle:
        before, part = s.stats(), handle[1:3, ::-1]
        run(add_one, part, writes=[part])
        copied = s.stats().bytes_copied - before.bytes_copied
        assert copied == (0 if source is td.MemorySource.SHARED else 4 * SIZES[1])
        assert run(lambda x: x.mean(axis=1).tolist(), handle) == [0, 1, 1, 0]


def test_a_read_only_file_is_mapped_by_the_worker(s, run, tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(8)))
    with open(tmp_path / "data", "rb") as file, s.memory.import_(file, offset=5) as handle:
        assert s.memory.can_import(file, device="process")
        assert not s.memory.can_import(np.ones(2), device="process")
        before = s.stats().copies
        assert run(np.ndarray.tolist, handle) == [5, 6, 7]
        assert s.stats().copies == before


@pytest.mark.parametrize("mode", ["r+", "c", "removed"])
def test_a_memmap_goes_by_descriptor_if_its_file_shows_its_bytes(s, run, tmp_path, mode):
    (path := tmp_path / "data").write_bytes(bytes(10_000))
    part = np.memmap(path, mode="r+" if mode == "removed" else mode, offset=5000)[10:14]
    part[0] = 5
    if mode == "removed":
        path.unlink()
    before = s.stats().copies
    run(add_one, part, writes=[part])
    assert part.tolist() == [6, 1, 1, 1]
    assert (s.stats().copies == before) == (mode == "r+")


def test_a_large_array_is_copied_once_each_way_and_a_result_goes_back_as_it_is(s, run):
    x, before = np.ones(SIZES[1]), s.stats()
    with s.profile() as profile:
        assert run(np.sum, run(np.negative, x)) == -x.size
    after = s.stats()
    assert after.bytes_copied - before.bytes_copied == 2 * x.nbytes
    assert after.launches - before.launches == 2
    assert [(each.name, each.device) for each in profile.events] == [
        ("negative", "process"),
        ("sum", "process"),
    ]


def test_memory_is_not_recycled_under_an_array_that_either_side_keeps(run):
    kept_here = run(np.negative, np.full(SIZES[1], 1))[::2]
    run(lambda x: setattr(sys, "kept", x[::2]), np.full(SIZES[1], 2))
    for value in range(3, 6):
        run(np.negative, np.full(SIZES[1], value))
    assert set(kept_here) == {-1}
    assert run(lambda: set(vars(sys).pop("kept"))) == {2}


def test_an_arrays_base_shows_nothing_of_an_earlier_job(run):
    def bytes_in_reach(x):
        while isinstance(x.base, np.ndarray):
            x = x.base
        return x.nbytes

    run(np.negative, np.ones(SIZES[1]))
    x = np.ones(SIZES[1] - 1)
    assert run(bytes_in_reach, x) == bytes_in_reach(run(np.negative, x)) == x.nbytes


def test_a_call_can_have_more_large_arrays_than_a_message_has_descriptors(run):
    arrays = [np.full(10_000, index) for index in range(300)]
    results = run(lambda arrays: [-each for each in arrays], arrays)
    np.testing.assert_array_equal(results, np.negative(arrays))


@dataclasses.dataclass
class Totals:
    count: int = 0
    seen: set = dataclasses.field(default_factory=set)


@pytest.mark.parametrize("is_named", [False, True])
def test_changes_to_containers_come_back(run, is_named):
    def work(log, table, queue, *, totals):
        log.append(log[0])
        table["rows"][1] = "new"
        del table["old"]
        queue.popleft()
        totals.count += 1
        totals.seen ^= {"a", "b"}

    token, totals = object(), Totals(seen={"a"})
    given = [token], {"rows": [1.5, 2.5], "old": 0}, collections.deque("xy")
    run(functools.partial(work, totals=totals), *given, writes=given if is_named else None)
    assert given == ([token, token], {"rows": [1.5, "new"]}, collections.deque("y"))
    assert totals == Totals(1, {"b"})


@dataclasses.dataclass
class Guarded:
    items: list
    locks: list

    def __getstate__(self):
        return {"items": self.items, "locks": []}


def test_what_a_container_leaves_out_of_its_pickle_stays_here(run):
    guarded = Guarded([], [lock := threading.Lock()])
    run(lambda each: each.items.append(len(each.locks)), guarded)
    assert guarded == Guarded([0], [lock])


def test_jobs_that_change_different_parts_of_a_container_keep_each_others_changes():
    table = {"first": 0.5, "log": []}

    def work(table, key):
        table[key] = key
        table["log"].append(key)

    with td.BlockingScheduler([td.Processes(2)]) as s:
        for key in range(6):
            s.submit(work, table, key)
    assert sorted(table.pop("log")) == list(range(6))
    assert table == {"first": 0.5} | {key: key for key in range(6)}


def test_a_local_class_comes_back_as_itself_and_unchanged(run):
    class Point:
        def norm(self):
            return 5

    method = Point.norm
    assert type(run(lambda: Point())) is Point
    assert Point.norm is method


def test_a_worker_follows_the_directory_and_the_path(run, tmp_path, monkeypatch):
    run(os.getpid)
    (tmp_path / "late_module.py").write_text("def read(): return open('note').read()")
    (tmp_path / "note").write_text("here")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert run(__import__("late_module").read) == "here"


def test_a_module_that_cannot_be_imported_travels_whole(run):
    sys.modules["made_up"] = module = types.ModuleType("made_up")
    exec("def answer(): return 42", vars(module))
    assert run(module.answer) == 42


class Refused(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def test_an_error_comes_back_with_its_type_cause_and_traceback(run):
    def deep_inside(x):
        x[0] = 7
        raise Refused(404, reason="gone") from KeyError("key")

    x = np.zeros(2)
    with pytest.raises(Refused, match=r"^404: gone$") as caught:
        run(lambda x: deep_inside(x), x, writes=[x])
    assert caught.value.code == 404 and type(caught.value.__cause__) is KeyError
    last = traceback.extract_tb(caught.tb)[-1]
    assert last.name == "deep_inside" and last.line.startswith("raise Refused")
    assert x[0] == 7


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def raise_a_lock():
    raise KeyError(threading.Lock())


@pytest.mark.parametrize(
    ("work", "args", "message"),
    [
        (print, (1, threading.Lock()), "its argument 2, a lock, can't be pickled"),
        (threading.Lock().locked, (), "the function, or something that it refers to"),
        (lambda: threading.Lock(), (), "returned.* can't be pickled.*lock"),
        (raise_a_lock, (), "raised, KeyError.* can't be pickled"),
        (print, (Unloadable(),), "can't load print or its arguments.*no number"),
        (Unloadable, (), "can't be unpickled.*no number"),
    ],
)
def test_what_cannot_travel_is_named_and_costs_no_worker(run, work, args, message):
    worker = run(os.getpid)
    with pytest.raises(td.ValidationError, match=message):
        run(work, *args)
    assert run(os.getpid) == worker


def test_a_function_sees_its_globals_and_cells_as_they_are_at_each_call(run):
    script = {"__name__": "__main__"}
    exec("def inner(): return setting\ndef outer(): return [inner() for _ in 'x'][0]", script)
    table = [1]
    for script["setting"] in 1, 1.0, True, 0.0, -0.0, (1, table), np.sin, np.cos:
        for table[0] in 2, 3:
            setting = script["setting"]
            assert repr(run(script["outer"])) == repr(run(lambda: setting)) == repr(setting)  # noqa: B023
