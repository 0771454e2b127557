"""A model as steps over numbered values, and the interpreter that runs them under the recorder.

A value is an ordinary array for as long as it depends only on weights and shapes, so shape
arithmetic is done here and now. Only steps that meet a tracer are recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ....errors import UnsupportedError, ValidationError
from ....memory.info import Array, DType
from ....workloads.tracing import Tracer
from ....workloads.tracing.tracers.refusals import MISTAKES, as_validation_error
from ..operators.table import Operator, Role

#: Arrays and tracers, by their numbers.
Values: TypeAlias = dict[int, Any]
#: Brings an ordinary array into the recording.
Lift: TypeAlias = Callable[[Array], Any]


def widened(value: Any) -> Any:
    """As in ONNX Runtime, a float16 model is computed in float32, where its sums can't overflow."""
    return value.astype(np.float32) if value.dtype == np.float16 else value


@attrs.frozen
class OperatorCall:
    #: What errors call it.
    label: str
    operator: Operator
    attributes: dict[str, Any]
    #: `None` for an optional input or output that is left out.
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    #: Whether it gives float32 for float16.
    widens: bool = False

    def inputs_as(self, *roles: Role) -> set[int]:
        role = self.operator.role
        return {n for i, n in enumerate(self.inputs) if n is not None and role(i) in roles}

    def reads(self) -> set[int]:
        return self.inputs_as(*Role)

    def add_plain_inputs(self, plain: set[int]) -> None:
        if not plain.isdisjoint(self.outputs):
            plain |= self.inputs_as(Role.DATA, Role.UNLIFTED)
        plain |= self.inputs_as(Role.PLAIN, Role.KNOWN)

    def run(self, values: Values, lift: Lift) -> None:
        computed_with = self.inputs_as(Role.DATA, Role.UNLIFTED)
        is_recorded = any(isinstance(values[number], Tracer) for number in computed_with)
        operands: list[Any] = []
        for position, number in enumerate(self.inputs):
            value, role = None if number is None else values[number], self.operator.role(position)
            if value is not None and role is Role.PLAIN:
                value = value.tolist()
            elif value is not None and role is Role.DATA and is_recorded:
                value = value if isinstance(value, Tracer) else lift(value)
            operands.append(value)
        try:
            with np.errstate(all="ignore"):
                result: Any = self.operator.function(*operands, **self.attributes)
        except (UnsupportedError, ValidationError) as error:
            raise type(error)(f"{self.label}: {error}") from None
        except (*MISTAKES, ZeroDivisionError) as error:
            mistake = error if isinstance(error, MISTAKES) else ValueError(error)
            raise as_validation_error(self.label, mistake) from None
        results: Sequence[Any] = result if type(result) in (tuple, list) else [result]
        if any(number is not None for number in self.outputs[len(results) :]):
            raise UnsupportedError(f"{self.label}: it can give only {len(results)} of its outputs")
        for number, value in zip(self.outputs, results, strict=False):
            if number is not None:
                value = value if isinstance(value, Tracer) else np.asarray(value)
                values[number] = widened(value) if self.widens else value


@attrs.frozen
class Branch:
    """ONNX's `If`. Its condition is a plain value, so only one branch is recorded."""

    condition: int
    then: "Subgraph"
    otherwise: "Subgraph"
    outputs: tuple[int | None, ...]

    def reads(self) -> set[int]:
        return {self.condition} | self.then.reads() | self.otherwise.reads()

    def add_plain_inputs(self, plain: set[int]) -> None:
        plain.add(self.condition)
        for branch in self.then, self.otherwise:
            pairs = zip(self.outputs, branch.outputs, strict=False)
            plain.update(inner for outer, inner in pairs if outer in plain)
            branch.add_plain_inputs(plain)

    def run(self, values: Values, lift: Lift) -> None:
        results = (self.then if values[self.condition] else self.otherwise).run(values, lift)
        values.update((n, v) for n, v in zip(self.outputs, results, strict=True) if n is not None)


@attrs.frozen
class Subgraph:
    steps: tuple[OperatorCall | Branch, ...]
    outputs: tuple[int, ...]

    def reads(self) -> set[int]:
        return set(self.outputs).union(*(step.reads() for step in self.steps))

    def add_plain_inputs(self, plain: set[int]) -> None:
        """Adds the values that decide a shape or an axis, and all that those are computed from."""
        for step in reversed(self.steps):
            step.add_plain_inputs(plain)

    def run(self, values: Values, lift: Lift) -> list[Any]:
        for step in self.steps:
            step.run(values, lift)
        return [values[number] for number in self.outputs]


@attrs.frozen
class Network:
    """Its inputs are the values from 0 up."""

    body: Subgraph
    constants: dict[int, Array]
    #: For a network whose steps widen, the dtypes of its outputs.
    dtypes: tuple[DType, ...] | None = None
    #: The body with its products in bfloat16, if that is allowed and the processor gains by it.
    rounded: Subgraph | None = None

    @property
    def branches(self) -> bool:
        return any(isinstance(step, Branch) for step in self.body.steps)

    @property
    def slices(self) -> bool:
        return any(
            isinstance(x, OperatorCall) and x.operator.name == "Slice" for x in self.body.steps
        )

    def run(self, inputs: Sequence[Any], lift: Lift, rounds: bool = False) -> list[Any]:
        body = self.rounded if rounds and self.rounded else self.body
        if self.dtypes is None:
            return body.run(dict(enumerate(inputs)) | self.constants, lift)
        results = body.run(dict(enumerate(map(widened, inputs))) | self.constants, lift)
        with np.errstate(over="ignore"):
            pairs = zip(results, self.dtypes, strict=True)
            return [x.astype(dtype) if dtype == np.float16 else x for x, dtype in pairs]
