"""`treadle stress` passes, and catches each kind of fault that is planted."""

import json
import shlex

import pytest

from treadle.cli import main
from treadle.cli.stress import leaks
from treadle.cli.stress.random_program import RandomProgram
from treadle.memory.allocation.memory_space import Block
from treadle.memory.kinds import MemorySource
from treadle.memory.ordering.access_log import AccessLog
from treadle.memory.storage import Storage

ON_THE_POOL = "treadle stress --device cpu --seed 0 --operations 2000"


@pytest.fixture
def stress(capsys):
    def stress(command):
        status = main([*shlex.split(command)[1:], "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return report

    return stress


def test_it_passes_and_a_seed_fixes_its_operations(stress):
    first, second = stress(ON_THE_POOL), stress(ON_THE_POOL)
    assert first["failure"] is None and first["cells"] == second["cells"]
    assert sum(cell["operations"] for cell in first["cells"]) == first["operations"] == 2000
    assert {cell["handling"] for cell in first["cells"]} >= {"in place", "copied"}


def test_it_passes_on_every_device(capsys):
    assert main(["stress", "--seed", "1", "--operations", "60"]) == 0
    printed = capsys.readouterr().out
    assert "opencl:0" in printed and "separate memory" in printed and "no wrong byte" in printed


def test_it_passes_while_worker_processes_are_killed(stress, monkeypatch):
    killed, kill = [], RandomProgram._kill
    monkeypatch.setattr(RandomProgram, "_kill", lambda *args: killed.append(1) or kill(*args))
    report = stress("treadle stress --device process --seed 0 --operations 700")
    assert report["failure"] is None and killed
    handling = {cell["handling"] for cell in report["cells"] if cell["device"] == "process"}
    assert handling >= {"in place", "copied"}


@pytest.mark.parametrize("option", ["--device=nowhere", "--seconds=0", "--operations=-1"])
def test_bad_options(capsys, option):
    assert main(["stress", option]) == 1
    assert option.partition("=")[0] in capsys.readouterr().err


def assert_caught(stress, symptom):
    report = stress(ON_THE_POOL)
    assert symptom in report["failure"]["message"]
    assert sum(cell["failures"] for cell in report["cells"]) == 1
    return report["failure"]["repeat"]


def test_it_catches_a_stale_replica(stress, monkeypatch):
    claim, replicas = Storage.claim, {}

    def claim_first_copy(storage, space, write):
        block = claim(storage, space, write)
        if write or storage.borrowed is None:
            return block
        return replicas.setdefault(storage, Block(space, block.memory.copy()))

    with monkeypatch.context() as planted:
        planted.setattr(Storage, "claim", claim_first_copy)
        repeat = assert_caught(stress, "wrong bytes")
        assert not stress(repeat)["ok"]
    assert stress(repeat)["ok"]


def test_it_catches_a_missing_ordering_edge(stress, monkeypatch):
    find = AccessLog._find_conflicts

    def overlook_readers(log, index, *arguments, **options):
        if index is log._writers:
            find(log, index, *arguments, **options)

    monkeypatch.setattr(AccessLog, "_find_conflicts", overlook_readers)
    # Closes overtake readers too, so the first symptom may be an error or a wrong byte.
    assert_caught(stress, "")


def test_it_catches_an_overrun(stress, monkeypatch):
    claim = Storage.claim

    def claim_and_overrun(storage, space, write):
        block = claim(storage, space, write)
        if write and storage.borrowed is not None and storage.source is MemorySource.MALLOC:
            block.memory[-4096] ^= 1  # the first byte after those that tensors may use
        return block

    monkeypatch.setattr(Storage, "claim", claim_and_overrun)
    assert_caught(stress, "guard")


def test_it_catches_leaks(stress, monkeypatch):
    kept, borrow = [], Storage.borrow
    monkeypatch.setattr(Storage, "borrow", lambda *args: kept.append(args) or borrow(*args))
    monkeypatch.setattr(leaks, "_PATIENCE_SECONDS", 0)
    report = stress(ON_THE_POOL)
    assert not report["ok"] and report["leaks"]["descriptors"] and report["leaks"]["mappings"]
