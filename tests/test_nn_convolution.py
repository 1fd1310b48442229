"""Convolutions and matrix products, against SciPy, NumPy and ONNX Runtime."""

import numpy as np
import pytest
from scipy import signal
from support import apply, same

from aclflow.nodes import nn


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


CONVOLUTIONS = [
    ((2, 5, 9, 37), (7, 5, 3, 3), {"padding": 1}),
    (
        (1, 6, 11, 9),
        (10, 3, 3, 2),
        {"stride": (3, 2), "padding": (0, 3, 2, 1), "dilation": (2, 1), "groups": 2},
    ),
    ((2, 150, 5, 7), (6, 75, 1, 1), {"groups": 2}),
    ((1, 3, 5, 7), (4, 3, 1, 1), {"stride": 2, "padding": 1, "dilation": 2}),
    ((1, 4, 13, 21), (8, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 4}),
    ((2, 3, 40), (5, 3, 9), {"padding": (4, 0), "dilation": 3}),
    ((1, 2, 5, 6, 7), (3, 2, 2, 3, 2), {"stride": (2, 1, 1), "padding": (1, 0, 1)}),
]
TRANSPOSED = [
    ((2, 4, 5, 19), (4, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    (
        (1, 6, 4, 5),
        (6, 2, 2, 3),
        {"stride": (3, 2), "padding": (0, 3, 1, 0), "dilation": (1, 3), "groups": 3},
    ),
    ((1, 3, 40), (3, 2, 4), {"padding": 5}),
    ((1, 3, 4, 4), (3, 5, 1, 1), {}),
    ((1, 2, 2, 3, 4), (2, 2, 2, 2, 2), {"stride": 2}),
]


@pytest.mark.parametrize("method", ["direct", "gemm"])
def test_convolutions_match_scipy(device, method):
    for x_shape, w_shape, window in CONVOLUTIONS:
        x, w = normal(*x_shape), normal(*w_shape, seed=1)
        fixed, streamed = apply(
            lambda s, t, w=w, window=window: [nn.convolution(s, e, method=method, **window) for e in (w, t)],
            x,
            w,
            device=device,
        )
        close(fixed, expected := reference(x, w, **window))
        close(streamed, expected)


@pytest.mark.parametrize("method", ["direct", "gemm"])
def test_transposed_convolutions_match_scipy(device, method):
    for x_shape, w_shape, window in TRANSPOSED:
        x, w = normal(*x_shape), normal(*w_shape, seed=1)
        fixed, streamed = apply(
            lambda s, t, w=w, window=window: [
                nn.transposed_convolution(s, e, method=method, **window) for e in (w, t)
            ],
            x,
            w,
            device=device,
        )
        close(fixed, expected := reference(x, w, transposed=True, **window))
        close(streamed, expected)


def test_winograd_matches_scipy(driver):
    for shape, padding in [((2, 40, 9, 14), 1), ((1, 40, 3, 3), 0), ((1, 40, 8, 5), (0, 3, 2, 1))]:
        x, w = normal(*shape), normal(21, 40, 3, 3)
        result = apply(
            lambda s, w=w, p=padding: nn.convolution(s, w, padding=p, method="winograd"), x, device=driver
        )
        close(result, reference(x, w, padding=padding))


def test_matmul_broadcasts_as_numpy_does(device):
    shapes = [
        ((7,), (7,)),
        ((5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((2, 3, 9), (9, 20)),
    ]
    for a_shape, b_shape in [*shapes, ((35, 140), (2, 140, 18))]:
        a, b = normal(*a_shape), normal(*b_shape, seed=1)
        build = lambda s, t, a=a, b=b: [nn.matmul(s, t), nn.matmul(a, t), nn.matmul(s, b)]  # noqa: E731
        for result in apply(build, a, b, device=device):
            close(np.asarray(result, np.float32), np.asarray(a.astype(float) @ b))
