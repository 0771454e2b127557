"""The cost of starting: imports, the first result from cold caches, and large graphs."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import describe_machine, print_header, print_row

import treadle as td

_CACHES = "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_DATA = "import numpy as np; a = np.ones(1 << 20, np.float32)\n"
_OURS = (
    _DATA
    + """import treadle as td
with td.BlockingScheduler() as s:
    s.run(td.pipeline(lambda x: td.silu(x * x + 0.5).astype(np.float16)), a, device={!r})
    print(flush=True)"""
)
_FIRST_RESULTS = {
    "Treadle": _OURS.format(None),
    "Treadle, from a native kernel": _OURS.format("cpu"),
    "torch.compile": _DATA + "import torch\n"
    "work = torch.compile(lambda x: torch.nn.functional.silu(x * x + 0.5).half())\n"
    "work(torch.from_numpy(a)).numpy()\n"
    "print(flush=True)",
}


def seconds_until_output(script: str, cache: str) -> float:
    environment = os.environ | {name: str(Path(cache, name)) for name in _CACHES}
    environment["TMPDIR"] = cache  # where PyTorch keeps its precompiled headers regardless
    start = time.perf_counter()
    command = [sys.executable, "-P", "-c", script]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None and process.stdout.readline(), "the script failed"
        return time.perf_counter() - start


def first_results() -> None:
    print_header("from a new process to its first result, s", "cold caches", "warm caches")
    for name, script in _FIRST_RESULTS.items():
        runs: list[list[float]] = []
        for _ in range(5 if name.startswith("Treadle") else 1):
            with tempfile.TemporaryDirectory() as cache:
                runs.append([seconds_until_output(script, cache) for _ in ("cold", "warm")])
        print_row(name, *map(statistics.median, zip(*runs, strict=True)))


def idle() -> None:
    with td.BlockingScheduler() as s:
        s.run(td.pipeline(np.sqrt), np.ones(1 << 20), device="cpu")
        time.sleep(0.1)
        start = time.process_time()
        time.sleep(2)
        spent = (time.process_time() - start) / 2
    print(f"\nAn idle scheduler takes {spent * 1e3:.2f} ms of CPU time a second.")


def imports() -> None:
    script = "import numpy, time; t = time.time(); import treadle; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-P", "-c", script])) for _ in range(7)]
    print(f"\n`import treadle` adds {statistics.median(times) * 1e3:.0f} ms to NumPy's.")


def chain(x: np.ndarray, operations: int) -> np.ndarray:
    for step in range(operations // 2):
        x = x * 0.5 + step
    return x


def diamond(x: np.ndarray, levels: int) -> np.ndarray:
    for _ in range(levels):
        x = np.sin(x) + np.cos(x)
    return x


def large_graphs() -> None:
    print_header("recording and planning for every device", "ms")
    x = np.ones(1 << 16, np.float32)
    with td.BlockingScheduler() as s:
        for work, size in (chain, 1000), (chain, 10_000), (diamond, 50), (diamond, 500):
            start = time.perf_counter()
            s.explain(td.pipeline(work), x, size)
            print_row(f"{work.__name__} of {size:,}", (time.perf_counter() - start) * 1e3)


if __name__ == "__main__":
    print(describe_machine())
    imports()
    idle()
    first_results()
    large_graphs()
