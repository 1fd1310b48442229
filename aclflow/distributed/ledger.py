"""Who has which camera, and the results that have arrived. It knows nothing of Ray."""

from __future__ import annotations

import itertools
import logging
import pickle
import threading
from collections import deque
from collections.abc import Sequence

from ..graph.errors import Error, GraphError, SourceError, brief, printable
from ..graph.params import Param
from ..observe.plan import Plan
from ..runtime.admission.roster import unknown_source
from ..runtime.counts import Counts
from ..runtime.frame import Frame
from ..runtime.parameters import Parameters
from ..system.waking import Notifier
from .messages import PATIENCE, Orders, Report, Start, is_full
from .records import Camera, Post
from .shipping import unpack_error
from .totals import Totals

_log = logging.getLogger("aclflow")
_CALLS_A_SECOND = 100  # to all actors together, unless their backlogs fill sooner
_MOST_FRUITLESS = 5
_KEPT_ENDED = 256


class Ledger:
    """A result counts once it is here, and a lost actor is never heard again: so none is lost or doubled."""

    def __init__(self, params: Sequence[Param]) -> None:
        self.params, self.parameters = params, Parameters(params)
        self.lock, self.bell = threading.RLock(), Notifier()
        self.cameras: dict[str, Camera] = {}
        self.posts: list[Post] = []
        self.ready: deque[tuple[Frame, Camera, Post, int]] = deque()
        self.plan: tuple[Plan, str] | None = None
        self.error: Error | None = None
        self.closing_error: Error | None = None  # what went wrong in finishing files
        self.frames, self.totals = 0, Totals()
        self.is_spent = self.sealed = self._any_succeeded = self._began = False
        self._first_sources = self._running = 0
        self._ended: dict[str, None] = {}
        self._failures: dict[str, tuple[Error, bool]] = {}
        self._serials, self._counts = itertools.count(), Counts()

    def begin(self) -> None:
        """Until now no camera is given out, so that the first actor to start does not get them all."""
        with self.lock:
            self._began, self._first_sources = True, len(self.cameras)
            self._place(list(self.cameras.values()))

    def _place(self, cameras: Sequence[Camera]) -> None:
        for camera in cameras:
            if self._began and self.posts and camera.post is None and not camera.ended:
                camera.join(min(self.posts, key=lambda each: len(each.cameras)))

    def add(self, name: str, source: bytes, *, live: bool) -> None:
        with self.lock:
            if self.sealed:
                raise GraphError("the run has ended; add sources while it still has one, or before reading")
            if name in self.cameras and not self.cameras[name].ended:
                raise GraphError(f"a source is already named {brief(name)}; remove it, or use another name")
            self._forget(name)
            self.cameras[name] = Camera(next(self._serials), name, source, live)
            self._running, self.is_spent = self._running + 1, False
            self._place([self.cameras[name]])

    def find(self, name: str) -> Camera:
        if not isinstance(name, str) or name not in self.cameras:
            raise unknown_source(name, self.cameras)
        return self.cameras[name]

    def remove(self, name: str) -> None:
        with self.lock:
            if not (camera := self.find(name)).ended:
                self._release(camera)
                self.is_spent &= bool(self._first_sources)
            self._forget(name)
        self.bell.notify()

    def _forget(self, name: str) -> None:
        self.cameras.pop(name, None)
        self._ended.pop(name, None)
        self._failures.pop(name, None)
        self.parameters.forget(name)

    def _release(self, camera: Camera) -> None:
        if camera.post is not None:
            del camera.post.cameras[camera.serial]
        camera.post, camera.ended, camera.picture, camera.source = None, True, None, b""
        self._running -= 1
        self.is_spent = not self._running

    def _end(self, camera: Camera, error: Error | None, live: bool) -> None:
        self._release(camera)
        self._any_succeeded |= error is None
        if error is not None and len(self._failures) < _KEPT_ENDED:
            self._failures[camera.name] = error, live
        else:
            self._ended[camera.name] = None
        if len(self._ended) > max(_KEPT_ENDED, self._first_sources):
            self._forget(next(iter(self._ended)))

    def join(self, post: Post) -> None:
        with self.lock:
            self.posts.append(post)
            self._place(list(self.cameras.values()))
            while spare := self._spare(len(post.cameras) + 1):
                spare.leave(next(self._serials), f"it is moving to {post.name}")
                self._place([spare])

    def _spare(self, share: int) -> Camera | None:
        """A camera of the busiest actor with more than `share`. Files stay, since resuming reads them again."""
        busiest = sorted((p for p in self.posts if len(p.cameras) > share), key=lambda p: -len(p.cameras))
        return next((each for post in busiest for each in post.cameras.values() if each.live), None)

    def lose(self, post: Post, reason: str) -> None:
        with self.lock:
            self.posts.remove(post)
            cameras = list(post.cameras.values())
            for camera in cameras:
                camera.leave(next(self._serials), f"{post.name} {reason}")
                camera.count_loss()
                if camera.fruitless >= _MOST_FRUITLESS:
                    problem = (
                        f"the source {camera.name!r} gave no result while {_MOST_FRUITLESS} actors were lost"
                    )
                    camera.fail(problem)
                    self._end(camera, SourceError(problem), live=False)
            self._place(cameras)
        _log.warning("%s %s; cameras to move: %d", post.name, reason, len(cameras))
        self.bell.notify()

    def fail(self, error: Error) -> None:
        self.error = self.error or error
        self.bell.notify()

    def failure(self) -> Error | None:
        """As in a local run, a camera that died is no error while some source did not."""
        errors = (error for error, live in self._failures.values() if not (live and self._any_succeeded))
        return self.error or next(errors, None)

    def has_room(self, post: Post) -> bool:
        return not is_full(post.waiting, post.waiting_bytes)

    def orders(self, post: Post) -> Orders:
        """The difference between what an actor should be doing and what it has been told."""
        with self.lock:
            linger = min(PATIENCE, len(self.posts) / _CALLS_A_SECOND)
            orders = Orders(list(post.told.keys() - post.cameras.keys()), linger=linger, pictures=post.wanted)
            orders.wants_frames, post.wanted = self.has_room(post) and self.error is None, None
            told = {serial: self.parameters.snapshot(each.name) for serial, each in post.cameras.items()}
            for serial, each in post.cameras.items():
                if serial not in post.told:
                    counts = self._counts.of(each.name)
                    orders.start.append(
                        Start(serial, each.name, each.source, each.next_index, each.moves > 0, counts)
                    )
                if told[serial] is not post.told.get(serial):
                    orders.values[serial] = [told[serial][param] for param in self.params]
            post.told = told
            return orders

    def hear(self, post: Post, report: Report) -> None:
        frames = [(serial, pickle.loads(packed), len(packed)) for serial, packed in report.frames]
        for level, message in report.logs:
            _log.log(level, "%s: %s", post.name, printable(message))
        with self.lock:
            for serial, frame, nbytes in frames:
                if camera := post.cameras.get(serial):
                    camera.next_index, camera.fruitless = frame.index + 1, 0
                    post.waiting, post.waiting_bytes = post.waiting + 1, post.waiting_bytes + nbytes
                    self.ready.append((frame, camera, post, nbytes))
            for serial, counts in report.counts.items():
                if camera := post.cameras.get(serial):
                    for counter, count in counts.items():
                        self._counts.advance(counter, camera.name, count)
            if report.stats:
                self.totals.add(post.stats, report.stats, sum(bool(each.cameras) for each in self.posts))
                post.stats = report.stats
            if report.plan and (self.plan is None or (post.stats and post.stats.frames)):
                self.plan = report.plan  # an idle actor's has no kernels
            for serial, stats in report.sources.items():
                if camera := post.cameras.get(serial):
                    camera.latest = stats
            for name, picture in report.pictures.items():
                if (camera := self.cameras.get(name)) and camera.post is post:
                    camera.picture = picture
            for serial, stats, error, live in report.endings:
                if camera := post.cameras.get(serial):
                    camera.latest = stats
                    self._end(camera, unpack_error(error, post.name) if error else None, live)
        if report.error:
            self.fail(unpack_error(report.error, post.name))
        if frames or report.endings:
            self.bell.notify()

    def has_news(self) -> bool:
        return bool(self.ready or self.is_spent or self.error or self.sealed)

    def take(self) -> Frame | None:
        """Asking when no source is left seals the run."""
        with self.lock:
            if not self.ready:
                self.sealed = self.has_news()
                return None
            frame, camera, post, nbytes = self.ready.popleft()
            post.waiting, post.waiting_bytes = post.waiting - 1, post.waiting_bytes - nbytes
            self.frames, camera.frames = self.frames + 1, camera.frames + 1
        if not is_full(2 * post.waiting, 2 * post.waiting_bytes):
            post.news.set()
        return frame
