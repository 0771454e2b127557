"""Whether a device works, found out where a crash can't hurt and remembered for each driver."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import platformdirs

_TRIAL = Path(__file__).with_name("trial.py")
_TRIAL_SECONDS = 20
# A failure may be the machine's bad moment, but a hang is too dear to meet at every start.
_FAILURE_REMEMBERED_SECONDS = 600
_DRIVER_SETTINGS = ("POCL_", "OCL_", "OPENCL_", "CUDA_VISIBLE", "LD_")
_FAILED = "failed: "


class Verdict(NamedTuple):
    #: Why the device can't be used, if it can't.
    fault: str | None
    is_coherent: bool = False


def verdict_on(driver: str, position: tuple[int, int], fresh: bool = False) -> Verdict:
    """`driver` names the device, its driver and their versions."""
    record = _record_for(driver)
    outcome = None if fresh else _recall(record)
    if outcome is None:
        outcome = _run_trial(position)
        _remember(record, outcome)
    if outcome.startswith(_FAILED):
        return Verdict(outcome.removeprefix(_FAILED))
    return Verdict(None, outcome == "coherent")


def _record_for(driver: str) -> Path:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_DRIVER_SETTINGS))
    # PoCL links each kernel with the `ld` on the path, and aborts the process if there is none.
    key = repr((driver, settings, shutil.which("ld"), _TRIAL.read_bytes()))
    return platformdirs.user_cache_path("treadle") / hashlib.sha256(key.encode()).hexdigest()


def _recall(record: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        outcome = record.read_text()
        is_recent = time.time() - record.stat().st_mtime < _FAILURE_REMEMBERED_SECONDS
        if outcome in ("coherent", "separate") or (outcome.startswith(_FAILED) and is_recent):
            return outcome
    return None


def _remember(record: Path, outcome: str) -> None:
    with contextlib.suppress(OSError):  # without a cache, the next start is only slower
        record.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as draft:
            draft.write(outcome)
        os.replace(draft.name, record)


def _run_trial(position: tuple[int, int]) -> str:
    with subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.{_TRIAL.stem}", *map(str, position)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as trial:
        try:
            output, errors = trial.communicate(timeout=_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(trial.pid, signal.SIGKILL)
            return f"{_FAILED}its first kernel hung for {_TRIAL_SECONDS} seconds"
    if trial.returncode == 0:
        return "coherent" if "coherent" in output.split() else "separate"
    how = f"crashed ({signal.strsignal(-trial.returncode)})" if trial.returncode < 0 else "failed"
    last_words = " ".join(errors.split())[-200:]
    hint = "" if shutil.which("ld") else "; there is no `ld` on the PATH, so install binutils"
    return f"{_FAILED}its first kernel {how}{': ' * bool(last_words)}{last_words}{hint}"
