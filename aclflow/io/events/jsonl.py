"""Writes results as one JSON object a line."""

from __future__ import annotations

import base64
import json
import math
import mmap
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from ...graph.errors import SinkError, brief
from ...graph.masks import Masks
from ...graph.protocols import Sink
from ...graph.values import Datum, FrameInfo
from ..append_log import AppendLog, Rotation, end_of_data
from ..output_file import OutputFile

FRAME_FIELDS = ("index", "time", "source", "discontinuity")
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SAMPLE_BYTES = 1 << 12


def to_json(value: Any) -> Any:
    """Returns a value in the types of JSON.

    Records become objects, masks run lengths, bytes Base64, and NaN and infinity null.
    """
    if isinstance(value, np.ndarray | np.generic):
        if (names := value.dtype.names) is not None:
            records: Any = value
            return (
                list(map(to_json, records))
                if value.ndim
                else {name: to_json(records[name]) for name in names}
            )
        if value.dtype.kind in "biu":
            return value.tolist()
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Masks):
        return value.run_lengths()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, PurePath):
        return str(value)
    raise SinkError(f"cannot write {brief(value)} as JSON; give numbers, text, arrays, lists or dicts")


def frame_fields(index: int, time: float, source: str, discontinuity: bool) -> dict[str, Any]:
    """Returns the fields with which a frame's line begins."""
    return {"index": index, "time": time, "source": source} | (
        {"discontinuity": True} if discontinuity else {}
    )


class LineEncoder:
    """Makes the JSON of a frame: its own fields, and then each named value.

    A value may have the name of one of `FRAME_FIELDS` only if it is that field. Without `images`, a name
    is left out once it has held a picture.
    """

    def __init__(self, *, images: bool) -> None:
        self._images, self._pictures = images, set[str]()

    def encode(self, info: FrameInfo, values: Iterable[tuple[str, Datum | None]]) -> bytes:
        line = frame_fields(info.index, info.time, info.source, info.discontinuity)
        for name, value in values:
            if not self._images and value and value.spec and value.spec.format:
                self._pictures.add(name)
            elif name not in FRAME_FIELDS and (value is not None or name not in self._pictures):
                line[name] = value and to_json(value.data)
        return json.dumps(line, separators=(",", ":")).encode()


class JsonlWriter(Sink):
    """Writes a line of JSON for each frame."""

    def __init__(
        self, output: OutputFile, names: Sequence[str], *, images: bool, rotation: Rotation | None = None
    ) -> None:
        self._output, self._names, self._encoder = output, names, LineEncoder(images=images)
        self._append_log = AppendLog(output, self._inspect, rotation)

    def _inspect(self, content: mmap.mmap) -> tuple[int, bytes]:
        """A last line that has no line ending is given one, unless it is a JSON object that was cut short."""
        end = end_of_data(content)
        if _BINARY.search(content, 0, min(end, _SAMPLE_BYTES)):
            raise SinkError(
                f"cannot append to {str(self._output.path)!r}: it does not hold lines of JSON; "
                "write to another file"
            )
        start = content.rfind(b"\n", 0, end) + 1
        if start == end or _is_unfinished(content[start:end]):
            return start, b""
        return end, b"\n"

    def write(self, info: FrameInfo, *_: object) -> None:
        self._append_log.append(
            [self._encoder.encode(info, zip(self._names, info.inputs, strict=True)) + b"\n"]
        )

    def finish(self) -> None:
        if not self._output.is_started:
            self._append_log.append([])

    def close(self) -> None:
        self._output.close()


def _is_unfinished(line: bytes) -> bool:
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except ValueError:
        return line.startswith(b"{")
    return False
