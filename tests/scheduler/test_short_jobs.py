"""Short work, which the calling thread drives, is still a job like any other."""

import math

import numpy as np
import pytest
import trio.testing

import treadle as td
from support.frontends import Gate, on_every_frontend
from treadle.scheduler.placement import candidate

X = np.arange(4096, dtype=np.int32).reshape(64, 64)
add = td.pipeline(np.add)
centre = td.pipeline(lambda x, n: {"centred": (x - x.max(0)) * n, "total": x.sum()})


@pytest.fixture(autouse=True)
def _all_work_is_short(monkeypatch):
    monkeypatch.setattr(candidate, "SHORT_SECONDS", math.inf)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 1:]], ids=["dense", "strided"])
async def test_each_call_has_its_own_data_scalars_and_results(configuration, view):
    async with configuration.open() as s:
        results = []
        for n in range(5):
            with trio.testing.assert_checkpoints():
                results.append(await s.run(centre, (X * n)[view], n, device=configuration.device))
        assert s.stats().bytes_in_use == 0
    for n, result in enumerate(results):
        np.testing.assert_equal(result, centre((X * n)[view], n))


async def test_a_failed_check_is_raised(configuration):
    take = td.pipeline(lambda x, indices: x[indices])
    async with configuration.open() as s:
        for _ in range(2):
            await s.run(take, X, np.array([1, 2]), device=configuration.device)
            with pytest.raises(IndexError):
                await s.run(take, X, np.array([1, 64]), device=configuration.device)


@on_every_frontend
@pytest.mark.parametrize("device", [None, "cpu"])
async def test_it_needs_no_worker_but_waits_for_a_writer(open_scheduler, device):
    x, gate = np.zeros(4), Gate()
    async with open_scheduler([td.Cpu(threads=1)]) as s:
        await s.run(add, x, 1, device=device)
        await s.submit(lambda x: gate(x).fill(5), x, writes=[x])
        await gate.entered()
        reader = await s.submit(add, x, 1, device=device)
        assert (await s.run(add, np.ones(4), 1, device=device) == 2).all() and not reader.done
        gate.open()
        assert (await reader.result() == 6).all()
    with pytest.raises(td.ClosedError):
        await s.run(add, x, 1)
