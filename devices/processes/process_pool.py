"""The pool of worker processes, as the scheduler sees it."""

import contextvars
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ...errors import ClosedError, UnsupportedError
from ...memory.allocation.memory_space import BlockView
from ...memory.kinds import MemorySource
from ...memory.sources.shared import file_behind
from ...memory.system import MemorySystem
from ...runtime.limits import usable_cores
from ...runtime.workers import Workers
from ...workloads.ir.steps.program import Launchable
from ..device import HOST_CORES
from ..executor import HostExecutor, NamedJob

if TYPE_CHECKING:
    from .dispatch import Dispatcher

T = TypeVar("T")

_ONLY_FUNCTIONS = "worker processes run only plain functions"


class ProcessPool(HostExecutor):
    """The lock guards making the dispatcher, whose modules load only once there is a job."""

    hardware = HOST_CORES
    import_flags = export_flags = MemorySource.SHARED
    is_automatic = False

    def __init__(self, name: str, count: int | None, system: MemorySystem) -> None:
        self.name = name
        self.space = system.host
        self._system = system
        self._lock = threading.Lock()
        self._dispatcher: Dispatcher | None = None
        self._is_stopped = False
        count = count or usable_cores()
        self.description = f"{count} worker process{'es' * (count > 1)}"
        self.workers = Workers(name, count)

    def invoke(
        self,
        job: NamedJob,
        context: contextvars.Context,
        function: Callable[..., T],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[Any],
    ) -> T:
        return (self._dispatcher or self._load()).call(job, function, args, kwargs, written)

    def uses_in_place(self, view: BlockView) -> bool:
        return view.block.space is self.space and file_behind(view.block.memory) is not None

    def refusal(self, workload: Launchable) -> str | None:
        return _ONLY_FUNCTIONS

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(_ONLY_FUNCTIONS)

    compile = launch = _refuse

    def stop_at_exit(self) -> None:
        with self._lock:
            self._is_stopped = True
        if self._dispatcher is not None:
            self._dispatcher.close()

    def close(self) -> None:
        self.stop_at_exit()  # first, as a process is killed when the thread that started it ends
        self.workers.close()

    def _load(self) -> "Dispatcher":
        if sys.platform != "linux":
            raise UnsupportedError("worker processes need Linux")
        from .dispatch import Dispatcher

        with self._lock:
            if self._is_stopped:
                raise ClosedError(f"{self.name} is closed")
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self.name, self.workers.count, self._system)
            return self._dispatcher
