"""Shows a frame's results in Jupyter, as PNG pictures and HTML."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, Protocol

import av
import numpy as np

from ..graph.errors import brief, printable, redact
from ..graph.records import Array
from ..graph.spec import Spec
from .video_frames import eight_bit_frame, eight_bit_samples

_LONGEST_SIDE = 1280


class FrameResults(Protocol):
    """The results of one frame by name, and the frame's position in its source."""

    index: int
    source: str
    time: float

    def __iter__(self) -> Iterator[str]: ...

    def __getitem__(self, name: str, /) -> Any: ...


def pictures(frame: FrameResults, specs: Mapping[str, Spec | None]) -> Iterator[tuple[str, bytes]]:
    """Yields the name and a PNG file of each result that is an image."""
    for name in frame:
        value = frame[name]
        if isinstance(value, np.ndarray) and (spec := specs.get(name)) and spec.is_image and spec.format:
            yield name, _png(_displayable(value, spec))


def html(frame: FrameResults, specs: Mapping[str, Spec | None]) -> str:
    """Returns an HTML fragment that shows the images as pictures and the other results as text."""
    shown = dict(pictures(frame, specs))
    title = f"Frame {frame.index} of {redact(frame.source)}, at {frame.time:.3f} s"
    parts = [f"<p><b>{_text(title)}</b></p>"]
    parts += [
        f'<figure style="display:inline-block;margin:0 8px 8px 0"><img alt="{_text(name)}" '
        f'style="max-width:100%;max-height:360px" src="data:image/png;base64,{b64encode(png).decode()}">'
        f"<figcaption>{_text(f'{name}: {specs[name]}')}</figcaption></figure>"
        for name, png in shown.items()
    ]
    parts += [f"<pre>{_text(f'{name}: {brief(frame[name])}')}</pre>" for name in frame if name not in shown]
    return f"<div>{''.join(parts)}</div>"


def _text(words: str) -> str:
    return escape(printable(words))


def _from_hsv(image: Array) -> Array:
    """Converts OpenCV's HSV, which FFmpeg does not have, into RGB of the same type."""
    hue, saturation, value = np.split(image.astype(np.float32), 3, axis=-1)
    in_bytes = image.dtype == np.uint8
    sixth_of_circle, full_saturation = (30, 255) if in_bytes else (60, 1)
    sector = (np.array([5, 3, 1]) + hue / sixth_of_circle) % 6
    rgb = value * (1 - saturation / full_saturation * np.minimum(sector, 4 - sector).clip(0, 1))
    return np.asarray(np.rint(rgb) if in_bytes else rgb, image.dtype)


def _rgb(image: Array, spec: Spec) -> Array:
    """Converts a YUV or Bayer image into 8-bit RGB."""
    if spec.family == "bayer":
        # The scaler works on whole cells of the mosaic, and on at least two rows of them.
        samples = eight_bit_samples(image, spec).reshape(spec.height, spec.width)
        padded = np.pad(samples, [(0, 2 + side % 2) for side in samples.shape], "reflect")
        frame = av.VideoFrame.from_ndarray(padded, f"{spec.format}8")
    else:
        frame = eight_bit_frame(image, spec)
    rgb = frame.reformat(format="rgb24", src_color_range=frame.color_range, interpolation="POINT", threads=1)
    return rgb.to_ndarray()[: spec.height, : spec.width]


def _displayable(image: Array, spec: Spec) -> Array:
    """Returns the image as 8-bit gray, RGB or RGBA.

    Wider samples with no stated depth are stretched from their least value to their greatest.
    """
    if spec.format in ("bgr", "bgra"):
        image = image[..., 2::-1]
    elif spec.family == "hsv":
        image = _from_hsv(image)
    elif spec.family not in ("gray", "rgb"):
        return _rgb(image, spec)
    if image.dtype == np.uint8:
        return image
    numbers = np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0)
    low, high = (0, spec.limits[1]) if spec.bits else (numbers.min(), numbers.max())
    scaled: Array = np.rint((numbers - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)
    return scaled


def _png(image: Array) -> bytes:
    height, width = image.shape[:2]
    layout = {1: "gray", 3: "rgb24", 4: "rgba"}[image.size // (height * width)]
    pixels = np.ascontiguousarray(image.reshape(height, width) if layout == "gray" else image)
    scale = min(1, _LONGEST_SIDE / max(height, width))
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height = (max(1, round(side * scale)) for side in (width, height))
    encoder.pix_fmt = layout
    packets = [*encoder.encode(av.VideoFrame.from_ndarray(pixels, layout)), *encoder.encode(None)]
    return b"".join(map(bytes, packets))
