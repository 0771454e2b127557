"""What reaches an OpenCL driver: no names or values as source, and no calls that it may ignore."""

from types import SimpleNamespace

import numpy as np
import onnx
import pyopencl as cl
import pytest
from onnx import TensorProto, helper

import treadle as td
from treadle.devices.opencl import buffer_space, program_cache

NAME = "marker */ } #error <b>"
X = np.arange(8, dtype=np.float32)


def run_all_named(s, name, number, folder):
    """A pipeline, a workload, a model, its file, node and values, all called `name`."""
    value = helper.make_tensor_value_info(name, TensorProto.FLOAT, [8])
    result = helper.make_tensor_value_info(name * 2, TensorProto.FLOAT, [8])
    node = helper.make_node("LeakyRelu", [name], [name * 2], name, alpha=number)
    path = folder / f"{name.replace('/', '')}.onnx"
    onnx.save(helper.make_model(helper.make_graph([node], name, [value], [result])), path)
    model = td.load_onnx(path)

    def infer(x, factor):
        return x

    def body(x, offset):
        return {name: scale(model(x - offset)[0], number)}

    infer.__name__ = infer.__qualname__ = body.__name__ = body.__qualname__ = name
    source = """kernel void scale(global const float *x, float factor, global float *y) {
        y[get_global_id(0)] = x[get_global_id(0)] * factor;
    }"""
    scale = td.workload(infer=infer, opencl=td.Kernel(source, "scale"))
    got = s.run(td.pipeline(body), X, number, device="opencl")[name]
    assert np.array_equal(got, (X - number) * number * number)


def test_names_and_values_never_become_source(monkeypatch, tmp_path):
    built, build = [], program_cache.build_program

    def spy(context, device, source, options):
        built.append(source + " ".join(options))
        return build(context, device, source, options)

    monkeypatch.setattr(program_cache, "build_program", spy)
    monkeypatch.setattr(program_cache.kernel_store, "load", lambda key: None)
    with td.BlockingScheduler([td.OpenCL()]) as s:
        run_all_named(s, NAME, 7919.5, tmp_path)
        first = built.copy()
        run_all_named(s, "other", 31.25, tmp_path)
    assert len(first) >= 2 and built == first
    assert not any("marker" in text or "7919" in text for text in built)


@pytest.mark.parametrize("parameter", ["read_only image2d_t", "sampler_t"])
def test_an_opaque_parameter_is_refused(parameter):
    source = f"kernel void look({parameter} x, global float *y) {{ y[0] = 1; }}"
    look = td.workload(infer=lambda x: x, opencl=td.Kernel(source, "look"))
    with (
        td.BlockingScheduler([td.OpenCL()]) as s,
        pytest.raises(td.ValidationError, match="only buffers and numbers"),
    ):
        s.run(look, X)


def test_an_imported_arrays_events_are_flushed_on_their_own_queues(monkeypatch):
    """A driver needn't start a command before its queue is flushed. PoCL does, hence a mock."""

    statuses = cl.command_execution_status

    def flush():
        event.command_execution_status = statuses.COMPLETE

    event = SimpleNamespace(
        command_queue=SimpleNamespace(flush=flush), command_execution_status=statuses.QUEUED
    )
    seen = []
    monkeypatch.setattr(
        buffer_space, "doze_until", lambda e: seen.append(e.command_execution_status)
    )
    buffer_space._PendingEvents(SimpleNamespace(queue=None, events=[event])).begin(write=False)
    assert seen == [statuses.COMPLETE]
