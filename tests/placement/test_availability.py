"""Plans that are not built yet or don't build, and devices that fail."""

import weakref

from support.simulation import GPU, POOL, SimulatedPlan, Simulation
from treadle.scheduler.placement import Placement


def test_a_built_plan_runs_while_a_promising_one_builds():
    simulation = Simulation(0)
    pool, gpu = SimulatedPlan(POOL, 0.01), SimulatedPlan(GPU, 0.001, is_built=False)
    candidates = simulation.placement.enter([gpu, pool])
    assert simulation.plans(candidates, 5) == [pool] * 5
    assert simulation.placement.why(candidates.all[0]) == "estimated 1 ms, once it is built"
    gpu.finish_build()
    assert simulation.plans(candidates, 2) == [gpu] * 2


def test_with_nothing_built_the_most_promising_plan_is_chosen():
    placement = Placement()
    plans = [SimulatedPlan(POOL, 0.01, is_built=False), SimulatedPlan(GPU, 0.001, is_built=False)]
    assert placement.choose(placement.enter(plans)).plan is plans[1]


def test_an_unpromising_plan_is_built_only_for_work_that_adds_up():
    simulation, gpu = Simulation(0), SimulatedPlan(GPU, 0.01, is_built=False)
    candidates = simulation.placement.enter([SimulatedPlan(POOL, 0.001), gpu])
    simulation.call(candidates, 100)
    assert gpu.building is None
    simulation.call(candidates, 2000)
    assert gpu.building is not None


def test_only_a_few_rivals_build_at_once():
    placement = Placement()
    rivals = [SimulatedPlan(GPU, 0.001, is_built=False) for _ in range(20)]
    signatures = [placement.enter([SimulatedPlan(POOL, 0.01), rival]) for rival in rivals]
    for _ in rivals:
        for candidates in signatures:
            placement.choose(candidates)
        building = [rival for rival in rivals if rival.building and not rival.is_built]
        assert 0 < len(building) < 10
        building[0].finish_build()


def test_a_plan_that_does_not_build_is_logged_once_and_never_chosen(caplog):
    simulation = Simulation(0)
    pool, gpu = SimulatedPlan(POOL, 0.01), SimulatedPlan(GPU, 0.001, is_built=False)
    candidates = simulation.placement.enter([gpu, pool])
    simulation.call(candidates, 1)
    gpu.finish_build(RuntimeError("it has a typo"))
    assert set(simulation.plans(candidates, 500)) == {pool}
    assert simulation.placement.why(candidates.all[0]) == "it doesn't build"
    assert caplog.messages == ["running elsewhere, as it has a typo"]


def test_three_failures_in_a_row_retire_a_device(caplog):
    simulation, error = Simulation(0), RuntimeError("lost")
    placement = simulation.placement
    for seconds in 1e-5, 1.0:  # a success counts, whether or not the job had to wait
        placement.blame(GPU, error)
        placement.blame(GPU, error)
        simulation.call(placement.enter([SimulatedPlan(GPU, seconds)]), 1)
    for failures in range(1, 6):
        placement.blame(GPU, error)
        simulation.call(placement.enter([SimulatedPlan(POOL, 1e-5)]), 1)
        assert placement.retired == ({GPU} if failures >= 3 else set())
    assert caplog.messages == ["GPU keeps failing, so only jobs that name it run there: lost"]


def test_placement_keeps_no_plan_alive():
    simulation, plans = Simulation(0), [SimulatedPlan(POOL, 0.01), SimulatedPlan(GPU, 0.01)]
    simulation.overlap(simulation.placement.enter(plans), 10, 4)
    references = [weakref.ref(plan) for plan in plans]
    del plans
    assert [reference() for reference in references] == [None, None]
