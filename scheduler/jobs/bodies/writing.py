"""Pipelines that write into arguments: each one that changes becomes an output, as with `out=`."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ....errors import ValidationError
from ....memory.info import is_array
from ....memory.layout import overlaps_itself
from ....memory.ordering.region import SOME_FILE, any_overlap
from ....runtime import pytree
from ....workloads.ir.dataflow import Call
from ....workloads.pipeline import Recordable
from ....workloads.tracing import Tracer, record
from ....workloads.tracing.breaking.breaks import segments_of
from ....workloads.tracing.breaking.captures import Captures
from ....workloads.tracing.tracers.proxies import unwrapped
from ....workloads.tracing.tracers.recording import current
from ....workloads.tracing.tracers.refusals import NotRecordable, definition_line
from ....workloads.tracing.tracers.runner import RunnerSource
from ....workloads.tracing.tracers.tracer import fresh_array
from ...leaves import LEAVES
from ...tensors import Held, Pending
from ..arguments import Arguments, info_of, layout_of, match_outs, regions
from ..snapshot import apply_changes


class Writing(Recordable):
    """One job's pipeline, with tracers that can be written to for what `writes` names."""

    def __init__(self, work: Recordable, arguments: Arguments) -> None:
        self.name, self.function = work.name, work.function
        self.identity = work.identity, len(arguments.written)
        self._arguments = arguments
        #: One for each view, however many times it is passed.
        self._targets = {layout_of(each): each for each in arguments.written}
        #: Those that the last segment writes. Their new values are its first outputs.
        self._changed: list[Any] = []

    def record_for(self, job: RunnerSource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if reason := self._obstacle(args, kwargs):
            raise NotRecordable(reason, *definition_line(self.function))

        @functools.wraps(self.function, updated=())
        def body(*stand_ins: Any, **keywords: Any) -> Any:
            return self._run((args, kwargs), (stand_ins, keywords))

        call = record(body, args, kwargs, job)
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

    def _run(self, originals: Any, stand_ins: Any) -> tuple[Any, ...]:
        recording = current()
        written = {id(each): layout_of(each) for each in self._arguments.written}
        given: dict[Hashable, Tracer] = {}

        def writable(leaf: Any) -> Any:
            layout = isinstance(leaf, Tracer) and written.get(id(recording.tensor_of(leaf.node)))
            if layout and layout not in given:
                given[layout] = fresh_array(leaf.node)
                recording.written = [
                    *recording.written,
                    (given[layout], recording.tensor_of(leaf.node)),
                ]
            return given[layout] if layout else leaf

        args, kwargs = pytree.map_leaves(stand_ins, writable)
        pairs = [
            *_containers(originals[0], args),
            *_containers([*originals[1].values()], [*kwargs.values()]),
        ]
        copies = [(old, new, _members(new)) for old, new in pairs]
        result = self.function(*args, **kwargs)
        for old, new, members in copies:
            if _identities(_members(new)) != _identities(members):
                self._change_container(old, new, members)
        changed = [
            (tracer, location)
            for tracer, location in recording.written
            if isinstance(tracer, Tracer) and recording.tensor_of(tracer.node) is not location
        ]
        self._changed = [location for _, location in changed]
        return [tracer for tracer, _ in changed], result

    def _change_container(self, original: Any, copy: Any, members: list[Any]) -> None:
        """Makes the changes in the job's container that the body made in its copy of that."""
        why = NotRecordable("it changes a container", *definition_line(self.function))
        segments_of(current()).release_all(why, is_cut=False)
        before = dict(zip(map(id, members), _members(original), strict=True))
        node: Any = pytree.node_for(pytree.kind_of(original))
        contents: Any = node.contents(copy)
        is_keyed = pytree.kind_of(contents) is dict
        keys: list[Any] = [*node.contents(original), *contents] if is_keyed else []
        for key in list(contents) if is_keyed else range(len(contents)):
            contents[key] = before.get(id(contents[key]), unwrapped(contents[key]))
        apply_changes(node, original, list(dict.fromkeys(keys)), contents)

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why a recording would miss a write, or some of the arrays that see it."""
        if not all(isinstance(each, Held) or is_array(each) for each in self._targets.values()):
            return "writes names memory that is neither an array nor a handle"
        roots = [each for each in pytree.leaves_of((args, kwargs)) if not isinstance(each, LEAVES)]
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


def _containers(originals: Any, copies: Any) -> Iterator[tuple[Any, Any]]:
    """Each container among the arguments that the body gets a copy of, and that copy."""
    for old, new in zip(originals, copies, strict=True):
        if old is not new and (contents := pytree.contents_of(old)) is not None:
            yield old, new
            yield from _containers(pytree.members_of(contents), _members(new)[-len(contents) :])


def _members(container: Any) -> list[Any]:
    contents = pytree.contents_of(container) or []
    return [*contents, *contents.values()] if isinstance(contents, dict) else contents


def _identities(members: Sequence[Any]) -> list[int]:
    return list(map(id, members))


def _result_among(assemble: Any, outputs: Sequence[Any]) -> Any:
    return assemble(outputs)[1]
