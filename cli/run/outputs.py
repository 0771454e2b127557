"""The results of `treadle run`: each appears whole or not at all, and none replaces an input."""

import contextlib
import uuid
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from ...errors import ValidationError
from ...memory.info import Array
from .inputs import InputFile


class OutputFolder:
    """Nothing in it changes, so any thread may write."""

    def __init__(self, path: Path, inputs: Sequence[InputFile]) -> None:
        self._path = path
        self._inputs = {_identity(each.path) for each in inputs}

    def create(self) -> None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValidationError(
                f"can't make the folder {self._path}: {error.strerror}"
            ) from error

    def write_result(self, name: Path, result: Any) -> None:
        """One array becomes `.npy`; several, or a dict of them, `.npz`."""
        arrays = list(_named_arrays(result, ()))
        if not arrays:
            raise ValidationError("the work returned no arrays")
        if len(arrays) == 1 and not isinstance(result, Mapping):
            with self._new_file(f"{name}.npy") as file:
                np.save(file, arrays[0][1], allow_pickle=False)
            return
        # `np.savez` would take arrays named "file" or "allow_pickle" for its own arguments.
        with self._new_file(f"{name}.npz") as file, zipfile.ZipFile(file, "w") as archive:
            for key, array in arrays:
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    @contextlib.contextmanager
    def _new_file(self, name: str) -> Generator[IO[bytes]]:
        target = self._path / name
        if target.exists() and _identity(target) in self._inputs:
            raise ValidationError(
                f"its result would overwrite the input {target}: choose another -o"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with unfinished.open("xb") as file:
                yield file
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)


def _identity(path: Path) -> tuple[int, int]:
    """The same through any link or spelling."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _named_arrays(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping):
        for key, item in cast(Mapping[Any, Any], value).items():
            yield from _named_arrays(item, (*keys, str(key)))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(cast(Sequence[Any], value)):
            yield from _named_arrays(item, (*keys, f"arr_{index}"))
    elif (array := np.asarray(value)).dtype.hasobject:
        raise ValidationError(
            f"the work returned a {type(value).__name__}, not an array of numbers"
        )
    else:
        yield ".".join(keys), array
