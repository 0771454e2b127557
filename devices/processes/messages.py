"""What a scheduler and a worker process say to each other, and the socket that carries it.

The scheduler sends a `Request`, and the worker a `Reply`, as plain tuples, which pickle faster.
In between, a worker with large results sends a list of their sizes, and is told for each whether a
segment comes with the answer.
"""

import array
import math
import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.info import Array, DType, Shape, Strides

#: The most descriptors in one message. Linux allows 253.
MOST_FILES = 64

_LENGTH = struct.Struct("Q")
_FIRST_READ = 1 << 16
_ROOM_FOR_FILES = socket.CMSG_SPACE(MOST_FILES * array.array("i").itemsize)
_CLOSE_ON_EXEC, _NO_SIGNAL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)


class SharedArray(NamedTuple):
    """An array in one of a message's files. The offset and the strides are in bytes."""

    file: int
    offset: int
    shape: Shape
    dtype: DType
    strides: Strides
    writable: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Request(NamedTuple):
    name: str
    #: `sys.path`, if it has changed.
    path: list[str] | None
    #: The pickle that `Call.pack` makes, and its attachments.
    task: bytes
    arrays: list[SharedArray]


class Reply(NamedTuple):
    #: The pickle that `Call.unpack` reads, and its attachments: placed, or here themselves.
    outcome: bytes
    arrays: list[SharedArray | Array]
    #: The request's files in which the worker still has an array.
    retained: list[int]
    #: When the worker began, on a clock that all processes share.
    start: float
    #: The module for want of which it couldn't load the task.
    missing: str | None


class Channel:
    """One end of a socket. The two ends take turns, so a read never meets a second message."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever `setdefaulttimeout` says
        self.socket = connection
        self._buffer = memoryview(bytearray(_FIRST_READ))

    def send(self, message: Any, files: Sequence[int] = ()) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if files else []
        sent = self.socket.sendmsg([_LENGTH.pack(len(body)), body], rights, _NO_SIGNAL)
        if (sent := sent - _LENGTH.size) < len(body):
            self.socket.sendall(memoryview(body)[sent:], _NO_SIGNAL)

    def receive(self) -> tuple[Any, Sequence[int]]:
        """A message, and descriptors for the caller to close.

        If the other end is gone this raises `EOFError`, or `ConnectionResetError` if that end left
        some of our last message unread.
        """
        count, rights, _, _ = self.socket.recvmsg_into(
            [self._buffer], _ROOM_FOR_FILES, _CLOSE_ON_EXEC
        )
        if count < _LENGTH.size:
            raise EOFError
        (length,), body = _LENGTH.unpack_from(self._buffer), self._buffer[_LENGTH.size : count]
        if len(body) < length:
            body = self._read_rest(body, length)
        return pickle.loads(body), array.array("i", rights[0][2]) if rights else ()

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the end, arrives in that time."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def _read_rest(self, first: memoryview, length: int) -> memoryview:
        body, done = np.empty(length, np.uint8).data, len(first)
        body[:done] = first
        while done < length:
            if not (count := self.socket.recv_into(body[done:], 0, socket.MSG_WAITALL)):
                raise EOFError
            done += count
        return body
