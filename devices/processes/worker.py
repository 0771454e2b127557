"""One worker process, from the scheduler's side."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

from ...errors import DeviceError
from .messages import Channel

# A fresh interpreter, as threads and drivers don't survive a fork. It never runs the user's script.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:];"
    f" from {__package__}.serving import main; main(*map(int, sys.argv[1:3]))"
)
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Worker:
    """One thread at a time talks to it, but any may kill it.

    The lock keeps a signal from following the process's id once that is free for another.
    """

    def __init__(self, library_threads: int) -> None:
        """The process lives no longer than the calling thread."""
        self.has_replied = False
        self._path: list[str] | None = None
        self._lock = threading.Lock()
        is_limited = any(name in os.environ for name in _THREAD_SETTINGS)
        limits = dict.fromkeys(() if is_limited else _THREAD_SETTINGS, str(library_threads))
        try:
            with contextlib.ExitStack() as on_failure:
                ours, theirs = socket.socketpair()
                on_failure.enter_context(ours)
                with theirs:
                    arguments = map(str, (theirs.fileno(), os.getpid(), *sys.path))
                    self._process = subprocess.Popen(
                        [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                        stdin=subprocess.DEVNULL,
                        env=os.environ | limits,
                        pass_fds=[theirs.fileno()],
                        process_group=0,  # out of the reach of a terminal's Ctrl-C
                    )
                on_failure.pop_all()
        except OSError as error:
            raise DeviceError(f"can't start a worker process: {error}") from error
        self.channel = Channel(ours)

    def new_path(self) -> list[str] | None:
        """`sys.path`, unless the worker has been given it as it is."""
        if sys.path == self._path:
            return None
        self._path = list(sys.path)
        return self._path

    def ask_to_exit(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """Kills it and the processes that it started, without waiting."""
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> str:
        """Kills it, blocks until it is gone, and says how it ended."""
        self.kill()
        with contextlib.suppress(ChildProcessError):  # outside the lock, as it may take a while
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            status = self._process.wait()
        self.channel.socket.close()
        if status >= 0:
            return f"exited with status {status}"
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        hint = ", perhaps for want of memory" if -status == signal.SIGKILL else ""
        return f"was killed by {name}{hint}"
