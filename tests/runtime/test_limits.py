"""Default limits follow the machine and the container."""

import os

import numpy as np
import pytest

import treadle as td
from treadle.runtime import limits

PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def contain(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    return contain


V1 = {
    "cpu/a/cpu.cfs_quota_us": "300000",
    "cpu/a/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "5000",
}


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("", {}, 8, PHYSICAL),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, PHYSICAL),
        ("0::/a", {"a/cpu.max": "150000 100000", "a/memory.max": "7000"}, 2, 7000),
        ("0::/a/b", {"a/memory.max": "6000", "a/b/memory.max": "7000"}, 8, 6000),
        ("3:cpu,cpuacct:/a\n2:memory:/hidden", V1, 3, 5000),
        ("3:cpu:/a", V1 | {"cpu/a/cpu.cfs_quota_us": "-1"}, 8, PHYSICAL),
    ],
)
def test_limits(contain, membership, files, cores, memory):
    contain(membership, files)
    assert (limits.usable_cores(), limits.usable_memory()) == (cores, memory)


async def test_a_small_container_makes_work_stream(contain):
    contain("0::/", {"memory.max": str(8 << 20)})
    work = td.pipeline(lambda x: np.cumsum(x, axis=1).max(axis=1))
    x = np.ones((2048, 1024), "f4")
    async with td.open_scheduler([td.Cpu()]) as s:
        assert np.array_equal(await s.run(work, x), work(x))
        assert 0 < s.stats().peak_bytes <= 4 << 20
