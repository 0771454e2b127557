"""What can be known about this machine's OpenCL drivers without loading any."""

import contextlib
import glob
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

#: Which devices are meant. Accelerators count as GPUs.
Kinds: TypeAlias = Literal["all", "gpus", "cpus"]

#: Drivers that are often installed where there is no GPU, and the files by which they reach one.
_MAY_BE_FOR_CPU = re.compile("pocl|intelocl|rusticl|mesa", re.IGNORECASE)
_GPU_NODES = ("/dev/dri/renderD*", "/dev/nvidia*", "/dev/nvhost*", "/dev/kfd", "/dev/dxg")
#: How the environment variables that steer loaders and drivers begin.
_SETTINGS = (
    *("OCL", "OPENCL_", "LD_", "CL_CONFIG_", "POCL_", "RUSTICL_"),
    *("CUDA_VISIBLE", "ROCR_VISIBLE", "GPU_DEVICE_"),
)


def may_have_driver() -> bool:
    return sys.platform != "linux" or bool(driver_libraries())


def may_have_gpu() -> bool:
    """False only if no registered driver could offer anything but the CPU."""
    if sys.platform != "linux":
        return True
    libraries = driver_libraries(with_wheels=False)
    if any(not _MAY_BE_FOR_CPU.search(Path(each).name) for each in libraries):
        return True
    return bool(libraries) and any(map(glob.glob, _GPU_NODES))


def driver_libraries(with_wheels: bool = True) -> list[str]:
    """The libraries that Linux's OpenCL loaders would try. The wheel's PoCL is only for CPUs."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    usual = [Path(root, "etc/OpenCL/vendors") for root in ("/", sys.prefix, sys.base_prefix)]
    places = [Path(chosen), usual[0] / chosen] if chosen else usual
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    if chosen and ".so" in Path(chosen).suffixes:
        libraries.append(chosen)
    for place in places:
        libraries += _named_in(place)
    if with_wheels and (pyopencl := importlib.util.find_spec("pyopencl")) and pyopencl.origin:
        folder = Path(pyopencl.origin).with_name(".libs")
        libraries += [str(folder / name) for name in _named_in(folder)]
    return list(dict.fromkeys(filter(None, libraries)))


def driver_files() -> list[tuple[str, float | None]]:
    """Each library and its age. One that is named without a folder has that of Linux's index."""
    files: list[tuple[str, float | None]] = []
    for library in driver_libraries():
        try:
            changed = os.stat(library if os.path.isabs(library) else "/etc/ld.so.cache").st_mtime
        except OSError:
            changed = None
        files.append((library, changed))
    return files


def _named_in(place: Path) -> Iterator[str]:
    """The libraries that an `.icd` file names, or a folder of them."""
    with contextlib.suppress(OSError):
        for file in [place] if place.suffix == ".icd" else sorted(place.glob("*.icd")):
            with contextlib.suppress(OSError):
                yield os.fsdecode(file.read_bytes()).strip()


def driver_environment() -> str:
    """All but a driver's own version that may change what it builds, for the keys of the store."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    settings.pop("POCL_CACHE_DIR", None)
    # Machines with different processors may share a home folder.
    instructions = np.show_config("dicts").get("SIMD Extensions")
    # PoCL links each kernel with the `ld` on the path, and aborts the process if there is none.
    return repr((sorted(settings.items()), instructions, shutil.which("ld")))
