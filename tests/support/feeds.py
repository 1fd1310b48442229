"""Peers for the tests of feeds, which know only socket, msgpack and msgpack-numpy."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

import msgpack
import msgpack_numpy

PATIENCE = 30


def pack(message):
    return msgpack.packb(message, default=msgpack_numpy.encode)


def messages(file):
    return msgpack.Unpacker(file, object_hook=msgpack_numpy.decode, max_buffer_size=0)


def loopback():
    server = socket.create_server(("127.0.0.1", 0))
    server.settimeout(PATIENCE)
    return server


def address_of(server, scheme="tcp"):
    return f"{scheme}://127.0.0.1:{server.getsockname()[1]}"


class Client:
    """On a connection to `where`: a listening socket, a Unix socket's path, or one that is made already."""

    def __init__(self, where=None, connection=None):
        self.socket = connection or socket.socket(getattr(where, "family", socket.AF_UNIX))
        self.socket.settimeout(PATIENCE)
        if connection is None:
            self.socket.connect(where.getsockname() if isinstance(where, socket.socket) else str(where))
        self.messages = messages(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def read(self, size):
        return self.socket.recv(size)

    def send(self, **message):
        self.socket.sendall(pack(message))

    def ask(self, **message):
        self.send(**message)
        return next(self.messages)

    def is_closed(self):
        with suppress(ConnectionResetError):
            return self.socket.recv(1) == b""
        return True


@contextmanager
def serving(graph, device="cpu"):
    """A run whose results are thrown away. It must not fail."""
    failures = []

    def drain():
        try:
            run.wait()
        except Exception as error:
            failures.append(error)

    with graph.run(device) as run:
        (thread := threading.Thread(target=drain)).start()
        yield run
    thread.join()
    assert not failures


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
