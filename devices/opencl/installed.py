"""What can be known about this machine's OpenCL drivers without loading any."""

import contextlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np

#: How the environment variables that steer loaders and drivers begin.
_SETTINGS = (
    *("OCL", "OPENCL_", "LD_", "CL_CONFIG_", "POCL_", "RUSTICL_"),
    *("CUDA_VISIBLE", "ROCR_VISIBLE", "GPU_DEVICE_"),
)


def driver_libraries() -> list[str]:
    """The libraries that Linux's OpenCL loaders would try, as their `.icd` files name them."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    usual = [Path(root, "etc/OpenCL/vendors") for root in ("/", sys.prefix, sys.base_prefix)]
    places = [Path(chosen)] if chosen else usual
    if (pyopencl := importlib.util.find_spec("pyopencl")) and pyopencl.origin:
        places.append(Path(pyopencl.origin).with_name(".libs"))  # its wheel's loader looks here
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    for place in places:
        if ".so" in place.suffixes:
            libraries.append(str(place))
        with contextlib.suppress(OSError):
            for file in [place] if place.suffix == ".icd" else sorted(place.glob("*.icd")):
                with contextlib.suppress(OSError):
                    libraries.append(os.fsdecode(file.read_bytes()).strip())
    return list(dict.fromkeys(filter(None, libraries)))


def driver_environment() -> str:
    """All but a driver's own version that may change what it builds, for the keys of the store."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    settings.pop("POCL_CACHE_DIR", None)
    # Machines with different processors may share a home folder.
    instructions = np.show_config("dicts").get("SIMD Extensions")
    # PoCL links each kernel with the `ld` on the path, and aborts the process if there is none.
    return repr((sorted(settings.items()), instructions, shutil.which("ld")))
