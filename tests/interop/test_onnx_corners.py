"""What ONNX's text says about operands that its node tests leave out."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.parser import parse_model

import treadle as td

f2, f4, i4, i8, u1 = np.float16, np.float32, np.int32, np.int64, np.uint8
bf = ml_dtypes.bfloat16
LARGEST, INF = np.finfo(f4).max, np.inf

CASES = {
    "absent bounds are finite": ("Clip", 9, {}, [f4([INF, -INF, 1])], f4([LARGEST, -LARGEST, 1])),
    "absent lower bound": ("Clip", 13, {}, [f2([-INF, 2]), None, f2(1)], f2([-65504, 1])),
    "absent upper bound": (
        "Clip", 13, {}, [np.array([INF, -1], bf), bf(0)], np.array([ml_dtypes.finfo(bf).max, 0], bf)
    ),
    "negative exponents": (
        "Pow", 13, {}, [i4([2, 1, -1, -1, 3]), i8([-1, -2, -3, -2, 2])], i4([0, 1, -1, 1, 9])
    ),
    "a scalar stays one": ("Celu", 12, {}, [f4(2)], f4(2)),
    "fractions for integers": (
        "Shrink", 9, {"lambd": 1.5, "bias": 1.5}, [u1([0, 1, 3, 252])], u1([0, 0, 1, 250])
    ),
    "squares beyond int32": ("ReduceL2", 11, {}, [i4([60_000, 80_000])], i4([100_000])),
    "a total beyond float16": (
        "Softmax", 13, {}, [np.zeros(1 << 16, f2)], np.full(1 << 16, 2.0**-16, f2)
    ),
    "an empty axis": ("Hardmax", 11, {}, [np.zeros((2, 0), f4)], np.zeros((2, 0), f4)),
    "a vector's zero point": (
        "MatMulInteger", 10, {}, [u1([3, 4]), u1([[1, 0], [1, 2]]), u1([1])], i4([5, 6])
    ),
    "negative indices are cold": (
        "OneHot", 9, {}, [i8([-1, 1]), i8(2), f4([0, 1])], f4([[0, 0], [0, 1]])
    ),
    "an empty batch": (
        "Resize", 13, {}, [np.zeros((0, 2), f4), None, None, i8([0, 4])], np.zeros((0, 4), f4)
    ),
    "an origin on a boundary": (
        "Resize", 13, {"nearest_mode": "floor"}, [np.arange(7, dtype=f4), None, None, i8([9])],
        f4([0, 0, 1, 2, 3, 3, 4, 5, 6]),
    ),
}  # fmt: skip


def declared(name, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


@pytest.mark.parametrize("case", CASES)
def test_corner(case):
    operator, opset, attributes, (x, *others), expected = CASES[case]
    x, expected = np.asarray(x), np.asarray(expected)
    names = ["" if each is None else f"w{index}" for index, each in enumerate(others)]
    weights = [
        numpy_helper.from_array(np.asarray(each), name)
        for name, each in zip(names, others, strict=True)
        if name
    ]
    node = helper.make_node(operator, ["x", *names], ["y"], **attributes)
    graph = helper.make_graph([node], "g", [declared("x", x)], [declared("y", expected)], weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    model = td.load_onnx(proto, "treadle")
    with td.BlockingScheduler([td.Cpu()]) as s:
        for (y,) in model(x), s.run(model, x, device="cpu"):
            np.testing.assert_array_equal(y, expected, strict=True)


def test_branches_have_scopes_of_their_own():
    text = """<ir_version: 9, opset_import: ["": 11]>
    g (float[2] x, bool a, bool b) => (float[2] y) <float outer = {100}> {
        y = If (a) <
            then_branch = yes () => (float[2] r) <float w = {2}> {
                t = Mul(x, w)
                r = If (b) <
                    then_branch = p () => (float[2] u) { u = Add(t, outer) },
                    else_branch = q () => (float[2] u) { u = Add(t, w) }>
            },
            else_branch = no () => (float[2] r) <float w = {3}> {
                t = Mul(x, w)
                r = Neg(t)
            }>
    }"""
    model = td.load_onnx(parse_model(text), "treadle")
    got = [model([1, 2], a, b)[0].tolist() for a, b in [(True, True), (True, False), (False, True)]]
    assert got == [[102, 104], [4, 6], [-3, -6]]
