"""The built-in `motion` and `flow` as OpenCV loops: the same steps, in bytes where they can be."""

import cv2
import numpy as np

THRESHOLD, MIN_AREA, RATE, PATIENCE, DARK = 25, 200, 0.02, 60, 4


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


def opencv_motion(path):
    """Boxes for each frame. Everything after the first resize is done on cells, some 400 to a side."""
    model, squares = None, {side: np.ones((side, side), np.uint8) for side in (3, 9, 11)}
    for frame in decoded(path):
        step = max(1, round(max(frame.shape) / 400))
        now = cv2.resize(frame, (-(-frame.shape[1] // step), -(-frame.shape[0] // step)))
        if model is None:
            model, last, rested = now.astype(np.float32), now, np.zeros(now.shape[:2], np.uint8)
        known = cv2.convertScaleAbs(model)
        gain = gain_of(now, known)
        hoped = cv2.convertScaleAbs(known, None, gain, DARK * (gain - 1))
        darker, brighter = (
            cv2.subtract(cv2.erode(hoped, None), now),
            cv2.subtract(now, cv2.dilate(hoped, None)),
        )
        excess = cv2.addWeighted(cv2.max(darker, brighter), 1, cv2.absdiff(hoped, known), -0.5, 0)
        moving = cv2.bitwise_not(cv2.inRange(excess, (0,) * 3, (THRESHOLD,) * 3))
        still = cv2.inRange(cv2.absdiff(now, last), (0,) * 3, (THRESHOLD // 2,) * 3)
        rested, last = cv2.add(rested, 1) & moving & still, now
        cv2.accumulateWeighted(
            cv2.copyTo(cv2.addWeighted(hoped, 0.95, now, 0.05, 0), moving, now.copy()), model, RATE
        )
        if cv2.countNonZero(settled := cv2.compare(rested, PATIENCE, cv2.CMP_GE)):
            cv2.accumulateWeighted(now, model, 1, settled)
        mask = cv2.erode(cv2.dilate(cv2.erode(moving, squares[3]), squares[11]), squares[9])
        regions = cv2.connectedComponentsWithStats(mask)[2][1:]
        yield regions[regions[:, 4] * step**2 >= MIN_AREA, :4] * step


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
