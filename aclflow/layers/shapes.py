"""Layers that only say where elements are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..compiler.network_layout import Copy
from ..graph.errors import GraphError
from ..graph.network import Shape, Symbol
from ..graph.records import Array, DType


@dataclass(frozen=True)
class Reshape(Copy):
    shape: Shape

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        if math.prod(self.shape) != inputs[0].size:
            raise GraphError(f"{inputs[0]} cannot be reshaped to {self.shape}")
        return [(self.shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)

    def views(self, *inputs: Symbol) -> Sequence[int]:
        return [0]
