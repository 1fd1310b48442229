"""Exposes a graph's named params as the page's controls."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief, one_of
from ...graph.joins import unused_name
from ...graph.params import Param, as_plain
from ...graph.records import as_array
from .observed import Control, ControlKind

_LEAST_POINTS = {"lines": 2, "zones": 3}


class Controls:
    """The params of a graph that have names, indexed by name. A repeated name gets a number as a suffix."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._named: dict[str, Param] = {}
        for param in params:
            if param.name:
                self._named[unused_name(str(param.name), self._named)] = param

    def param(self, name: str) -> Param:
        """Returns the param with this name, or raises a `GraphError` that lists the valid names."""
        if not isinstance(name, str) or name not in self._named:
            valid = f"use {one_of(self._named)}" if self._named else "this graph has none with a name"
            raise GraphError(f"no Param is named {brief(name)}; {valid}")
        return self._named[name]

    def of(self, values: Mapping[str | None, Mapping[Param, Any]], source: str | None) -> list[Control]:
        """Returns a control for each named param, as one source has it.

        `values` has the shared values under None, and each source's own under its name.
        """
        shown = {**values[None], **values.get(source, {})}
        return [
            _control(name, param, shown[param])._replace(
                differing=tuple(each for each, own in values.items() if each is not None and param in own)
            )
            for name, param in self._named.items()
        ]


def _kind(param: Param) -> ControlKind:
    usage = param._usage
    if param._is_text:
        return "text"
    if usage.figure == "path" and usage.is_mapping:
        return "lines" if param.name == "lines" else "zones"
    if usage.figure == "path":
        return "line" if usage.first_shape == (2, 2) else "polygons"
    return usage.figure or (usage.elements if param._shape == () else "array")


def _limits(param: Param) -> tuple[float | None, float | None]:
    usage = param._usage
    is_whole = usage.elements == "integer" and not usage.figure
    return (
        None if math.isinf(usage.low) else math.ceil(usage.low) if is_whole else usage.low,
        None if math.isinf(usage.high) else math.floor(usage.high) if is_whole else usage.high,
    )


def _control(name: str, param: Param, value: Any) -> Control:
    kind, plain = _kind(param), as_plain(value)
    if kind == "polygons" and isinstance(value, np.ndarray) and value.ndim == 2:
        plain = [plain]
    step = 1 if kind == "integer" else None
    return Control(name, plain, *_limits(param), kind, step, param._usage.in_fractions)


def fitted(param: Param, value: Any) -> Any:
    """Returns a value from the page in the type that the param holds, or raises a `GraphError` if it has none.

    JSON does not tell 2 from 2.0, and the function that reads a param may depend on the difference.
    """
    kind = _kind(param)
    texts = [value] if isinstance(value, str) else list(value) if isinstance(value, Mapping) else []
    if any("\ud800" <= letter <= "\udfff" for text in texts for letter in str(text)):
        raise _invalid(param, value, "text that has only whole characters")
    if kind in _LEAST_POINTS:
        _check_named_points(param, value, kind)
        return value
    if kind == "polygons" and len(param._usage.first_shape or ()) == 2 and as_array(value).shape[:-2] == (1,):
        return value[0]  # A function may read the param too, and expect one polygon.
    result = typed(param, value)
    frozen = param._checked(result)  # A node's own refusal is the more exact.
    if kind in ("integer", "number", "array") and not isinstance(frozen, tuple | Mapping):
        _check_range(param, value, result)
    return result


def typed(param: Param, value: Any) -> Any:
    """Returns numbers in the type of the param's own, or raises a `GraphError` if that type cannot hold them.

    Points, and anything that is not made of numbers, are returned as they are.
    """
    usage, given = param._usage, as_array(value)
    if param._is_text or usage.figure or given.dtype.kind not in "biuf" or not given.size:
        return value
    wanted: np.dtype[Any]
    if usage.elements == "switch":
        wanted, advice = np.dtype(bool), "true or false"
    elif usage.elements == "integer":
        wanted = usage.first_type if usage.first_type.kind in "iu" else np.dtype(np.int64)
        span = f" from {np.iinfo(wanted).min:,} to {np.iinfo(wanted).max:,}" if wanted.itemsize < 8 else ""
        advice = f"whole numbers{span}" if given.shape else "a whole number"
    else:
        wanted, advice = usage.first_type if usage.first_type.kind == "f" else np.dtype(float), "a number"
        if usage.first_type.kind != "f" and usage.declared != "number":
            wanted = given.dtype  # It began as an integer, and whatever else reads it may prefer one.
    with np.errstate(invalid="ignore", over="ignore"):
        result = given.astype(wanted)
    is_lost = wanted.kind != "f" and not np.array_equal(result, given)
    if is_lost or (given.dtype.kind == "b" and usage.elements != "switch"):
        raise _invalid(param, value, advice)
    return result if result.shape else result.item()


def _invalid(param: Param, value: object, advice: str) -> GraphError:
    shown = as_plain(value) if isinstance(value, np.ndarray) else value
    return GraphError(f"{param.name}={brief(shown)} is not valid; use {advice}")


def _check_range(param: Param, value: object, numbers: object) -> None:
    (low, high), array = _limits(param), as_array(numbers)
    if (low is not None and (array < low).any()) or (high is not None and (array > high).any()):
        span = f"of at least {low}" if high is None else f"of at most {high}" if low is None else ""
        raise _invalid(
            param, value, f"{'numbers' if array.shape else 'a number'} {span or f'from {low} to {high}'}"
        )


def _check_named_points(param: Param, value: object, kind: str) -> None:
    """Checks lines or zones that perhaps no node does, since only a user's function reads them."""
    param._checked(value)
    if not isinstance(value, Mapping):
        raise _invalid(param, value, 'a mapping from names to points, as in {"door": [[x, y], ...]}')
    for name, points in value.items():
        if not name or len(points) < _LEAST_POINTS[kind] or (kind == "lines" and len(points) > 2):
            count = "two" if kind == "lines" else "three or more"
            raise _invalid(param, value, f"a name and {count} points for each")
        _check_range(param, value, points)
