"""Finds all that aclflow lacks to run a model, before any frame is seen."""

from __future__ import annotations

from collections.abc import Mapping

from ..graph.network import Symbol
from .body import Body
from .table import TABLE, Missing, OnnxNode
from .tracing import Inputs, Scope, Tracer


class Survey(Tracer):
    def __init__(self) -> None:
        self.missing: dict[str, None] = {}

    def visit(self, node: OnnxNode, scope: Scope) -> Inputs:
        try:
            if node.operator not in TABLE and node.operator != "If":
                raise Missing
            return self.outputs(node, scope)
        except Missing as missing:
            self.missing[f"{node.operator} {missing}".rstrip()] = None
        except Exception:
            pass
        return []


def survey(body: Body, inputs: Mapping[str, Symbol]) -> list[str]:
    found = Survey()
    found.run(body, inputs)
    return list(found.missing)
