"""The `treadle` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import TreadleError
from . import devices, run, stress

_COMMANDS = {"devices": devices, "run": run, "stress": stress}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="treadle", description="Array work on every device.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    options = parser.parse_args(arguments)
    try:
        return _COMMANDS[options.command].main(options)
    except TreadleError as error:
        print(f"treadle: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
