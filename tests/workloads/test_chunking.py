import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from support.dataflows import Case, check_case, elementwise, random_case, run_step, seeded
from treadle.memory.info import TensorInfo, reach
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import Dataflow, apply
from treadle.workloads.passes.chunking import OperandSlice, split_into_chunks
from treadle.workloads.passes.fusion import fuse
from treadle.workloads.reference.elementwise import UFUNCS

EVERYTHING = frozenset(range(30))


def windowed(array, part):
    low, high = reach(array.shape, array.strides, array.itemsize)
    start, end = (part.offset + each for each in reach(part.shape, part.strides))
    assert low <= start * array.itemsize < end * array.itemsize <= high
    step = array.itemsize if part.offset >= 0 else -array.itemsize
    first = as_strided(array, (abs(part.offset) + 1,), (step,))[-1:]
    return as_strided(first, part.shape, [each * array.itemsize for each in part.strides])


def stream(found, inputs, outputs, scalars, max_bytes, staged):
    """Runs a cut as a device would: each piece sees only copies of its windows."""
    operands = [*inputs, *outputs, *(np.full(x.shape, 33, x.dtype) for x in found.temporaries)]
    for chunk in [*reversed(found.chunks), *filter(None, [found.finish])]:
        slices = [*chunk.inputs, *chunk.outputs]
        assert all((each.shape is not None) == (each.operand in staged) for each in slices)
        views = [
            operands[each.operand] if each.shape is None else windowed(operands[each.operand], each)
            for each in slices
        ]
        count = len(chunk.inputs)
        copies = {at: views[at].copy() for at, each in enumerate(slices) if each.shape is not None}
        assert sum(copy.nbytes for copy in copies.values()) <= max_bytes
        written = [at for at in copies if at >= count]
        for at in written:
            copies[at][...] = 44
        buffers = [copies.get(at, view) for at, view in enumerate(views)]
        run_step(chunk.workload, buffers[:count], buffers[count:], scalars)
        for at in written:
            views[at][...] = copies[at]


@seeded(400)
def test_chunks_compute_what_the_whole_does(rng):
    def run(workload, inputs, outputs, scalars):
        count = len(inputs) + len(outputs)
        staged = frozenset(each for each in range(count) if rng.random() < 0.8)
        max_bytes = 64 + sum(each.nbytes for each in (*inputs, *outputs)) // rng.choice([1, 3, 20])
        if found := split_into_chunks(workload, max_bytes, staged):
            stream(found, inputs, outputs, scalars, max_bytes, staged)
        else:
            run_step(workload, inputs, outputs, scalars)

    check_case(random_case(rng), rng, run)


def tensors(*shapes, dtype=np.float32):
    return [apply(p.Input(index, TensorInfo(shape, dtype))) for index, shape in enumerate(shapes)]


def only_step(inputs, *roots):
    dataflow = Dataflow(tuple(each.info for each in inputs), roots)
    (step,) = fuse(dataflow, (None,) * (len(inputs) + len(roots))).steps
    return step.workload


def total(node, *axes):
    return apply(p.Reduce(UFUNCS[np.add], axes), node)


def test_equal_chunks_share_a_workload_and_a_constant_slice():
    x, bias = tensors((1000, 100), (100,))
    found = split_into_chunks(
        only_step([x, bias], elementwise(np.add, x, bias)), 80_400, EVERYTHING
    )
    assert len(found.chunks) == 10
    assert len({id(chunk.workload) for chunk in found.chunks}) == 1
    for number, chunk in enumerate(found.chunks):
        assert chunk.inputs == (
            OperandSlice(0, number * 10_000, (10_000,), (1,)),
            OperandSlice(1, 0, (100,), (1,)),
        )
        assert chunk.outputs == (OperandSlice(2, number * 10_000, (10_000,), (1,)),)


def test_a_stencil_has_one_window_with_a_halo():
    (x,) = tensors((102, 50))
    above, below = (apply(p.View((100, 50), (row, 0), (0, 1), (1, 1)), x) for row in (0, 2))
    found = split_into_chunks(only_step([x], elementwise(np.add, above, below)), 4400, EVERYTHING)
    expected = [(OperandSlice(0, start, (600,), (1,)),) for start in range(0, 5000, 500)]
    assert [chunk.inputs for chunk in found.chunks] == expected


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_a_fold_streams_when_one_row_is_too_large(axes):
    (x,) = tensors((40, 700), dtype=np.int64)
    data = np.arange(28_000).reshape(40, 700)

    def run(workload, inputs, outputs, scalars):
        found = split_into_chunks(workload, 4096, frozenset([0, 1]))
        assert (found.finish is None) == (axes == (0,))
        stream(found, inputs, outputs, scalars, 4096, {0, 1})

    check_case(Case(Dataflow((x.info,), (total(x, *axes),)), [data], []), run=run)


def test_column_sums_stream_contiguous_rows():
    (x,) = tensors((10_000, 8))
    found = split_into_chunks(only_step([x], total(x, 0)), 32_032, frozenset([0, 1]))
    assert {chunk.inputs[0].strides for chunk in found.chunks} == {(1,)}
    assert found.temporaries == (TensorInfo((10, 8), np.float32),)


def test_a_product_is_cut_by_rows_around_resident_weights():
    x, weights = tensors((4, 100, 16), (1, 16, 8))
    found = split_into_chunks(
        only_step([x, weights], apply(p.MatMul(), x, weights)), 9600, frozenset([0, 2])
    )
    assert [chunk.workload.shape for chunk in found.chunks] == [(100, 8)] * 4
    assert all(chunk.inputs[1] == OperandSlice(1) for chunk in found.chunks)
    assert sum(math.prod(chunk.outputs[0].shape) for chunk in found.chunks) == 3200


def test_what_cannot_be_cut():
    (x,) = tensors((10, 1000))
    assert (
        split_into_chunks(
            only_step([x], elementwise(np.subtract, x, total(x, 1))), 7999, EVERYTHING
        )
        is None
    )
    assert split_into_chunks(only_step([x], apply(p.CumSum(1), x)), 8000, EVERYTHING) is None
    table, picks = tensors((1000,), (1000,), dtype=np.int64)
    gather = only_step([table, picks], apply(p.Take(0), table, picks))
    position = gather.loads[-1].access.buffer
    assert split_into_chunks(gather, 1000, frozenset([position])) is None
    assert split_into_chunks(gather, 1000, EVERYTHING - {position}) is not None
