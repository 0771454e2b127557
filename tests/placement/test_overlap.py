"""Placement with many jobs in flight: backlogs, and each job's share of the time."""

from statistics import mean

import attrs
import pytest

from support.simulation import CPU_OPENCL, GPU, POOL, SimulatedPlan, Simulation, regret
from treadle.scheduler.placement import Placement


@pytest.mark.parametrize("callers", [16, 120])
@pytest.mark.parametrize("gpu_seconds", [0.003, 0.01, 0.02])
def test_a_burst_is_spread_over_a_gpu_and_the_pool(callers, gpu_seconds):
    def over_ideal(seed):
        simulation = Simulation(seed)
        plans = [SimulatedPlan(POOL, 0.01, 0.004), SimulatedPlan(GPU, gpu_seconds, 0.005)]
        candidates = simulation.placement.enter(plans)
        simulation.overlap(candidates, 120, callers)
        chosen = simulation.overlap(candidates, 120, callers)
        longest = max(chosen.count(plan) * plan.seconds for plan in plans)
        return longest * sum(1 / plan.seconds for plan in plans) / len(chosen)

    assert mean(map(over_ideal, range(5))) < 1.15


@pytest.mark.parametrize("callers", [2, 8, 50])
@pytest.mark.parametrize("device", [POOL, GPU], ids=lambda device: device.name)
@pytest.mark.parametrize("estimate", [0.001, 0.1])
def test_overlapping_jobs_are_each_charged_their_share(device, callers, estimate):
    def predicted(seed):
        simulation = Simulation(seed)
        candidates = simulation.placement.enter([SimulatedPlan(device, 0.01, estimate)])
        simulation.overlap(candidates, 150, callers)
        return simulation.placement.choose(candidates).seconds()

    assert mean(map(predicted, range(5))) == pytest.approx(0.01, rel=0.25)


@pytest.mark.parametrize("callers", [2, 16])
@pytest.mark.parametrize("devices", [(POOL, CPU_OPENCL), (CPU_OPENCL, POOL)], ids=["pool", "cl"])
def test_a_backlog_sends_nothing_to_a_slower_device_on_the_same_cores(devices, callers):
    def lost(seed):
        simulation = Simulation(seed)
        plans = [SimulatedPlan(devices[0], 0.01), SimulatedPlan(devices[1], 0.04, 0.005)]
        candidates = simulation.placement.enter(plans)
        simulation.overlap(candidates, 200, callers)
        return regret(simulation.overlap(candidates, 1000, callers), plans)

    assert mean(map(lost, range(3))) < 0.03


def test_equal_devices_on_the_same_hardware_both_get_work():
    simulation = Simulation(0)
    plans = [SimulatedPlan(each, 0.01) for each in (CPU_OPENCL, attrs.evolve(CPU_OPENCL))]
    assert set(simulation.overlap(simulation.placement.enter(plans), 8, 8)) == set(plans)


def test_staging_for_a_gpu_is_a_backlog_on_the_pool():
    placement = Placement()
    (staged,) = placement.enter([SimulatedPlan(GPU, 0.1, host_share=0.25)]).all
    (pool,) = placement.enter([SimulatedPlan(POOL, 0.01)]).all
    assignment = placement.assign(staged)
    assert placement.why(pool) == "estimated 10 ms, after a backlog of 25 ms"
    placement.complete(assignment, 0.0, 0.05, True)
    assert (placement.why(pool), placement.why(staged)) == ("estimated 10 ms", "measured 50 ms")


def test_a_cached_choice_gives_way_to_a_new_backlog():
    simulation = Simulation(0)
    placement, plans = simulation.placement, [SimulatedPlan(POOL, 1e-5), SimulatedPlan(GPU, 1e-4)]
    candidates = placement.enter(plans)
    simulation.call(candidates, 200)
    long = placement.assign(placement.choose(placement.enter([SimulatedPlan(POOL, 1, work="")])))
    assert placement.choose(candidates).plan is plans[1]
    placement.complete(long, None, 0.0, False)
    assert placement.choose(candidates).plan is plans[0]


@pytest.mark.parametrize(("started_at", "succeeded"), [(None, True), (0.0, False)])
def test_a_job_that_failed_or_never_started_is_not_timed(started_at, succeeded):
    placement = Placement()
    candidate = placement.choose(placement.enter([SimulatedPlan(GPU, 0.01)]))
    placement.complete(placement.assign(candidate), started_at, 1e-6, succeeded)
    assert placement.why(candidate) == "estimated 10 ms"
