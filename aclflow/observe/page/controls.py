"""Exposes a graph's named params as the page's controls."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...graph.errors import GraphError, brief, one_of
from ...graph.joins import unused_name
from ...graph.params import Param, as_plain
from .observed import Control


class Controls:
    """The params of a graph that have names, indexed by name. A repeated name gets a number as a suffix."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._named: dict[str, Param] = {}
        for param in params:
            if param.name:
                self._named[unused_name(str(param.name), self._named)] = param

    def param(self, name: str) -> Param:
        """Returns the param with this name, or raises a `GraphError` that lists the valid names."""
        if name not in self._named:
            valid = f"use {one_of(self._named)}" if self._named else "this graph has none with a name"
            raise GraphError(f"no Param is named {brief(name)}; {valid}")
        return self._named[name]

    def of(self, values: Mapping[Param, Any]) -> list[Control]:
        """Returns a control for each named param, with its value taken from `values`."""
        return [
            Control(
                name,
                as_plain(values[param]),
                *(limit if math.isfinite(limit) else None for limit in param._limits),
            )
            for name, param in self._named.items()
        ]
