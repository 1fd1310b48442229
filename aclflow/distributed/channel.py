"""The connection between the caller and one worker process."""

from __future__ import annotations

import os
import pickle
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

from ..graph.errors import Error
from .messages import Report
from .serialization import pack_report, unpack_message
from .shared_memory import SegmentReader, SegmentWriter

_HEADER = struct.Struct("=QQ")  # the sizes of the note about shared memory, and of the message
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_BUFFER_BYTES = 1 << 20


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Returns two connected sockets, which pass small messages at once and have room for large ones."""
    ends = socket.socketpair()
    if sys.platform != "linux":
        for end in ends:
            with suppress(OSError):
                for option in socket.SO_SNDBUF, socket.SO_RCVBUF:  # macOS has 8 KiB
                    end.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
            if end.family in (socket.AF_INET, socket.AF_INET6):  # as on Windows
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


class Channel:
    """One end of a socket that carries pickled messages. On Linux, a `Report`'s large arrays go in shared memory.

    One thread may send while another receives. Both raise `EOFError` once the other process has gone.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # The program may have set a default timeout.
        self._socket, self.fileno = connection, connection.fileno
        self._writer, self._reader = SegmentWriter(), SegmentReader()

    def send(self, message: object) -> None:
        if isinstance(message, Report):
            body = pack_report(message, self._writer.put)
        else:
            body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        transfer, descriptors = self._writer.flush()
        released = [self._reader.released.popleft() for _ in range(len(self._reader.released))]
        note = pickle.dumps((transfer, released)) if released or any(transfer) else b""
        try:
            self._socket.sendall(b"".join([_HEADER.pack(len(note), len(body)), note, body]), _NO_SIGNAL)
            if sys.platform == "linux":
                # They go one by one, so that the receiver needs room for only one.
                for descriptor in descriptors:
                    socket.send_fds(self._socket, [b"!"], [descriptor])
        except ConnectionError as error:
            raise EOFError from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self) -> Any:
        try:
            note_size, body_size = _HEADER.unpack(self._read(_HEADER.size))
            data, arrays = memoryview(self._read(note_size + body_size)), []
            if note_size:
                transfer, released = pickle.loads(data[:note_size])
                self._writer.released += released
                for number, size in transfer.new:
                    self._receive_segment(number, size)
                arrays = self._reader.arrays(transfer)
        except ConnectionError as error:
            raise EOFError from error
        return unpack_message(data[note_size:], arrays)

    def _receive_segment(self, number: int, size: int) -> None:
        if sys.platform != "linux":
            raise NotImplementedError("only Linux makes segments")
        byte, descriptors, *_ = socket.recv_fds(self._socket, 1, 1)
        if not byte:
            raise EOFError
        if not descriptors:  # The kernel drops one for which this process has no room.
            raise Error("a result cannot be received, since too many files are open; raise `ulimit -n`")
        try:
            self._reader.add(number, descriptors[0], size)
        finally:
            os.close(descriptors[0])

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def close(self) -> None:
        self._socket.close()
        self._reader.close()
