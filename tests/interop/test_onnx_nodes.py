"""ONNX's own node tests. Each case passes or is refused, and none is wrong.

With TREADLE_ALL_ONNX_CASES=1, OpenCL and the default engines run them all instead of a sample.
"""

import collections
import os
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import treadle as td
from treadle.interop.onnx.backend import Backend
from treadle.interop.onnx.runtime import onnxruntime

LEAST_PASSED = 1700
OPENCL_SAMPLE, DEFAULT_SAMPLE = 24, 100


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_arrays(values):
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each
        for each in values
    ]


def passes(case, device, scheduler):
    """False if it is refused."""
    try:
        prepared = Backend.prepare(case.model, device, scheduler, "treadle")
        for inputs, expected in case.data_sets:
            outputs = prepared.run(as_arrays(inputs))
            expected = [np.asarray(each) for each in as_arrays(expected)]
            assert [(a.shape, a.dtype) for a in outputs] == [(a.shape, a.dtype) for a in expected]
            Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)
    except td.UnsupportedError:
        return False
    return True


def count_passes(cases, device="CPU", scheduler=None):
    passed, wrong = 0, []
    for case in cases:
        try:
            with warnings.catch_warnings(action="error"):  # A fallback warns.
                passed += passes(case, device, scheduler)
        except Exception as error:
            wrong.append(f"{case.name}: {error!r:.300}")
    print(
        f"{device}: {passed} pass, {len(cases) - passed - len(wrong)} refused, {len(wrong)} wrong"
    )
    assert not wrong, "\n".join(wrong)
    return passed


def test_called_directly(cases):
    assert count_passes(cases) >= LEAST_PASSED


def test_fused_on_the_pool(cases):
    with td.BlockingScheduler([td.Cpu()]) as scheduler, scheduler.profile() as profile:
        assert count_passes(cases, "CPU", scheduler) >= LEAST_PASSED
    assert "NumPy" not in {event.name for event in profile.events}


def outcome(case, run):
    inputs, expected = (
        [np.asarray(x) if isinstance(x, np.generic) else x for x in as_arrays(each)]
        for each in case.data_sets[0]
    )
    try:
        outputs = run(inputs)
    except td.UnsupportedError:
        return "refused"
    try:
        Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)
    except (AssertionError, TypeError):
        return "differs"
    return "passes"


def by_onnx_runtime(case, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    feed = {port.name: each for port, each in zip(case.model.graph.input, inputs, strict=True)}
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        return session.run(None, feed)
    except Exception as error:
        raise td.UnsupportedError(str(error)) from None


def test_the_default_engines_do_no_worse_than_onnx_runtime(cases):
    if not os.environ.get("TREADLE_ALL_ONNX_CASES"):
        cases = random.Random(6).sample(cases, DEFAULT_SAMPLE)
    counts = collections.Counter()
    with td.BlockingScheduler([td.Cpu()]) as s:
        for case in cases:
            ours = outcome(case, lambda x, c=case: Backend.prepare(c.model, "CPU", s).run(x))
            theirs = outcome(case, lambda x, c=case: by_onnx_runtime(c, x))
            counts.update([f"default {ours}", f"ONNX Runtime {theirs}"])
            assert ours in ("passes", theirs) or (ours, theirs) == ("refused", "differs"), case.name
    print(sorted(counts.items()))


@pytest.mark.timeout(7200)
def test_on_opencl(cases):
    least = LEAST_PASSED
    if not os.environ.get("TREADLE_ALL_ONNX_CASES"):
        loadable = [case for case in cases if Backend.is_compatible(case.model, engine="treadle")]
        cases, least = random.Random(6).sample(loadable, OPENCL_SAMPLE), OPENCL_SAMPLE
    with td.BlockingScheduler([td.OpenCL()]) as scheduler:
        assert count_passes(cases, "OPENCL", scheduler) >= least
