"""The parts of a scheduler that its jobs use."""

import threading
from collections.abc import Sequence

from ..devices.device import DeviceEntry
from ..devices.roster import Roster
from ..errors import ValidationError
from ..memory.system import MemorySystem
from .admission import Admission
from .body_threads import Bodies
from .failures import Failures
from .frontends.frontend import Frontend
from .placement import Placement
from .planning.binding import Binder
from .planning.expansions import Expansions
from .planning.planner import Planner


class Services:
    """Each part guards itself."""

    def __init__(
        self,
        frontend: Frontend,
        entries: Sequence[DeviceEntry] | None,
        memory_limit: int | None,
        max_jobs: int,
    ) -> None:
        """Blocks, while drivers load."""
        self.frontend = frontend
        self.system = MemorySystem(frontend, memory_limit)
        try:
            self.roster = Roster(entries, self.system)
        except BaseException:
            self.system.close()
            raise
        self.devices, self.pool = self.roster.devices, self.roster.pool
        self.admission = Admission(self.system, max_jobs, "max_jobs")
        self.failures = Failures()
        self.placement = Placement()
        self.planner = Planner(self.system, self.roster, self.placement)
        self.expansions = Expansions(self.system.background)
        self.binder = Binder(self.system)
        self.bodies = Bodies(self.pool.workers.count if self.pool else 1)

    def check_caller(self) -> None:
        if self.frontend.thread not in (None, threading.get_ident()):
            self.system.check_open()
            raise ValidationError(
                "this scheduler belongs to the event loop that opened it;"
                " td.BlockingScheduler can be used from any thread"
            )
        is_on_pool = self.pool is not None and self.pool.workers.includes_caller()
        if is_on_pool or self.bodies.workers.includes_caller():
            raise ValidationError(
                "a job can't call its own scheduler, as all the workers might end up waiting for"
                " each other: pass one job to the next as an argument instead"
            )
