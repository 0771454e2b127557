"""Simulated devices and plans, which drive placement with seeded noise and no real time."""

import random

import attrs

from treadle.devices.device import HOST_CORES
from treadle.runtime.completion import Completion
from treadle.scheduler.placement import Placement


@attrs.frozen(eq=False)
class SimulatedDevice:
    name: str
    hardware: str
    #: Whether its jobs run side by side. If not, they run in order.
    is_concurrent: bool = False


POOL = SimulatedDevice("pool", HOST_CORES, is_concurrent=True)
CPU_OPENCL = SimulatedDevice("CPU OpenCL", HOST_CORES)
GPU = SimulatedDevice("GPU", "GPU")


@attrs.define(eq=False)
class SimulatedPlan:
    device: SimulatedDevice
    #: What it really takes, warm and alone.
    seconds: float
    estimate: float = attrs.Factory(lambda self: self.seconds, takes_self=True)
    traffic: int = 1 << 20
    work: str = "work"
    host_share: float = 0.0
    may_run_inline: bool = True
    is_built: bool = True
    build_error: Exception | None = None
    building: Completion | None = None
    runs: int = 0

    @property
    def structure(self):
        return self.work, self.device.name

    @property
    def devices(self):
        return (self.device,)

    def build(self):
        self.building = Completion()
        return self.building

    def finish_build(self, error=None):
        self.is_built, self.build_error = True, error
        self.building.finish()


@attrs.define(eq=False)
class _Job:
    plan: SimulatedPlan
    assignment: object
    started_at: float
    left: float


class Simulation:
    def __init__(self, seed):
        self.placement = Placement()
        self.random = random.Random(seed)
        self.now = 0.0

    def draw(self, plan):
        """One run's seconds. A first run is up to 30 times slower, and one in 20 is an outlier."""
        plan.runs += 1
        noise = self.random.lognormvariate(0, 0.05)
        if plan.runs == 1:
            noise *= 30 ** self.random.random()
        elif self.random.random() < 0.05:
            noise *= min(1.5 * self.random.paretovariate(1.5), 30)
        return plan.seconds * noise

    def call(self, candidates, count, hand_offs=False):
        """Runs jobs one by one. Returns the plan of each, and whether it ran as short."""
        placement, chosen = self.placement, []
        for _ in range(count):
            candidate = placement.choose(candidates)
            chosen.append((candidate.plan, candidate.is_short))
            started_at, seconds = self.now, self.draw(candidate.plan)
            if hand_offs and not candidate.is_short:
                seconds += self.random.uniform(50e-6, 150e-6) + self.random.uniform(50e-6, 150e-6)
            self.now += seconds
            if candidate.is_short:
                placement.observe(candidate, seconds)
            else:
                placement.complete(placement.assign(candidate), started_at, self.now, True)
        return chosen

    def plans(self, candidates, count):
        return [plan for plan, _ in self.call(candidates, count)]

    def overlap(self, candidates, count, callers):
        """Runs jobs with up to `callers` in flight. Returns their plans, in order of submission."""
        chosen, jobs = [], []
        while jobs or len(chosen) < count:
            while len(jobs) < callers and len(chosen) < count:
                candidate = self.placement.choose(candidates)
                plan, assignment = candidate.plan, self.placement.assign(candidate)
                chosen.append(plan)
                jobs.append(_Job(plan, assignment, self.now, self.draw(plan)))
            rates = _rates(jobs)
            first = min(rates, key=lambda job: job.left / rates[job])
            step = first.left / rates[first]
            self.now += step
            for job, rate in rates.items():
                job.left -= step * rate
            jobs.remove(first)
            self.placement.complete(first.assignment, first.started_at, self.now, True)
        return chosen


def _rates(jobs):
    """How fast each running job advances. Busy devices share their hardware equally."""
    queues, rates = {}, {}
    for job in jobs:
        queues.setdefault(job.plan.device, []).append(job)
    for device, queue in queues.items():
        sharers = sum(other.hardware == device.hardware for other in queues)
        running = queue if device.is_concurrent else queue[:1]
        rates |= dict.fromkeys(running, 1 / (sharers * len(running)))
    return rates


def regret(chosen, plans):
    """The time lost to the choices, as a share of what the best fixed plan would have taken."""
    best = min(plan.seconds for plan in plans)
    return sum(plan.seconds for plan in chosen) / (best * len(chosen)) - 1
