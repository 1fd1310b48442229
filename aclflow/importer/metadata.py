"""Reads what an exporter has stated in a model's metadata."""

from __future__ import annotations

import ast
import json
from contextlib import suppress
from typing import Any

import onnx


class Metadata:
    """A model's metadata properties. Keys are in lower case, since ONNX's image keys ignore case."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._text: dict[str, str] = {each.key.lower(): each.value for each in proto.metadata_props}

    def text(self, key: str) -> str:
        """Returns a property as it is written, or an empty string if the model has none."""
        return self._text.get(key, "").strip()

    def value(self, key: str) -> object:
        """Returns a property that is written as JSON or as a Python literal, or None if it is neither."""
        for parse in (json.loads, ast.literal_eval):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(self.text(key))
        return None

    @property
    def task(self) -> str:
        """Ultralytics' name for what the model does, such as `detect` or `pose`, or an empty string."""
        task = self.text("task").lower()
        known = task in ("detect", "classify", "segment", "pose", "obb")
        if known or self.text("author") == "Ultralytics":  # other exporters use this key for other words
            return task
        return "pose" if self.value("kpt_shape") else ""

    @property
    def names(self) -> list[str] | None:
        """The class names that Ultralytics stores, in order, or None."""
        names = self.value("names")
        if isinstance(names, dict):
            by_number = {str(number): name for number, name in names.items()}
            names = [by_number.get(str(number)) for number in range(len(names))]
        if not isinstance(names, list | tuple) or not names or None in names:
            return None
        return [str(name) for name in names]

    @property
    def rfdetr(self) -> dict[str, Any]:
        """What RF-DETR's exporter states, such as `means` and `class_id_to_name`. It is empty for other models."""
        stated = self.value("rfdetr_inference")
        return stated if isinstance(stated, dict) else {}

    @property
    def is_end_to_end(self) -> bool:
        """Whether Ultralytics says that the model selects its own boxes."""
        arguments = self.value("args")
        return self.value("end2end") is True or (isinstance(arguments, dict) and arguments.get("nms") is True)
