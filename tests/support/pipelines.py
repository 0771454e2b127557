"""A Hypothesis strategy of random pipelines whose results are NumPy's bit for bit."""

import attrs
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import treadle as td
from support.oracle import DTYPES, FLOATS, sample

_MAX_SIZE = 4000
_LAYOUTS = {
    "dense": lambda x: x,
    "fortran": lambda x: np.array(x, order="F"),
    "reversed": lambda x: np.flip(x)[...] if x.ndim else x,
    "spaced": lambda x: np.stack([x, x], -1)[..., 0],
    "big-endian": lambda x: x if x.dtype.kind == "V" else x.astype(x.dtype.newbyteorder(">")),
}


@attrs.frozen(repr=False)
class Case:
    """Lines of NumPy over the values `v`, which start as the arguments. Call it like a function."""

    arguments: tuple[np.ndarray, ...]
    lines: tuple[str, ...]
    outputs: tuple[int, ...]

    def __call__(self, *arguments, state=None):
        values = list(arguments)
        for line in self.lines:
            values.append(_run(line, values, state))
        return tuple(values[output] for output in self.outputs)

    def __repr__(self):
        steps = [f"{a.dtype}{a.shape} with strides {a.strides}" for a in self.arguments]
        numbered = [f"v[{n}] = {step}" for n, step in enumerate([*steps, *self.lines])]
        return "\n".join(["", *numbered, f"return {self.outputs}"])


def _assigned(array, key, value):
    result = np.copy(array)[...]
    result[key] = value
    return result


def _written(array, key):
    array[key] = np.square(np.flip(array)[key])
    return array


def _churned(array, turns):
    for turn in range(turns):
        array = np.flip(array) if turn % 7 else np.where(array > 1, array, np.flip(array))
    return array


def _run(line, values, state=None):
    helpers = {"assigned": _assigned, "written": _written, "churned": _churned}
    return eval(line, {"np": np, "td": td, "v": values, "state": state, **helpers})


def new_state():
    """What a body can consume: a second run of it would see other numbers."""
    return iter(range(1, 1000)), np.random.default_rng(0)


def copied(arguments):
    """The same values in new memory, in the same byte order and order of axes."""
    return [each.copy("K") if isinstance(each, np.ndarray) else each for each in arguments]


@st.composite
def _arguments(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=7))
    others = st.lists(hnp.broadcastable_shapes(shape, max_dims=len(shape), max_side=7), max_size=2)
    return tuple(
        _LAYOUTS[draw(st.sampled_from(list(_LAYOUTS)))](
            sample(each, draw(st.sampled_from(DTYPES)), seed)
        )
        for seed, each in enumerate([shape, *draw(others)])
    )


@st.composite
def _line(draw, values):
    def pick(*options):
        return draw(st.sampled_from(options))

    # Mostly the newest value, so that chains grow long.
    number = pick(len(values) - 1, draw(st.integers(0, len(values) - 1)))
    x, name = values[number], f"v[{number}]"
    other = f"v[{draw(st.integers(0, len(values) - 1))}]"
    operand = pick(other, other, "3", "-2", "0.1", "np.float32(1.5)", "np.int8(7)", "True")
    is_float = x.dtype.kind not in "biu"
    axes = tuple(draw(st.permutations(range(x.ndim))))
    some_axes = axes[: draw(st.integers(0, x.ndim))]
    match pick("cast", "unary", "binary", "binary", "where", "view", "view", "copy", "reduce"):
        case "cast":
            # NumPy leaves a float outside an integer's range undefined.
            return f"{name}.astype({pick(*(FLOATS if is_float else DTYPES)).name!r})"
        case "unary":
            return f"np.{pick('negative', 'abs', 'square', 'sqrt', 'floor', 'invert')}({name})"
        case "binary":
            sign = pick("+", "-", "*", "/", "<", "==", ">=", "&", "^")
            return pick(f"{name} {sign} {operand}", f"{operand} {sign} {name}")
        case "where":
            return f"np.where({name} > {other}, {name}, {operand})"
        case "view":
            key = draw(hnp.basic_indices(x.shape, allow_newaxis=True, max_dims=5))
            return pick(
                f"{name}[{key}]",
                f"{name}.transpose({axes})",
                f"{name}.reshape({tuple(x.shape[axis] for axis in axes)})",
                f"{name}.reshape(-1)",
                f"np.broadcast_to({name}, {(2, *x.shape)})",
            )
        case "copy":
            key = draw(hnp.basic_indices(x.shape))
            return pick(
                f"np.tile({name}, {tuple(draw(st.lists(st.integers(1, 3), max_size=3)))})",
                f"np.concatenate([{name}, {name}], {pick(None, *axes)})",
                f"assigned({name}, {key}, np.square(np.flip({name})[{key}]))",
            )
        case _:
            # Float sums depend on their order, and extremes on the sign of a zero.
            source = f"({name} + 0)" if is_float else name
            method = pick("max", "min", "any") if is_float else pick("sum", "prod", "max", "all")
            return f"{source}.{method}(axis={some_axes}, keepdims={pick(False, True)})"


@st.composite
def _effect(draw, values):
    """A break, a host step, a write through any name, a loop, or a use of state."""
    number = draw(st.integers(0, len(values) - 1))
    x, name = values[number], f"v[{number}]"
    write = f"written({name}, {draw(hnp.basic_indices(x.shape))})"
    lines = [
        *[write] * 5,
        f"np.asarray({name})",
        f"{name} * (2 if {name}.any() else 3)",
        f"{name} + ({name} > 1).sum().item()",
        f"{name}[{name} > 1]",
        f"np.flatnonzero({name} > 0)",
        f"np.argsort({name}, None, kind='stable')",
        f"np.put({name}, 0, 1) or {name}",
        f"churned({name}, {draw(st.sampled_from([3, 700]))})",
        f"td.fori_loop(0, 3, lambda i, x: np.where(x > 1, x, np.flip(x)), np.copy({name}))",
        f"{name} + next(state[0])",
        f"{name} * state[1].integers(9)",
    ]
    return draw(st.sampled_from(lines))


@st.composite
def pipelines(draw, max_lines=10, with_effects=False):
    """Casts, ufuncs, broadcasting, views, tiles, assignment and reductions of strided inputs.

    One `with_effects` gets a NumPy scalar too, may write into its arguments, and needs `state`.
    """
    arguments = draw(_arguments())
    if with_effects:
        arguments += (sample((), draw(st.sampled_from(DTYPES)))[()],)
    values, lines = copied(arguments) if with_effects else list(arguments), []
    for _ in range(draw(st.integers(max_lines // 2, max_lines))):
        line = draw((_effect if with_effects and draw(st.booleans()) else _line)(values))
        try:
            with np.errstate(all="ignore"):
                value = _run(line, values, new_state())
        except (TypeError, ValueError, OverflowError, IndexError):
            continue  # NumPy itself rejects the line.
        if value.size <= _MAX_SIZE:
            values.append(value)
            lines.append(line)
    extra = draw(st.lists(st.integers(0, len(values) - 1), max_size=2))
    return Case(arguments, tuple(lines), (len(values) - 1, *extra))
