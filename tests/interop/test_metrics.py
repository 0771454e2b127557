"""Prometheus and OpenTelemetry, through their own clients."""

import contextlib
import threading

import numpy as np
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import treadle as td
from support.frontends import Gate, eventually
from treadle.interop.opentelemetry import instrument
from treadle.interop.prometheus import Collector


@pytest.fixture
def s():
    with td.BlockingScheduler([td.Cpu(threads=1)]) as scheduler:
        yield scheduler


def named(name):
    def work():
        pass

    work.__name__ = name
    return work


def run_one_of_each_outcome(s):
    gate = Gate()
    held = s.submit(gate)
    s.submit(named("queued")).cancel()
    gate.open()
    held.wait()
    with contextlib.suppress(ZeroDivisionError):
        s.run(divmod, 1, 0)
    s.run(td.pipeline(np.negative), np.ones(4), device="cpu")


def test_prometheus_counts_jobs_batches_and_memory(s):
    registry = CollectorRegistry()
    registry.register(collector := Collector(s))
    run_one_of_each_outcome(s)
    s.batched(np.abs, max_size=1)(1.0)
    collector.close()
    s.run(int)

    def value(name, **labels):
        return registry.get_sample_value(f"treadle_{name}", labels)

    outcomes = [value("jobs_total", outcome=each) for each in ("ok", "failed", "cancelled")]
    assert outcomes == [3, 1, 1]
    assert value("job_wait_seconds_count", work="queued") == 1
    assert value("job_run_seconds_count", work="queued", device="cpu") is None
    assert value("job_run_seconds_sum", work="negative", device="cpu") > 0
    assert value("batch_size_sum", work="absolute") == 1
    assert value("launches_total") == s.stats().launches and value("memory_bytes") == 0


def test_names_stay_text_and_are_bounded(s):
    registry = CollectorRegistry()
    registry.register(Collector(s))
    awkward = 'a"} 1\ntreadle_jobs_total{outcome="ok\\'
    for name in (awkward, "lone \udc80", *map(str, range(400))):
        s.run(named(name))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    (waits,) = [each for each in families if each.name == "treadle_job_wait_seconds"]
    counts = {x.labels["work"]: x.value for x in waits.samples if x.name.endswith("_count")}
    assert counts[awkward] == counts["lone \\udc80"] == 1
    assert sum(counts.values()) == 402 and len(counts) < 300


def test_each_job_has_a_span_under_its_callers(s):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    stop = instrument(s, provider)
    with provider.get_tracer("test").start_as_current_span("request") as request:
        run_one_of_each_outcome(s)
        with s.map([abs, str], [1]) as results:
            assert list(results) == ["1"]
    stop()
    s.run(int)
    *spans, _ = exporter.get_finished_spans()
    assert {span.parent.span_id for span in spans} == {request.get_span_context().span_id}
    assert all(span.attributes["treadle.wait_seconds"] >= 0 for span in spans)
    assert [
        (x.name, x.attributes["treadle.outcome"], x.attributes.get("treadle.device")) for x in spans
    ] == [
        ("queued", "cancelled", None),
        ("Gate", "ok", "cpu"),
        ("divmod", "failed", "cpu"),
        *[(name, "ok", "cpu") for name in ("negative", "abs", "str")],
    ]
    assert [x.name for x in spans if x.status.status_code is StatusCode.ERROR] == ["divmod"]


async def test_a_collector_does_not_keep_a_dropped_scheduler_open():
    before = set(threading.enumerate())
    s = td.BlockingScheduler([td.Cpu(threads=1)])
    collector = Collector(s)
    s.run(abs, 1)
    with pytest.warns(ResourceWarning, match="never closed"):
        del s
    await eventually(lambda: before.issuperset(threading.enumerate()))
    assert {each.name: each for each in collector.collect()}["treadle_launches"].samples[
        0
    ].value == 1


@pytest.mark.parametrize("attach", [Collector, instrument])
def test_a_scheduler_that_has_not_been_entered_is_refused(attach):
    with pytest.raises(td.ValidationError, match="must be an open scheduler"):
        attach(td.open_scheduler())
