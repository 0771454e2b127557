import gc
import json
import random
import threading
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest

import treadle as td
from treadle.runtime.metrics import Metrics, now
from treadle.scheduler.profile.busy import BusyTime

SVG = "{http://www.w3.org/2000/svg}"


def recorded(spans, max_events=100_000):
    """A profile of (name, start, end) spans, each with optional fields of its event."""
    metrics = Metrics()
    with td.Profile(metrics, max_events) as profile:
        origin = now()
        for name, start, end, *fields in spans:
            place = {"device": "cpu", "kind": "compute", "lane": "cpu 0"} | dict(*fields)
            metrics.report(td.Event(name, start=origin + start, end=origin + end, **place))
    return profile


def saved(profile, path):
    profile.save(path)
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else ElementTree.fromstring(text)


def rows(profile):
    return [line.split() for line in str(profile).splitlines()[1:] if "was busy" not in line]


def test_a_real_run_is_on_the_hosts_clock_with_its_parameters(configuration, tmp_path):
    double = td.pipeline(lambda x: x * 2)
    with td.BlockingScheduler(configuration.devices) as s:
        s.run(len, "before")
        start = now()
        with s.profile() as profile:
            s.run(abs, -1)
            s.run(double, np.ones(1 << 23, np.float32), device=configuration.device)
        end = now()
        s.run(len, "after")
    names = {event.name for event in profile.events}
    assert "abs" in names and "len" not in names
    assert all(start <= event.start <= event.end <= end for event in profile.events)
    assert list(profile.busy) == [device.name for device in s.devices]
    assert all(0 < seconds <= profile.duration for seconds in profile.busy.values())
    slices = [r for r in saved(profile, tmp_path / "p.json")["traceEvents"] if r["ph"] == "X"]
    assert len(slices) == len(profile.events)
    assert any("float32[" in str(each["args"]) for each in slices)


def test_an_idle_profile_prints_and_saves(tmp_path):
    with td.BlockingScheduler([td.Cpu()]) as s, s.profile() as profile:
        assert profile.busy == {"cpu": 0}
    assert "cpu was busy for 0.0" in str(profile)
    assert saved(profile, tmp_path / "p.json")["traceEvents"] == []
    assert "Nothing ran" in saved(profile, tmp_path / "p.SVG").itertext()
    with pytest.raises(td.ValidationError, match="records once"), profile:
        pass


def test_totals_cover_the_events_that_were_dropped(tmp_path):
    spans = [("tick", n, n + 0.25) for n in range(100)] + [("tick", 0, 2, {"device": "opencl:0"})]
    profile = recorded(spans, max_events=10)
    assert (len(profile.events), profile.dropped) == (10, 91)
    assert rows(profile) == [
        ["tick", "cpu", "compute", "100", "25,000.000", "250.000", "250.000"],
        ["tick", "opencl:0", "compute", "1", "2,000.000", "2,000.000", "2,000.000"],
    ]
    assert profile.busy == pytest.approx({"cpu": 25, "opencl:0": 2})
    assert "The latest 10 of 101" in "".join(saved(profile, tmp_path / "p.svg").itertext())


def test_busy_time_is_a_union_without_builds_or_time_before_the_profile():
    spans = [("a", 2, 3), ("b", 5, 7), ("c", 1, 4), ("d", 6, 8, {"kind": "copy"}), ("e", 2, 2)]
    assert recorded([*spans, ("f", 0, 20, {"kind": "build"})]).busy == pytest.approx({"cpu": 6})
    early = recorded([("a", -1000, 0)])
    assert early.busy["cpu"] <= early.duration


def test_busy_time_stays_right_over_very_many_spans():
    chance, busy, covered = random.Random(0), BusyTime(), np.zeros(600_000, bool)
    for tick in range(0, 590_000, 10):
        start = tick + chance.randrange(200)
        end = start + chance.randint(1, 9)
        busy.add(start, end)
        covered[start:end] = True
    assert busy.seconds == pytest.approx(covered.sum(), rel=1e-9)
    busy.add(100_000, 300_000)  # a long function that ends late
    covered[100_000:300_000] = True
    assert busy.seconds == pytest.approx(covered.sum(), abs=2 * len(covered) / 1000)


def test_memory_is_bounded_with_endless_names_and_lanes():
    metrics = Metrics()

    def bytes_after(numbers):
        for n in numbers:
            start = origin + n
            metrics.report(td.Event(f"job {n}", "cpu", "compute", start, start + 0.5, f"lane {n}"))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with td.Profile(metrics, 100) as profile:
        origin = now()
        tracemalloc.start()
        try:
            early, late = bytes_after(range(10_000)), bytes_after(range(10_000, 50_000))
        finally:
            tracemalloc.stop()
    assert late - early < 700_000  # a single float for each event would be more
    assert sum(int(row[-4].replace(",", "")) for row in rows(profile)) == 50_000


def test_perfetto_gets_a_track_for_each_lane_and_none_overlaps(tmp_path):
    on_queue = {"device": "opencl:0", "lane": "queue 0", "parameters": {"in": "uint8[4]"}}
    profile = recorded([("a", 1, 3), ("b", 2, 4), ("c", 3, 5), ("k", 1.5, 2, on_queue)])
    records = saved(profile, tmp_path / "p.json")["traceEvents"]
    names = {(r["pid"], r.get("tid")): r["args"]["name"] for r in records if r["ph"] == "M"}
    a, c, b, k = (r for r in records if r["ph"] == "X")
    assert [each["name"] for each in (a, b, c, k)] == ["a", "b", "c", "k"]
    assert a["tid"] == c["tid"] != b["tid"]
    assert (names[k["pid"], None], names[k["pid"], k["tid"]]) == ("opencl:0", "queue 0")
    assert (k["ts"], k["dur"], k["args"]) == (500_000, 500_000, {"in": "uint8[4]"})


def test_bars_are_where_their_events_were(tmp_path):
    svg = saved(recorded([("a", 0, 1), ("b", 3, 4)]), tmp_path / "p.svg")
    a, b = (rect for rect in svg.iter(f"{SVG}rect") if rect.find(f"{SVG}title") is not None)
    assert float(b.get("x")) - float(a.get("x")) == pytest.approx(3 * float(a.get("width")), abs=2)
    assert a.get("fill") != b.get("fill")
    assert "cpu, 50% busy" in svg.itertext()


def test_names_stay_text(tmp_path):
    name = '</text><b a="&">\x00\x1b\ud800é'
    profile = recorded([(name, 0, 1, {"lane": name, "parameters": {name: name}})])
    svg = saved(profile, tmp_path / "p.svg")
    tags = {element.tag.removeprefix(SVG) for element in svg.iter()}
    assert tags == {"svg", "g", "path", "rect", "text", "title"}
    assert '</text><b a="&">???é' in svg.itertext()
    assert '</text><b a="&">???é' in str(profile)
    assert saved(profile, tmp_path / "p.json")["traceEvents"][-1]["name"] == name


def test_a_timeline_of_100_000_events_stays_small(tmp_path):
    spans = [(f"job {n % 500}", n, n + 0.9, {"lane": f"t {n // 100}"}) for n in range(100_000)]
    svg = saved(recorded(spans), tmp_path / "p.svg")
    assert (tmp_path / "p.svg").stat().st_size < 500_000
    assert int(svg.get("height")) < 700
    assert "981 more threads" in svg.itertext()


@pytest.mark.parametrize("name", ["p.png", "p", "p.json.gz"])
def test_other_suffixes_are_refused(name, tmp_path):
    with pytest.raises(td.ValidationError, match=r"\.json.*\.svg"):
        recorded([]).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_it_can_be_read_while_threads_report():
    metrics = Metrics()

    def report():
        for n in range(3000):
            metrics.report_since(now(), f"job {n % 300}", "cpu", "compute", {})

    with td.Profile(metrics, 50) as profile:
        threads = [threading.Thread(target=report) for _ in range(3)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            assert len(profile.events) <= 50 and str(profile)
    assert profile.dropped == 9000 - 50
