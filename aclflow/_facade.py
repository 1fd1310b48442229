"""The public `Graph`, and the functions beside it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import numpy.typing as npt

from . import nodes
from .compiler import registry
from .compiler.registry import Implementation
from .devices import catalog
from .devices.pool import pinned_array
from .graph.errors import GraphError, brief
from .graph.joins import Merge
from .graph.limits import check_size
from .graph.operations import Write
from .graph.placeholders import refuse
from .graph.records import Array
from .graph.stream import Node, Stream
from .io.file_sinks import SharedSink
from .nodes.build import checks as check
from .observe.explain import plan_of_graph
from .observe.page.page import Page
from .observe.page.settings import Preview
from .observe.page.tap import Tap
from .plans.checked_graph import CheckedGraph
from .runtime.executor import Options
from .runtime.local import LocalExecutor
from .runtime.results import Frame
from .runtime.run import Run

_MOST_PROCESSES = 256


class Graph:
    """A description of what to compute, made of sinks and named results. You can run it any number of times.

    Pass sinks as positional arguments, and the streams whose values you want to receive as keyword arguments.
    """

    def __init__(self, /, *sinks: Node, **results: Stream) -> None:
        for sink in sinks:
            if not (isinstance(sink, Node) and isinstance(sink.operation, Write)):
                hint = "; name a result, as in Graph(result=s)" if isinstance(sink, Stream) else ""
                if isinstance(sink, Mapping):
                    hint = "; unpack named streams, as in Graph(**streams)"
                raise GraphError(
                    f"a positional argument must be a sink such as n.write_video, not {brief(sink)}{hint}"
                )
        for name, result in results.items():
            if isinstance(result, Node):
                raise GraphError(f"{name}= is the sink {result}; pass sinks without a name")
            check.stream(result, f"the result {name!r}")
        if not sinks and not results:
            raise GraphError("a graph needs a sink or a named result, as in Graph(edges=s)")
        self._checked = CheckedGraph(sinks, {name: result._presented() for name, result in results.items()})
        self._checked.check_files()
        self._shared_sinks = {
            node: SharedSink(node.operation)
            for node in self._checked.nodes
            if isinstance(node.operation, Write) and node.operation.appends
        }

    def run(
        self,
        device: str = "auto",
        *,
        depth: int | None = None,
        fuse: bool = True,
        strict: bool = False,
        memory_limit: int | None = None,
        trace: check.PathLike | None = None,
        preview: int | Preview | None = None,
        tune: str | bool | None = None,
        tuning_file: check.PathLike | None = None,
        processes: int | None = None,
    ) -> Run:
        """Returns a `Run` of this graph, which starts when you enter it with `with` or `async with`.

        - `device` is "auto", a kind of device such as "cl", or a name from `available_devices()`.
        - `depth` is the maximum number of frames being processed at once.
        - `fuse=False` makes each node a separate stage.
        - `strict=True` raises an error if a node's device cannot run it, instead of moving the node.
        - `memory_limit` is the maximum number of bytes to use on each device.
        - `trace` is the path of a Chrome trace to write.
        - `preview` is a port on which to serve the live page, or a `Preview`. `run.preview_url` is the page's address.
        - `tune` is "rapid", "normal" (or True) or "exhaustive". It tunes kernels before their first frame.
        - `tuning_file` is where tuning results are saved for later runs. The default is in the user's cache folder.
        - `processes` is the number of [worker processes](processes.md) that share the sources of a `merge`.
        """
        options = _options(device, depth, fuse, strict, memory_limit, trace, tune, tuning_file)
        return self._run(options, None if preview is None else Preview._of(preview), processes)

    def _run(
        self,
        options: Options,
        preview: Preview | None,
        processes: int | None = None,
        *,
        wants_values: bool = True,
    ) -> Run:
        """Returns a run. Without `wants_values`, worker processes send frames that have no results."""
        is_count = isinstance(processes, Integral) and not isinstance(processes, bool)
        if processes is not None and not (is_count and 1 <= processes <= _MOST_PROCESSES):
            raise GraphError(f"processes={brief(processes)} is not valid; use 1 to {_MOST_PROCESSES} workers")
        graph = self._checked
        page, picture = (None, None) if preview is None else (Page(preview), preview.picture)
        if processes is None or not isinstance(graph.origin.operation, Merge):
            return Run(LocalExecutor(graph, options, tap=Tap(graph, picture) if page else None), page)
        from .distributed.processes import executor_for

        executor = executor_for(graph, options, int(processes), picture=picture, is_watched=page is not None)
        executor.coordinator.wants_values = wants_values
        return Run(executor, page)

    def apply(
        self,
        /,
        *,
        device: str = "auto",
        fuse: bool = True,
        strict: bool = False,
        memory_limit: int | None = None,
        tune: str | bool | None = None,
        tuning_file: check.PathLike | None = None,
        **inputs: Any,
    ) -> Frame:
        """Computes the graph once for the given `inputs`, and returns the results as a `Frame`.

        The options are the same as for `run`. Calls share their compiled plans, but no state. They also share the files
        of `write_jsonl` and `record`: `if_exists` applies to the first call, and later calls append, from any number of
        threads.
        """
        if not self._checked.inputs:
            raise GraphError(
                f"this graph reads from {self._checked.origin}; build it on n.input(name) to apply it"
            )
        options = _options(device, 1, fuse, strict, memory_limit, None, tune, tuning_file)
        with Run(LocalExecutor(self._checked, options, shared_sinks=self._shared_sinks)) as run:
            frame: Frame = run.submit(**inputs)
        return frame

    if not TYPE_CHECKING:  # type checkers should still flag these

        def __iter__(self, *_: object) -> NoReturn:
            refuse("`for` or `with`", self, "is only a description", "use `with graph.run() as run`")

        __aiter__ = __enter__ = __exit__ = __aenter__ = __aexit__ = __iter__

    def __repr__(self) -> str:
        return f"Graph(nodes={len(self._checked.nodes)}, results={list(self._checked.results)})"

    def _repr_svg_(self) -> str:
        return plan_of_graph(self._checked).svg()


def _options(
    device: str,
    depth: int | None,
    fuse: bool,
    strict: bool,
    memory_limit: int | None,
    trace: check.PathLike | None,
    tune: str | bool | None,
    tuning_file: check.PathLike | None,
) -> Options:
    traced, tuned = (None if path is None else check.file_path(path) for path in (trace, tuning_file))
    mode = ("normal" if tune else None) if isinstance(tune, bool) else tune
    return Options(device, depth, fuse, strict, memory_limit, traced, mode, tuned)


def empty(shape: int | Sequence[int], dtype: npt.DTypeLike = np.uint8, *, device: str = "auto") -> Array:
    """Allocates an uninitialised array that `device` can upload from, or read in place, without an extra copy."""
    sides = tuple(
        check.fixed("shape", side, 0, 1 << 40) for side in (shape if isinstance(shape, Sequence) else [shape])
    )
    try:
        kind = np.dtype(dtype)
    except TypeError:
        raise GraphError(
            f"dtype={brief(dtype)} is not valid; call it as empty((height, width), 'uint8')"
        ) from None
    if kind.hasobject:
        raise GraphError(f"pinned memory holds numbers, not {kind}")
    check_size(sides, kind)
    return pinned_array(catalog.resolve(device).allocator(), sides, kind)


def register(operation: str | Callable[..., Any], device: str) -> Callable[[Implementation], Implementation]:
    """Returns a decorator that registers a hand-written implementation of `operation` for one kind of device.

    The decorated function receives a `Call`, and returns a `Launch` or a list of them. For `cpu`, it instead returns a
    function from the input arrays to the results. It may return None to leave the call to the next implementation.
    """
    if isinstance(operation, str) and not inspect.isfunction(getattr(nodes, operation, None)):
        raise GraphError(
            f"there is no operation {operation!r}; name one in aclflow.nodes, or pass your kernel"
        )
    name = operation if isinstance(operation, str) else operation.__name__
    if catalog.check_name(device) == "auto" or ":" in device:
        raise GraphError(f"an implementation is for a kind of device, such as 'cl', not {device!r}")

    def add(implementation: Implementation) -> Implementation:
        check.function("an implementation", implementation)
        registry.add(name, device, implementation)
        return implementation

    return add
