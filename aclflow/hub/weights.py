"""Finds an ONNX model's external weights, and the folders in which they may lie."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields every tensor with external data, at any depth.

    None may be missed, or a library would later look for its file in the working folder.
    """
    pending: deque[Any] = deque([model])
    while pending:
        if isinstance(part := pending.popleft(), onnx.TensorProto):
            if part.data_location == onnx.TensorProto.EXTERNAL:
                yield part
        elif not isinstance(part, onnx.ValueInfoProto):
            for field, value in part.ListFields():
                if field.message_type is not None:
                    pending += [value] if hasattr(value, "ListFields") else value


def weight_folders(model: Path) -> list[Path]:
    """Returns the folders within which a model's external weights must lie, once all links are followed.

    In a hub's cache, each file in `models--owner--name/snapshots` is a link into that repository's `blobs`, and
    may lead on to the `blobs` that all repositories share. Those two are not resolved, so that making one of
    them a link gives access to nothing.
    """
    folder = model.parent.resolve()
    folders = [folder, model.resolve().parent]
    for above in folder.parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            folders += [above.parent / "blobs", above.parent.parent / "blobs"]
    return folders
