"""A frame's results as pictures, for Jupyter."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator, Mapping
from html import escape

import av
import numpy as np

from . import nodes as n
from ._facade import Graph
from .graph.errors import brief, printable, redact
from .graph.records import Array
from .graph.spec import Spec
from .runtime.frame import Frame

_LONGEST_SIDE = 1280


def pictures(frame: Frame, specs: Mapping[str, Spec | None]) -> Iterator[tuple[str, bytes]]:
    """The name and a PNG of each result that is an image."""
    for name, value in frame.items():
        if isinstance(value, np.ndarray) and (spec := specs.get(name)) and spec.is_image and spec.format:
            yield name, _png(_bytes(value, spec))


def html(frame: Frame, specs: Mapping[str, Spec | None]) -> str:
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


def _bytes(image: Array, spec: Spec) -> Array:
    """8-bit gray, RGB or RGBA. Wider numbers with no stated depth are stretched from least to greatest."""
    if spec.format not in ("gray", "rgb", "rgba"):
        format, bits, matrix, full_range = spec.coding
        source = n.frames([image], format, bits=bits, matrix=matrix, full_range=full_range)
        with Graph(rgb=n.convert(source, "rgb")).run("cpu") as run:
            image = next(run)["rgb"]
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
