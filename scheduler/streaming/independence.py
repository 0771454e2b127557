"""Decides whether recorded work gives each row of a batch the answer of a batch of one."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...memory.info import Array, is_array
from ...runtime.cache import Cache
from ...workloads.ir.dataflow import Call, Constant, Dataflow, in_order
from ...workloads.ir.host_step import HostStep
from ...workloads.ir.primitives import Iota, Reduce, Scalar
from ...workloads.pipeline import NotRecordable, Recordable
from ..leaves import leaves_of, map_leaves
from ..planning.tiling.axes import row_axes

logger = logging.getLogger("treadle")


class MixedRows(Exception):
    """The work can't be run on several callers' rows at once."""


class RowGuard:
    """Checks the recordings of one batched work, and remembers the answers. Any thread may call."""

    def __init__(self, work: Any) -> None:
        self._work = work
        self._independent = Cache[Dataflow, bool](256)
        self._mixed = Cache[Hashable, bool](256)

    def are_mixed(self, key: Hashable) -> bool:
        """Whether the work has been seen to mix the rows of calls with this key."""
        return key in self._mixed

    def guarded(self, key: Hashable, count: int, size: int) -> Any:
        """The work, made to raise `MixedRows` as it is recorded.

        Its last `count` arguments are those of `size` calls. A plain function has to be trusted.
        """
        work = self._work
        is_partial = type(work) is functools.partial
        if not isinstance(inner := work.func if is_partial else work, Recordable):
            return work
        checked = _Checked(inner, functools.partial(self._record, inner, key, count, size))
        return functools.partial(checked, *work.args, **work.keywords) if is_partial else checked

    def _record(
        self,
        work: Recordable,
        key: Hashable,
        count: int,
        size: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Call:
        bound, joined = args[:-count], args[-count:]
        stacked = [x for x in leaves_of(joined) if is_array(x) and x.shape[:1] == (size,)]

        def first_row(leaf: Any) -> Any:
            return leaf[:1] if any(leaf is array for array in stacked) else leaf

        def record_one_row() -> Call | None:
            try:
                return work.record((*bound, *map_leaves(joined, first_row)), kwargs)
            except Exception:  # such as a graph that was traced for full batches
                return None

        try:
            call = work.record(args, kwargs)
        except NotRecordable:  # what a body does with values at a break can't be seen
            call = None
        if call is None or call.dataflow not in self._independent:
            if not (call and stacked and are_rows_independent(call, stacked, record_one_row)):
                logger.info("%s may mix the rows of a batch, so its calls run apart", work.name)
                self._mixed.put(key, True)
                raise MixedRows
            self._independent.put(call.dataflow, True)
        return call


class _Checked(Recordable):
    def __init__(self, work: Recordable, record: Callable[..., Call]) -> None:
        self.name, self.function, self.reads_values = work.name, work.function, work.reads_values
        self._record = record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._record(args, kwargs)


def are_rows_independent(
    call: Call, stacked: Sequence[Array], record_one_row: Callable[[], Call | None]
) -> bool:
    """Whether no output row depends on another row of `stacked`, on its place, or on their count.

    Doubt means no. `record_one_row` gives the call for a batch of one, if the work allows that.
    """
    size = len(stacked[0])
    axes = row_axes(call.dataflow, size)
    unseen = {id(array) for array in stacked} - set(map(id, call.tensors))
    if axes is None or unseen:  # an unseen array was read while recording, to decide a shape
        return False
    constants: list[Array] = []
    for index, axis in axes.items():
        tensor = call.tensors[index]
        if isinstance(tensor, Constant):
            if (share := _share_of_each_row(tensor.array, axis, size)) is None:
                return False
            constants.append(share)
        elif axis != (0 if any(tensor is array for array in stacked) else None):
            return False
    # A body that reads `len(batch)` leaves no trace of that but in the values that it records.
    if (lone := record_one_row()) is None:
        return True
    theirs = [each.array for each in lone.tensors if isinstance(each, Constant)]
    return _numbers(call) <= _numbers(lone) and all(
        any(_have_same_elements(ours, each) for each in theirs) for ours in constants
    )


def _share_of_each_row(constant: Array, axis: int | None, size: int) -> Array | None:
    """The part of a constant that a row uses, or `None` if that differs from row to row."""
    if axis is None:
        return constant
    first, *others = np.split(constant, size, axis)
    return first if all(_have_same_elements(first, other) for other in others) else None


def _have_same_elements(a: Array, b: Array) -> bool:
    return a is b or ((a.dtype, a.size) == (b.dtype, b.size) and a.tobytes() == b.tobytes())


def _numbers(call: Call) -> Counter[Hashable]:
    """The scalars that the outputs use, and the lengths that they count or reduce over."""
    numbers = Counter[Hashable]()
    for node in in_order(call.dataflow.outputs):
        match node.workload:
            case Scalar(index, dtype):
                numbers[dtype, call.scalars[index].tobytes()] += 1
            case Iota(length):
                numbers[Iota, length] = 1
            case HostStep() as step:
                numbers[step.function, step.options] = 1
            case Reduce():
                numbers[Reduce, node.operands[0].info.size // max(node.info.size, 1)] = 1
            case _:
                pass
    return numbers
