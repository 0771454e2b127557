"""Counted loops."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from ...errors import ValidationError
from ...memory.info import TensorInfo, is_array, known_info
from ...runtime.pytree import contents_of, kind_of, node_for
from ..reference.dtypes import native
from ..tracing import Tracer
from ..tracing.breaking.breaks import attempt
from ..tracing.loop_bodies import Turn, record_loop
from ..tracing.tracers.number_tracer import NumberTracer
from ..tracing.tracers.recording import active

State = TypeVar("State")


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, State], State], state: State) -> State:
    """The state after `state = body(i, state)` for each `i` in `range(lower, upper)`.

    The state is any tree of arrays and numbers, whose shapes and dtypes must stay the same. The
    body may write into the state that it gets: the arrays that are passed here never change.
    In a pipeline the body is recorded, not run for each `i`, and the loop runs on the device.
    """
    plain = functools.partial(_loop, _repeat, body)
    if (recording := active.get()) is None:
        return plain(lower, upper, state)
    recorded = functools.partial(_loop, record_loop, body)
    return attempt(recording, recorded, plain, (lower, upper, state), {})


def _loop(
    run: Callable[..., Iterable[Any]], body: Callable[..., Any], lower: Any, upper: Any, state: Any
) -> Any:
    lower, upper = _bound("lower", lower), _bound("upper", upper)
    leaves: list[Any] = []
    _collect("state", state, state, leaves)

    def turn(index: Any, given: Sequence[Any]) -> list[Any]:
        following: list[Any] = []
        result = body(index, _rebuilt(state, iter(given)))
        _collect("state", _rebuilt(state, iter(given)), result, following)
        return following

    return _rebuilt(state, iter(run(lower, upper, turn, leaves)))


def _repeat(lower: int, upper: int, turn: Turn, leaves: Sequence[Any]) -> Iterable[Any]:
    leaves = _private(leaves, [])
    for index in range(lower, upper):
        leaves = _private(turn(index, leaves), leaves)
    return (each if is_array(each) else np.array(each)[()] for each in leaves)


def _bound(name: str, value: Any) -> Any:
    if isinstance(value, Tracer):
        if not value.shape and value.dtype.kind in "iu":
            return value
    elif hasattr(value, "__index__") and not np.ndim(value):
        return operator.index(value)
    raise ValidationError(f"td.fori_loop: {name} must be a whole number, not {value!r}")


def _private(leaves: Sequence[Any], own: Sequence[Any]) -> list[Any]:
    """Copies the arrays that something else may refer to, as the body may write into them."""
    free = {id(each) for each in own}
    private: list[Any] = []
    for leaf in leaves:
        is_shared = is_array(leaf) and id(leaf) not in free
        free.discard(id(leaf))
        private.append(leaf.copy() if is_shared else leaf)
    return private


def _collect(path: str, old: Any, new: Any, leaves: list[Any]) -> None:
    """Appends the leaves of `new`, in the order of `old`, which it must be like."""
    before, after = _members(old), _members(new)
    if before is None and after is None and _may_follow(path, old, new):
        leaves += [] if new is None else [new]
        return
    is_alike = kind_of(old) is kind_of(new)
    if is_alike and before is not None and after is not None and before.keys() == after.keys():
        for key, member in before.items():
            _collect(f"{path}[{key!r}]", member, after[key], leaves)
        return
    raise ValidationError(
        f"td.fori_loop: {path} is {_describe(old)}, but the body returns {_describe(new)} for it."
        " Its structure, shapes and dtypes must stay the same"
    )


def _members(tree: Any) -> dict[Any, Any] | None:
    contents = contents_of(tree)
    return dict(enumerate(contents)) if isinstance(contents, list) else contents


def _may_follow(path: str, old: Any, new: Any) -> bool:
    if old is None or new is None:
        return old is new
    before, after = _info(path, old), _info(path, new)
    if kind_of(old) in (int, float, NumberTracer) and kind_of(new) not in (
        int,
        float,
        NumberTracer,
    ):
        number = before.dtype.type(0).item()  # It takes any dtype that NumPy would give it.
        return not after.shape and np.result_type(number, after.dtype) == after.dtype
    return before == after


def _info(path: str, leaf: Any) -> TensorInfo:
    if kind_of(leaf) in (bool, int, float, complex):
        return TensorInfo((), np.dtype(kind_of(leaf)))
    if not isinstance(leaf, Tracer | np.ndarray | np.generic):
        message = f"td.fori_loop: {path} must be an array or a number, not {type(leaf).__name__}"
        raise ValidationError(message)
    return known_info(leaf.shape, native(leaf.dtype))  # pyright: ignore


def _describe(value: Any) -> str:
    if (members := _members(value)) is not None:
        return f"a {kind_of(value).__name__} of {list(members)}"
    return "None" if value is None else str(_info("", value))


def _rebuilt(tree: Any, leaves: Any) -> Any:
    if (contents := contents_of(tree)) is None:
        return None if tree is None else next(leaves)
    for key in contents if isinstance(contents, dict) else range(len(contents)):
        contents[key] = _rebuilt(contents[key], leaves)
    node = node_for(kind_of(tree))
    assert node is not None
    return node.build(tree, contents)
