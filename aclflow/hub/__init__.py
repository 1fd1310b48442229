"""Gives a local ONNX file for an `hf://` address, by fetching it from the Hugging Face Hub or by exporting it."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

from ..graph.errors import GraphError
from .address import parse_address

__all__ = ["model_file"]


def model_file(path: str | os.PathLike[str]) -> Path:
    """Returns the local file of a model. A path is returned as it is, and an `hf://` address is fetched.

    An address is `hf://owner/name`, perhaps followed by `@revision` and by `/file.onnx`. A repository with no ONNX
    file is exported once, which needs the `export` extra. The repository's `config.json` and the settings of its
    image processor are beside the file, or in the folder above if its folder is named `onnx`. If the hub cannot
    be reached, the copy that was last fetched is used.
    """
    if (address := parse_address(os.fsdecode(path))) is None:
        return Path(path)
    if missing := [name for name in ("huggingface_hub", "onnx") if not find_spec(name)]:
        raise GraphError(
            f"{address} needs {' and '.join(missing)}; install aclflow with its `onnx` extra, as in "
            '`pip install ".[onnx]"`'
        )
    from .resolving import resolve

    return Path(resolve(address).files[0])
