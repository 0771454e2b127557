"""NPBench's programs, unchanged, as pipelines with default options against plain NumPy.

    python benchmarks/npbench.py FOLDER [--size M] [--seconds 6] [NAME ...]

The folder has an `index.json`, and `NAME.py` and `NAME_inputs.py` for each program. Each one runs
in a new process with an empty kernel cache, so that its first call is a user's first call.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import treadle as td

#: The least speed for any program, and the longest first call: a multiple of NumPy's, and seconds.
SLOWEST, FIRST_FACTOR, FIRST_SECONDS = 0.85, 3, 0.1
#: NPBench's own bound on the relative error's norm.
TOLERANCE = 1e-5
LEAST_CALLS, MOST_CALLS = 3, 12
#: NumPy is timed twice or more unless it takes so many seconds, as fresh memory slows a call.
LONGEST_REPEATED = 4


def load(folder, name, size):
    """The function, its arguments, and the positions of those that it writes."""
    entry = json.loads((folder / "index.json").read_text())[name]
    values = dict(entry["sizes"][size])
    if init := entry.get("init"):
        initialize = runpy.run_path(folder / f"{name}_inputs.py")[init["func_name"]]
        made = initialize(*(values[each] for each in init["input_args"]))
        names = init["output_args"]
        values.update(zip(names, made if len(names) > 1 else [made], strict=True))
    function = runpy.run_path(folder / f"{name}.py")[entry["function"]]
    written = [entry["arguments"].index(each) for each in entry["writes"]]
    return function, [values[each] for each in entry["arguments"]], written


def timed(call, arguments, written):
    """The seconds of one call on fresh copies of what it writes, and all that it computed."""
    arguments = [each.copy() if at in written else each for at, each in enumerate(arguments)]
    targets = [arguments[at] for at in written]
    start = time.perf_counter()
    result = call(arguments, targets)
    seconds = time.perf_counter() - start
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    return seconds, [*results, *targets]


def agrees(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if np.allclose(actual, expected, TOLERANCE, 1e-8, equal_nan=True):
        return True
    return bool(np.linalg.norm(actual - expected) <= TOLERANCE * np.linalg.norm(expected))


def measure(folder, name, size, budget):
    function, arguments, written = load(folder, name, size)
    pipeline = td.pipeline(function)
    plain = [timed(lambda args, _: function(*args), arguments, written)]
    expected, plain = plain[0][1], [plain[0][0]]
    while len(plain) < LEAST_CALLS and sum(plain) < (budget / 4 if plain[1:] else LONGEST_REPEATED):
        plain.append(timed(lambda args, _: function(*args), arguments, written)[0])
    ours, is_right = [], True
    with td.BlockingScheduler() as s:
        while len(ours) < LEAST_CALLS or (len(ours) < MOST_CALLS and sum(ours) < budget / 2):
            seconds, results = timed(
                lambda args, targets: s.run(pipeline, *args, writes=targets), arguments, written
            )
            ours.append(seconds)
            is_right &= len(results) == len(expected) and all(map(agrees, results, expected))
    return {"numpy": min(plain), "first": ours[0], "warm": min(ours[1:]), "is_right": is_right}


def measure_apart(options, name):
    command = [sys.executable, __file__, options.folder, name, "--size", options.size, "--json"]
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [*command, "--seconds", str(options.seconds)],
            env=os.environ | {"XDG_CACHE_HOME": cache},
            stdout=subprocess.PIPE,
            check=False,
        )
    return None if done.returncode else json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="all of them, if left out")
    parser.add_argument("--size", default="M", help="S, M or L")
    parser.add_argument("--seconds", type=float, default=4, help="about how long to repeat each")
    parser.add_argument("--json", action="store_true", help="measure one, in this process")
    options = parser.parse_intermixed_args()
    if options.json:
        print(json.dumps(measure(options.folder, *options.names, options.size, options.seconds)))
        return 0
    print(f"{'':16}{'NumPy ms':>10}{'first ms':>10}{'warm ms':>10}{'speed':>8}")
    speeds, failures = [], 0
    for name in options.names or json.loads((options.folder / "index.json").read_text()):
        if (found := measure_apart(options, name)) is None:
            print(f"{name:16}failed")
            failures += 1
            continue
        speeds.append(speed := found["numpy"] / found["warm"])
        failures += not found["is_right"]
        notes = {
            "WRONG": not found["is_right"],
            "slower": speed < SLOWEST,
            "slow first call": found["first"] > FIRST_FACTOR * found["numpy"] + FIRST_SECONDS,
        }
        times = "".join(f"{found[each] * 1e3:10.1f}" for each in ("numpy", "first", "warm"))
        print(f"{name:16}{times}{speed:7.2f}x ", *filter(notes.get, notes), flush=True)
    if speeds:
        print(f"geometric mean {statistics.geometric_mean(speeds):.2f}x, least {min(speeds):.2f}x")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
