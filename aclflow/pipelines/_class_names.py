"""Chooses the class names of a model, and checks them against its number of classes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..graph.errors import GraphError, brief
from ..io.labels import Labels, labels_in, read_labels
from ..nodes.build import checks as check
from ..nodes.detection.model_files import ModelFiles

_BACKGROUND = re.compile(r"(?i)[\W_]*(background|bg|unlabell?ed|none|n/a)?[\W_]*")


def class_names(
    labels: check.PathLike | Sequence[str] | None,
    stored: Sequence[str] | None,
    files: ModelFiles,
    classes: int | None,
    *,
    has_background: bool = False,
) -> list[str] | None:
    """Returns a name for each of a model's `classes`, or None if nothing names them.

    The names are the user's `labels`, or else those `stored` in the model, or else those in its `config.json`.
    With `has_background`, class 0 is the background, and the names may leave it out. If the model's outputs do
    not show the number of its classes, `classes` is None.
    """
    found: Labels
    if isinstance(labels, list | tuple):
        if not all(isinstance(name, str) for name in labels):
            raise GraphError(f"labels={brief(labels)} is not valid; use a list of names, or a file")
        found, source = list(labels), "labels"
        if stored is not None and len(found) < len(stored) == (classes or len(stored)):
            found += stored[len(found) :]  # the list renames the first of the model's own classes
    elif labels is not None:
        path = check.file_path(labels)
        source = f"labels={str(path)!r}"
        try:
            found = read_labels(path)
        except GraphError as error:
            raise GraphError(
                f"{source} cannot be read ({error}); give a list, or a file of class names"
            ) from None
    elif stored is not None:
        found, source = list(stored), "the model's metadata"
    elif files.config.get("id2label") or files.config.get("label_names"):
        source = repr(str(files.config_path))
        try:
            found = labels_in(files.config)
        except ValueError as error:
            raise GraphError(f"cannot read class names from {source}: {error}; give labels=") from None
    else:
        return None

    if classes is None and stored is not None:
        classes = len(stored)
    elif classes is None:
        if labels is not None and isinstance(found, dict) and min(found) == 1 and not _has_gaps(found):
            raise GraphError(
                f"{source} is numbered from 1, and the model does not show whether its first class is 0 or 1; "
                "number the names from 0, with a name for class 0"
            )
        classes = max(found, default=0) + 1 if isinstance(found, dict) else len(found)
        found = {0: "0"} | found if isinstance(found, dict) else found
    if (names := _matched(found, classes, has_background)) is None:
        numbering = f", numbered {min(found)} to {max(found)}," if isinstance(found, dict) else ""
        background = ", of which the first is the background" * has_background
        raise GraphError(
            f"{source} has {len(found):,} names{numbering} for {classes:,} classes{background}; "
            "give labels= with one name for each class of this model, in order or numbered from 0"
        )
    return names


def _has_gaps(numbered: dict[int, str]) -> bool:
    return len(numbered) <= max(numbered) - min(numbered)


def _matched(labels: Labels, classes: int, has_background: bool) -> list[str] | None:
    """Returns the names in class order, with its number for a class that has none, or None if they do not match."""
    numbered = labels if isinstance(labels, dict) else dict(enumerate(labels))
    if not numbered:
        return None
    first, last = min(numbered), max(numbered)
    lacks_background = has_background and not _BACKGROUND.fullmatch(numbered[first])
    # What must be added to each number for the last name to be that of the last class.
    shift = classes - 1 - last
    if first == 1 and not lacks_background:
        # Numbers with gaps, such as COCO's 1 to 90, are the model's own, and its class 0 may be unused.
        fits = shift == -1 or (shift == 0 and _has_gaps(numbered))
    else:
        fits = shift == 0 or (shift == 1 and first == 0 and lacks_background)
    if not fits:
        return None
    names = [numbered.get(number - shift, str(number)) for number in range(classes)]
    if has_background and -shift not in numbered:
        names[0] = "background"
    return names
