"""Pipelines that write into arguments: each one that changes becomes an output, as with `out=`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from ...errors import ValidationError
from ...memory.info import is_array
from ...memory.layout import overlaps_itself
from ...memory.ordering.region import SOME_FILE, any_overlap
from ...runtime import pytree
from ...workloads.ir.dataflow import Call
from ...workloads.pipeline import Recordable
from ...workloads.tracing import Tracer, record
from ...workloads.tracing.captures import Captures
from ...workloads.tracing.recording import current
from ...workloads.tracing.refusals import NotRecordable, definition_line
from ...workloads.tracing.tracer import fresh_array
from ..tensors import Held, Pending
from .arguments import Arguments, info_of, layout_of, match_outs, regions


class Writing(Recordable):
    """One job's pipeline, with tracers that can be written to for what `writes` names."""

    def __init__(self, name: str, function: Callable[..., Any], arguments: Arguments) -> None:
        self.name, self.function = name, function
        self._arguments = arguments
        #: One for each view, however many times it is passed.
        self._targets = {layout_of(each): each for each in arguments.written}
        #: Those that the body wrote. Their new values are the call's first outputs.
        self._changed: list[Any] = []

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        @functools.wraps(self.function, updated=())
        def body(*args: Any, **kwargs: Any) -> Any:
            return self._run(args, kwargs)

        call = record(body, args, kwargs)
        call.assemble = functools.partial(_result_among, call.assemble)
        return call

    def preview(self, call: Call) -> Any:
        outputs = enumerate(call.dataflow.outputs, -len(self._changed))
        return call.assemble([Pending(node.info, index) for index, node in outputs])

    def outs(self, call: Call) -> list[Any]:
        """The tensors that the call's first outputs go to."""
        out, outs = self._arguments.out, self._arguments.outs
        if outs and any_overlap(_regions(outs), _regions(self._changed)):
            raise ValidationError("out overlaps an argument that the pipeline writes into")
        return [*self._changed, *(outs and match_outs(out, outs, self.preview(call)))]

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if reason := self._obstacle(args, kwargs):
            self._refuse(reason)
        written = {id(each): layout_of(each) for each in self._arguments.written}
        given: dict[Hashable, tuple[Tracer, Tracer]] = {}

        def writable(leaf: Any) -> Any:
            layout = isinstance(leaf, Tracer) and written.get(
                id(leaf.recording.tensor_of(leaf.node))
            )
            if layout and layout not in given:
                given[layout] = leaf, fresh_array(leaf.node)
            return given[layout][1] if layout else leaf

        walk = pytree.Walk(writable)
        args, kwargs = walk.map((args, kwargs))
        copies = [(new, _members(new)) for old, new in walk.mapped.values() if new is not old]
        result = self.function(*args, **kwargs)
        if any(_identities(_members(each)) != _identities(members) for each, members in copies):
            self._refuse("it changes a container among its arguments")
        changed = [key for key, (old, new) in given.items() if new.node is not old.node]
        if result is None and not changed:
            changed = list(given)[:1]  # a call needs an output
        self._changed = [self._targets[key] for key in changed]
        values = [given[key][1] for key in changed]
        return (values,) if result is None else (values, result)

    def _refuse(self, reason: str) -> NoReturn:
        current().refuse(NotRecordable(reason, *definition_line(self.function)))

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why a recording would miss a write, or some of the arrays that see it."""
        if not all(isinstance(each, Held) or is_array(each) for each in self._targets.values()):
            return "writes names memory that is neither an array nor a handle"
        roots = [each for each in pytree.leaves_of((args, kwargs)) if not isinstance(each, Tracer)]
        others = [each for each in self._arguments.read if layout_of(each) not in self._targets]
        seen = _regions([*others, *Captures([self.function, *roots]).tensors])
        for target in self._targets.values():
            strides = target.extent.strides if isinstance(target, Held) else target.strides
            own = _regions([target])
            if any_overlap(own, seen) or overlaps_itself(info_of(target), strides):
                return "it writes into memory that it also has under another name"
            seen += own
        return None


def _regions(tensors: Sequence[Any]) -> list[Any]:
    return [
        each for tensor in tensors for each in regions(tensor) if each.identity is not SOME_FILE
    ]


def _members(container: Any) -> list[Any]:
    contents = pytree.contents_of(container) or []
    return [*contents, *contents.values()] if isinstance(contents, dict) else contents


def _identities(members: Sequence[Any]) -> list[int]:
    return list(map(id, members))


def _result_among(assemble: Any, outputs: Sequence[Any]) -> Any:
    _, *result = assemble(outputs)
    return result[0] if result else None
