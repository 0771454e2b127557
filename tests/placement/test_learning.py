"""What placement loses against the best fixed device, with one caller and noisy times."""

from statistics import mean

import pytest

from support.simulation import CPU_OPENCL, GPU, POOL, SimulatedPlan, Simulation, regret

SEEDS = range(20)
MIB = 1 << 20


@pytest.mark.parametrize("seconds", [2e-5, 1e-2])
@pytest.mark.parametrize("slowdowns", [[1.03], [1.15], [1.5], [2], [5], [50], [1.5, 4]], ids=str)
def test_exploring_costs_at_most_two_percent_in_the_long_run(seconds, slowdowns):
    def lost(seed):
        simulation, plans = Simulation(seed), [SimulatedPlan(POOL, seconds)]
        for device, slowdown in zip([GPU, CPU_OPENCL], slowdowns, strict=False):
            plans.append(SimulatedPlan(device, seconds * slowdown, estimate=seconds / 2))
        candidates = simulation.placement.enter(plans)
        simulation.call(candidates, 1000)
        return regret(simulation.plans(candidates, 4000), plans)

    assert mean(map(lost, range(3))) < 0.02


@pytest.mark.parametrize("seconds", [2e-5, 1e-2])
def test_a_plan_that_is_clearly_slower_than_its_estimate_is_left_after_two_runs(seconds):
    def slow_runs(seed):
        simulation, slow = Simulation(seed), SimulatedPlan(GPU, 10 * seconds, estimate=seconds / 2)
        candidates = simulation.placement.enter([slow, SimulatedPlan(POOL, seconds)])
        return simulation.plans(candidates, 30).count(slow)

    counts = sorted(map(slow_runs, SEEDS))
    assert counts[-2] <= 2 and counts[-1] <= 4


def test_a_plan_that_is_quicker_than_its_estimate_is_found():
    early, late = [], []
    for seed in SEEDS:
        simulation = Simulation(seed)
        plans = [SimulatedPlan(POOL, 0.01), SimulatedPlan(GPU, 0.002, estimate=0.04)]
        candidates = simulation.placement.enter(plans)
        simulation.call(candidates, 10)
        early.append(simulation.plans(candidates, 20).count(plans[1]))
        late.append(simulation.plans(candidates, 20).count(plans[1]))
    # An outlier straight after a cold run looks like a slow plan, and costs a longer wait.
    assert mean(early) >= 18 and min(late) >= 18


def rms_norm(size, estimates):
    """The pool wins while its temporaries fit the cache, and is five times slower beyond."""
    pool = 2e-5 + size / (1e9 if size > 16 * MIB else 8e9)
    opencl = 2e-4 + size / 5e9
    return [
        SimulatedPlan(POOL, pool, 7e-5 + size / estimates[0], size),
        SimulatedPlan(CPU_OPENCL, opencl, 1.3e-4 + size / estimates[1], size),
    ]


@pytest.mark.parametrize("estimates", [(8e9, 5e9), (2e10, 2e9), (2e9, 3e10), (3e10, 3e10)], ids=str)
@pytest.mark.parametrize("calls", [1, 3, 200])
def test_smaller_sizes_do_not_keep_a_large_rms_norm_on_the_slower_device(estimates, calls):
    counts = []
    for seed in SEEDS:
        simulation = Simulation(seed)
        for size in MIB // 64, MIB // 4, 4 * MIB:
            simulation.call(simulation.placement.enter(rms_norm(size, estimates)), calls)
        plans = rms_norm(64 * MIB, estimates)
        counts.append(simulation.plans(simulation.placement.enter(plans), 20).count(plans[0]))
    assert mean(counts) <= 2.5 and sorted(counts)[-2] <= 4


def test_a_new_size_starts_on_the_device_that_won_at_a_size_near_it():
    def at(size):
        return [
            SimulatedPlan(POOL, size / 1e9, size / 2e9, size),
            SimulatedPlan(GPU, size / 1e8, size / 4e9, size),
        ]

    for seed in SEEDS:
        simulation = Simulation(seed)
        simulation.call(simulation.placement.enter(at(4 * MIB)), 200)
        plans = at(8 * MIB)
        assert simulation.plans(simulation.placement.enter(plans), 2) == [plans[0]] * 2


@pytest.mark.parametrize("seconds", [2e-5, 1e-2])
def test_a_device_is_left_when_it_turns_slow_and_gets_its_work_back_afterwards(seconds):
    slow_runs, quick_runs = [], []
    for seed in SEEDS:
        simulation, gpu = Simulation(seed), SimulatedPlan(GPU, seconds)
        candidates = simulation.placement.enter([gpu, SimulatedPlan(POOL, 2 * seconds)])
        simulation.call(candidates, 200)
        gpu.seconds *= 10
        slow_runs.append(simulation.plans(candidates, 20).count(gpu))
        gpu.seconds /= 10
        quick_runs.append(simulation.plans(candidates, 100).count(gpu))
    assert mean(slow_runs) <= 3 and mean(quick_runs) >= 70


def test_a_device_that_has_always_lost_is_found_when_it_turns_quick():
    for seed in range(5):
        simulation, gpu = Simulation(seed), SimulatedPlan(GPU, 0.03)
        candidates = simulation.placement.enter([gpu, SimulatedPlan(POOL, 0.01)])
        simulation.call(candidates, 1000)
        gpu.seconds = 0.003
        simulation.call(candidates, 300)
        assert simulation.plans(candidates, 100).count(gpu) >= 90


def test_gradual_drift_is_followed():
    simulation, losses = Simulation(0), []
    plans = [SimulatedPlan(POOL, 0.01), SimulatedPlan(GPU, 0.005)]
    candidates = simulation.placement.enter(plans)
    for factor in ([1.014] * 100 + [1 / 1.014] * 100) * 2:
        plans[1].seconds *= factor
        losses.append(regret(simulation.plans(candidates, 10), plans))
    assert mean(losses) < 0.03


def share_run_as_short(plan, seed, calls=500):
    simulation = Simulation(seed)
    chosen = simulation.call(simulation.placement.enter([plan]), calls, hand_offs=True)
    return mean(is_short for _, is_short in chosen)


@pytest.mark.parametrize("estimate", [1e-5, 4e-4, 1e-2])
@pytest.mark.parametrize("seconds", [2e-5, 4.2e-4])
def test_cold_runs_and_hand_offs_do_not_keep_short_work_long(seconds, estimate):
    for seed in range(5):
        assert share_run_as_short(SimulatedPlan(POOL, seconds, estimate), seed) > 0.95


@pytest.mark.parametrize("seconds", [6e-4, 2e-3, 1.0])
def test_long_work_is_seldom_run_as_short(seconds):
    for seed in range(5):
        assert share_run_as_short(SimulatedPlan(POOL, seconds, estimate=1e-5), seed) < 0.03


def test_a_users_own_code_is_never_short():
    assert share_run_as_short(SimulatedPlan(POOL, 1e-5, may_run_inline=False), 0) == 0
