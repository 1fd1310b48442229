"""A generated street seen from above, for trying pipelines without a camera."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...graph.records import Array


class _Car(NamedTuple):
    """A car in the scene, which first appears after `delay` frames.

    `lane` is a fraction of the picture's height. `speed` is in picture widths a frame, and negative to the left.
    """

    lane: float
    speed: float
    delay: int
    colour: tuple[int, int, int]


_CARS = (
    _Car(0.395, -0.0105, 2, (236, 238, 240)),
    _Car(0.605, 0.0125, 0, (226, 58, 48)),
    _Car(0.605, 0.0125, 36, (250, 196, 40)),
    _Car(0.395, -0.0105, 47, (70, 160, 250)),
)
_LAP = 1.5  # the distance, in picture widths, that a car covers before it reappears
_DRAWN_PIXELS = 3840 * 2160  # drawing more would take minutes and gigabytes, so a larger street is scaled up
_CAR_LENGTH, _CAR_WIDTH = 0.15, 0.115


def _grid(height: int, width: int) -> tuple[Array, Array]:
    return (np.arange(height)[:, None] + 0.5) / height, (np.arange(width)[None, :] + 0.5) / width


def _street(height: int, width: int) -> Array:
    y, x = _grid(height, width)
    across = np.abs(y - 0.5) + 0 * x
    random = np.random.default_rng(7)
    picture = np.full((height, width, 3), (88, 132, 74), np.float32)
    for centre in np.arange(0.05, 1, 0.11):
        for side in (0.09, 0.91):
            offset_x, offset_y, size = random.uniform((-0.02, -0.03, 0.05), (0.02, 0.03, 0.08))
            distance = np.hypot((x - centre - offset_x) * 16 / 9, y - side - offset_y) / size
            crown = distance < 1
            picture[crown] = np.array((52, 104, 56)) * (1.15 - 0.4 * distance[crown] ** 2)[:, None]
    picture[across < 0.29] = 176, 172, 164
    picture[(across < 0.29) & (x * 24 % 1 < 0.04)] = 150, 146, 140
    picture[across < 0.22] = 62, 64, 70
    picture[(np.abs(across - 0.205) < 0.004) | ((across < 0.006) & (x * 10 % 1 < 0.55))] = 226, 224, 210
    picture += random.normal(0, 3, (height, width, 1))
    return picture.clip(0, 255).astype(np.uint8)


def _body(car: _Car, height: int, width: int) -> tuple[Array, Array]:
    """Returns the image of a car, and a mask of its outline."""
    y, x = _grid(max(1, round(_CAR_WIDTH * height)), max(1, round(_CAR_LENGTH * width)))
    along, across = (2 * x - 1) * np.sign(car.speed), np.abs(2 * y - 1)
    pixels = np.array(car.colour) * (1 - 0.18 * across**2 + 0 * along)[..., None]
    curved = along + 0.08 * across**2
    glass = (across < 0.74) & ((np.abs(curved - 0.34) < 0.13) | (np.abs(along + 0.56) < 0.08))
    pixels[glass] = 112, 140, 164
    pixels[(along > 0.86) & (np.abs(across - 0.55) < 0.16)] = 255, 250, 214
    return pixels.astype(np.uint8), (np.abs(along) ** 8 + across**4 < 1)[..., None]


class Scene:
    """Draws the frames of the street at one size. The same index always gives the same picture."""

    def __init__(self, height: int, width: int) -> None:
        step = math.ceil(math.sqrt(height * width / _DRAWN_PIXELS))
        street = _street(-(-height // step), -(-width // step))
        self._street = street.repeat(step, 1)[:, :width].repeat(step, 0)[:height]
        self._cars = [(car, *_body(car, height, width)) for car in _CARS]

    def draw(self, index: int, picture: Array) -> None:
        picture[:] = self._street
        height, width = picture.shape[:2]
        for car, pixels, outline in self._cars:
            if index < car.delay:
                continue
            nose = (index - car.delay) * abs(car.speed) % _LAP
            left = round((nose - _CAR_LENGTH if car.speed > 0 else 1 - nose) * width)
            top = min(max(0, round(car.lane * height - len(pixels) / 2)), height - len(pixels))
            first, end = max(0, -left), min(pixels.shape[1], width - left)
            if first < end:
                window = picture[top : top + len(pixels), left + first : left + end]
                np.copyto(window, pixels[:, first:end], where=outline[:, first:end])
