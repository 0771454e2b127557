"""A loaded model: a pipeline, or a part of one, that either engine may run."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypeAlias, cast

from ...errors import TreadleError, UnsupportedError, ValidationError
from ...memory.info import Tensor, TensorInfo, is_array
from ...runtime.cache import Cache
from ...runtime.pytree import map_leaves
from ...scheduler.jobs.pipeline_job import PipelineJob
from ...workloads.graph import array_types
from ...workloads.ir.dataflow import Call
from ...workloads.ir.extern import Definition
from ...workloads.ir.hints import Hints
from ...workloads.pipeline import OWN_CALL, NotRecordable, Recordable
from ...workloads.tracing import Tracer, record
from ...workloads.tracing.breaking.breaks import attempt, in_numpy
from ...workloads.tracing.tracers.proxies import unwrapped
from ...workloads.tracing.tracers.recording import Recording, active
from ...workloads.tracing.tracers.runner import RunnerSource
from ...workloads.tracing.tracers.tracer import fresh_array, node_of, open_loops
from .callees import Engines, Unshaped, Variant
from .engine import function_bodies  # noqa: F401  # pyright: ignore[reportUnusedImport]
from .engine.compiled import Compiled
from .engine.translation import translate_model
from .forecast import forecast
from .reading import Source, nodes_in
from .runtime import NAME, Runtime, departs_from_the_text
from .signature import Signature
from .stages import cut_into_stages

Engine: TypeAlias = Literal["treadle", "onnxruntime"] | None
Precision: TypeAlias = Literal["bfloat16", "float16"] | None

_KEPT_VARIANTS = 1024


class OnnxModel(Recordable):
    """Made by `td.load_onnx`. Called directly, it needs no scheduler. Any thread may use it."""

    function = OWN_CALL

    def __init__(self, source: Source, engine: Engine, precision: Precision = None) -> None:
        self.name = source.name
        self._signature = signature = Signature.of(source.name, source.model.graph)
        #: Each has a `name`, a `dtype` and a `shape`, in which a dynamic axis is a string.
        self.inputs, self.outputs = signature.inputs, signature.outputs
        runtime, compiled = _load_engines(signature, source, engine, precision)
        self._forecast = forecast(signature, source.model, compiled)
        hints = Hints(0) if self._forecast.is_rowwise else None
        definition = Definition(NAME, has_cpu=True, opencl=None, has_sizes=False, hints=hints)
        is_steady = compiled is not None and not compiled.plain
        compiled = None if engine == "onnxruntime" else compiled
        self._engines = Engines(self.name, runtime, compiled, definition, is_steady)
        self._variants = Cache[Hashable, Variant](_KEPT_VARIANTS)
        self._seen = Cache[Hashable, bool](_KEPT_VARIANTS)
        self._any_shape = Variant(self._engines, None, None)
        self._is_numeric = all(port.is_numeric for port in self.inputs)
        self.reads_values = bool(compiled and compiled.plain)
        #: Set if only parts of it can be compiled. It is then a body that calls those in turn.
        self._source = source if engine is None and compiled is None else None
        self.identity = self._source and id(self)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._record(None, args, kwargs)

    def record_for(self, job: RunnerSource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._record(cast("PipelineJob", job), args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if (recording := active.get()) is None:
            return self._run(*self._signature.bind(args, kwargs))
        inputs = self._signature.bind(*map_leaves((args, kwargs), unwrapped))
        job = cast("PipelineJob | None", recording.job)
        if not self._is_numeric:
            return in_numpy(recording, self._not_numeric(), self._run, inputs, {})
        if self._uses_stages(job):
            return self._run_stages(*inputs)
        variant, compiled = self._variant(inputs), self._engines.compiled
        if compiled and (open_loops.get() or self._needs_graph(variant, job)):
            return compiled.run(inputs, bool(job and job.choice.is_on_pool))
        outputs = variant.outputs
        callee = variant if outputs else Unshaped(variant)
        add = functools.partial(self._add_call, recording, variant, callee, outputs)
        results = attempt(recording, add, lambda *arrays: tuple(callee.run(arrays)), inputs, {})
        if isinstance(callee, Variant):
            return results
        why = f"the shapes of {self.name}'s outputs are known only once it has run"
        return in_numpy(recording, why, callee.take, results, {})

    def __repr__(self) -> str:
        return f"<ONNX model {self._signature} -> {', '.join(map(str, self.outputs))}>"

    def __getstate__(self) -> dict[str, Any]:
        caches = "_variants", "_seen", "_stages"
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _variants=Cache(_KEPT_VARIANTS), _seen=Cache(_KEPT_VARIANTS))

    def _record(self, job: PipelineJob | None, args: Any, kwargs: dict[str, Any]) -> Call:
        if kwargs or (variant := self._variants.get(array_types(args))) is None:
            args = self._signature.bind(args, kwargs)
            if not self._is_numeric:
                raise NotRecordable(self._not_numeric(), self.name, 0)
            if self._is_first_sight(job, args):
                self._signature.check(args)
                return self._any_shape.bind((), None, args)
            variant = self._variant(args)
        if self._uses_stages(job):
            return record(self._run_stages, args, {}, job)
        if (compiled := self._engines.compiled) and self._needs_graph(variant, job):
            graph, tensors = compiled.specialise(args, bool(job and job.choice.is_on_pool))
            return graph.record(tensors, {})
        if variant.outputs is None and (job is None or job.outs):
            raise NotRecordable("its outputs' shapes aren't known before it runs", self.name, 0)
        is_unshaped = self._may_go_unshaped(job) and not variant.is_recorded
        return variant.bind(args, None if is_unshaped else variant.outputs)

    def _may_go_unshaped(self, job: PipelineJob | None) -> bool:
        """Whether the job can return ONNX Runtime's own arrays: that needs no shapes or copies."""
        if job is None or job.outs or job.explains or self._engines.runtime is None:
            return False
        return not (job.choice.prefers_bodies and self._engines.compiled)

    def _is_first_sight(self, job: PipelineJob | None, inputs: Sequence[Any]) -> bool:
        """Most new shapes never recur, as a decoder's don't, so they share one plan."""
        if not self._may_go_unshaped(job) or self._uses_stages(job):
            return False
        if (key := array_types(inputs)) in self._variants or key in self._seen:
            return False
        return all(map(is_array, inputs)) and self._seen.put(key, True)

    def _variant(self, inputs: Sequence[Any]) -> Variant:
        described = [each.info if isinstance(each, Tensor) else each for each in inputs]
        key = tuple([(each.shape, each.dtype) for each in described])
        if (variant := self._variants.get(key)) is None:
            infos = self._signature.check(inputs)
            variant = Variant(self._engines, infos, self._forecast.output_types(infos))
            variant = self._variants.put(key, variant)
        return variant

    def _needs_graph(self, variant: Variant, job: PipelineJob | None) -> bool:
        """Whether Treadle's own graph must be recorded now, as no foreign call can stand for it."""
        if job is None:  # a graph, or a batch whose rows are to be followed
            is_known = self._forecast.is_rowwise is not None and variant.outputs is not None
            return not (is_known and variant.may_have_body)
        if variant.outputs is not None and variant.may_have_body:
            return False
        return not variant.has_library or job.choice.prefers_bodies or bool(job.outs)

    def _add_call(
        self,
        recording: Recording,
        variant: Variant,
        callee: Variant | Unshaped,
        outputs: Sequence[TensorInfo] | None,
        *inputs: Any,
    ) -> tuple[Tracer, ...]:
        if open_loops.get():
            recording.refuse(f"only {NAME} can run {self.name}, and it is called in a loop")
        operands = list(map(node_of, inputs))
        recording.scalars.append(callee)
        return tuple(map(fresh_array, variant.nodes(operands, len(recording.scalars) - 1, outputs)))

    def _run(self, *inputs: Any) -> tuple[Any, ...]:
        if any(isinstance(each, Tensor) for each in inputs):
            raise ValidationError(f"only a scheduler can run {self.name} on handles or jobs")
        self._signature.check(inputs)
        return tuple(self._engines.run(inputs))

    def _not_numeric(self) -> str:
        return f"{self.name} takes inputs that are no arrays of numbers"

    def _uses_stages(self, job: PipelineJob | None) -> bool:
        if self._source is None or job is None or not job.choice.may_leave_pool:
            return False
        return bool(self._stages)

    @functools.cached_property
    def _stages(self) -> "list[OnnxModel]":
        assert self._source is not None
        try:
            return [OnnxModel(*each) for each in cut_into_stages(self._source)]
        except TreadleError:
            return []

    def _run_stages(self, *inputs: Any) -> tuple[Any, ...]:
        values = {port.name: each for port, each in zip(self.inputs, inputs, strict=True)}
        for stage in self._stages:
            results = stage(*[values[port.name] for port in stage.inputs])
            values.update(zip([port.name for port in stage.outputs], results, strict=True))
        return tuple(values[port.name] for port in self.outputs)


def _has_bfloat16_dot() -> bool:
    from ...devices.codegen.host import processor  # which loads LLVM

    return processor().target.has_bfloat16_dot


def _load_engines(
    signature: Signature, source: Source, engine: Engine, precision: Precision
) -> tuple[Runtime | None, Compiled | None]:
    """Treadle's is loaded whichever is asked for, as it tells what the outputs' shapes will be."""
    compiled = problem = None
    rounds = precision == "bfloat16" and engine != "onnxruntime" and _has_bfloat16_dot()
    try:
        network = translate_model(signature, source, rounds=rounds)
        compiled = Compiled(signature, network, source.weights)
    except (UnsupportedError, ValidationError) as error:
        if engine == "treadle":
            raise
        problem = type(error), str(error)
    is_disputed = compiled and any(map(departs_from_the_text, nodes_in(source.model.graph)))
    if engine == "treadle" or (engine is None and is_disputed):
        return None, compiled
    try:
        (runtime := Runtime(signature, source)).load()
    except UnsupportedError as error:
        if engine == "onnxruntime":
            raise UnsupportedError(f"{source.name}: {error}") from None
        if problem is not None:
            raise problem[0](f"{problem[1]}; and {error}") from None
        return None, compiled
    return runtime, compiled
