"""Finds everything that aclflow lacks to run a model, before the first frame."""

from __future__ import annotations

from ..graph.errors import GraphError
from ..graph.limits import TooLarge
from .body import Body, bodies_of
from .bounded import Bounded
from .definitions import has_function, inferred
from .table import TABLE, Missing, OnnxNode, shown_name
from .tracing import Scope, Tracer, UnsupportedNode, wrapping_node_errors
from .translation import Symbols, check_type

_ANY_SIDE = 4  # stands for a length that depends on the data
_MOST_ROWS = 1 << 20  # of a bounded tensor; ONNX Runtime is the better choice for one that may have more


class SupportProbe(Tracer):
    """A trace of a model that records problems and continues, instead of stopping at the first.

    `missing` names the unsupported operators and features. `failures` lists the nodes that rejected their inputs.
    `bounded` has the positions of the outputs whose length depends on the data.
    """

    def __init__(self, body: Body, inputs: Scope, *, float16: bool) -> None:
        super().__init__(float16=float16)
        self.missing: dict[str, None] = {}
        self.failures: list[tuple[OnnxNode, GraphError]] = []
        results = self.results(body, inputs)
        self.bounded = [position for position, each in enumerate(results) if isinstance(each, Bounded)]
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
                made = super().visit(node, scope)
                if not any(isinstance(each, Bounded) and each.shape[each.axis] > _MOST_ROWS for each in made):
                    return made
                self.missing[f"{shown_name(node.operator)} that may give over {_MOST_ROWS:,} rows"] = None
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
