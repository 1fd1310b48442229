"""Finds everything that aclflow lacks to run a model, before the first frame."""

from __future__ import annotations

from ..graph.errors import GraphError
from ..graph.limits import TooLarge
from .body import Body, bodies_of
from .definitions import has_function, inferred
from .table import TABLE, Missing, OnnxNode, shown_name
from .tracing import Scope, Symbols, Tracer, UnsupportedNode, check_type, wrapping_node_errors

_ANY_SIDE = 4  # stands for a length that depends on the data


class SupportProbe(Tracer):
    """A trace of a model that records problems and continues, instead of stopping at the first.

    `missing` names the unsupported operators and features. `failures` lists the nodes that rejected their inputs.
    """

    def __init__(self, body: Body, inputs: Scope, *, float16: bool) -> None:
        super().__init__(float16=float16)
        self.missing: dict[str, None] = {}
        self.failures: list[tuple[OnnxNode, GraphError]] = []
        results = self.results(body, inputs)
        for symbol in () if self.missing or self.failures else results:
            if not symbol.size:
                self.missing["empty results"] = None
            try:
                check_type(symbol, on_device=True)
            except Missing:
                self.missing[f"results of {symbol.dtype}"] = None

    def visit(self, node: OnnxNode, scope: Scope) -> Symbols:
        if all(name in scope for name in node.inputs if name):
            try:
                return super().visit(node, scope)
            except UnsupportedNode as unsupported:
                self.missing[unsupported.what] = None
            except TooLarge:
                raise
            except GraphError as error:
                self.failures.append((node, error))
        else:
            self._check_name(node)
        for body in bodies_of(node):
            self.run(body, scope)
        with wrapping_node_errors(node, scope):
            return inferred(node, scope, _ANY_SIDE)  # so that the nodes after this one can be checked too

    def _check_name(self, node: OnnxNode) -> None:
        """Records the node's operator if it is unknown. Without its inputs' shapes, only its name can be checked."""
        if node.operator not in TABLE and node.operator != "If" and not has_function(node):
            self.missing[shown_name(node.operator)] = None
