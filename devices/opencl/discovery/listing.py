"""Opens devices to learn what they are. It runs as a script, so that the caller loads no driver."""

import contextlib
import sys
from typing import Any

from ....errors import DeviceError
from ....memory.system import MemorySystem
from ...device import Device
from .on_demand import remember, summarise
from .opening import open_working
from .probe_results import answer


def main(kinds: Any) -> None:
    no_waiter: Any = None  # no job runs here
    found: list[Device] = []
    with contextlib.suppress(DeviceError):
        found, _ = open_working(MemorySystem(no_waiter, None), [], kinds, fresh=False)
    remember(kinds, found)
    answer(summarise(found))


if __name__ == "__main__":
    main(sys.argv[1])
