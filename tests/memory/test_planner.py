"""Sharing working memory, checked by a validator that knows nothing of the planner's ways."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.memory.planner import Life, plan_bins


def validate(lives, predecessors, bins, bin_of):
    def precedes(earlier, later):
        return any(each == earlier or precedes(earlier, each) for each in predecessors[later])

    def ends_before(one, other):
        pairs = itertools.product(one.users, other.users)
        return not one.is_kept and all(precedes(*pair) for pair in pairs)

    for tensor, life in lives.items():
        space, nbytes = bins[bin_of[tensor]]
        assert space == life.space
        assert nbytes == life.nbytes if life.is_kept else nbytes >= life.nbytes
    for a, b in itertools.combinations(lives, 2):
        if bin_of[a] == bin_of[b]:
            assert ends_before(lives[a], lives[b]) or ends_before(lives[b], lives[a])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.randoms(use_true_random=True))
def test_tensors_share_a_bin_only_if_no_order_of_branches_overlaps_them(rng):
    predecessors = [rng.sample(range(n), min(n, rng.randint(0, 3))) for n in range(14)]
    lives = {
        tensor: Life(
            rng.choice(["host", "device"]),
            rng.randint(1, 4),
            sorted(rng.sample(range(14), rng.randint(1, 3))),
            rng.random() < 0.15,
        )
        for tensor in range(20)
    }
    validate(lives, predecessors, *plan_bins(lives, predecessors))


def test_a_chain_alternates_between_two_bins():
    lives = {n: Life("host", 100, [n, n + 1]) for n in range(50)}
    bins, _ = plan_bins(lives, [[], *([n] for n in range(50))])
    assert len(bins) == 2
