"""Run a pipeline, a function or an ONNX model on each of many files.

A file that fails is reported by name, the others are finished, and the exit status is 1.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import attrs
import trio

from ...devices.cpu.cpu_entry import Cpu
from ...errors import ValidationError
from ...interop.extras import MissingExtraError
from ...runtime.limits import usable_cores
from ...scheduler.api import Scheduler, open_scheduler
from ...scheduler.profile import check_profile_path
from .inputs import InputFile, find_inputs, read_input
from .outputs import OutputFolder
from .work import Work, bind, load_work, one_line

_IMAGE_MODES = {"rgb": "RGB", "rgba": "RGBA", "grey": "L", "stored": None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("work", metavar="WORK", help="file.py:name, module:name or model.onnx")
    add("inputs", metavar="INPUT", nargs="+", type=Path, help=".npy, .npz, an image or a folder")
    add("-o", "--output", metavar="DIR", required=True, type=Path, help="where the results go")
    add(
        "--device",
        type=lambda names: [name.strip() for name in names.split(",")] if "," in names else names,
        help="cpu, opencl, opencl:1, or several in order of preference: opencl,cpu",
    )
    add(
        "--images",
        choices=_IMAGE_MODES,
        default="rgb",
        help="what every image is converted to (default: rgb, height x width x 3 bytes)",
    )
    add("--profile", metavar="FILE", help="print where the time went, and save it as .json or .svg")
    add("--explain", action="store_true", help="print the plan for the first input")


def main(options: argparse.Namespace) -> int:
    if options.profile is not None:
        parent = check_profile_path(options.profile).parent
        if not (parent.is_dir() or parent == options.output):
            raise ValidationError(f"there is no folder for the profile {options.profile}")
    found = find_inputs(options.inputs, options.output)
    work = load_work(options.work)
    folder = OutputFolder(options.output, found.inputs)
    batch = _Batch(work, folder, options.device, _IMAGE_MODES[options.images], options.explain)
    for path, problem in found.problems:
        batch.fail(path, problem)
    try:
        trio.run(batch.run, found.inputs, options.profile)
    except BaseExceptionGroup as group:  # Ctrl-C, or an error that no one file is to blame for
        raise group.exceptions[0] from None
    notes = [f"{batch.written:,} written to {options.output}"]
    notes += [f"{batch.failed:,} failed"] if batch.failed else []
    notes += [f"{found.ignored:,} of other types ignored"] if found.ignored else []
    print(", ".join(notes))
    return 1 if batch.failed else 0


@attrs.define
class _Batch:
    """Only the trio thread touches it."""

    work: Work
    folder: OutputFolder
    device: str | list[str] | None
    image_mode: str | None
    owes_explanation: bool
    written: int = 0
    failed: int = 0

    async def run(self, inputs: list[InputFile], profile_path: str | None) -> None:
        async with open_scheduler([Cpu()] if self.device == "cpu" else None) as scheduler:
            if self.device is not None:
                _ = scheduler.devices  # from here on, it knows which of them work
            async with scheduler.map(self.work, (), device=self.device):
                pass  # a wrong --device is refused here once, not for every file
            self.folder.create()
            profile, waiting = scheduler.profile(), iter(inputs)
            recording = profile if profile_path else contextlib.nullcontext()
            with _progress_bar(len(inputs)) as advance, recording:
                async with trio.open_nursery() as nursery:
                    # Enough files at once that reading, computing and writing overlap.
                    for _ in range(usable_cores() + 4):
                        nursery.start_soon(self._work_through, scheduler, waiting, advance)
        if profile_path:
            print(profile)
            profile.save(profile_path)

    def fail(self, path: Path, problem: str) -> None:
        self.failed += 1
        print(f"treadle: {path}: {problem}", file=sys.stderr)

    async def _work_through(
        self, scheduler: Scheduler, waiting: Iterator[InputFile], advance: Callable[[], None]
    ) -> None:
        for each in waiting:
            try:
                await self._process(scheduler, each)
                self.written += 1
            except MissingExtraError:
                raise
            except Exception as error:
                self.fail(each.path, one_line(error))
            advance()

    async def _process(self, scheduler: Scheduler, each: InputFile) -> None:
        work, arrays = bind(self.work, await scheduler.run(read_input, each.path, self.image_mode))
        if self.owes_explanation:
            plan = await scheduler.explain(work, *arrays, device=self.device)
            if self.owes_explanation:  # another file's may have come meanwhile
                self.owes_explanation = False
                print(f"{each.path}: {plan}")
        result = await scheduler.run(work, *arrays, device=self.device)
        await scheduler.run(self.folder.write_result, each.name, result)


@contextlib.contextmanager
def _progress_bar(total: int) -> Generator[Callable[[], None]]:
    """Drawn on a terminal only, so that a log gets nothing but the errors."""
    from rich import console, progress  # slow to load, and the other commands needn't wait

    terminal = console.Console(stderr=True, soft_wrap=True)
    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=terminal,
        disable=not terminal.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
