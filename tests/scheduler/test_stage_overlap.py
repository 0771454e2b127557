import threading

import numpy as np

import treadle as td


def test_a_pipeline_is_recorded_without_waiting_for_the_pools_backlog():
    order, submitted = [], threading.Event()

    @td.pipeline
    def double(x):
        order.append("recorded")
        return x * 2

    def decode():
        assert submitted.wait(30)
        return np.ones(4)

    with td.BlockingScheduler([td.Cpu(threads=1)]) as s:
        s.submit(double, s.submit(decode))
        for _ in range(20):
            s.submit(order.append, "backlog")
        submitted.set()
    assert order.index("recorded") < 10
