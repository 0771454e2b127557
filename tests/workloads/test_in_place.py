"""Writes to intermediates, and the views that see them."""

import numpy as np
import pytest

from support.oracle import sample

X = sample((6, 8))


def operators(x):
    y = x * 2
    same = y
    y += 1
    y *= x[0]
    y **= 2
    narrow = x.astype("f2")
    narrow -= x
    return same, narrow


def out_arguments(x):
    y = np.empty_like(x)
    np.multiply(x, 2, out=y)
    np.add(y, 1, out=y, where=x > 0)
    np.negative(x[0], out=y[2:4])
    np.add(1, 2, out=y[5])
    np.copyto(y[0], x[1], where=x[2] > 0)
    return y


def slices(x):
    y = x.copy()
    y[1:3] = 0
    y[:, -1] = x[:, 0]
    y[4, 2] = 7
    y[..., None][0, :2] = [[1], [2]]
    y[5:5] = 1
    y[3] = x[None, None, 0]
    return y


def strided_slices(x):
    y = x.copy()
    y[::2, 1::3] = x[:3, :3]
    y[5:0:-2, ::-1] += x[:3]
    return y


def overlapping_slices(x):
    y = x.copy()
    y[1:] += y[:-1]
    y[:] = y[:, ::-1]
    return y


def masks(x):
    y = x.copy()
    y[y < 0] = 0
    y[x[:, 0] > 0] = x[0]
    y[:, x[0] > 1] = -1
    y[np.eye(6, 8, dtype=bool)] = x.max()
    y[x[:, 1] > 0, 2] = 9
    return y


def views_follow_their_base(x):
    y = x + 1
    row, columns, element, snapshot = y[0], y.T[::2], y[0, 0], y[0].copy()
    y *= 2
    return row, columns, element, snapshot


def bases_and_siblings_follow_a_view(x):
    y = x + 1
    sibling = y[:, 1]
    view = y.T[1:4][:, ::-2]
    view -= 5
    y.reshape(2, 3, 8)[1, 0].fill(3)
    for row in y[:2]:
        row += 1
    return y, sibling, view


def scalars_are_rebound_and_arrays_are_not(x):
    total = before = x.max()
    total += 1
    cell = alias = np.zeros_like(total)
    cell += total
    before.reshape(1)[0] = 0
    return total, before, alias


def a_reshape_whose_source_is_done_with(x):
    y = (x + 1).reshape(-1)
    tail = y[40:]
    y += 1
    y[::5] = 0
    return y, tail


def assignment_casts(x):
    y = np.zeros_like(x, "i2")
    y[0], y[1] = x[0], 2.9
    y.astype("i2", copy=False)[2] = True
    return y


@pytest.mark.parametrize(
    "body",
    [
        operators,
        out_arguments,
        slices,
        strided_slices,
        overlapping_slices,
        masks,
        views_follow_their_base,
        bases_and_siblings_follow_a_view,
        scalars_are_rebound_and_arrays_are_not,
        a_reshape_whose_source_is_done_with,
        assignment_casts,
    ],
)
def test_writes_behave_as_numpys(check, body):
    check(body, X)
