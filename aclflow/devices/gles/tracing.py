"""Clocks for the commands of a traced run on OpenGL ES. They are used on the context's thread."""

from __future__ import annotations

import ctypes
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from ..backend import Job
from ..tracing import Command
from . import gl as constants
from .egl import Egl
from .gl import Gl

EXTENSION = "GL_EXT_disjoint_timer_query"
_TIMESTAMP, _COUNTER_BITS, _RESULT, _AVAILABLE, _DISJOINT = 0x8E28, 0x8864, 0x8866, 0x8867, 0x8FBB
_LANE = "queue 0"
_CALIBRATION_SECONDS = 1.0
_PATIENCE_NANOSECONDS = 10**9


class Fences:
    """A timer that waits for each command in turn, which leaves the device idle between them."""

    name = "fences, on the host's clock"

    def __init__(self, gl: Gl) -> None:
        self._gl = gl

    def measure(self, commands: Sequence[Command], issue: Callable[[Job], None]) -> None:
        self._wait()  # for the commands of other runs
        for command in commands:
            began = time.perf_counter()
            issue(command.job)
            self._wait()
            command.record(_LANE, began, time.perf_counter())

    def _wait(self) -> None:
        gl = self._gl
        fence = gl.fence(constants.COMMANDS_COMPLETE, 0)
        gl.flush()
        while gl.client_wait(fence, 0, _PATIENCE_NANOSECONDS) == constants.TIMEOUT_EXPIRED:
            pass
        gl.delete_sync(fence)

    def collect(self) -> None:
        """Does nothing, since `measure` has recorded every command."""


class TimerQueries:
    """A timer that has the device stamp the time around each command. It is unusable if its counter has 0 `bits`."""

    name = EXTENSION

    def __init__(self, gl: Gl, egl: Egl) -> None:
        def call(name: str, *args: type) -> Callable[..., Any]:
            return ctypes.CFUNCTYPE(None, *args)(egl.load_opengl_function(f"gl{name}EXT"))

        self._gl = gl
        self._create, self._delete = (call(each, c_int, c_void_p) for each in ("GenQueries", "DeleteQueries"))
        self._stamp = call("QueryCounter", c_uint, c_uint)
        self._ask = call("GetQueryObjectui64v", c_uint, c_uint, c_void_p)
        bits = c_int()
        call("GetQueryiv", c_uint, c_uint, c_void_p)(_TIMESTAMP, _COUNTER_BITS, byref(bits))
        self.bits = bits.value
        self._pending: deque[tuple[list[Callable[[str, float, float], None]], Any]] = deque()
        self._host_time, self._device_time = -math.inf, 0

    def measure(self, commands: Sequence[Command], issue: Callable[[Job], None]) -> None:
        self.collect()
        if time.perf_counter() > self._host_time + _CALIBRATION_SECONDS:
            self._calibrate()
        queries = (c_uint * (len(commands) + 1))()
        self._create(len(queries), queries)
        self._stamp(queries[0], _TIMESTAMP)
        for command, query in zip(commands, queries[1:], strict=True):
            issue(command.job)
            self._stamp(query, _TIMESTAMP)
        self._pending.append(([command.record for command in commands], queries))

    def _calibrate(self) -> None:
        """Relates the two clocks by the quickest of a few readings, which is the most exact."""
        readings = [(time.perf_counter(), self._gl.limit(_TIMESTAMP), time.perf_counter()) for _ in range(3)]
        before, self._device_time, after = min(readings, key=lambda each: each[2] - each[0])
        self._host_time = (before + after) / 2

    def collect(self) -> None:
        while self._pending and self._read(self._pending[0][1][-1], _AVAILABLE):
            records, queries = self._pending.popleft()
            times = [self._on_host(self._read(query, _RESULT)) for query in queries]
            self._delete(len(queries), queries)
            if self._gl.limit(_DISJOINT):  # the device's clock jumped, so these times mean nothing
                self._calibrate()
                continue
            for record, began, ended in zip(records, times, times[1:], strict=False):
                record(_LANE, began, ended)

    def _read(self, query: int, what: int) -> int:
        value = c_uint64()
        self._ask(query, what, byref(value))
        return value.value

    def _on_host(self, stamp: int) -> float:
        half = 1 << self.bits - 1  # the counter wraps
        return self._host_time + ((stamp - self._device_time + half) % (2 * half) - half) * 1e-9
