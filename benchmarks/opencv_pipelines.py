"""The built-in `motion` and `flow` as OpenCV loops: the same steps, in bytes where they can be."""

import cv2
import numpy as np

THRESHOLD, MIN_AREA, RATE, PATIENCE, DARK = 25, 200, 0.02, 60, 4
ABSORB, HIDE, HOLD = 1, 2, 3


def decoded(path, *options):
    """Frames in two arrays by turns, so that the one before stays whole."""
    capture, arrays = cv2.VideoCapture(path, cv2.CAP_FFMPEG, options), [None, None]
    try:
        while (read := capture.read(arrays[0]))[0]:
            arrays = [arrays[1], read[1]]
            yield read[1]
    finally:
        capture.release()


def gain_of(now, model):
    """The median ratio of two pictures' brightness."""
    thirds = np.array([[1 / 3, 1 / 3, 1 / 3, DARK]])
    seen, known = (cv2.transform(each, thirds) for each in (now, model))
    shares = cv2.divide(seen, cv2.add(seen, known, dtype=cv2.CV_16U), scale=256, dtype=cv2.CV_8U)
    counts = cv2.calcHist([shares], [0], None, [256], [0, 256]).ravel()
    reached = np.cumsum(counts)
    middle = np.searchsorted(reached, shares.size / 2)
    share = max(middle + 0.5 - (reached[middle] - shares.size / 2) / counts[middle], 0.5)
    return float(share / (256 - share))


def beyond(differences, limit):
    """A mask of where any channel is over `limit`."""
    return cv2.bitwise_not(cv2.inRange(differences, (0,) * 3, (limit,) * 3))


class Regions:
    """Judges the changed regions of each frame on one cell in nine, as `changed_regions.py` does."""

    def __init__(self, seen):
        self.anchors = seen.copy()
        self.rests = self.ages = np.zeros(seen.shape[:2], np.int32)
        self.coloured, self.settling = self.share_coloured(seen), 0

    @staticmethod
    def share_coloured(seen):
        a, b, c = cv2.split(seen[::2, ::2])
        return np.mean(cv2.max(cv2.max(a, b), c) - cv2.min(cv2.min(a, b), c) > 2)

    def judge(self, seen, hoped, known, gain):
        """Each sample's action, or None if the model is to start afresh."""
        excess = cv2.addWeighted(cv2.absdiff(seen, hoped), 1, cv2.absdiff(hoped, known), -0.5, 0)
        changed, moved = beyond(excess, THRESHOLD), beyond(cv2.absdiff(seen, self.anchors), THRESHOLD)
        cv2.copyTo(seen, moved, self.anchors)
        self.rests, self.ages = (self.rests + 1) * (moved == 0), (self.ages + 1) * (changed > 0)
        fewest, most = sorted((self.coloured, coloured := self.share_coloured(seen)))
        switched, self.coloured = most > max(1 / 3, 8 * fewest), coloured
        relit = switched or 3 * cv2.countNonZero(moved) > moved.size or max(gain, 1 / gain) > 4 / 3
        self.settling = 16 if relit else max(self.settling - 1, 0)
        if (8 if switched else 2) * cv2.countNonZero(changed) > changed.size:
            return None
        actions = np.zeros_like(changed)
        if cv2.countNonZero(changed):
            actions[changed > 0] = self.choose(changed, seen, hoped)
        return actions

    def choose(self, changed, seen, hoped):
        height, width = changed.shape
        here = np.flatnonzero(changed)
        ys, xs = np.divmod(here, width)
        regions, rests, ages = (
            each.take(here) for each in (cv2.connectedComponents(changed)[1], self.rests, self.ages)
        )
        near = here + np.array([-width * (ys > 0), width * (ys < height - 1), -1 * (xs > 0), xs < width - 1])
        sides, inner = np.nonzero(changed.take(near) == 0)
        now, then = (
            cv2.absdiff(each.take(here[inner], 0), each.take(near[sides, inner], 0)).max(1).astype(int)
            for each in (seen.reshape(-1, 3), hoped.reshape(-1, 3))
        )
        size, moved, restless, waiting, recent = (
            np.bincount(regions, each)
            for each in (None, rests == 0, rests < 5, rests < PATIENCE, np.minimum(rests, ages) < 5)
        )
        outline, new, old = (
            np.bincount(regions[inner], each, len(size))
            for each in (None, now > 2 * then + THRESHOLD // 4, then > 2 * now + THRESHOLD // 4)
        )
        still, edgeless, settling = 8 * moved <= size, 4 * new < outline, self.settling > 0
        ghost, likely_ghost = (
            still & (old > 2 * new) & (4 * old > outline),
            (32 * restless <= size) & (3 * old >= 2 * new),
        )
        absorbed = ghost | (
            (4 * recent <= size) & (likely_ghost | edgeless | settling | (32 * waiting <= size))
        )
        actions = np.select([absorbed, still & edgeless, (size > 8) & (not settling)], [ABSORB, HIDE, HOLD])
        return np.where(ages >= 8 * PATIENCE, ABSORB, actions[regions])


def cells_near(samples, side, shape):
    """A mask of the cells within a square of `side` samples round any of `samples`, or None if there are none."""
    if not samples.any():
        return None
    padded = cv2.copyMakeBorder(samples.view(np.uint8), 0, 1, 0, 1, cv2.BORDER_CONSTANT)
    squares = cv2.dilate(padded * 255, np.ones((side, side), np.uint8))
    return cv2.resize(squares, None, fx=3, fy=3, interpolation=cv2.INTER_NEAREST)[2:, 2:][
        : shape[0], : shape[1]
    ]


def opencv_motion(path):
    """Boxes for each frame. Everything after the first resize is done on cells, some 400 to a side."""
    model, squares = None, {side: np.ones((side, side), np.uint8) for side in (3, 9, 11)}
    for frame in decoded(path):
        step = max(1, round(max(frame.shape) / 400))
        now = cv2.resize(frame, (-(-frame.shape[1] // step), -(-frame.shape[0] // step)))
        grid = now.shape[1] // 3, now.shape[0] // 3

        def sampled(cells, grid=grid):
            return cv2.resize(
                cells[: 3 * grid[1], : 3 * grid[0]], grid, interpolation=cv2.INTER_NEAREST_EXACT
            )

        seen = sampled(now)
        if model is None:
            model, regions = now.astype(np.float32), Regions(seen)
        known = cv2.convertScaleAbs(model)
        remembered = sampled(known)
        gain = gain_of(seen[::2, ::2], remembered[::2, ::2])
        hoped = cv2.convertScaleAbs(model, None, gain, DARK * (gain - 1))
        if (actions := regions.judge(seen, sampled(hoped), remembered, gain)) is None:
            model = now.astype(np.float32)
            yield np.empty((0, 4), int)
            continue
        actions = cv2.copyMakeBorder(actions, 0, 1, 0, 1, cv2.BORDER_CONSTANT)
        absorbed, hidden, held = (
            cells_near(actions == action, side, now.shape)
            for action, side in ((ABSORB, 2), (HIDE, 2), (HOLD, 4))
        )
        darker, brighter = (
            cv2.subtract(cv2.erode(hoped, None), now),
            cv2.subtract(now, cv2.dilate(hoped, None)),
        )
        moving = beyond(
            cv2.addWeighted(cv2.max(darker, brighter), 1, cv2.absdiff(hoped, known), -0.5, 0), THRESHOLD
        )
        leaked = cv2.addWeighted(hoped, 63 / 64, now, 1 / 64, 0)
        target = cv2.copyTo(leaked, moving if held is None else moving | held, now.copy())
        cv2.accumulateWeighted(target, model, 0.25 if regions.settling else RATE)
        if absorbed is not None:
            cv2.accumulateWeighted(
                cv2.convertScaleAbs(now, None, 1 / gain, DARK / gain - DARK), model, 1, absorbed
            )
        for cleared in (absorbed, hidden):
            moving = moving if cleared is None else cv2.subtract(moving, cleared)
        mask = cv2.erode(cv2.dilate(cv2.erode(moving, squares[3]), squares[11]), squares[9])
        found = cv2.connectedComponentsWithStats(mask)[2][1:]
        yield found[found[:, 4] * step**2 >= MIN_AREA, :4] * step


def opencv_flow(path, grays=None):
    """Corners and where they went, for each frame. It takes the decoder's luma, and converts nothing.

    `grays` are pictures to use in its place.
    """
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # it warns of that on every frame
    before, nothing = None, np.empty((0, 2), np.float32)
    for now in grays or decoded(path, cv2.CAP_PROP_CONVERT_RGB, 0):
        before = now if before is None else before
        origins = cv2.goodFeaturesToTrack(before, 500, 0.001, 10, useHarrisDetector=True)
        if origins is None:
            yield nothing, nothing
        else:
            points = cv2.calcOpticalFlowPyrLK(before, now, origins, None)[0]
            yield origins.reshape(-1, 2), points.reshape(-1, 2)
        before = now
