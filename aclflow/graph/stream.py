"""Nodes and the streams that join them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

from .errors import GraphError
from .limits import check_gates, check_nodes
from .operations import Input, Operation
from .params import Param
from .placeholders import placeholder, refuse, refuse_comparison
from .records import DType
from .spec import Spec

_serials = itertools.count()
_NO_VALUE = "has no value until the graph runs"
_USE_NODES = "use a node, or n.map(function, s), whose function gets each frame's value"
_ADVICE = {
    "+": "use n.add(a, b)",
    "-": "use n.subtract(a, b), or n.bitwise_not(s) for a picture's negative",
    "*": "use n.multiply(a, b)",
    "/": "use n.multiply(s, 1 / number), or an @aclflow.kernel",
    "&": "use n.bitwise_and(a, b)",
    "|": "use n.bitwise_or(a, b)",
    "^": "use n.bitwise_xor(a, b)",
    "~": "use n.bitwise_not(s)",
    "abs": "use n.absdiff(a, b)",
    "a comparison": "use n.threshold(s, level) or n.in_range(s, low, high)",
    "a test of truth": "skip work with n.when(condition, s)",
    "len": "use n.count(s) for the number of records",
    "indexing": "use n.crop or n.extract_channel, or n.map(function, s)",
}


class Port(NamedTuple):
    """One output of a node: the name of a value within a frame."""

    node: Node
    output: int = 0


class Known(NamedTuple):
    """What is certain of a stream before any frame is seen."""

    kind: Literal["array", "number", "records", "text"] | None = None
    dtype: DType | None = None
    spec: Spec | None = None


@dataclass(eq=False, repr=False)
class Node:
    """One step of a graph. It is skipped on frames where any of its `gates` is.

    `operands` are streams, params and plain values. `options` are the other arguments that the user
    gave, for the plan and for registered implementations.
    """

    name: str
    operation: Operation
    operands: tuple[object, ...] = ()
    gates: frozenset[Port] = frozenset()
    origin: Node | None = None
    options: Mapping[str, object] = field(default_factory=dict)
    device: str | None = None
    site: str = ""
    serial: int = field(default_factory=_serials.__next__)
    chain: int = field(init=False)  # the nodes on the longest path to here

    def __post_init__(self) -> None:
        self.chain = 1 + max((stream._port.node.chain for stream in self.streams), default=0)
        check_nodes(self.chain)
        check_gates(len(self.gates))

    @property
    def streams(self) -> list[Stream]:
        return [operand for operand in self.operands if isinstance(operand, Stream)]

    @property
    def params(self) -> list[Param]:
        return [each for each in (*self.operands, *self.options.values()) if isinstance(each, Param)]

    @property
    def needs(self) -> set[Port]:
        """Every value that must be decided before this node runs."""
        ports = set(self.gates)
        for stream in self.streams:
            ports |= {stream._port, *stream._gates}
        return ports

    def __repr__(self) -> str:
        return f"{self.name} ({self.site})"


@placeholder(_NO_VALUE, _USE_NODES, _ADVICE)
@dataclass(eq=False, repr=False)
class Stream:
    """A value for each frame, yet to be computed. The functions in `aclflow.nodes` make and take streams.

    It has no operators, indices or attributes, and NumPy does not take it. The error names the node to use.
    """

    _port: Port
    _gates: frozenset[Port] = frozenset()
    _known: Known = field(default_factory=Known)
    _present: Callable[[Stream], Stream] | None = None
    _derived: dict[Hashable, Stream] = field(default_factory=dict)
    _padded: bool = False  # it has spare rows, which only networks see and `_present` removes

    @property
    def _origin(self) -> Node:
        return self._port.node.origin or self._port.node

    def _presented(self) -> Stream:
        """The stream as users see it: decoded video becomes RGB."""
        if self._present is None:
            return self
        if "presented" not in self._derived:
            self._derived["presented"] = self._present(self)
        return self._derived["presented"]

    def _unpadded(self) -> Stream:
        return self._presented() if self._padded else self

    def __eq__(self, other: object) -> bool:
        refuse_comparison(self, other, _NO_VALUE, "use n.in_range(s, value, value)")
        return NotImplemented

    __hash__ = object.__hash__

    def __iter__(self) -> NoReturn:
        advice = "get its values with `with Graph(result=s).run() as run: for frame in run: ...`"
        refuse("iteration or unpacking", self, "is one stream", advice)

    if not TYPE_CHECKING:  # it would make every name valid

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Stream has no attribute {name!r}, and {_NO_VALUE}; {_USE_NODES}")

    def __repr__(self) -> str:
        return f"<Stream of {self._port.node!r}>"


def common_origin(origins: Iterable[Node]) -> Node:
    """The one source behind `origins`. All `input` nodes are one source."""
    first, *others = origins
    for other in others:
        both_inputs = isinstance(first.operation, Input) and isinstance(other.operation, Input)
        if other is not first and not both_inputs:
            raise GraphError(
                f"two sources meet here, {first!r} and {other!r}; "
                "join them with n.merge or n.sync, and use only the streams that it gives"
            )
    return first


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they need, each after its inputs."""
    found = set(roots)
    stack = list(found)
    while stack:
        node = stack.pop()
        parents = {port.node for port in node.needs} | {node.origin or node}
        stack.extend(parents - found)
        found |= parents
        check_nodes(len(found))
    return sorted(found, key=lambda node: node.serial)
