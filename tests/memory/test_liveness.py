"""Sharing working memory, checked by a validator that knows nothing of the planner's ways."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.memory.allocation.liveness import LiveRange, plan_allocations


def validate(live_ranges, predecessors, allocations, allocation_of):
    def precedes(earlier, later):
        return any(each == earlier or precedes(earlier, each) for each in predecessors[later])

    def ends_before(one, other):
        pairs = itertools.product(one.users, other.users)
        return not one.is_kept and all(precedes(*pair) for pair in pairs)

    for tensor, live_range in live_ranges.items():
        space, nbytes = allocations[allocation_of[tensor]]
        assert space == live_range.space
        assert nbytes == live_range.nbytes if live_range.is_kept else nbytes >= live_range.nbytes
    for a, b in itertools.combinations(live_ranges, 2):
        if allocation_of[a] == allocation_of[b]:
            assert ends_before(live_ranges[a], live_ranges[b]) or ends_before(
                live_ranges[b], live_ranges[a]
            )


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.randoms(use_true_random=True))
def test_tensors_share_a_bin_only_if_no_order_of_branches_overlaps_them(rng):
    predecessors = [rng.sample(range(n), min(n, rng.randint(0, 3))) for n in range(14)]
    live_ranges = {
        tensor: LiveRange(
            rng.choice(["host", "device"]),
            rng.randint(1, 4),
            sorted(rng.sample(range(14), rng.randint(1, 3))),
            rng.random() < 0.15,
        )
        for tensor in range(20)
    }
    validate(live_ranges, predecessors, *plan_allocations(live_ranges, predecessors))


def test_a_chain_alternates_between_two_bins():
    live_ranges = {n: LiveRange("host", 100, [n, n + 1]) for n in range(50)}
    allocations, _ = plan_allocations(live_ranges, [[], *([n] for n in range(50))])
    assert len(allocations) == 2
