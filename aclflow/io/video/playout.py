"""Spaces out the frames of a live stream that arrive in bursts, and gives them times on the live clock."""

from __future__ import annotations

import math

from ...graph.protocols import ReadContext

_CATCH_UP_SPEED = 2
_PACE_WEIGHT = 1 / 64
_LONGEST_STEP = 5.0  # seconds between two stamps, beyond which the stream's clock has jumped
_DRIFT = 1e-3  # the most by which a server's clock is expected to run fast
_SEGMENT_SLACK, _CAMERA_SLACK = 1.0, 0.25
_LEAST_STEP = 1e-4


class Playout:
    """The playout schedule of one live connection, which says when each frame is handed on and what its time is.

    A live source keeps only its newest frame, so a burst that was handed on at once would be lost even to a
    fast reader. A frame that arrives by itself is handed on at once, and its time is the present. A burst is
    handed on at twice the stream's speed, so the delay that it causes does not last. A `segmented` stream,
    such as HLS, is all bursts and relies on having some frames buffered, so it is played at its own speed.

    Frames that are late keep the spacing of their stamps. Times are on the clock of `context.now`. They
    always rise, and are never in the future.
    """

    def __init__(self, context: ReadContext, period: float, *, segmented: bool) -> None:
        self._context, self._period, self._segmented = context, period, segmented
        # The last frame's stamp, its time, and when it was handed on.
        self._stamp: float | None = None
        self._time = self._released = -math.inf
        self._pace = 1.0  # how long frames have lately taken, as a share of what their stamps say
        self._had_waited = False

    def release(self, stamp: float | None) -> float:
        """Waits until a frame that has just been decoded is due, and returns its time."""
        arrived = self._context.now()
        step = math.nan if stamp is None or self._stamp is None else stamp - self._stamp
        continues = 0 < step <= _LONGEST_STEP
        step = step if continues else self._period
        own_time = self._own_time(step, arrived) if continues else math.inf

        due = self._released + step * self._pace / _CATCH_UP_SPEED
        if self._segmented and continues:
            if own_time > arrived:  # without this, a clock that runs fast would leave ever more buffered
                own_time -= step * _DRIFT
            due = max(due, own_time)
        if due > arrived:
            self._context.sleep(due - arrived)

        now = self._context.now()
        self._pace = min(1.0, self._pace + _PACE_WEIGHT * ((now - self._released) / step - self._pace))
        self._time = max(min(own_time, now), self._time + _LEAST_STEP)
        self._stamp, self._released = stamp, now
        return self._time

    def _own_time(self, step: float, arrived: float) -> float:
        """Returns the time that the stamps give a frame, or infinity if the present is a better one."""
        waited = arrived - self._released > (_SEGMENT_SLACK if self._segmented else step / 2)
        steady, self._had_waited = waited and self._had_waited and not self._segmented, waited
        if steady:
            return math.inf
        # A wait shows that the last frame ended its burst. If even that one was late, the stamps have lagged.
        lag = self._released - self._time
        has_lagged = waited and lag > (_SEGMENT_SLACK if self._segmented else _CAMERA_SLACK)
        return (self._released if has_lagged else self._time) + step
