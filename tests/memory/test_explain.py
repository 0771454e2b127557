"""`explain` gives each edge's strategy, and the copies that a run then makes."""

import re

import numpy as np
import pytest

import treadle as td
from support.memory import N, copies, double, guarded, ramp


def edges(explanation):
    return re.findall(r"\((direct|export|copy)\)", str(explanation))


@pytest.mark.parametrize("offset", [0, 1])
async def test_the_edges_of_the_users_memory(s, configuration, device, offset):
    _, x = guarded(offset, ramp())
    plain = "direct" if device == "cpu" else "export" if configuration.shares_host else "copy"
    explanation = await s.explain(double, x, device=device)
    assert edges(explanation) == ["copy" if offset else plain, plain]
    assert ("misaligned" in str(explanation)) == (bool(offset) and configuration.shares_host)
    with copies(s, edges(explanation).count("copy")):
        await s.run(double, x, device=device)


async def test_an_edge_between_devices(configuration, device):
    on_pool = td.workload(infer=lambda x: x, cpu=lambda x, y: np.copyto(y, x))
    work = td.pipeline(lambda x: on_pool(x * 2) * 2)
    crossing = "direct" if device == "cpu" else "export" if configuration.shares_host else "copy"
    async with configuration.open() as s:
        found = edges(await s.explain(work, ramp(), device=[device, "cpu"]))
        assert found[2] == found[4] == crossing
        with copies(s, 0 if configuration.shares_host else 4):
            assert np.array_equal(await s.run(work, ramp(), device=[device, "cpu"]), 4 * ramp())


async def test_a_tensor_on_its_device_is_direct():
    async with td.open_scheduler([td.OpenCL(unified=False)]) as s:
        handle = s.memory.allocate(N, "f4")
        await s.run(double, ramp(), out=handle)
        explanation = await s.explain(double, handle, out=handle)
        assert edges(explanation) == ["direct", "direct"]
        assert "working memory: none" in str(explanation)
