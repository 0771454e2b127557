"""The table of operators, and the annotations by which a function says what it needs.

A function takes the node's inputs by position, and its attributes by name. An attribute that it
doesn't name, or one outside a `Literal`, makes the model unsupported.
"""

import enum
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import attrs
from onnx import NodeProto

from ....errors import UnsupportedError
from ....memory.info import DType
from ....workloads.tracing import Tracer
from ..reading import dtype_of

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET, NEWEST_OPSET = 9, 29


class Role(enum.Enum):
    DATA = enum.auto()
    UNLIFTED = enum.auto()
    PLAIN = enum.auto()
    KNOWN = enum.auto()
    LIKE = enum.auto()


#: A tracer or NumPy scalar if any of the node's operands is a tracer, and otherwise an array.
Data: TypeAlias = Annotated[Any, Role.DATA]
#: Data that stays an ordinary array if its value is known, which allows a short cut.
Unlifted: TypeAlias = Annotated[Any, Role.UNLIFTED]
#: A Python number or list, because it decides a shape or an axis. It may be an attribute.
Plain: TypeAlias = Annotated[Any, Role.PLAIN]
#: As `Plain`, but an ordinary array.
Known: TypeAlias = Annotated[Any, Role.KNOWN]
#: Only its shape and dtype matter.
Like: TypeAlias = Annotated[Any, Role.LIKE]

#: An attribute that names a dtype.
Type: TypeAlias = Annotated[DType, "dtype"]
OptionalType: TypeAlias = Annotated[DType | None, "dtype"]
# No attributes, but facts about the node.
OutputCount: TypeAlias = Annotated[int, "output count"]
Opset: TypeAlias = Annotated[int, "opset"]
Proto: TypeAlias = Annotated[NodeProto, "node"]


@attrs.frozen
class Operator:
    name: str
    #: The last opset in which it has this meaning.
    until: int
    function: Callable[..., Any]
    signature: inspect.Signature
    #: The last goes for all further inputs.
    roles: tuple[Role, ...]

    def role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]

    def keywords(
        self, inputs: Sequence[object], attributes: dict[str, Any], node: NodeProto, opset: int
    ) -> dict[str, Any]:
        """What to call the function with. Raises `TypeError` if the node is malformed."""
        parameters = self.signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if unknown := sorted(attributes.keys() - parameters.keys() if not takes_any else ()):
            raise UnsupportedError(f"{self.name} with {' and '.join(unknown)}")
        facts = {"output count": len(node.output), "opset": opset, "node": node}
        keywords = dict(attributes)
        for name, parameter in parameters.items():
            if (mark := _mark(parameter)) in facts:
                keywords[name] = facts[mark]
            elif name in attributes and mark == "dtype":
                keywords[name] = dtype_of(attributes[name]) if attributes[name] else None
            elif name in attributes and not _admits(parameter.annotation, attributes[name]):
                raise UnsupportedError(f"{self.name} with {name}={attributes[name]}")
        self.signature.bind(*inputs, **keywords)
        return keywords

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.name, self.until)


#: Each name's meanings, oldest first. Filled at import.
OPERATORS: dict[str, list[Operator]] = {}


def operator(*names: str, until: int = NEWEST_OPSET) -> Callable[[F], F]:
    def register(function: F) -> F:
        signature = inspect.signature(function)
        marks = map(_mark, signature.parameters.values())
        roles = tuple(mark for mark in marks if isinstance(mark, Role)) or (Role.DATA,)
        for name in names:
            meanings = OPERATORS.setdefault(name, [])
            meanings.append(Operator(name, until, function, signature, roles))
            meanings.sort(key=lambda each: each.until)
        return function

    return register


def is_known(operand: object) -> bool:
    """Whether an `Unlifted` operand is an ordinary array."""
    return not isinstance(operand, Tracer)


def _mark(parameter: inspect.Parameter) -> Any:
    return getattr(parameter.annotation, "__metadata__", [None])[0]


def _admits(annotation: Any, value: Any) -> bool:
    return typing.get_origin(annotation) is not Literal or value in typing.get_args(annotation)


def _find(name: str, until: int) -> Operator:
    return next(each for each in OPERATORS[name] if each.until == until)
