"""DLPack, both ways."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import treadle as td
from support.memory import copies, double, ramp, read


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


async def test_the_read_only_flag_survives_both_ways(s):
    x = ramp(4)
    x.flags.writeable = False
    handle = s.memory.import_(Producer(x))
    with pytest.raises(td.ValidationError, match="read-only"):
        await s.submit(double, ramp(4), out=handle)
    again = np.from_dlpack(await handle.export())
    assert np.shares_memory(again, x) and not again.flags.writeable


async def test_a_producers_copy_is_not_taken_for_its_memory(s):
    class Copier:
        def __dlpack__(self, **options):
            return ramp(4).__dlpack__(**options | {"copy": True})

    assert not s.memory.can_import(Copier())
    with pytest.raises(td.MemoryImportError, match="only a copy"):
        s.memory.import_(Copier())


async def test_pytorch_both_ways(s, configuration, device):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(ramp(512, 512)).clone()
    handle = s.memory.import_(tensor.T)
    with copies(s, 0 if configuration.shares_host else 2):
        await s.run(double, handle, out=handle, device=device)
    assert np.array_equal(tensor.numpy(), 2 * ramp(512, 512))

    own = s.memory.allocate((512, 512), "f4")
    exported = torch.from_dlpack(await own.export())
    exported += 3
    await s.run(double, own, out=own, device=device)
    assert (exported == 6).all()

    with pytest.raises(td.MemoryImportError, match="gradient"):
        s.memory.import_(torch.ones(2, requires_grad=True))


async def test_bfloat16_from_pytorch(s):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6, dtype=torch.bfloat16)
    handle = s.memory.import_(tensor[1::2])
    assert handle.dtype == ml_dtypes.bfloat16
    assert (await read(handle)).tolist() == [1, 3, 5]
    async with handle.map() as array:
        array[0] = 7
    assert tensor[1] == 7


JAX = """
import jax, numpy as np, treadle as td
x = jax.numpy.arange(1 << 18, dtype="float32")
with td.BlockingScheduler([td.Cpu()]) as s:
    handle, out = s.memory.import_(x), s.memory.allocate(x.shape, "f4")
    seen = handle.export()
    assert seen.ctypes.data == x.unsafe_buffer_pointer() and not seen.flags.writeable
    s.run(td.pipeline(lambda x: x * 2), handle, out=out)
    y = jax.dlpack.from_dlpack(out.export())
    assert y.unsafe_buffer_pointer() == out.export().ctypes.data and (y == 2 * x).all()
    assert s.stats().copies == 0
    with s.memory.import_(x[:3].astype("bfloat16")).map("r") as halves:
        assert halves.tolist() == [0, 1, 2] and not halves.flags.writeable
"""


def test_jax_both_ways(monkeypatch, tmp_path):
    """In a process of its own, as JAX's threads would outlast the test."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    subprocess.run([sys.executable, "-c", JAX], check=True, cwd=tmp_path)
