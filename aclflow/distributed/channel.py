"""The connection between the caller and one worker process."""

from __future__ import annotations

import os
import pickle
import socket
import struct
from typing import Any

from .messages import Report
from .serialization import pack_report
from .shared_memory import MOST_NEW_SEGMENTS, SegmentReader, SegmentWriter

_HEADER = struct.Struct("=QQ")  # the sizes of the note about shared memory, and of the message
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a Unix socket that carries pickled messages. The large arrays of a `Report` go in shared memory.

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
        data = memoryview(b"".join([_HEADER.pack(len(note), len(body)), note, body]))
        try:
            sent = socket.send_fds(self._socket, [data[:1]], descriptors) if descriptors else 0
            self._socket.sendall(data[sent:], _NO_SIGNAL)
        except ConnectionError as error:
            raise EOFError from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self) -> Any:
        descriptors: list[int] = []
        try:
            header, descriptors, *_ = socket.recv_fds(self._socket, _HEADER.size, MOST_NEW_SEGMENTS)
            note_size, body_size = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
            data, arrays = memoryview(self._read(note_size + body_size)), []
            if note_size:
                transfer, released = pickle.loads(data[:note_size])
                self._writer.released += released
                arrays = self._reader.arrays(transfer, descriptors)
        except ConnectionError as error:
            raise EOFError from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return pickle.loads(data[note_size:], buffers=arrays)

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
