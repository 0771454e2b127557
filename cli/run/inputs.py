"""The `INPUT`s of `treadle run`: finding them, giving each a name of its own, and reading them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

from ...errors import ValidationError
from ...interop.images import IMAGE_SUFFIXES, read_image
from ...memory.info import Array

_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}


class InputFile(NamedTuple):
    path: Path
    #: Where its result goes in the output folder, less the extension.
    name: Path


@attrs.define
class Found:
    inputs: list[InputFile] = attrs.field(factory=list[InputFile])
    problems: list[tuple[Path, str]] = attrs.field(factory=list[tuple[Path, str]])
    #: Files in the folders that are neither arrays nor images.
    ignored: int = 0


def find_inputs(given: Sequence[Path], output: Path) -> Found:
    found = Found()
    unique: dict[str, InputFile] = {}
    for path in given:
        if path.is_dir():
            inputs = [
                InputFile(file, file.relative_to(path)) for file in _search(path, output, found)
            ]
            if not inputs:
                found.problems.append((path, "there are no .npy, .npz or image files in it"))
        else:
            inputs = [InputFile(path, Path(path.name))]
        for each in inputs:
            if each.path.is_file():
                unique.setdefault(os.path.abspath(each.path), each)
            else:
                problem = "not a regular file" if each.path.exists() else "no such file or folder"
                found.problems.append((each.path, problem))
    found.inputs = _named_apart(unique)
    return found


def _search(folder: Path, output: Path, found: Found) -> Iterator[Path]:
    """Leaves out hidden files, and the results of an earlier run."""

    def unreadable(error: OSError) -> None:
        found.problems.append((Path(error.filename), str(error.strerror)))

    results = output.resolve()
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        folders[:] = [name for name in _visible(folders) if Path(parent, name).resolve() != results]
        for name in _visible(files):
            if Path(name).suffix.lower() in _SUFFIXES:
                yield Path(parent, name)
            else:
                found.ignored += 1


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _named_apart(inputs: dict[str, InputFile]) -> list[InputFile]:
    """Each gets the shortest name that no other has. The keys are their absolute paths."""
    root = os.path.commonpath(list(map(os.path.dirname, inputs))) if inputs else ""
    choices = [
        [each.name.with_suffix(""), each.name, Path(path).relative_to(root)]
        for path, each in inputs.items()
    ]
    while True:
        takers = Counter(_as_compared(names[0]) for names in choices)
        clashing = [names for names in choices if takers[_as_compared(names[0])] > 1]
        if not clashing:
            return [InputFile(e.path, n[0]) for e, n in zip(inputs.values(), choices, strict=True)]
        for number, names in enumerate(clashing, 1):
            spent = names.pop(0)
            if not names:  # the paths differ only in case or in how accents are spelled
                names.append(Path(f"{spent}-{number}"))


def _as_compared(name: Path) -> str:
    """By the file systems of macOS and Windows, where the results may end up."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def read_input(path: Path, image_mode: str | None) -> Array | dict[str, Array]:
    # Not `np.load`, which takes any damaged file for a pickle and advises allowing those.
    match path.suffix.lower():
        case ".npy":
            return np.asarray(np.lib.format.open_memmap(path, "r"))
        case ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays: dict[str, Array] = dict(archive)
            if not arrays or any(isinstance(member, bytes) for member in arrays.values()):
                raise ValidationError("the archive must hold arrays, and nothing else")
            return arrays
        case _:
            return read_image(path, image_mode)
