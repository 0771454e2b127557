"""Pools recycle memory and give it back. Storages and the budget survive their users' races."""

import queue
import threading
import weakref

import numpy as np
import pytest

from treadle.memory.allocation import pool as pools
from treadle.memory.allocation.memory_space import HOUSEKEEPING, Block
from treadle.memory.allocation.pool import Pool, Reaper, size_class
from treadle.memory.kinds import MemorySource
from treadle.memory.storage import Storage
from treadle.memory.system import MemorySystem
from treadle.scheduler.frontends.on_threads import ThreadFrontend


@pytest.fixture
def reaper():
    yield (reaper := Reaper())
    reaper.close()


def test_similar_sizes_share_memory_but_never_at_once(reaper):
    pool = Pool(bytearray, reaper, max_idle=1 << 20, linger=60)
    first, second = pool.lease(100_000), pool.lease(100_000)
    memory = first.memory
    del first
    assert pool.lease(100_001).memory is memory is not second.memory
    assert all(n <= size_class(n) <= n * 1.125 for n in range(4096, 1 << 20, 997))


def test_idle_memory_goes_back_by_itself(reaper, monkeypatch):
    monkeypatch.setattr(pools, "_SWEEP_SECONDS", 0.001)
    pool = Pool(np.ones, reaper, max_idle=1 << 20, linger=0)
    for _ in range(2):  # the second time, the janitor has to be woken
        lease, freed = pool.lease(4096), threading.Event()
        weakref.finalize(lease.memory, freed.set)
        del lease
        assert freed.wait(60)


def test_new_memory_displaces_idle_memory_and_closing_frees_the_rest(reaper):
    pool = Pool(bytearray, reaper, max_idle=10_000, linger=60)
    for size in 2048, 4096, 5120:
        pool.lease(size)
    assert pool.idle_bytes == 4096 + 5120
    reaper.close()
    assert pool.idle_bytes == 0


def test_a_small_lease_leaves_freeing_a_large_block_to_the_janitor(reaper):
    pool, freers = (
        Pool(lambda size: np.empty(size, "u1"), reaper, max_idle=128 << 20, linger=60),
        queue.SimpleQueue(),
    )
    weakref.finalize(pool.lease(128 << 20).memory, lambda: freers.put(threading.current_thread()))
    lease = pool.lease(4096)
    assert pool.idle_bytes == 0 and lease.memory.size == 4096
    assert freers.get(timeout=60).name == "treadle reaper"


class Elsewhere:
    capacity = 100


@pytest.fixture
def system():
    yield (system := MemorySystem(ThreadFrontend(), 100))
    system.close()


def written_elsewhere(storage):
    space, budget = Elsewhere(), storage.system.budget
    reservation = budget.reserve({space: storage.nbytes}, HOUSEKEEPING)
    storage.install(Block(space, None), reservation, written=True)
    budget.release(reservation)
    return space


def test_zeros_fetched_for_a_cancelled_job_never_replace_a_later_write(system, monkeypatch):
    storage, gate = Storage(system, 100, MemorySource.MALLOC), threading.Event()
    allocate = system.allocate_for_transfers
    monkeypatch.setattr(system, "allocate_for_transfers", lambda n: gate.wait(60) and allocate(n))
    fetch = storage.bring_to_host()
    space = written_elsewhere(storage)
    gate.set()
    fetch.block()
    assert storage.spaces == {space}


def test_a_copy_dropped_during_the_search_for_a_victim_makes_room(system, monkeypatch):
    storage = Storage(system, 100, MemorySource.MALLOC)
    space = written_elsewhere(storage)
    monkeypatch.setattr(storage, "is_idle", lambda _: storage.release())
    assert system.budget.reserve({space: 100}, HOUSEKEEPING).completion.done
