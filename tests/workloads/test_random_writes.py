"""Random programs of slice assignments and loops, against NumPy."""

import os
import random

import numpy as np

import treadle as td
from support.oracle import assert_same

SIDE = 12
PROGRAMS = int(os.environ.get("TREADLE_PROGRAMS", 6))


def _key(rng, shape, index):
    """A key that selects this shape. An axis of `None` takes an integer, perhaps a loop's."""
    key = []
    for length in shape:
        if length is None:
            key.append(rng.randrange(SIDE) if index is None or rng.random() < 0.3 else index)
            continue
        step = rng.choice([1, 1, 1, 2]) if 2 * length <= SIDE else 1
        start = rng.randrange(SIDE - (length - 1) * step)
        last = start + (length - 1) * step
        backwards = slice(last, start - 1 if start else None, -step)
        key.append(backwards if rng.random() < 0.1 else slice(start, last + 1, step))
    return tuple(key)


def _statements(seed, arrays, index=None, depth=0):
    rng, arrays, saved = random.Random(seed), list(arrays), {}
    for _ in range(rng.randint(1, 7)):
        target, other = rng.randrange(len(arrays)), rng.randrange(len(arrays))
        shape = tuple(rng.choice([None, 2, 10, 10, SIDE]) for _ in range(2))
        here, *there = (_key(rng, shape, index) for _ in range(3))
        a, b, kind = arrays[target], arrays[other], rng.randrange(9)
        if kind < 3:
            a[here] = a[there[0]] + 3 * b[there[1]] + saved.get(shape, 1)
        elif kind == 3:
            a[here] -= b[there[0]]
        elif kind == 4:
            saved[shape], a[here] = a[here].copy(), b[there[0]]
        elif kind == 5:
            arrays[target] = rng.choice([b.copy, lambda a=a, b=b: a @ b, lambda b=b: b.T + 1])()
        elif kind == 6:
            a.T[1:][2:, ::2] += b.sum()
        elif depth < 2:
            inner = rng.random()

            def body(i, state, inner=inner):
                return _statements(inner, state, i, depth + 1)

            a[...], *arrays[1:] = td.fori_loop(0, rng.randrange(4), body, arrays)
    return arrays


def test_random_writes_give_numpys_result(configuration):
    with td.BlockingScheduler(configuration.devices) as s:
        for seed in range(PROGRAMS if configuration.device == "cpu" else PROGRAMS // 3):

            def body(a, b, c, seed=seed):
                return _statements(seed, [a, b, c.copy()])[seed % 3 :]

            expected = list(np.random.default_rng(seed).integers(-9, 9, (3, SIDE, SIDE)))
            arrays = [np.array(each, order="CF"[seed % 5 == 4]) for each in expected]
            result = s.run(
                td.pipeline(body), *arrays, writes=arrays[:2], device=configuration.device
            )
            assert_same([result, arrays], [body(*expected), expected], where=f"program {seed}")
