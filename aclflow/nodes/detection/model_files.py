"""Finds and reads the JSON files that come with a model from Hugging Face."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ...graph.errors import GraphError
from ...io.text import read_text

_CONFIG_KEYS = ('"id2label"', '"label_names"', '"model_type"', '"pretrained_cfg"')


class ModelFiles:
    """The files beside a model, or in the folder above if the model is in one named `onnx`.

    Each is read only when it is needed, and a missing one is an empty mapping.
    """

    def __init__(self, model: Path) -> None:
        # Links are not followed, since a hub's cache links each file to a folder of nameless blobs.
        folder = model.absolute().parent
        folders = [folder, folder.parent] if folder.name.lower() == "onnx" else [folder]
        self._processor_path, self._preprocessor_path, self.config_path = (
            next((each / name for each in folders if (each / name).is_file()), None)
            for name in ("processor_config.json", "preprocessor_config.json", "config.json")
        )

    @cached_property
    def _image_processor(self) -> tuple[dict[str, Any], Path | None]:
        # Where both files have the settings, transformers takes them from the newer kind.
        if path := self._processor_path:
            nested = _parsed(read_text(path), path).get("image_processor")
            if isinstance(nested, dict):
                return nested, path
        path = self._preprocessor_path
        return {} if path is None else _parsed(read_text(path), path), path

    @property
    def preprocessor(self) -> dict[str, Any]:
        """The settings of the image processor, from `processor_config.json` or `preprocessor_config.json`."""
        return self._image_processor[0]

    @property
    def preprocessor_path(self) -> Path | None:
        """The file that holds the settings of the image processor."""
        return self._image_processor[1]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings in `config.json`. Many programs use that name, so one that describes no model is ignored."""
        if (path := self.config_path) is None:
            return {}
        text = read_text(path)
        return _parsed(text, path) if any(key in text for key in _CONFIG_KEYS) else {}


def _parsed(text: str, path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise GraphError(f"{str(path)!r} is not valid JSON ({error}); mend it or remove it") from None
    if not isinstance(settings, dict):
        raise GraphError(f"{str(path)!r} does not hold a JSON object; mend it or remove it")
    return settings
