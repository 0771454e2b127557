"""Graphs: pipelines recorded once, for fixed shapes and dtypes."""

import copyreg
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import attrs
import numpy as np

from ..errors import UnsupportedError, ValidationError
from ..memory.info import Tensor, TensorInfo, is_array
from ..memory.system import logs_with_writers
from ..runtime.pytree import Contents, Slot, contents_of, copy_tree, kind_of, leaves_of, map_leaves
from .ir.dataflow import Call, Check, Constant, Dataflow, Node, Workload, apply, in_order
from .ir.primitives import Input
from .passes.inlining import inline
from .pipeline import OWN_CALL, Recordable
from .reference.dtypes import native
from .reference.elementwise import CAST, ERF, PAIR, SATURATE, UFUNCS, WHERE, Operation
from .tracing import NotRecordable, Tracer, record
from .tracing.breaking.breaks import attempt
from .tracing.breaking.captures import Captures
from .tracing.tracers.proxies import unwrapped
from .tracing.tracers.recording import active, current, shared_dataflow
from .tracing.tracers.tracer import fresh, node_of

R = TypeVar("R")


class Graph(Recordable, Generic[R]):
    """A frozen recording, made by `td.trace`. Called directly, it runs with NumPy."""

    function = OWN_CALL

    def __init__(
        self, name: str, layout: tuple[tuple[Any, ...], dict[str, Any]], call: Call
    ) -> None:
        """`layout` is the arguments with a `Slot` for each array, and `call` has only constants."""
        self.name = name
        self._layout, self._call = layout, call
        args, kwargs = layout
        #: Each argument's shape and dtype, where they are all arrays given by position.
        self._flat: tuple[object, ...] | None = None
        if not kwargs and all(isinstance(each, Slot) for each in args):
            infos = call.dataflow.inputs[: len(args)]
            self._flat = tuple([(info.shape, info.dtype) for info in infos])

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        fits = not kwargs and array_types(args) == self._flat
        return self.bind(args if fits else self._match(args, kwargs))

    @property
    def constants(self) -> Sequence[Constant]:
        return self._call.tensors

    def bind(self, tensors: Sequence[Any]) -> Call:
        """Makes the call for tensors that are already validated, in the dataflow's input order."""
        call = self._call
        return Call(call.dataflow, (*tensors, *call.tensors), call.scalars, call.assemble)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if (recording := active.get()) is None:
            return self._evaluate(*args, **kwargs)
        args, kwargs = map_leaves((args, kwargs), unwrapped)
        return attempt(recording, self._inline, self._evaluate, args, kwargs)

    def _inline(self, /, *args: Any, **kwargs: Any) -> R:
        call = self.record(args, kwargs)
        if call.dataflow.checks:
            current().note_fallible()
        return call.assemble(_replay(call))

    def _evaluate(self, /, *args: Any, **kwargs: Any) -> R:
        call = self.record(args, kwargs)
        if any(isinstance(tensor, Tensor) for tensor in call.tensors):
            raise ValidationError(f"only a scheduler can run {self.name} on handles or jobs")
        arrays = [each.array if isinstance(each, Constant) else each for each in call.tensors]
        return call.deliver(call.dataflow.evaluate(arrays, call.scalars))

    def __repr__(self) -> str:
        inputs = self._call.dataflow.inputs
        arguments = inputs[: len(inputs) - len(self._call.tensors)]
        outputs = ", ".join(str(node.info) for node in self._call.dataflow.outputs)
        return f"<graph {self.name}({', '.join(map(str, arguments))}) -> {outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        call = self._call
        parts = (call.dataflow, call.tensors, call.scalars, call.assemble)
        return _unpickle, (self.name, self._layout, *parts)

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Validates the arguments against the traced ones, and returns the tensors among them."""
        traced_args, traced_kwargs = self._layout
        if len(args) != len(traced_args) or kwargs.keys() != traced_kwargs.keys():
            raise ValidationError(
                f"{self.name} was traced with {len(traced_args)} positional arguments and keywords "
                f"{list(traced_kwargs)}, but got {len(args)} and {list(kwargs)}"
            )
        tensors: list[Any] = []
        for position, traced in enumerate(traced_args):
            self._collect(position, traced, args[position], tensors)
        for keyword, traced in traced_kwargs.items():
            self._collect(keyword, traced, kwargs[keyword], tensors)
        return tensors

    def _collect(self, place: int | str, traced: Any, given: Any, tensors: list[Any]) -> None:
        if isinstance(traced, Slot):
            expected, info = self._call.dataflow.inputs[traced.index], _info_of(given)
            if info != expected:
                self._reject(place, str(expected), str(info or type(given).__name__))
            tensors.append(given)
        elif (parts := contents_of(traced)) is None:
            if given is not traced and not _same_value(traced, given):
                self._reject(place, repr(traced), repr(given))
        elif (others := contents_of(given)) is None or _form(given, others) != _form(traced, parts):
            self._reject(place, f"a {type(traced).__name__} of {len(parts)}", "something else")
        else:
            for key in parts if isinstance(parts, dict) else range(len(parts)):
                self._collect(place, parts[key], others[key], tensors)

    def _reject(self, place: int | str, traced: str, given: str) -> NoReturn:
        raise ValidationError(
            f"{self.name} was traced with {traced} in argument {place!r}, but got {given}: "
            "trace it again, or run the pipeline itself"
        )


def array_types(args: Sequence[Any]) -> tuple[object, ...]:
    """The shape and dtype of each argument that is an ordinary array or a `Tensor`, or `None`."""
    types: tuple[object, ...] = ()
    for each in args:
        if kind_of(each) is np.ndarray:
            types += ((each.shape, each.dtype),)
        else:
            types += ((each.info.shape, each.info.dtype) if isinstance(each, Tensor) else None,)
    return types


def _form(container: Any, contents: Contents) -> object:
    """What must match between a traced container and a given one: keys or length, and class.

    Lists, tuples and dicts may differ in class. Other containers may not, as they have methods.
    """
    kind = None if isinstance(container, list | tuple | dict) else kind_of(container)
    return kind, contents.keys() if isinstance(contents, dict) else len(contents)


def _same_value(traced: Any, given: Any) -> bool:
    if type(traced) is not type(given):
        return False
    if isinstance(traced, float | np.floating):  # 0.0 == -0.0, and NaN != NaN.
        return repr(traced) == repr(given)  # pyright: ignore[reportUnknownArgumentType]
    return bool(traced == given)


def _info_of(value: Any) -> TensorInfo | None:
    if isinstance(value, Tensor):
        shape, dtype = value.info.shape, value.info.dtype
    elif isinstance(value, Tracer) or type(value) in (np.ndarray, np.memmap):
        shape, dtype = value.shape, value.dtype
    else:
        return None
    return TensorInfo(shape, native(dtype))


@attrs.frozen
class _Example(Tensor):
    info: TensorInfo  # pyright: ignore[reportIncompatibleVariableOverride]


def trace(pipeline: Callable[..., R], /, *examples: Any, **keywords: Any) -> Graph[R]:
    """Records `pipeline` once, for arguments like these, which makes it the cheapest thing to run.

    An example array may be given as a `TensorInfo`. Captured values and the other arguments are
    fixed from now on. A body that can't be recorded is an `UnsupportedError`.
    """
    if not callable(pipeline):
        raise ValidationError(f"td.trace takes a pipeline, not {pipeline!r}")
    inner: Any = pipeline
    while isinstance(inner, functools.partial):
        inner = inner.func  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
    name = inner.name if isinstance(inner, Recordable) else getattr(inner, "__name__", "graph")
    count = 0

    def example(value: Any) -> Any:
        """Makes a new object for each tensor, so that a tuple given twice is traced as two."""
        if isinstance(value, TensorInfo | Tensor):
            return _Example(value.info if isinstance(value, Tensor) else value)
        return value.view() if is_array(value) and not isinstance(value, Tracer) else value

    def slot(value: Any) -> Any:
        nonlocal count
        if not isinstance(value, np.ndarray | Tensor):
            return value
        count += 1
        return Slot(count - 1)

    def each_argument(replace: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional = tuple(copy_tree(each, replace) for each in examples)
        return positional, copy_tree(keywords, replace)

    examples, keywords = each_argument(example)
    if logs := logs_with_writers():
        others = [each for each in leaves_of((examples, keywords)) if not is_array(each)]
        captured = Captures([pipeline, *others]).regions()
        if any(log.is_being_written(captured) for log in logs):
            raise ValidationError(
                f"{name} captures an array that a pending job writes, and a graph would keep its"
                " old values: wait for that job first, or pass the array as an argument"
            )
    try:
        call = record(pipeline, examples, keywords)
    except NotRecordable as refusal:
        raise UnsupportedError(f"{name} can't be traced: {refusal}") from None
    layout = each_argument(slot)
    constants = tuple(
        each if each.lasting else Constant(each.array, lasting=True)
        for each in call.tensors[count:]
    )
    return Graph(name, layout, Call(call.dataflow, constants, tuple(call.scalars), call.assemble))


def _replay(call: Call) -> list[Tracer]:
    """Adds a graph's work to the current recording."""
    recording = current()
    inputs = tuple([node_of(tensor) for tensor in call.tensors])
    outputs, checks = _inlined(call.dataflow, inputs, len(recording.scalars))
    recording.scalars += call.scalars
    recording.checks += checks
    return [fresh(output) for output in outputs]


_inlined = functools.lru_cache(maxsize=1024)(inline)


@attrs.frozen
class _FlatDataflow:
    """A dataflow with numbered nodes, since pickle would recurse as deep as the graph is long."""

    inputs: tuple[TensorInfo, ...]
    nodes: list[tuple[Workload, list[int]]]
    outputs: list[int]
    checks: list[tuple[int, type[Exception], str]]


def _flatten(dataflow: Dataflow) -> _FlatDataflow:
    numbers = {node: number for number, node in enumerate(in_order(dataflow.roots))}
    return _FlatDataflow(
        dataflow.inputs,
        [(node.workload, [numbers[operand] for operand in node.operands]) for node in numbers],
        [numbers[output] for output in dataflow.outputs],
        [(numbers[check.failed], check.error, check.message) for check in dataflow.checks],
    )


def _unflatten(flat: _FlatDataflow) -> Dataflow:
    nodes: list[Node] = []
    for workload, operands in flat.nodes:
        nodes.append(apply(workload, *(nodes[operand] for operand in operands)))
    return shared_dataflow(
        tuple(apply(Input(index, info)) for index, info in enumerate(flat.inputs)),
        tuple(nodes[output] for output in flat.outputs),
        tuple(Check(nodes[failed], error, message) for failed, error, message in flat.checks),
    )


def _unpickle(name: str, layout: Any, *call: Any) -> Graph[Any]:
    return Graph(name, layout, Call(*call))


def _operation_named(name: str) -> Operation:
    operations: Sequence[Operation] = (CAST, SATURATE, WHERE, ERF, PAIR, *UFUNCS.values())
    return next(operation for operation in operations if operation.name == name)


copyreg.pickle(Dataflow, lambda dataflow: (_unflatten, (_flatten(dataflow),)))
# Operations are compared by identity.
copyreg.pickle(Operation, lambda operation: (_operation_named, (operation.name,)))
