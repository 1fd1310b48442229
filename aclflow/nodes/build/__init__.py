"""The public interface for writing new operators. See docs/extending.md.

Only the names in `__all__` are public. The rest of this package's modules serve the built-in nodes.
"""

from ...graph.spec import Spec, plain_spec
from ...ir.arithmetic import clamp, equal, largest, maximum, minimum, smallest
from ...ir.expr import Expr, X, Y, uniform, where
from ...ir.routine import routine
from ...ir.settings import real, table, whole
from ...ir.state import Counter, State
from ...ir.tensor import Channel, Tensor, computed, constant_tensor, per_channel
from . import checks
from .borders import BorderOptions
from .construction import array_of, compute, compute_many, like, node, number_of
from .operands import ANY, BYTES, FLOATS, NUMBERS, PIXELS, gray, image, planes, types, values

__all__ = [
    "ANY",
    "BYTES",
    "FLOATS",
    "NUMBERS",
    "PIXELS",
    "BorderOptions",
    "Channel",
    "Counter",
    "Expr",
    "Spec",
    "State",
    "Tensor",
    "X",
    "Y",
    "array_of",
    "checks",
    "clamp",
    "compute",
    "compute_many",
    "computed",
    "constant_tensor",
    "equal",
    "gray",
    "image",
    "largest",
    "like",
    "maximum",
    "minimum",
    "node",
    "number_of",
    "per_channel",
    "plain_spec",
    "planes",
    "real",
    "routine",
    "smallest",
    "table",
    "types",
    "uniform",
    "values",
    "where",
    "whole",
]
