"""A job's error, shared with its dependents, and reported if nobody ever retrieves it."""

import gc
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn


class Failure:
    """One error, shared by the job that raised it and by all the work that failed because of it."""

    __slots__ = ("__weakref__", "_traceback", "error", "if_unseen")

    def __init__(
        self, error: BaseException, if_unseen: Callable[[BaseException], object] | None = None
    ) -> None:
        self.error = error
        self.if_unseen = if_unseen
        self._traceback = error.__traceback__

    def take(self) -> BaseException:
        """Marks the error as seen, and returns it with its original traceback."""
        self.if_unseen = None
        error = self.error.with_traceback(self._traceback)
        if self._traceback is not None:  # clear the frames that were running when the job failed
            for frame, _ in traceback.walk_stack(self._traceback.tb_frame):
                _clear(frame, keeps_users=True)
        return error

    def raise_(self) -> NoReturn:
        raise self.take()

    def report_if_unseen(self) -> None:
        if (report := self.if_unseen) is not None:
            report(self.take())

    __del__ = report_if_unseen


def clear_locals(error: BaseException | None, keeps_users: bool = False) -> None:
    """Clears the locals of a traceback's frames, or only of Treadle's, to free their arrays."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _clear(frame, keeps_users)
        error = error.__context__


def _clear(frame: FrameType, keeps_users: bool) -> None:
    is_ours = str(frame.f_globals.get("__name__")).startswith("treadle.")
    # The collector tracks a frame once it has ended. Clearing would end a suspended one.
    if gc.is_tracked(frame) and (is_ours or not keeps_users):
        frame.clear()
