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
    """One output of a node. It identifies a value within a frame."""

    node: Node
    output: int = 0


class Known(NamedTuple):
    """What is known about a stream's values while the graph is being built. A field that is None is unknown."""

    kind: Literal["array", "number", "records", "text", "masks"] | None = None
    dtype: DType | None = None
    spec: Spec | None = None


@dataclass(eq=False, repr=False)
class Node:
    """One step of a graph. It is skipped on every frame for which one of its `gates` has no value.

    `operands` are streams, params and plain values. `options` are the user's other arguments, which are kept for
    the plan and for registered implementations. `origin` is the source node that its frames come from, and `site`
    is the user's line that built it.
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
    chain: int = field(init=False)  # the number of nodes on the longest path that ends here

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
        """The values that must have been computed or skipped before this node runs."""
        ports = set(self.gates)
        for stream in self.streams:
            ports |= {stream._port, *stream._gates}
        return ports

    def __repr__(self) -> str:
        return f"{self.name} ({self.site})"


@placeholder(_NO_VALUE, _USE_NODES, _ADVICE)
@dataclass(eq=False, repr=False)
class Stream:
    """A placeholder for a value that is computed for each frame.

    The functions in `aclflow.nodes` take and return streams. A stream has no operators, indices or attributes,
    and cannot be passed to NumPy. Trying any of these raises an error that names the node to use instead.
    """

    _port: Port
    _gates: frozenset[Port] = frozenset()
    _known: Known = field(default_factory=Known)
    _present: Callable[[Stream], Stream] | None = None
    _derived: dict[Hashable, Stream] = field(default_factory=dict)
    # If it has a row for each of these boxes, it also has spare rows, which only networks see and `_present` removes.
    _padded: Port | None = None
    _is_tiled: bool = (
        False  # whether its first axis is the tiles of a frame, which a network takes one by one
    )

    @property
    def _origin(self) -> Node:
        return self._port.node.origin or self._port.node

    def _presented(self) -> Stream:
        """Returns the stream in the form that users see. Decoded video, for example, becomes RGB."""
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

    if not TYPE_CHECKING:  # type checkers would otherwise accept every attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Stream has no attribute {name!r}, and {_NO_VALUE}; {_USE_NODES}")

    def __repr__(self) -> str:
        return f"<Stream of {self._port.node!r}>"


def renumber(nodes: Iterable[Node]) -> None:
    """Gives new serial numbers, in order, to nodes that come from another process, so that later nodes follow them."""
    for node in nodes:
        node.serial = next(_serials)


def common_origin(origins: Iterable[Node]) -> Node:
    """Returns the source that all of `origins` share, or raises a `GraphError`. All `input` nodes count as one."""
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
    """Returns `roots` and every node that they depend on, each after its inputs."""
    found = set(roots)
    stack = list(found)
    while stack:
        node = stack.pop()
        parents = {port.node for port in node.needs} | {node.origin or node}
        stack.extend(parents - found)
        found |= parents
        check_nodes(len(found))
    return sorted(found, key=lambda node: node.serial)
