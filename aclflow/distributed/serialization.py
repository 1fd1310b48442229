"""Pickles graphs, sources, results and errors, together with the user's code that they use."""

from __future__ import annotations

import copyreg
import io
import logging
import marshal
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from numbers import Number
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle

from ..compiler import registry
from ..devices import catalog
from ..devices.backend import Backend
from ..graph.errors import Error, GraphError, NodeError, wrap_error, wrapping_errors
from ..graph.joins import Merge
from ..graph.operations import Operation, Write
from ..graph.params import Param
from ..graph.stream import Node, Stream, ancestry, renumber
from ..ir.expr import Expr, make
from ..ir.operations import Fallback
from ..plans.checked_graph import CheckedGraph
from ..system.cores import usable_cores
from .messages import Report, WorkerGraph

_log = logging.getLogger("aclflow")
_PACKAGE = Path(__file__).resolve().parent.parent
_ADVICE = "open files, locks and generators inside a function, so that each worker makes its own"
_FUNCTION_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"
_registering = threading.Lock()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what a worker must not be sent: a merge's sources, and the factories of the `forwarded` sinks."""

    def __init__(self, file: io.BytesIO, forwarded: Collection[Node]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._forwarded = forwarded

    def reducer_override(self, value: Any) -> Any:
        kind, changes = type(value), dict[str, Any]()
        if kind is Stream:
            changes = {"_derived": {}}  # It leads to later nodes, which would make the recursion deep.
        elif kind is Node:
            changes = {"operation": self._operation_of(value), "options": _needed_options(value)}
        elif kind is Fallback:
            return _fallback_for_this_process, (vars(value),)
        elif kind is CodeType:  # cloudpickle drops the name of the file, which errors and tracebacks show.
            return marshal.loads, (marshal.dumps(value),)
        elif kind is Expr:  # Expressions are compared by identity.
            return make, (value.op, value.args, value.dtype, value.bounds, value.value, value.varies)
        if changes:
            return copyreg.__newobj__, (kind,), vars(value) | changes  # type: ignore[attr-defined]
        reduced = super().reducer_override(value)
        if kind is FunctionType and reduced is not NotImplemented:
            module = str(value.__globals__.get("__name__"))
            if module.partition(".")[0] == _PACKAGE.name:
                return _reduce_own_closure(value, module)
        return reduced

    def _operation_of(self, node: Node) -> Operation:
        if isinstance(node.operation, Merge):
            return Merge.of({}, node.operation.width)
        if isinstance(node.operation, Write) and node in self._forwarded:
            return replace(node.operation, factory=_in_caller, file=None)
        return node.operation


def _needed_options(node: Node) -> Mapping[str, object]:
    """Returns only a node's params, numbers and text, unless a registered implementation will read its other arguments.

    A node that converts a stream has the arguments of the call that needed it, which may be a sink's.
    """
    if registry.registered_for([node.name]):
        return node.options
    plain = {name: each for name, each in node.options.items() if isinstance(each, Param | Number | str)}
    # The live page names the classes in its events as they are drawn.
    return plain | ({"labels": node.options.get("labels")} if node.name == "draw_boxes" else {})


def _reduce_own_closure(function: FunctionType, module: str) -> tuple[Any, ...]:
    """Pickles one of aclflow's closures so that it uses its module's globals, which cloudpickle would copy."""
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    # The last parts come later, since they may lead back to the function.
    state = (
        attributes,
        function.__closure__ or (),
    )
    return _new_closure, (function.__code__, module), state, None, None, _fill_closure


def _new_closure(code: CodeType, module: str) -> FunctionType:
    return FunctionType(
        code, vars(import_module(module)), closure=tuple(CellType() for _ in code.co_freevars)
    )


def _fill_closure(function: FunctionType, state: tuple[dict[str, Any], Sequence[CellType]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for cell, given in zip(function.__closure__ or (), state[1], strict=True):
        with suppress(ValueError):  # The cell is empty.
            cell.cell_contents = given.cell_contents


def _in_caller(*_: object) -> NoReturn:
    raise AssertionError("a forwarded sink is made in the caller's process")


def _fallback_for_this_process(fields: dict[str, Any]) -> Fallback:
    return replace(Fallback(**fields), workers=min(fields["workers"], usable_cores()))


def _dumps(value: object, forwarded: Collection[Node] = ()) -> bytes:
    _Pickler(file := io.BytesIO(), forwarded).dump(value)
    return file.getvalue()


def _unsendable(what: object, error: BaseException) -> GraphError:
    return GraphError(f"{what} cannot be sent to a worker ({error.__cause__ or error}); {_ADVICE}")


def pack(what: str, value: object, modules: Iterable[ModuleType] = ()) -> bytes:
    """Pickles a value, with whatever it uses of `modules`, so that a worker does not need their files."""
    with _registering, ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return _dumps(value)
        except Exception as error:
            raise _unsendable(what, error) from error


def pack_graph(built: WorkerGraph, device: str) -> bytes:
    """Pickles a function that returns a copy of the graph, and that first adds the devices and kernels it may use."""
    graph, picture, forwarded, _ = built
    # Pickling the nodes in order keeps the recursion shallow, since each one's inputs have been seen already.
    nodes = ancestry([*graph.nodes, *(() if picture is None else [picture._port.node])])
    registered = registry.registered_for({node.name for node in nodes})
    backends = _packed_backends(
        {name.partition(":")[0] for name in (device, *(n.device or "" for n in nodes))}
    )
    parts = nodes, graph.nodes, graph.results, picture, forwarded, registered, backends
    try:
        return _dumps(partial(_rebuild, *parts), forwarded)
    except Exception as error:
        culprit = _first_unsendable(nodes, forwarded) or "a registered implementation"
        raise _unsendable(culprit, error) from error


def _first_unsendable(nodes: Sequence[Node], forwarded: Collection[Node]) -> Node | None:
    pickler = _Pickler(io.BytesIO(), forwarded)
    for node in nodes:
        try:
            pickler.dump(node)
        except Exception:
            return node
    return None


def _packed_backends(wanted: Collection[str]) -> list[bytes]:
    """Pickles the devices that the user has added, if the run may use their kind."""
    packed = []
    for backend in catalog.added_backends():
        if backend.kind in wanted or "auto" in wanted:
            try:
                packed.append(pack(f"the device {backend.name!r}", backend))
            except GraphError as error:
                if backend.kind in wanted:
                    raise
                _log.warning("%s", error)
    return packed


def _rebuild(
    nodes: Sequence[Node],
    own: Sequence[Node],
    results: dict[str, Stream],
    picture: Stream | None,
    forwarded: Sequence[Node],
    registered: Sequence[tuple[str, str, registry.Implementation]],
    backends: Sequence[bytes],
) -> WorkerGraph:
    renumber(nodes)
    for each in registered:
        registry.add(*each)
    for packed in backends:
        backend: Backend = pickle.loads(packed)
        # Its module may have added it.
        if all(each.name != backend.name for each in catalog.added_backends()):
            catalog.add_backend(backend)
    return WorkerGraph(CheckedGraph(own, results), picture, forwarded)


def own_modules(functions: Iterable[object]) -> list[ModuleType]:
    """Returns the modules that were imported from beside these functions' files, unless those are installed."""
    folders = set()
    for function in functions:
        while isinstance(function, partial):
            function = function.func
        home = sys.modules.get(getattr(function, "__module__", ""))
        code = getattr(function, "__code__", None)
        if file := getattr(home, "__file__", None) or getattr(code, "co_filename", None):
            folders.add(_import_root(Path(file).resolve(), getattr(home, "__name__", "")))
    return [
        module
        for name, module in (list(sys.modules.items()) if folders else ())
        if isinstance(module, ModuleType)
        and vars(module).get("__name__") == name
        and (path := str(vars(module).get("__file__"))).endswith(".py")
        and not {"site-packages", "dist-packages"} & set(Path(path).parts)
        and name.partition(".")[0] not in (*sys.stdlib_module_names, _PACKAGE.name)
        and _import_root(Path(path).resolve(), name) in folders
    ]


def _import_root(file: Path, module: str) -> Path:
    return file.parents[min(module.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]


def pack_report(report: Report, keeps_inline: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickles a report. If one of its results cannot be pickled, it becomes a report of that error.

    `keeps_inline` is pickle's `buffer_callback`. It may be given a report's buffers more than once.
    """
    # This is quicker, but cannot send a class that was defined in the caller's script.
    with suppress(Exception):
        return pickle.dumps(report, pickle.HIGHEST_PROTOCOL, buffer_callback=keeps_inline)
    try:
        return bytes(cloudpickle.dumps(report, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        failure = wrap_error("a result cannot be sent to the caller", error, NodeError)
        return pickle.dumps(Report(error=pack_error(failure), logs=report.logs))


def unpack_message(packed: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
    """Unpickles a message. Only a user's result can fail here, if its class is pickled but cannot be rebuilt."""
    with wrapping_errors("a result cannot be unpickled in the caller", NodeError):
        return pickle.loads(packed, buffers=buffers)


def pack_error(error: Error | None) -> bytes | None:
    """Pickles an error with its cause and that cause's traceback, both of which pickle would leave out."""
    if error is None:
        return None
    cause = error.__cause__
    calls = "".join(traceback.format_tb(cause.__traceback__)).rstrip() if cause else ""
    for pair in (error, cause), (error, None):
        with suppress(Exception):  # Some exceptions cannot be pickled, and some cannot be rebuilt.
            pickle.loads(packed := bytes(cloudpickle.dumps((*pair, calls))))
            return packed
    return pickle.dumps((Error(str(error)), None, calls))


def unpack_error(packed: bytes, worker: str) -> Error:
    error, cause, calls = pickle.loads(packed)
    assert isinstance(error, Error)
    error.__cause__ = cause
    if calls:
        (cause or error).add_note(f"Traceback in the worker (most recent call last):\n{calls}")
    error.add_note(f"It happened on {worker}.")
    return error
