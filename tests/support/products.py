"""Inputs and references for the tests of convolutions and matrix products."""

import numpy as np
from scipy import signal

from tests.support import same


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def close(actual, expected, tolerance=1e-5, dtype=np.float32):
    same(actual, expected.astype(dtype), tolerance * np.abs(expected).max())


def spaced(array, gaps):
    """With zeros between the elements of the last axes."""
    sides = [(side - 1) * gap + 1 for side, gap in zip(array.shape[2:], gaps, strict=True)]
    result = np.zeros((*array.shape[:2], *sides))
    result[:, :, *(slice(None, None, gap) for gap in gaps)] = array
    return result


def reference(x, w, stride=1, padding=0, dilation=1, groups=1, output_padding=0, transposed=False):
    rank = x.ndim - 2
    stride, dilation, extra = (np.resize(each, rank) for each in (stride, dilation, output_padding))
    pads, w = np.resize(padding, (2, rank)).T, spaced(w, dilation)
    if transposed:
        x, filters = spaced(x, stride), np.split(w, groups)
        y = [
            [
                sum(map(signal.convolve, part, own[:, f]))
                for part, own in zip(np.split(image, groups), filters, strict=True)
                for f in range(w.shape[1])
            ]
            for image in x
        ]
        y = np.pad(y, [(0, 0), (0, 0), *((0, more) for more in extra)])
        return y[:, :, *(slice(start, -end or None) for start, end in pads)]
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *pads])
    y = [
        [
            signal.correlate(np.split(image, groups)[f * groups // len(w)], w[f], "valid", "direct")[0]
            for f in range(len(w))
        ]
        for image in x
    ]
    return np.array(y)[:, :, *(slice(None, None, step) for step in stride)]
