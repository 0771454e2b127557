"""An error on its way to whoever looks at it."""

import contextlib
import inspect
import traceback
from collections.abc import Callable
from typing import NoReturn


class Failure:
    """One error, shared by the job that raised it and by all that it stopped."""

    __slots__ = ("__weakref__", "_traceback", "error", "if_unseen")

    def __init__(
        self, error: BaseException, if_unseen: Callable[[BaseException], object] | None = None
    ) -> None:
        self.error = error
        self.if_unseen = if_unseen
        self._traceback = error.__traceback__

    def take(self) -> BaseException:
        """The error, now seen, without the frames of whoever raised it last."""
        self.if_unseen = None
        return self.error.with_traceback(self._traceback)

    def raise_(self) -> NoReturn:
        raise self.take()

    def report_if_unseen(self) -> None:
        if (report := self.if_unseen) is not None:
            report(self.take())

    __del__ = report_if_unseen


def clear_locals(error: BaseException | None) -> None:
    """Lets go of the arrays in a traceback's frames. Its lines stay."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clearing would end a generator or coroutine that is only suspended.
            if not frame.f_code.co_flags & _SUSPENDS:
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
