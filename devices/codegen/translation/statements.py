"""Translates the statements of one call of a function."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import Value
from . import arrays, subscripts
from .arrays import Array, ArrayView, stored
from .expressions import Expressions, defined, operate
from .forms import Meeting
from .nest import Untranslatable, active, is_tuple
from .numbers import as_int, number, truth
from .source import assigned_in, definition, lifted

#: A longer kernel would take seconds to build.
_MOST_INSTRUCTIONS = 40_000
_DEEPEST_CALL = 8


class _Exit(NamedTuple):
    """Where a `break`, `continue` or `return` goes, and how many loops are open there."""

    meeting: Meeting
    depth: int


class Frame(Expressions):
    """Each method for statements returns whether the next statement can be reached."""

    _return: _Exit
    #: For `break` and `continue`, in the innermost loop.
    _exits: dict[type, _Exit] | None = None

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function, read = self.function, self.findings.read
        node = definition(read(getattr, function, "__code__"))
        if node.args.vararg or node.args.kwarg or len(self.path) > _DEEPEST_CALL:
            raise Untranslatable(f"{node.name} takes any arguments, or is recursive")
        if function.__code__.co_flags & inspect.CO_GENERATOR or node.args.kwonlyargs:
            raise Untranslatable(f"{node.name} is a generator, or has keyword-only parameters")
        read(getattr, function, "__defaults__")
        signature = inspect.signature(function, follow_wrapped=False)
        given = signature.bind(*args, **kwargs).arguments
        for name, parameter in signature.parameters.items():
            self.variables[name] = (
                stored(given[name]) if name in given else lifted(parameter.default)
            )
        *body, last = node.body if type(node.body[-1]) is ast.Return else [*node.body, ast.Return()]
        assert isinstance(last, ast.Return)
        has_exits = any(type(x) is ast.Return for each in body for x in ast.walk(each))
        if not has_exits:
            return self.evaluate(last.value) if self._block(body) else None
        self._return = _Exit(meeting := self.meeting(node, ["value"]), active.get().depth)
        with _open(active.get().forever()):
            self._block([*body, last])
        return defined(meeting.load()["value"]) if meeting.is_reached else None

    def inline(self, node: ast.Call, function: Any, args: Any, kwargs: Any) -> Any:
        return Frame(function, self.findings, (*self.path, node)).run(args, kwargs)

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        nest = active.get()
        if line := getattr(node, "lineno", None):
            self.findings.line = f"{self.function.__code__.co_filename}:{line}"
        if next(nest.numbers) > _MOST_INSTRUCTIONS:
            raise Untranslatable("it is too long")
        match node:
            case ast.Pass():
                pass
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign([ast.Subscript() as target], value):
                self._assign(target, self.evaluate(value))
            case ast.Assign(targets, value):
                result = stored(self.evaluate(value))
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign(target, op, value):
                self._update(target, op, value)
            case ast.Assert(test):
                nest.require(truth(self.evaluate(test)))
            case ast.If():
                return self._branch(node)
            case ast.For(target, source, _, []):
                count, item = self._sequence(source)
                self._repeat(node, nest.loop(0, count), lambda at: self._assign(target, item(at)))
            case ast.While(test, _, []):
                self._repeat(node, nest.forever(), lambda _: self._test(test))
            case ast.Raise():
                nest.return_()
                return False
            case ast.Return(value):
                return _leave(self._return, {"value": self.evaluate(value)})
            case ast.Break() | ast.Continue() if self._exits:
                return _leave(self._exits[type(node)], self.variables)
            case _:
                raise Untranslatable(f"it has a statement of the kind {type(node).__name__}")
        return True

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if name in self.function.__code__.co_varnames:
                self.variables[name] = value
            case ast.Tuple(targets) if is_tuple(value):
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item)
            case ast.Subscript(array, key):
                subscripts.set_item(self.evaluate(array), self.evaluate(key), value)
            case _:
                raise Untranslatable(f"it assigns to {ast.unparse(target)}")

    def _update(self, target: ast.expr, op: ast.operator, value: ast.expr) -> None:
        array = key = None
        if isinstance(target, ast.Subscript):
            array, key = (
                arrays.view_of(self.evaluate(target.value)),
                stored(self.evaluate(target.slice)),
            )
        old = self.evaluate(target) if array is None else subscripts.get_item(array, key)
        new = operate(op, old, self.evaluate(value))
        if isinstance(old, ArrayView):
            is_like = isinstance(new, Array) and len(new.shape) == len(old.shape)
            if isinstance(op, ast.MatMult) or not (
                is_like and np.can_cast(new.dtype, old.dtype, "same_kind")
            ):
                raise Untranslatable("it updates an array with a result that doesn't fit")
            arrays.assign(old, new)
            if isinstance(key, Array):
                subscripts.set_item(array, key, old)
        elif array is None:
            self._assign(target, stored(new))
        else:
            subscripts.set_item(array, key, new)

    def _branch(self, node: ast.If) -> bool:
        nest, holds = active.get(), truth(self.evaluate(node.test))
        if holds.known is not None:
            return self._block(node.body if holds.known else node.orelse)
        meeting, before = self.meeting(node, assigned_in([node])), self.variables
        for block, statements in (nest.when(holds), node.body), (nest.otherwise(), node.orelse):
            with block:
                self.variables = dict(before)
                if self._block(statements):
                    meeting.store(self.variables)
        self.variables = before | (meeting.load() if meeting.is_reached else {})
        return meeting.is_reached

    def _sequence(self, node: ast.expr) -> tuple[Value, Callable[[Value], Any]]:
        """The length of what a `for` goes through, and its item at a position."""
        nest = active.get()
        match node:
            case ast.Call(ast.Name() as name, args, []) if self.evaluate(name) is range:
                bounds = [as_int(self.evaluate(each)) for each in args]
                bounds = [nest.as_index(0)] * (len(args) == 1) + bounds
                start, stop, step = bounds + [nest.as_index(1)] * (len(bounds) == 2)
                nest.require(step != 0)
                return subscripts.turns(start, stop, step), lambda at: number(
                    start + at * step, int
                )
            case ast.Call(ast.Name() as name, [inner], []) if self.evaluate(name) is enumerate:
                count, item = self._sequence(inner)
                return count, lambda at: (number(at, int), item(at))
            case _:
                x = arrays.view_of(self.evaluate(node))
                return x.shape[0], lambda at: subscripts.get_item(x, number(at, int))

    def _test(self, test: ast.expr) -> None:
        active.get().break_if(~truth(self.evaluate(test)))
        active.get().count_turn()

    def _repeat(self, node: ast.For | ast.While, loop: Any, begin: Callable[[Any], None]) -> None:
        nest, outer, before = active.get(), self._exits, self.variables
        meeting, carried = self.meeting(node, assigned_in([node])), nest.carried
        meeting.store(before)
        self._exits = {
            ast.Break: _Exit(meeting, nest.depth),
            ast.Continue: _Exit(meeting, nest.depth + 1),
        }
        with _open(loop) as turn:
            self.variables = before | (loaded := meeting.load())
            nest.carried = [*carried, *_buffers(tuple(loaded.values()))]
            begin(turn)
            with _open(nest.forever()):
                self._block([*node.body, ast.Continue()])
        self._exits, self.variables, nest.carried = outer, before | meeting.load(), carried


def _leave(exit_: _Exit, values: dict[str, Any]) -> bool:
    exit_.meeting.store(values)
    active.get().leave(exit_.depth)
    return False


@contextlib.contextmanager
def _open(loop: Any) -> Generator[Any]:
    nest = active.get()
    nest.depth += 1
    with loop as turn:
        yield turn
    nest.depth -= 1


def _buffers(value: Any) -> Iterator[Value]:
    if isinstance(value, ArrayView):
        yield value.buffer
    for item in value if is_tuple(value) else ():
        yield from _buffers(item)
