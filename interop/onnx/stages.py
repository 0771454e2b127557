"""Cuts a model into stages that Treadle can compile, and stages that only ONNX Runtime can run."""

from collections.abc import Iterator
from typing import Literal

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from ...errors import UnsupportedError
from .engine.translation import Translator
from .reading import Source, names_read, with_types
from .signature import Declaration

#: All beyond is one stage, as each costs a trip to the host. It is odd, like ONNX Runtime's others.
_LAST_STAGE = 7
#: For nodes that depend on no input, of which each stage gets a copy.
_CONSTANT = -1


def cut_into_stages(source: Source) -> Iterator[tuple[Source, Literal["onnxruntime"] | None]]:
    """Each with its engine. Raises `UnsupportedError` if there is nothing to gain."""
    name, model, weights = source
    graph = with_types(model).graph
    nodes = list(graph.node)
    declared = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}
    made_in = dict.fromkeys((each.name for each in graph.input), 0)
    translator, stages = Translator(name, model.opset_import), list[int]()
    for node in nodes:
        stage = max((made_in.get(each, _CONSTANT) for each in names_read(node)), default=_CONSTANT)
        if not translator.supports(node):
            stage = max(stage, 0) | 1
        elif stage != _CONSTANT:
            stage = min(stage + stage % 2, _LAST_STAGE)
        stages.append(stage)
        made_in.update(dict.fromkeys(node.output, stage))
    results = [each.name for each in graph.output]
    if all(stage % 2 for stage in stages) or any(made_in.get(x, -1) < 0 for x in results):
        raise UnsupportedError(f"{name} has no part to compile")

    for stage in sorted(set(stages) - {_CONSTANT}):
        later = [names_read(node) for node, at in zip(nodes, stages, strict=True) if at > stage]
        wanted = set(results).union(*later)
        own = [node for node, at in zip(nodes, stages, strict=True) if at == stage]
        outputs = [each for node in own for each in node.output if each in wanted]
        needed, kept = set(outputs), list[NodeProto]()
        for node, at in zip(reversed(nodes), reversed(stages), strict=True):
            if at in (stage, _CONSTANT) and not needed.isdisjoint(node.output):
                kept.insert(0, node)
                needed |= names_read(node)
        inputs = needed.intersection(made_in).difference(*(node.output for node in kept))
        part = GraphProto(
            name=f"{name}, stage {stage}",
            node=kept,
            initializer=[each for each in graph.initializer if each.name in needed],
            input=[_boundary(declared.get(each)) for each in sorted(inputs)],
            output=[_boundary(declared.get(each)) for each in outputs],
        )
        whole = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=part)
        if outputs:
            used = {each: array for each, array in weights.items() if each in needed}
            yield Source(part.name, whole, used), "onnxruntime" if stage % 2 else None


def _boundary(value: ValueInfoProto | None) -> ValueInfoProto:
    """Its rank and dtype, without lengths that the file may have wrong."""
    if value is None or not Declaration.of(value).is_numeric:
        raise UnsupportedError("a value between two stages may be no array of numbers")
    result = ValueInfoProto(name=value.name, type=value.type)
    for axis, dim in enumerate(result.type.tensor_type.shape.dim):
        dim.dim_param = f"{value.name}:{axis}"
    return result
