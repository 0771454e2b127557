"""Tensors that a 32-bit index can't span."""

import numpy as np

import treadle as td


def test_the_tail_beyond_two_gibibytes_is_right(configuration):
    x = np.zeros(2**31 + 17, np.uint8)
    x[-40:] = np.arange(40)
    with td.BlockingScheduler(configuration.devices) as s:
        result = s.run(td.pipeline(lambda a: a + 1), x, device=configuration.device)
        assert result[-41:].tolist() == [1, *range(1, 41)] and result[:: 1 << 20].all()
        assert s.run(td.pipeline(np.sum), result, device=configuration.device) == x.size + 780
