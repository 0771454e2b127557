"""Whole functions as native code, against calling them."""

import math
import os
import random
import runpy
import threading

import numpy as np
import pytest

from support.oracle import assert_same
from treadle.devices.codegen.translation.nest import Untranslatable
from treadle.devices.cpu.compiled_function import CompiledFunction, GaveUp, pack

PROGRAMS = int(os.environ.get("TREADLE_PROGRAMS", 12))


def compiled(function, *args):
    kernel = CompiledFunction(function, pack(args, {}).signature)
    kernel.build()
    return lambda *args: kernel.call(pack(args, {}), 1 << 30)


def copies(args):
    return [each.copy("K") if isinstance(each, np.ndarray) else each for each in args]


def compare(kernel, function, args, tolerance=0):
    ours, theirs = copies(args), copies(args)
    actual, expected = kernel(*ours), function(*theirs)
    pairs = [*zip(ours, theirs, strict=True)]
    pairs += zip(actual, expected, strict=True) if type(expected) is tuple else [(actual, expected)]
    for one, other in pairs:
        assert type(one) is type(other)
        if other is not None:
            assert_same(np.array(one, order="C"), np.array(other, order="C"), tolerance)


def grid(rows, columns, dtype):
    return np.random.default_rng(rows).integers(1, 9, (rows, columns)).astype(dtype)


def overlapping(a):
    for i in range(1, len(a)):
        a[i, 1:] += a[i, :-1]
        a[i] = a[i, ::-1]
        a[:, i % a.shape[1]] -= a[::-1, 0]
        a[i, 0], a[0, -1] = a[0, -1], a[i, 0]


def generations(a):
    old, new = a[0] * 1, a[-1] + 1
    for i in range(9):
        for _ in range(i % 3):
            old, new = new, old + new[::-1]
    return old, new[1:]


def growing(a):
    total = 0
    for i in range(len(a) + 2):
        head = a[:i] * 2
        total += head.sum() + np.dot(a[0, i:], a[-1, i:])
    return total


def sign(x, zero=0):
    if x > 4:
        return 1
    for step in range(3):
        if x == step:
            return -step
    return zero


def control(a):
    count, best = 0, a[0, 0]
    for i, row in enumerate(a):
        if i % 4 == 3:
            continue
        for value in row:
            if 2 < value <= 3 and i:
                break
            count += sign(value) if not value % 2 or i > 2 else sign(value, zero=7)
            best = max(best, value, a[i, -1])
        while count > 5:
            count = count // 2 - 1
    return count, best, min(count, 0.5), math.sqrt(abs(count)), float(best) ** 1.5, None


def reductions(a):
    b = a[:, None, :] * a[None, :2]
    return (
        b.sum(axis=(0, 2)),
        np.max(b, axis=1, keepdims=True),
        b.T.min(0),
        (a > 4).sum(1),
        (a > 7).any(0),
        a @ a.T,
        a[:, 0] @ a,
        np.outer(a[0], a[:, 0]).sum() + a.size,
    )


def picking(a):
    a[a > 6] = 0
    a[a > 2] *= 2
    order = (a[:, 0] % 2).astype(np.int8) - 1
    a[order] += 1
    return a[order], a[a[:, 0] > 2], np.where(a > 3, a, 1), np.hstack((np.triu(a, 1), np.tril(a)))


def making(a):
    out = np.zeros((2, a.size), np.int16)
    out[1] = np.flip(a, 0).copy().reshape(-1)
    return out, np.full([2, 2], a[0, 0]), np.ones_like(a)[..., -2:0:-2], np.add.outer(a[0], a[:, 0])


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8"])
@pytest.mark.parametrize(
    "function", [overlapping, generations, growing, control, reductions, picking, making]
)
def test_one_kernel_gives_numpys_bits_for_any_shape(function, dtype):
    if dtype == "u1" and function is picking:
        dtype = "i2"
    kernel = compiled(function, grid(3, 3, dtype))
    for shape in (2, 2), (5, 17), (9, 40):
        compare(kernel, function, [grid(*shape, dtype)])


def summed(x, n):
    total = 0
    for i in range(n):
        total += x[i]
    return total, total * 0.5


def test_a_sum_has_pythons_type_until_its_first_term():
    kernel = compiled(summed, np.ones(3), 1)
    for count in 0, 3:
        compare(kernel, summed, [np.ones(3), count])


def powers(x, exponent):
    return x**exponent, x**0.5


def test_a_power_of_one_half_is_a_square_root():
    x = np.array([-np.inf, -0.0, 4])
    with np.errstate(invalid="ignore"):
        compare(compiled(powers, x, 3.0), powers, [x, 0.5])


def statistics(x):
    return x.sum(), x.mean(0), x.std(axis=1)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_sums_are_tight(dtype):
    x = np.full((100_000, 3), 0.1, dtype)
    total, means, _ = (kernel := compiled(statistics, x))(x)
    assert_same(
        np.array([total, *means]),
        np.array([math.fsum(x.ravel()), *x[0]], dtype),
        3 * np.finfo(dtype).eps,
    )
    assert kernel(x + np.inf)[0] == np.inf
    compare(kernel, statistics, [grid(4, 7, dtype)], 1e-6)


def fallible(a, case, n):
    a[0] += 1
    if case == 0:
        a[n] = 1
    elif case == 1:
        a[:2] = a[:n]
    elif case == 2:
        a[0] = 1 // (n - 9)
    elif case == 3:
        a[0] = n * 100
    elif case == 4:
        a[0] = n**30 % 7 + (n << 70) % 5
    elif case == 5:
        a[0] = a[n:].max()
    elif case == 6:
        a[0] = math.log(-n)
    elif case == 7:
        a[a * n] = 0
    elif case == 8:
        np.zeros(-n)
    elif case == 9:
        raise KeyError(n)


def test_it_gives_up_where_python_would_raise_or_outgrow_a_word_and_undoes_its_writes():
    a = np.ones(4, np.uint8)
    kernel = compiled(fallible, a, 0, 9)
    for case in range(10):
        with pytest.raises(GaveUp):
            kernel(a, case, 9)
        assert a.tolist() == [1, 1, 1, 1]
    compare(kernel, fallible, [a, 10, 9])


def large(a):
    a += 1
    return np.ones(3_000_000) * a[0]


def test_it_starts_again_when_its_arrays_need_more_room():
    compare(compiled(large, np.ones(2)), large, [np.ones(2)])


IS_STOPPED = False


def endless(a):
    while not IS_STOPPED:
        a[0] += 1


def test_a_while_loop_gives_up_when_its_time_is_out_or_its_variables_change(monkeypatch):
    arguments = pack([a := np.zeros(1)], {})
    kernel = CompiledFunction(endless, arguments.signature)
    kernel.build()
    with pytest.raises(GaveUp):
        kernel.call(arguments, 1 << 30, most_seconds=0)

    def stop():
        while not a[0]:
            pass
        monkeypatch.setitem(globals(), "IS_STOPPED", True)

    (stopper := threading.Thread(target=stop)).start()
    with pytest.raises(GaveUp):
        kernel.call(arguments, 1 << 30)
    stopper.join()
    assert a[0] == 0


def counts_down(n):
    while n > 0:
        n -= 1
    return np.zeros(-n)


def test_a_kernel_outlasts_its_polls_and_an_input_that_needs_too_much_room():
    kernel = compiled(counts_down, 1)
    with pytest.raises(GaveUp):
        kernel(-(2**40))
    compare(kernel, counts_down, [100_000])


LOG = []


def prints(a):
    print(a)


def appends(a):
    LOG.append(a)


def doubles(a):
    a *= 2
    return a


def writes_midway(a):
    return (a + 1) * doubles(a)


def may_be_unbound(a):
    for row in a:
        last = row
    return last


def reshapes_a_transpose(a):
    return (a.T * 2).reshape(-1)


def narrows(a):
    a += 0.5


def may_hold_none(a):
    pair = 0, None
    if a[0, 0]:
        pair = 0, 1
    return pair[1] is None


def keeps_a_method(a):
    total = (a + 1).sum
    for i in range(2):
        a[i] = total()


@pytest.mark.parametrize(
    "function",
    [
        prints,
        appends,
        writes_midway,
        may_be_unbound,
        reshapes_a_transpose,
        narrows,
        may_hold_none,
        keeps_a_method,
    ],
)
def test_effects_and_doubtful_cases_are_refused_with_their_line(function):
    with pytest.raises(Untranslatable, match=r"test_translation.py:\d+: "):
        compiled(function, grid(2, 2, "i8"))


def test_a_read_only_argument_is_not_written():
    with pytest.raises(Untranslatable, match="read-only"):
        compiled(doubles, np.broadcast_to(1.0, 3))


def test_a_file_that_has_changed_is_not_trusted(tmp_path):
    (path := tmp_path / "edited.py").write_text("def f(a):\n    return a + 1\n")
    function = runpy.run_path(str(path))["f"]
    path.write_text("def f(a):\n    return a + 2\n")
    with pytest.raises(Untranslatable, match="source"):
        compiled(function, np.ones(2))


def test_a_deep_expression_is_refused(tmp_path):
    (path := tmp_path / "deep.py").write_text("def f(a):\n    return a" + " + a" * 600)
    with pytest.raises(Untranslatable, match="nested too deeply"):
        compiled(runpy.run_path(str(path))["f"], np.ones(2))


def random_program(rng):
    def index():
        return rng.choice(["i", "-i", "i - 2", "2", "-1", "k % 5"])

    def scalar(depth):
        if not depth:
            element = f"{rng.choice('ab')}[{index()}, {index()}]"
            return rng.choice(["i", "k", "s", "3", "0.5", "True", element, element])
        a, b = scalar(depth - 1), scalar(rng.randrange(depth))
        operator = rng.choice(["+", "-", "*", "+", "//", "%", "/", "<", "==", "and", "or"])
        others = f"abs({a})", f"max({a}, {b})", f"{row(depth - 1)}.max()", f"({a} if i else {b})"
        return rng.choice([f"({a} {operator} {b})"] * 6 + [*others])

    def place(names="ab"):
        span = rng.choice([":4", "1:5", "i:i + 4", "-4:", "3::-1", ":7:2"])
        return rng.choice(["v", "w", *(f"{x}[{index()}, {span}]" for x in names), f"a[{span}, i]"])

    def row(depth):
        if not depth:
            return place()
        a, b = row(depth - 1), rng.choice([row, scalar])(rng.randrange(depth))
        return rng.choice([f"({a} {x} {b})" for x in "+-*/"] + [f"np.where({a} > 3, {a}, {b})"])

    def block(depth):
        for _ in range(rng.randint(2, 4)):
            if depth and rng.random() < 0.4:
                yield rng.choice([f"if {scalar(1)}:", "for i in range(i, -1, -1):"])
                yield from (f"    {line}" for line in block(depth - 1))
                yield "i = 1"
                continue
            yield rng.choice(
                [
                    # NumPy's plain copy between overlapping views of unlike strides is faulty.
                    f"{place('a')}[:] {rng.choice(['= +', '+=', '-='])} {row(rng.randrange(3))}",
                    f"{rng.choice('ab')}[{index()}, {index()}] = {scalar(2)}",
                    f"s = {scalar(rng.randrange(3))}",
                    f"k += int({scalar(0)} > 2)",
                    rng.choice(["v, w = w, v", "v = v + w", "w = v[::-1]", "v = a[i, :4]"]),
                    f"if {scalar(0)} > 6: {rng.choice(['break', 'continue'])}",
                ]
            )

    lines = ["s, k, v, w = 0, 1, a[0, :4] * 1, a[1, 2:6]", "for i in range(4):"]
    lines += [*(f"    {line}" for line in block(2)), "return s, k, v, w"]
    return "import numpy as np\ndef f(a, b):\n" + "".join(f"    {line}\n" for line in lines)


def test_random_programs_give_numpys_bits_or_are_left_to_it(tmp_path):
    finished = 0
    for seed in range(PROGRAMS):
        rng, path = random.Random(seed), tmp_path / f"program_{seed}.py"
        path.write_text(random_program(rng))
        function = runpy.run_path(str(path))["f"]
        args = grid(8, 19, rng.choice(["f8", "f8", "f4"])), grid(9, 8, rng.choice("dfiB")).T
        try:
            with np.errstate(all="ignore"):
                compare(compiled(function, *args), function, args)
            finished += 1
        except (GaveUp, Untranslatable):
            pass
    assert finished >= PROGRAMS / 2
