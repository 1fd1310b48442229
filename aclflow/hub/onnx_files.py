"""Chooses a repository's own ONNX file, and fetches it with its weights and settings."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from ..graph.errors import GraphError, brief
from .folders import building, link_or_copy, model_folder
from .repository import Repository, listing
from .weights import external_tensors

PROCESSORS = ("preprocessor_config.json", "processor_config.json")
SETTINGS = ("config.json", *PROCESSORS)
MAX_SETTINGS_BYTES = 1 << 26
_PLAIN = ("model.onnx", "onnx/model.onnx")
# The words with which publishers mark a quantised, half-precision or otherwise altered copy.
_VARIANT = re.compile(
    r"(?<![a-z0-9])(?:b?fp?16|fp8|float16|half|q?u?int\d+|quant\w*|q\d\w*|qdq|bnb4|w\d+a\d+|o[1-4])(?![a-z0-9])",
    re.IGNORECASE,
)


def chosen_file(repository: Repository) -> str | None:
    """Returns the name of the ONNX file that the address means, or None if the repository has none."""
    address = repository.address
    names = sorted(name for name in repository.sizes if name.lower().endswith(".onnx"))
    if address.file:
        if address.file in names:
            return address.file
        others = f"it has {listing(names)}" if names else "it has no ONNX file, so leave the file's name out"
        raise GraphError(f"hf://{address.repository} has no file {address.file!r}; {others}")
    if plain := next((name for name in _PLAIN if name in names), None):
        return plain
    if not names or not repository.is_listed:  # the one file in a cache may be one of many on the hub
        return None
    unaltered = [name for name in names if not _VARIANT.search(name)] or names
    if len(unaltered) > 1:
        raise GraphError(
            f"{address} has several ONNX files: {listing(names)}. Name one, as in {f'{address}/{unaltered[0]}'!r}"
        )
    return unaltered[0]


def fetch_onnx(repository: Repository, name: str) -> list[Path]:
    """Returns the paths of an ONNX file and of the files that go with it. The model's is the first."""
    repository.check_size([name])
    folder = PurePosixPath(name).parent
    near = [folder, folder.parent] if folder.name.lower() == "onnx" else [folder]
    settings = [
        str(each / file) for each in near for file in SETTINGS if str(each / file) in repository.sizes
    ]
    distant = [] if settings else [file for file in SETTINGS if file in repository.sizes]
    repository.check_size(settings + distant, MAX_SETTINGS_BYTES)
    # The settings come first, so that an interrupted fetch never leaves a model without them.
    files = {each: repository.fetch(each) for each in (*settings, *distant, name)}
    weights = _weight_files(repository, name, files[name])
    repository.check_size([name, *weights])
    files |= {each: repository.fetch(each) for each in weights}
    repository.record_revision(next(iter(files)))
    if distant:  # settings are looked for beside a model, so they must be brought together
        target = model_folder(repository, name)
        places = {each: target / each.removeprefix(f"{folder}/") for each in files}
        with building(places[name]) as draft:
            if draft:
                for each, place in places.items():
                    link_or_copy(files[each], draft / place.relative_to(target))
        files = places
    return [files.pop(name), *files.values()]


def _weight_files(repository: Repository, name: str, path: Path) -> list[str]:
    """Returns the names of the files that hold a model's external weights."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise GraphError(f"{name!r} of hf://{repository.address.repository} is not an ONNX model") from None
    locations = {e.value for t in external_tensors(model) for e in t.external_data if e.key == "location"}
    names = set()
    for location in map(str, locations):
        file = posixpath.normpath(posixpath.join(posixpath.dirname(name), location))
        if file not in repository.sizes or ".." in PurePosixPath(location).parts:
            raise GraphError(
                f"{name!r} needs the external weights {brief(location)}, which are not in its folder of "
                f"hf://{repository.address.repository}"
            )
        names.add(file)
    return sorted(names)
