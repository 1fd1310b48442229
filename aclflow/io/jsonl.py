"""Writes results as one JSON object a line."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ..graph.datum import Datum, Moment
from ..graph.errors import SinkError, brief
from .journal import Journal


def _plain(value: Any) -> Any:
    """Records become objects. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray | np.generic):
        if (names := value.dtype.names) is not None:
            records: Any = value
            return (
                list(map(_plain, records)) if value.ndim else {name: _plain(records[name]) for name in names}
            )
        if value.dtype.kind in "biu":
            return value.tolist()
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    raise SinkError(f"cannot write {brief(value)} as JSON; give numbers, text, arrays, lists or dicts")


class JsonlWriter:
    def __init__(self, path: Path, names: Sequence[str], *, images: bool) -> None:
        self._file, self._names, self._images = Journal(path), names, images
        self._pictures: set[str] = set()

    def write(self, moment: Moment, values: Sequence[Datum | None]) -> None:
        line = {"index": moment.index, "time": moment.time, "source": moment.source}
        for name, value in zip(self._names, values, strict=True):
            if not self._images and value and value.spec and value.spec.format:
                self._pictures.add(name)
            elif value is not None or name not in self._pictures:
                line[name] = value and _plain(value.data)
        self._file.append([json.dumps(line, separators=(",", ":")).encode() + b"\n"])

    def close(self) -> None:
        self._file.close()
