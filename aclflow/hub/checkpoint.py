"""Checks a repository's configuration and weights before anything is exported from them.

Both are untrusted. Libraries that build a model from a configuration follow some of its fields to other
files and repositories, and to code, so those fields are removed.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ..graph.errors import GraphError
from .repository import Repository, listing

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"[\w.-]+\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_REMOVED_FIELD = re.compile(
    r"_.*|auto_map|custom_pipelines|trust_remote_code|.*_implementation|.*kernel_config|use_kernels"
    r"|transformers_weights|configuration_files|gguf_file|checkpoint_path|pretrained|pretrained_cfg_overlay"
    r"|use_pretrained_backbone|pretrained_path|file|url|state_dict|hf_hub_id|hf_hub_filename|custom_load|cache_dir",
    re.DOTALL,
)
_ARCHITECTURE_FIELDS = ("architecture", "backbone")


def read_settings(repository: Repository, path: Path) -> dict[str, Any]:
    """Returns the JSON object in one of a repository's files."""
    try:
        settings = json.loads(path.read_bytes())
    except (RecursionError, ValueError):
        settings = None
    if not isinstance(settings, dict):
        raise GraphError(f"{path.name!r} of {repository.address} does not hold a JSON object")
    return settings


def without_references(value: Any, depth: int = 0) -> Any:
    """Returns settings without the fields that could make a library load other files or run code."""
    if depth > 32:
        raise GraphError("the model's configuration is nested too deeply")
    if isinstance(value, list):
        return [without_references(each, depth + 1) for each in value]
    if not isinstance(value, dict):
        return value
    for field in _ARCHITECTURE_FIELDS:
        if ":" in str(name := value.get(field)) and isinstance(name, str):  # as in timm's `local-dir:`
            raise GraphError(
                f"the model's {field} must be the name of an architecture, not a path or an address"
            )
    return {k: without_references(v, depth + 1) for k, v in value.items() if not _REMOVED_FIELD.fullmatch(k)}


def check_exportable(repository: Repository) -> None:
    """Raises a `GraphError` unless the names of a repository's files are those of a model that can be exported."""
    address, names = repository.address, repository.sizes
    if WEIGHTS not in names and INDEX not in names:
        if pickles := [name for name in names if name.endswith(_PICKLES)]:
            raise GraphError(
                f"{address} has no ONNX file or {WEIGHTS}, only pickled weights ({listing(pickles, 3)}). Loading "
                "those can run code, so aclflow never does; use a repository with safetensors or ONNX, or export "
                "the model yourself"
            )
        raise GraphError(f"{address} has no model: it has neither an ONNX file nor {WEIGHTS}")
    if "config.json" not in names:
        raise GraphError(f"{address} has no ONNX file, and no config.json from which to export one")


def weight_files(repository: Repository) -> list[str]:
    """Returns the names of the safetensors files, and of their index if there are several."""
    if WEIGHTS in repository.sizes:
        return [WEIGHTS]
    places = read_settings(repository, repository.fetch(INDEX)).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(_SHARD.fullmatch(name) and name in repository.sizes for name in shards):
        raise GraphError(
            f"{INDEX} of {repository.address} must list only safetensors files that are beside it"
        )
    return [INDEX, *shards]
