"""Runs a device's probe in another process, and stores the result for its driver."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import DeviceError
from ... import kernel_store
from ..installed import driver_environment

PROBE_SECONDS = 20
_PROBE = Path(__file__).with_name("probe.py")
# A failure may be transient, but waiting for a hung driver at every start would be too slow.
_FAILURE_REMEMBERED_SECONDS = 600
_ANSWER = "treadle's answer: "


class ProbeResult(NamedTuple):
    #: Why the device can't be used, if it can't.
    fault: str | None
    #: Whether kernels and the host see each other's writes to host memory with no call between.
    is_coherent: bool = False
    #: Whether float32 division is correctly rounded, though the driver doesn't advertise that.
    divides_exactly: bool = False


def probe_result(identity: str, position: tuple[int, int], fresh: bool = False) -> ProbeResult:
    """`identity` names the device, its driver and their versions."""
    if not fresh and (known := recall(identity)) is not None:
        return ProbeResult(*known)
    try:
        result = ProbeResult(*ask_script(_PROBE.stem, position, PROBE_SECONDS))
    except DeviceError as error:
        hint = "" if shutil.which("ld") else "; there is no `ld` on the PATH, so install binutils"
        result = ProbeResult(f"{error}{hint}")
    remember(identity, result, is_failure=result.fault is not None)
    return result


def recall(subject: str) -> Any | None:
    if (stored := kernel_store.load(_key_of(subject))) is None:
        return None
    finding, is_failure, when, interpreter = json.loads(stored)
    is_stale = abs(time.time() - when) > _FAILURE_REMEMBERED_SECONDS
    return None if is_failure and (is_stale or interpreter != sys.executable) else finding


def remember(subject: str, finding: Any, is_failure: bool) -> None:
    record = [finding, is_failure, time.time(), sys.executable]
    kernel_store.save(_key_of(subject), json.dumps(record).encode())


def ask_script(module: str, arguments: tuple[object, ...], seconds: float) -> Any:
    """Runs a module of this package in a new process, and returns what it passes to `answer`.

    Only that counts as success: where SIGCHLD is ignored, even a crash has an exit status of 0.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise DeviceError("it can't be probed, as sys.executable names no Python interpreter")
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise DeviceError(f"its probe couldn't start: {error}") from None
    with process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(AttributeError, OSError):
                os.killpg(process.pid, signal.SIGKILL)  # the driver's linker too
            process.kill()
            raise DeviceError(f"its probe hung for {seconds} seconds") from None
    status = process.returncode
    if status == 0 and _ANSWER in output:
        return json.loads(output.partition(_ANSWER)[2].splitlines()[0])
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
    stderr_tail = " ".join(errors.split())[-200:]
    raise DeviceError(f"its probe {how}{': ' * bool(stderr_tail)}{stderr_tail}")


def answer(finding: Any) -> None:
    print(_ANSWER + json.dumps(finding), flush=True)


def _key_of(subject: str) -> str:
    return repr(("probe", subject, driver_environment(), _PROBE.read_bytes()))
