"""Test this machine's memory sharing with random programs, against NumPy.

Each program imports, exports, maps and closes aliased memory, and runs and cancels jobs on it.
The exit status is 1 if any byte is wrong, or anything leaks.
"""

import argparse
import json
import math
import random

import trio

from ...errors import ValidationError

_DEFAULT_SECONDS = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=float, help=f"start no program after this ({_DEFAULT_SECONDS:g})")
    add("--operations", type=int, metavar="N", help="stop after this many operations")
    add("--seed", type=int, help="of the first program (by default, a random one)")
    add("--device", help="cpu, process, opencl, or a name in `treadle devices` (by default, all)")
    add("--json", action="store_true", help="print the report as JSON")


def main(options: argparse.Namespace) -> int:
    # Imported here, so that the other commands needn't wait for them.
    from rich.console import Console
    from rich.progress import Progress

    from .campaign import Settings, stress
    from .report import Report

    for name in "seconds", "operations":
        if (value := getattr(options, name)) is not None and not value > 0:
            raise ValidationError(f"--{name} must be more than 0, not {value}")
    request = Settings(
        random.randrange(10**9) if options.seed is None else options.seed,
        options.seconds or (math.inf if options.operations else _DEFAULT_SECONDS),
        options.operations or math.inf,
        options.device,
    )
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("building kernels", total=1)

        def show(report: Report) -> None:
            done = max(report.seconds / request.seconds, report.operations / request.operations)
            bar.update(task, completed=done, description=f"{report.operations:,} operations")

        report = trio.run(stress, request, show)
    if options.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        report.print(Console())
    return 0 if report.fault is None else 1
