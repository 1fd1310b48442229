"""Publishes video to an RTSP server, on threads that the graph never waits for."""

from __future__ import annotations

import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import av

from ...graph.errors import SinkError
from ...graph.protocols import Sink
from ...graph.values import FrameInfo
from ...system.children import own_group
from ...system.cores import usable_cores
from ...system.warning_limiter import WarningLimiter
from ..files import source_failure
from ..locations import Location, locate_address
from . import rtsp_relay
from .encoder import Muxer, OneSource, Shot, VideoEncoder
from .encoding import Encoding
from .frame_sound import SoundCollector

SOURCE_FIELD = "{source}"
_CODECS = "h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video", "mpeg1video"
_KEY_SECONDS = 1.0  # the longest that a viewer waits for a first picture
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_QUEUE_SECONDS, _QUEUE_BYTES = 3.0, 64 << 20  # enough for the time that connecting takes
_CLOSING_SECONDS, _POLL_SECONDS = 3.0, 0.25
_UNSAFE = re.compile(r"^\.|[^A-Za-z0-9_.~-]")


class _Relay(Muxer):
    """One connection to the server, which a child process holds. A write to one that has failed raises `OSError`."""

    def __init__(self, address: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", rtsp_relay.__file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            **own_group(),  # Ctrl-C is for the caller, which then ends the stream.
        )
        self._pipe = _Pipe(self._process)
        self._pipe.write(f"{address}\n".encode())
        options = {"flush_packets": "1", "write_index": "0", "max_interleave_delta": "1"}
        self.container = av.open(self._pipe, "w", "nut", container_options=options)

    def write(self, packet: av.Packet[Any]) -> None:
        self.container.mux(packet)
        self.save()

    def save(self) -> None:
        if self._pipe.is_broken or self._process.poll() is not None:
            raise BrokenPipeError

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.container.close()

    def outcome(self) -> tuple[bool, str | None]:
        """Waits for the child to end. Returns whether the server accepted the stream, and why it failed, if it did."""
        said = self._process.communicate()[0].decode(errors="replace")
        reason = said.removeprefix(rtsp_relay.ACCEPTED) or "the connection was given up"
        return said.startswith(rtsp_relay.ACCEPTED), reason if self._process.returncode else None


class _Pipe:
    """The child's standard input, as a muxer's file. It notes a failure, since PyAV would print an exception."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None
        self._file, self.is_broken = process.stdin, False

    def write(self, data: bytes) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except (OSError, ValueError):
            self.is_broken = True
        return len(data)


def _pass_on_sound(dropped: Shot, following: Shot) -> None:
    """Gives the next frame the last seconds of a dropped one's sound, so that a slow encoder leaves no gaps in it."""
    old, new = dropped.companion.sound, following.companion.sound
    if old is not None and new is not None and old.format.serial == new.format.serial:
        new.packets[:0] = [each for each in old.packets if each.time > new.time - _QUEUE_SECONDS]


class _Publisher:
    """Encodes and sends one stream on a thread of its own, over as many connections as it takes.

    Each connection has a new encoder, so it begins with a key frame. Frames wait in a bounded queue, and `dropped`
    counts those that left it unsent. `failure` is set if the encoder refuses the pictures.
    """

    def __init__(self, location: Location, encoding: Encoding, threads: Callable[[], int]) -> None:
        self.location, self._encoding, self._threads = location, encoding, threads
        self.dropped, self._collector = 0, SoundCollector(encoding.sound_from)
        self.failure: str | None = None
        self._queue: deque[Shot] = deque()
        self._changed, self._warnings = threading.Condition(), WarningLimiter()
        self._is_ending = self._is_abandoned = self._is_stopped = False
        self._relay: _Relay | None = None
        self._logged: str | None = None
        self.thread = threading.Thread(target=self._run, name="aclflow rtsp", daemon=True)
        self.thread.start()

    def put(self, frame: FrameInfo) -> None:
        shot = Shot.of(frame, self._collector)
        most = max(2, _QUEUE_BYTES // shot.nbytes)
        with self._changed:
            queue = self._queue
            queue.append(shot)
            while len(queue) > most or shot.arrived - queue[0].arrived > _QUEUE_SECONDS:
                _pass_on_sound(queue.popleft(), queue[0])
                self.dropped += 1
            self._changed.notify()

    def end(self) -> None:
        """Has the thread send what is waiting, if it has a connection, and then end."""
        with self._changed:
            self._is_ending = True
            self._changed.notify()

    def abandon(self, *, is_stopped: bool = False) -> None:
        """Has the thread end without sending anything more. That is no failure if the run `is_stopped`."""
        with self._changed:
            self._is_stopped = is_stopped
            self._is_ending = self._is_abandoned = True
            if self._relay is not None:
                self._relay.kill()
            self._changed.notify()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while self._wait_for_frame(None) and not self._is_abandoned:
                began = time.monotonic()
                if (reason := self._probe() or self._publish()) is None:
                    return
                if reason != self._logged:
                    self._warnings.warn(
                        f"cannot publish to {self.location.shown!r}: {reason}; frames are dropped until it works"
                    )
                self._logged = reason
                pause = _FIRST_PAUSE if time.monotonic() - began > 2 * _LONGEST_PAUSE else pause
                with self._changed:
                    if self._changed.wait_for(lambda: self._is_ending, pause * random.uniform(0.8, 1)):
                        return
                    self._drop_queued()  # A viewer wants the present.
                pause = min(2 * pause, _LONGEST_PAUSE)
        except SinkError as error:
            self.failure = str(error)
        except av.FFmpegError as error:
            self.failure = f"FFmpeg cannot encode the video for {self.location.shown!r}: {error.strerror}"
        finally:
            with self._changed:
                self._drop_queued()

    def _drop_queued(self) -> None:
        self.dropped += len(self._queue)
        self._queue.clear()

    def _wait_for_frame(self, seconds: float | None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_ending, seconds)
            return bool(self._queue)

    def _probe(self) -> str | None:
        """Returns why the server cannot be reached, if so. This spares starting a process for each attempt."""
        try:
            socket.create_connection(self.location.rtsp_server, rtsp_relay.TIMEOUT).close()
        except OSError as error:
            return error.strerror or "it does not answer"
        return None

    def _publish(self) -> str | None:
        """Sends frames over one connection. Returns why it failed, or None if the stream has ended."""
        try:
            relay = _Relay(self.location.target)
        except OSError as error:
            return f"a process cannot be started: {error.strerror}"
        with self._changed:
            self._relay = relay
        encoder = VideoEncoder(
            lambda: relay, self._encoding, self._threads, key_seconds=_KEY_SECONDS, low_delay=True
        )
        count = 0
        try:
            with suppress(BrokenPipeError):
                try:
                    while (shot := self._take(encoder, relay)) is not None:
                        count += 1
                        encoder.add(shot)
                finally:
                    encoder.close(self._collector.rest() if self._is_ending else [])
        finally:
            was_accepted, reason = relay.outcome()
            with self._changed:
                self._relay = None
                self.dropped += 0 if was_accepted else count
        self._logged = None if was_accepted else self._logged
        return None if self._is_stopped else reason

    def _take(self, encoder: VideoEncoder, relay: _Relay) -> Shot | None:
        """Waits for the next frame. Returns None if there will be none."""
        while not (self._wait_for_frame(_POLL_SECONDS) or self._is_ending):
            encoder.save()
            relay.save()
        with self._changed:
            return self._queue.popleft() if self._queue and not self._is_abandoned else None


class RtspSink(Sink):
    """Publishes to an address, or to one for each source if it has `{source}`. No call waits for the server."""

    def __init__(self, location: Location, encoding: Encoding) -> None:
        if encoding.codec.canonical_name not in _CODECS:
            raise SinkError(f"RTSP cannot carry {encoding.codec.canonical_name}; use codec='libx264'")
        self._location, self._encoding = location, encoding
        self._one_source = None if SOURCE_FIELD in location.target else OneSource(location.shown)
        self._publishers: dict[str, _Publisher] = {}
        self._ending: list[tuple[_Publisher, float]] = []  # each with the time at which it is abandoned
        self._dropped_by_ended = 0
        self._deadline = float("inf")
        self._lock = threading.Lock()  # The statistics read `dropped` from another thread.

    def write(self, frame: FrameInfo, *_: object) -> None:
        if self._one_source is not None:
            self._one_source.check(frame)
        if (publisher := self._publishers.get(frame.source)) is None:
            with self._lock:
                publisher = _Publisher(
                    self._location_for(frame.source), self._encoding, self._encoder_threads
                )
                self._publishers[frame.source] = publisher
        if publisher.failure is not None:
            raise source_failure(publisher.failure)
        publisher.put(frame)

    def _encoder_threads(self) -> int:
        return max(1, usable_cores() // max(1, len(self._publishers)))

    def _location_for(self, source: str) -> Location:
        """Fills in the address. Names that differ only in what an address cannot hold get `-2`, `-3` and so on."""
        taken = {each.location.target for each in self._publishers.values()}
        name, number = _UNSAFE.sub("_", source) or "_", 1
        address = self._location.target.replace(SOURCE_FIELD, name)
        while address in taken:
            number += 1
            address = self._location.target.replace(SOURCE_FIELD, f"{name}-{number}")
        return locate_address(address)

    @property
    def dropped(self) -> int:
        with self._lock:
            publishers = [*self._publishers.values(), *(each for each, _ in self._ending)]
            return self._dropped_by_ended + sum(each.dropped for each in publishers)

    def end_source(self, source: str) -> None:
        with self._lock:
            if (publisher := self._publishers.pop(source, None)) is not None:
                publisher.end()
                self._ending.append((publisher, time.monotonic() + _CLOSING_SECONDS))

    def save(self) -> None:
        with self._lock:
            for publisher, deadline in list(self._ending):
                if not publisher.thread.is_alive():
                    self._ending.remove((publisher, deadline))
                    self._dropped_by_ended += publisher.dropped
                elif time.monotonic() > deadline:
                    publisher.abandon()

    def finish(self) -> None:
        self._end_all(float("inf"))

    def interrupt(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def close(self) -> None:
        self._end_all(self._deadline)

    def _end_all(self, latest: float) -> None:
        for source in list(self._publishers):
            self.end_source(source)
        for publisher, deadline in self._ending:
            publisher.thread.join(max(0.0, min(deadline, latest) - time.monotonic()))
            publisher.abandon(is_stopped=latest < deadline)
        deadline = (
            time.monotonic() + _POLL_SECONDS
        )  # Only the lookup of a name or an attempt to connect takes longer.
        for publisher, _ in self._ending:
            publisher.thread.join(max(0.0, deadline - time.monotonic()))
        failures = [each.failure for each, _ in self._ending if each.failure is not None]
        self.save()
        if failures:
            raise source_failure(failures[0])
