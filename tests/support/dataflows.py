"""Random graphs of primitives, with data in random layouts, and a serial way to run programs.

The data are small whole numbers, and the operations keep sums exact, so results must be equal.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.codegen import run_step
from treadle.memory.info import TensorInfo
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import Dataflow, apply
from treadle.workloads.ir.update import Update
from treadle.workloads.passes.fusion import fuse
from treadle.workloads.reference.elementwise import CAST, UFUNCS, WHERE

INT64, INT32, BOOL = np.dtype("i8"), np.dtype("i4"), np.dtype("?")


def seeded(examples):
    """Runs a test with that many generators of random numbers, the same ones every time."""
    repeatable = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: repeatable(given(rng=st.integers(0, 2**32).map(random.Random))(test))


class Case(NamedTuple):
    dataflow: Dataflow
    inputs: list
    scalars: list


def elementwise(ufunc, *operands, dtype=None):
    return apply(p.Elementwise(UFUNCS[ufunc], dtype or operands[0].info.dtype), *operands)


def cast(node, dtype):
    return node if node.info.dtype == dtype else apply(p.Elementwise(CAST, dtype), node)


def laid_out(rng, array):
    """An equal array that may be transposed, reversed or have gaps."""
    if array.ndim == 0 or rng.random() < 0.5:
        return array.copy()
    order = rng.sample(range(array.ndim), array.ndim)
    steps = [rng.choice([1, 1, 1, -1, 2, -2]) for _ in order]
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    view = np.full(shape, 99, array.dtype)[tuple(slice(None, None, step) for step in steps)]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return view


class _Grower:
    def __init__(self, rng):
        self.rng, self.inputs, self.scalars, self.nodes = rng, [], [], []

    def shape(self):
        lengths = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 30]
        return tuple(self.rng.choices(lengths, k=self.rng.choice([0, 1, 2, 2, 2, 3, 3])))

    def input(self, shape, dtype=INT64, low=-5, high=6):
        data = np.random.default_rng(self.rng.getrandbits(32)).integers(low, high, shape)
        self.inputs.append(laid_out(self.rng, np.asarray(data, dtype)))
        return apply(p.Input(len(self.inputs) - 1, TensorInfo(shape, dtype)))

    def partner(self, x):
        """Something that broadcasts to `x`."""
        shape, rng = x.info.shape, self.rng
        known = [
            node
            for node in self.nodes
            if node.info.ndim <= len(shape)
            and all(a in (1, b) for a, b in zip(node.info.shape[::-1], shape[::-1], strict=False))
        ]
        kind = rng.random()
        if kind < 0.6 and known:
            return cast(rng.choice(known), x.info.dtype)
        if kind < 0.7:
            self.scalars.append(x.info.dtype.type(rng.randrange(1, 9)))
            return apply(p.Scalar(len(self.scalars) - 1, x.info.dtype))
        if kind < 0.8 and shape:
            return cast(apply(p.Iota(shape[-1])), x.info.dtype)
        lengths = [rng.choice([1, n, n]) for n in shape[rng.randint(0, len(shape)) // 2 :]]
        return self.input(tuple(lengths), x.info.dtype)

    def binary(self, x):
        ufunc = self.rng.choice([np.add, np.subtract, np.multiply, np.maximum, np.bitwise_xor])
        return elementwise(ufunc, *self.rng.sample([x, self.partner(x)], 2))

    def dear(self, x):
        return elementwise(np.gcd, x, self.partner(x))

    def select(self, x):
        mask = elementwise(np.less, x, self.partner(x), dtype=BOOL)
        return apply(p.Elementwise(WHERE, x.info.dtype), mask, self.partner(x), x)

    def convert(self, x):
        return cast(x, INT32 if x.info.dtype == INT64 else INT64)

    def reshape(self, x):
        shape, rest = [], x.info.size
        for _ in range(self.rng.randrange(3) if rest else 0):
            shape.append(self.rng.choice([n for n in range(1, 31) if rest % n == 0]))
            rest //= shape[-1]
        return apply(p.Reshape(tuple(self.rng.sample([*shape, rest], len(shape) + 1))), x)

    def view(self, x):
        rng, starts, axes = self.rng, [], []
        for axis, length in enumerate(x.info.shape):
            kind = rng.random()
            if kind < 0.1 and length > 2:  # A sliding window.
                starts.append(0)
                axes += [(length - 1, axis, 1), (2, axis, 1)]
                continue
            picked = range(length)[:: rng.choice([1, 1, 1, 1, -1, 2])]
            if kind > 0.7:
                picked = picked[rng.randrange(2) : len(picked) - rng.randrange(2)]
            starts.append(picked[0] if picked else 0)
            axes.append((len(picked), axis, picked.step))
        if rng.random() < 0.25:
            axes.append((rng.randint(1, 3), None, 0))
        if rng.random() < 0.5:
            rng.shuffle(axes)
        shape, sources, steps = zip(*axes, strict=True) if axes else ((), (), ())
        return apply(p.View(shape, tuple(starts), sources, steps), x)

    def reduce(self, x):
        rng, rank = self.rng, x.info.ndim
        if not rank or not x.info.size:
            return x
        axes = rng.sample(range(rank), rng.randint(1, rank)) if rng.random() < 0.6 else [rank - 1]
        ufunc = rng.choice([np.add, np.add, np.maximum, np.minimum, np.multiply])
        return apply(p.Reduce(UFUNCS[ufunc], tuple(sorted(axes))), x)

    def normalise(self, x):
        return elementwise(np.subtract, x, self.reduce(x))

    def concatenate(self, x):
        if not x.info.ndim:
            return x
        parts = [x, *[self.binary(x) for _ in range(self.rng.randrange(3))]]
        return apply(p.Concatenate(self.rng.randrange(x.info.ndim)), *parts)

    def update(self, x):
        """Writes a slice, often with a value that is computed from another slice."""
        rng, rank = self.rng, x.info.ndim
        if not rank or not x.info.size:
            return x
        steps = tuple(rng.choice([1, 1, 1, 2]) for _ in range(rank))
        pairs = list(zip(x.info.shape, steps, strict=True))
        shape = tuple(rng.randint(1, (length + step - 1) // step) for length, step in pairs)

        def corner():
            spans = zip(pairs, shape, strict=True)
            return tuple(rng.randrange(length - (n - 1) * step) for (length, step), n in spans)

        if shape == x.info.shape:
            return x
        starts = corner()
        source = rng.choice([x, x, *[node for node in self.nodes if node.info == x.info]])
        view = p.View(shape, rng.choice([starts, corner()]), tuple(range(rank)), steps)
        part = apply(view, source)
        return apply(Update(starts, steps), x, rng.choice([part, self.binary(part)]))

    def take(self, x):
        if not x.info.ndim or not x.info.size:
            return x
        axis = self.rng.randrange(x.info.ndim)
        return apply(p.Take(axis), x, self.input(self.shape()[:2], INT64, 0, x.info.shape[axis]))

    def matmul(self, x):
        if x.info.ndim < 2 or not x.info.shape[-1]:
            return x
        *batch, rows, depth = x.info.shape
        batch = [self.rng.choice([1, 1, n if n > 1 else 2]) if n else 1 for n in batch]
        side = self.rng.choice([1, 3, 8])
        if rows and self.rng.random() < 0.3:
            return apply(p.MatMul(), self.input((*batch, side, rows), x.info.dtype), x)
        return apply(p.MatMul(), x, self.input((*batch, depth, side), x.info.dtype))

    def cumsum(self, x):
        return apply(p.CumSum(self.rng.randrange(x.info.ndim)), x) if x.info.ndim else x


_WEIGHTS = {
    "binary": 6,
    "dear": 1,
    "select": 1,
    "convert": 1,
    "reshape": 3,
    "view": 4,
    "reduce": 2,
    "normalise": 2,
    "concatenate": 1,
    "update": 4,
    "take": 1,
    "matmul": 2,
    "cumsum": 0.5,
}


def random_case(rng, most=12):
    grower = _Grower(rng)
    nodes = grower.nodes
    nodes.append(grower.input(grower.shape()))
    for name in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=rng.randint(1, most)):
        node = getattr(grower, name)(nodes[-1] if rng.random() < 0.7 else rng.choice(nodes))
        if math.prod(filter(None, node.info.shape)) <= 3000 and node.info.ndim <= 5:
            nodes.append(node)
    roots = (nodes[-1], *rng.choices(nodes, k=rng.randrange(3)))
    infos = tuple(TensorInfo(array.shape, array.dtype) for array in grower.inputs)
    return Case(Dataflow(infos, roots), grower.inputs, grower.scalars)


def layout_of(array):
    return None if array.flags.c_contiguous else tuple(s // array.itemsize for s in array.strides)


def run_case(case, rng=None, run=run_step):
    """The program and its results. With `rng`, those have random layouts."""
    results = [np.full(root.info.shape, 55, root.info.dtype) for root in case.dataflow.roots]
    if rng:
        results = [laid_out(rng, result) for result in results]
    arrays = [*case.inputs, *results]
    program = fuse(case.dataflow, tuple(map(layout_of, arrays)))
    arrays += [np.full(b.info.shape, 55, b.info.dtype) for b in program.buffers[len(arrays) :]]
    for step in program.steps:
        inputs, outputs = ([arrays[each] for each in side] for side in (step.inputs, step.outputs))
        run(step.workload, inputs, outputs, case.scalars)
    return program, results


def check_case(case, rng=None, run=run_step):
    program, results = run_case(case, rng, run)
    expected = case.dataflow.evaluate(case.inputs, case.scalars)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
    return program
