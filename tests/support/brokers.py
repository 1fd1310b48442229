"""Servers on loopback that take published messages: a real MQTT broker, and an HTTP server."""

import getpass
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress
from typing import NamedTuple

from local_rtsp import free_port
from paho.mqtt.client import MQTT_ERR_SUCCESS, CallbackAPIVersion, Client

from tests.support.cameras import PATIENCE, wait_until
from tests.support.environment import missing


class Received(NamedTuple):
    target: str
    line: dict
    headers: dict


class Mosquitto:
    """A broker with two listeners. `settings` apply to that on `port`, and `subscribe` uses the other."""

    def __init__(self, folder, *settings):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not self._program:
            missing("there is no MQTT broker; install Debian's mosquitto")
        self.port, self._open_port = free_port(), free_port()
        self._config, self._process, self._clients = folder / "mosquitto.conf", None, []
        lines = [f"user {getpass.getuser()}", "per_listener_settings true", "max_queued_messages 0"]
        lines += ["persistence true", f"persistence_location {folder}/"]
        lines += [f"listener {self._open_port} 127.0.0.1", "allow_anonymous true"]
        lines += [f"listener {self.port} 127.0.0.1", *(settings or ["allow_anonymous true"])]
        self._config.write_text("\n".join(lines) + "\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.disconnect()
        self.stop()
        for client in self._clients:
            client.loop_stop()

    def start(self):
        """Returns once the broker answers a client. It listens earlier, but can then still lose a SIGTERM."""
        self._process = subprocess.Popen([self._program, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)
        probe = Client(CallbackAPIVersion.VERSION2)
        probe.connect("127.0.0.1", self._open_port)
        wait_until(lambda: probe.loop() == MQTT_ERR_SUCCESS and probe.is_connected())
        probe.disconnect()

    def _is_listening(self):
        assert self._process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def signal(self, number):
        self._process.send_signal(number)

    def stop(self):
        """Ends the broker, which saves its subscriptions for the next `start`."""
        self.signal(signal.SIGCONT)
        self._process.terminate()
        try:
            self._process.wait(PATIENCE)
        finally:
            self._process.kill()

    def subscribe(self):
        """Returns a list that gains every message, also those that come just after a restart."""
        received, ready = [], threading.Event()
        client = Client(CallbackAPIVersion.VERSION2, uuid.uuid4().hex, clean_session=False)
        client.on_message = lambda _, __, m: received.append(
            Received(m.topic, json.loads(m.payload), {"qos": m.qos, "retain": m.retain})
        )
        client.on_subscribe = lambda *_: ready.set()
        client.reconnect_delay_set(0.05, 0.05)
        client.connect("127.0.0.1", self._open_port)
        client.subscribe("#", 2)
        client.loop_start()
        self._clients.append(client)
        assert ready.wait(PATIENCE)
        return received


@contextmanager
def webhook(answer=lambda line, closing: 204, tls=None, port=0):
    """Yields a server's port and a list of its requests. `answer` returns a status, or one with a dict of headers."""
    received, closing = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            line = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.append(Received(self.path, line, self.headers))
            status, headers = given if isinstance(given := answer(line, closing), tuple) else (given, {})
            with suppress(OSError):
                self.send_response(status)
                for name, value in ({"Content-Length": "0"} | headers).items():
                    self.send_header(name, value)
                self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.server_port, received
        finally:
            closing.set()
            server.shutdown()
            thread.join()
