"""Random float16 networks give the same results with matrix units as on NumPy, whatever layouts they pass through."""

import numpy as np
import pytest

from aclflow.layers.matrix import tiles
from aclflow.nodes import nn
from tests.support import apply
from tests.support.environment import require
from tests.support.twins import twin

CHANNELS = 5, 16, 16, 24, 32, 48


class RandomNetwork:
    """Draws layers on tensors of the shape (images, channels, height, width). `made` has each with its shape."""

    def __init__(self, seed, x, shape):
        self.random, self.made = np.random.default_rng(seed), [(x, shape)]
        self.made.append(self.convolve(x, shape))
        layers = [self.convolve] * 3 + [
            self.combine,
            self.concatenate,
            self.cut,
            self.pool,
            self.enlarge,
            self.mix,
        ]
        for _ in range(9):
            self.made.append(self.pick(layers)(*self.pick(self.made[-2:])))

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float16)

    def convolve(self, x, shape):
        images, channels, height, width = shape
        size, stride, groups = self.pick([1, 3]), self.pick([1, 1, 2]), self.pick([1, 1, 1, channels])
        filters = self.pick(CHANNELS) if groups == 1 else channels
        weights = self.weights(filters, channels // groups, size, size)
        y = nn.convolution(x, weights, self.weights(filters), stride=stride, padding=size // 2, groups=groups)
        return y, (images, filters, -(-height // stride), -(-width // stride))

    def combine(self, x, shape):
        sides = [self.pick([side, 1]) for side in shape]
        others = [
            self.weights(*sides),
            nn.global_max_pool(x),
            *(y for y, other in self.made if other == shape),
        ]
        return nn.maximum(x, self.pick(others)), shape

    def concatenate(self, x, shape):
        fitting = [(y, other) for y, other in self.made if other[2:] == shape[2:]]
        y, other = self.pick(fitting)
        return nn.concatenate(self.pick([[x, y], [y, x]])), (shape[0], shape[1] + other[1], *shape[2:])

    def cut(self, x, shape):
        first = self.pick([each for each in (0, 3, 16, 16) if each < shape[1]])
        end = min(shape[1], first + self.pick([7, 16, 99]))
        return nn.slice(x, np.s_[:, first:end]), (shape[0], end - first, *shape[2:])

    def pool(self, x, shape):
        if self.pick([True, False, False]):
            return nn.global_average_pool(x), (*shape[:2], 1, 1)
        return self.pick([nn.max_pool, nn.average_pool])(x, 3, stride=1, padding=1), shape

    def enlarge(self, x, shape):
        factor = self.pick([2, 2, 3, 4]) if shape[2] * shape[3] < 40 else 1
        y = nn.upsample(x, factor, mode=self.pick(["nearest", "nearest", "linear"]))
        return y, (*shape[:2], factor * shape[2], factor * shape[3])

    def mix(self, x, shape):
        if self.pick([True, False]):
            return nn.matmul(x, self.weights(shape[3], shape[3])), shape
        return nn.reshape(nn.relu(nn.reshape(x, (shape[0], shape[1], -1))), shape), shape


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.rotated
def test_random_networks_agree_with_numpy(seed, monkeypatch):
    monkeypatch.setattr(tiles, "TILES", [tiles.WarpTile(2, 2, 2)])  # Each tile is a kernel to compile.
    shape = 1 + seed % 2, CHANNELS[seed % 5], 4, 8
    x = np.random.default_rng(seed).standard_normal(shape).astype(np.float16)

    def build(s):
        made = RandomNetwork(seed, s, shape).made
        return [made[-1][0], made[-2][0]]

    results = apply(build, x, device=twin(require("cl"), matrix_units=True))
    for ours, expected in zip(results, apply(build, x, device="cpu"), strict=True):
        assert ours.shape == expected.shape
        np.testing.assert_allclose(ours, expected, rtol=0, atol=5e-3 * max(1, np.abs(expected).max()))
