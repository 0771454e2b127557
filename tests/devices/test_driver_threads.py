"""Which cores a CPU driver's threads may use."""

import json
import os
import subprocess
import sys

import pytest

REPORT = """
import json, os, sys, threading
os.sched_setaffinity(0, json.loads(sys.argv[1]))
from treadle.devices.opencl import discovery, driver_threads
listers = set()  # Python's own threads may linger for a moment after they are joined
threading.setprofile(lambda *event: listers.add(threading.get_native_id()))
discovery.list_devices()
threads = [0, *driver_threads.stepped_back() - listers]
print(json.dumps([sorted(os.sched_getaffinity(thread)) for thread in threads]))
"""
CORES = sorted(os.sched_getaffinity(0))


def affinities(cores, thread_count):
    environment = os.environ | {"POCL_MAX_PTHREAD_COUNT": str(thread_count)}
    command = [sys.executable, "-c", REPORT, json.dumps(cores)]
    own, *drivers = json.loads(subprocess.check_output(command, env=environment, cwd="/"))
    assert own == cores and drivers
    return drivers


@pytest.mark.wheel_pocl
@pytest.mark.parametrize("cores", [CORES[:2], CORES[-1:]])
def test_they_get_a_core_each_among_those_of_the_process(cores):
    assert {tuple(each) for each in affinities(cores, 2)} == {(core,) for core in cores}


@pytest.mark.wheel_pocl
def test_too_few_for_every_core_stay_free_to_avoid_other_processes():
    assert all(each == CORES[:2] for each in affinities(CORES[:2], 1))
