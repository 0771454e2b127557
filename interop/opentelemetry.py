"""A span for each of a scheduler's jobs (the `opentelemetry` extra)."""

import functools
from collections.abc import Callable
from typing import Any

from ..scheduler.api import SchedulerBase, core_of
from ..scheduler.observation import JobReport, as_text
from .extras import require


def instrument(scheduler: SchedulerBase, tracer_provider: Any = None) -> Callable[[], None]:
    """Gives each job from now on a span, under the span that is current where it is submitted.

    `tracer_provider` defaults to the global one. Call what this returns to stop.
    """
    trace = require("opentelemetry.trace", "opentelemetry")
    tracer = trace.get_tracer("treadle", tracer_provider=tracer_provider)
    observers = core_of(scheduler).observers

    def start(name: str) -> Callable[[JobReport], None]:
        return functools.partial(end, tracer.start_span(name))

    def end(span: Any, report: JobReport) -> None:
        span.set_attribute("treadle.outcome", report.outcome)
        span.set_attribute("treadle.priority", report.priority.name)
        span.set_attribute("treadle.wait_seconds", report.waited)
        if report.device:
            span.set_attribute("treadle.device", report.device)
        if report.outcome == "failed":
            span.set_attribute("error.type", type(report.error).__qualname__)
            span.set_status(trace.StatusCode.ERROR, as_text(repr(report.error)))
        span.end()

    def stop() -> None:
        if start in observers:
            observers.remove(start)

    observers.append(start)
    return stop
