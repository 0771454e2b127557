"""Files and systems that aren't the usual ones."""

import errno
import fcntl
import os
import subprocess
import sys

import numpy as np

import treadle as td
from support.frontends import Gate
from treadle.memory.sources.descriptor import create_memfd


def test_a_file_system_that_rejects_unknown_ioctls_has_no_dma_bufs(tmp_path, monkeypatch):
    def ioctl(*_):
        raise OSError(errno.EINVAL, "as ntfs-3g answers")

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    (path := tmp_path / "data").write_bytes(b"\1\2")
    with td.BlockingScheduler([td.Cpu()]) as s:
        assert s.run(np.sum, s.memory.import_(path, td.MemorySource.SHARED)) == 3


def test_files_with_one_inode_number_on_two_devices_are_unrelated(tmp_path, monkeypatch):
    def fstat(fd, real=os.fstat):
        status = real(fd)
        return os.stat_result((status.st_mode, 77, *status[2:]))

    gate = Gate()
    (path := tmp_path / "data").write_bytes(b"\1")
    with open(create_memfd("test"), "r+b") as memfd, td.BlockingScheduler([td.Cpu(threads=2)]) as s:
        memfd.truncate(1)
        for each in (memfd, path):  # the first file on a device is looked up in another way
            s.memory.import_(each)
        monkeypatch.setattr(os, "fstat", fstat)
        one, other = s.memory.import_(memfd), s.memory.import_(path)
        monkeypatch.undo()
        s.submit(gate, one, writes=[one])
        assert s.run(np.sum, other) == 1
        gate.open()


WITHOUT_LINUX = """
import builtins, mmap, os, sys, threading
import numpy as np, trio

def no_proc(path, *args, real=open, **options):
    if str(path).startswith("/proc"):
        raise FileNotFoundError(path)
    return real(path, *args, **options)

builtins.open, sys.modules["fcntl"], sys.platform = no_proc, None, "darwin"
del os.register_at_fork, os.sched_getaffinity, os.sched_setaffinity, os.sysconf, mmap.MAP_PRIVATE
import treadle as td

def fill(array):
    assert go.wait(30)
    array[:] = 7

go, path = threading.Event(), sys.argv[1]
one, other = np.memmap(path, "u1", "w+", shape=8), np.memmap(path, "u1", "r", offset=4)
with td.BlockingScheduler([td.Cpu(threads=3)]) as s:
    s.submit(fill, one, writes=[one])
    readers = [s.submit(np.max, each) for each in (other, s.memory.import_(path))]
    print(s.run(td.pipeline(lambda x: x + 1), np.ones(1 << 20))[0])
    go.set()
    print(*[each.result() for each in readers])
    s.run(lambda: (np.ones(4, "u1"),) * 2, out=(one[:4], one[4:]))
    try:
        s.memory.allocate(1, "u1", td.MemorySource.SHARED)
    except td.UnsupportedError as error:
        print(error)
"""


def test_the_pool_works_without_the_calls_of_linux(tmp_path):
    command = [sys.executable, "-c", WITHOUT_LINUX, tmp_path / "data"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert ended.stdout.startswith("2.0\n7 7\n") and "Linux" in ended.stdout, ended.stderr
