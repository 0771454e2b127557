"""PoCL 3.1 and 5.0 can abort if launches of one kernel overlap and their grids differ."""

import numpy as np

import treadle as td
from support.recipes import Runner, launches_of
from treadle.workloads.passes.fusion import fuse


def test_every_launch_on_a_cpu_has_the_same_grid():
    work = td.pipeline(lambda x: (np.sin(x).sum(0), x.cumsum(1), x @ x.T))
    target, grids = Runner(True).target, set()
    for side in 5, 100, 1001, 5000:
        dataflow = work.record((np.empty((side, side), np.float32),), {}).dataflow
        for step in fuse(dataflow, (None,) * 4).steps:
            launches = launches_of(step.workload, target)
            grids |= {(each.global_size, each.local_size) for each in launches}
    assert len(grids) == 1
