"""Translates the expressions of one call of a function."""

import abc
import ast
import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from . import arrays, calls, numbers, subscripts
from .forms import UNBOUND, Form, Meeting
from .nest import Untranslatable, active, is_tuple
from .numbers import Number, truth
from .source import Guard, lifted, outer_variable

#: Each operator's ufunc, and the name of Python's function, which folds constants.
_OPERATORS: dict[type, tuple[np.ufunc, str]] = {
    ast.Add: (np.add, "__add__"),
    ast.Sub: (np.subtract, "__sub__"),
    ast.Mult: (np.multiply, "__mul__"),
    ast.Div: (np.divide, "__truediv__"),
    ast.FloorDiv: (np.floor_divide, "__floordiv__"),
    ast.Mod: (np.remainder, "__mod__"),
    ast.Pow: (np.power, "__pow__"),
    ast.LShift: (np.left_shift, "__lshift__"),
    ast.RShift: (np.right_shift, "__rshift__"),
    ast.BitAnd: (np.bitwise_and, "__and__"),
    ast.BitOr: (np.bitwise_or, "__or__"),
    ast.BitXor: (np.bitwise_xor, "__xor__"),
    ast.USub: (np.negative, "__neg__"),
    ast.UAdd: (np.positive, "__pos__"),
    ast.Invert: (np.invert, "__invert__"),
    ast.Eq: (np.equal, "__eq__"),
    ast.NotEq: (np.not_equal, "__ne__"),
    ast.Lt: (np.less, "__lt__"),
    ast.LtE: (np.less_equal, "__le__"),
    ast.Gt: (np.greater, "__gt__"),
    ast.GtE: (np.greater_equal, "__ge__"),
}


@attrs.define
class Findings:
    """What lasts from one pass over a function to the next."""

    #: For each place where paths meet, its variables' forms.
    forms: dict[Hashable, dict[str, Form]] = attrs.field(factory=dict[Hashable, dict[str, Form]])
    guards: dict[Hashable, Guard] = attrs.field(factory=dict[Hashable, Guard])
    #: The statement that was translated last.
    line: str = ""

    def read(self, reader: Callable[[Any, str], Any], holder: Any, name: str) -> Any:
        """A value from outside the function, which the kernel will depend on."""
        read = functools.partial(reader, holder, name)
        return self.guards.setdefault((reader, holder, name), Guard(read, read())).value


def operate(op: ast.AST, *operands: Any) -> Any:
    if isinstance(op, ast.MatMult):
        return calls.matmul(*operands)
    if isinstance(op, ast.Not):
        return numbers.number(~truth(*operands), bool)
    if isinstance(op, ast.Is | ast.IsNot) and operands[1] is None:
        return numbers.constant((operands[0] is None) == isinstance(op, ast.Is))
    if type(op) not in _OPERATORS:
        raise Untranslatable(f"it uses the operator {type(op).__name__}")
    ufunc, name = _OPERATORS[type(op)]
    if all(isinstance(each, Number) and each.known is not None for each in operands):
        return numbers.constant(getattr(operator, name)(*(each.known for each in operands)))
    return arrays.elementwise(ufunc, *operands, is_operator=True)


class Expressions(abc.ABC):
    def __init__(self, function: types.FunctionType, findings: Findings, path: tuple[Any, ...]):
        """`path` has the calls that lead here."""
        self.function, self.findings, self.path = function, findings, path
        self.variables: dict[str, Any] = {}

    @abc.abstractmethod
    def inline(self, node: ast.Call, function: Any, args: Any, kwargs: Any) -> Any:
        """Translates a call of another Python function."""

    def meeting(self, place: Hashable, names: Sequence[str]) -> Meeting:
        return Meeting(names, self.findings.forms.setdefault((self.path, place), {}))

    def evaluate(self, node: ast.expr | None) -> Any:
        if type(value := self._value_or_method(node)) is calls.Method:
            raise Untranslatable("it keeps a method for later")
        return value

    def _value_or_method(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value):
                return lifted(value)
            case ast.Name(name):
                return self._variable(name)
            case ast.Tuple(items):
                return tuple(map(self.evaluate, items))
            case ast.Slice(lower, upper, step):
                return slice(*map(self.evaluate, (lower, upper, step)))
            case ast.Subscript(value, key):
                return subscripts.get_item(self.evaluate(value), self.evaluate(key))
            case ast.Attribute(value, name):
                if isinstance(holder := self.evaluate(value), types.ModuleType):
                    return lifted(self.findings.read(getattr, holder, name))
                return calls.attribute(holder, name)
            case ast.UnaryOp(op, operand):
                return operate(op, self.evaluate(operand))
            case ast.BinOp(left, op, right):
                return operate(op, self.evaluate(left), self.evaluate(right))
            case ast.Compare(left, ops, others):
                return self._compare(self.evaluate(left), list(zip(ops, others, strict=True)))
            case ast.BoolOp(op, operands):
                return self._short_circuit(isinstance(op, ast.And), operands)
            case ast.IfExp(test, chosen, other):
                branches = [functools.partial(self.evaluate, each) for each in (chosen, other)]
                return self._choose(node, self.evaluate(test), *branches)
            case ast.Call():
                return self._call(node)
            case _:
                raise Untranslatable(f"it has an expression of the kind {type(node).__name__}")

    def _variable(self, name: str) -> Any:
        code = self.function.__code__
        if name not in (*code.co_varnames, *code.co_cellvars):
            return lifted(self.findings.read(outer_variable, self.function, name))
        if (value := self.variables.get(name, UNBOUND)) is UNBOUND:
            raise Untranslatable(f"{name} may have no value here, or values of different kinds")
        return defined(value)

    def _choose(self, place: Hashable, condition: Any, *branches: Callable[[], Any]) -> Any:
        """The value of the first branch if the condition holds, or else of the second."""
        nest, holds = active.get(), truth(condition)
        if holds.known is not None:
            return branches[not holds.known]()
        meeting = self.meeting(place, ["value"])
        for block, branch in zip((nest.when(holds), nest.otherwise()), branches, strict=True):
            with block:
                meeting.store({"value": branch()})
        return defined(meeting.load()["value"])

    def _short_circuit(self, is_and: bool, operands: Sequence[ast.expr]) -> Any:
        first = self.evaluate(operands[0])
        if len(operands) == 1:
            return first
        branches = [lambda: first, lambda: self._short_circuit(is_and, operands[1:])]
        return self._choose((operands[0], "and"), first, *branches[:: -1 if is_and else 1])

    def _compare(self, left: Any, links: Sequence[tuple[ast.cmpop, ast.expr]]) -> Any:
        (op, node), *rest = links
        holds = operate(op, left, right := self.evaluate(node))
        if not rest:
            return holds
        return self._choose((node, "<"), holds, lambda: self._compare(right, rest), lambda: holds)

    def _call(self, node: ast.Call) -> Any:
        function = self._value_or_method(node.func)
        handler = function.call if type(function) is calls.Method else calls.HANDLERS.get(function)

        def argument(node: ast.expr) -> Any:
            """NumPy takes a list as it does a tuple."""
            return self.evaluate(
                ast.Tuple(node.elts) if handler and type(node) is ast.List else node
            )

        is_inlined = type(function) is types.FunctionType and function.__module__ != "numpy"
        if handler is None and not is_inlined:
            raise Untranslatable(f"it calls {ast.unparse(node.func)}")
        args, kwargs = map(argument, node.args), ((x.arg, argument(x.value)) for x in node.keywords)
        if handler is None:
            return self.inline(node, function, list(args), dict(kwargs))
        return handler(*args, **{str(name): value for name, value in kwargs})


def defined(value: Any) -> Any:
    """A value in which paths have met."""
    if value is UNBOUND:
        raise Untranslatable("an expression has values of different kinds")
    return tuple(map(defined, value)) if is_tuple(value) else value
