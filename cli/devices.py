"""List the devices that were found, and why any was left out."""

import argparse
import contextlib

from ..devices.roster import Roster
from ..memory.kinds import MemorySource
from ..memory.system import MemorySystem
from ..scheduler.frontends.on_threads import ThreadFrontend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each OpenCL device is tried afresh, so run this after mending a driver."


def main(options: argparse.Namespace) -> int:
    with contextlib.closing(MemorySystem(ThreadFrontend(), None)) as system:
        roster = Roster(None, system, fresh=True)
        for device in roster.open_all():
            with contextlib.closing(device):
                sources = ", ".join(each.name or "" for each in MemorySource(device.import_flags))
                print(f"{device.name:<10}{device.description}")
                print(f"{'':<10}uses in place: {sources}")
                for work in device.refused_work:
                    print(f"{'':<10}refuses: {work}")
    for description, reason in roster.left_out:
        print(f"{'left out':<10}{description}\n{'':<10}{reason}")
    return 0
