"""Runs a model on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.errors import Error, GraphError
from ..graph.records import Array
from ..ir.network import Symbol
from ..ir.operations import Fallback
from ..system.cores import usable_cores
from .loaded import LoadedModel
from .loading import one_line
from .rows import padded_rows, row_shape
from .sessions import Provider
from .signature import TensorDeclaration
from .state import StateInput

_MOST_WORKERS = 8
_ONE_CALLER = "DmlExecutionProvider"  # DirectML forbids calls of one session from several threads at once


class OnnxRuntime:
    """Runs one use of a model on ONNX Runtime, through the sessions that all of its uses share."""

    def __init__(
        self,
        loaded: LoadedModel,
        providers: tuple[Provider, ...],
        inputs: Sequence[TensorDeclaration],
        fixed: Mapping[str, Symbol],
        stacked: Collection[str],
        states: Sequence[StateInput],
        bounded: Sequence[int],
        pads_rows: bool,
    ) -> None:
        self._loaded, self._providers, self._stacked, self._states = loaded, providers, stacked, states
        self._inputs = [*inputs, *(each.declared for each in states)]
        self._bounded, self._pads_rows = bounded, pads_rows
        self._fixed = {name: each.value for name, each in fixed.items()}

    def fallback(self, missing: Sequence[str]) -> Fallback:
        return Fallback("ONNX Runtime", self._start, self._stop, min(usable_cores(), _MOST_WORKERS), missing)

    def required(self) -> Fallback:
        """Returns a fallback that is used on every device, and whose name has the providers."""
        names, usual = [each.name for each in self._providers], self.fallback(())
        workers = 1 if _ONE_CALLER in names else usual.workers
        return replace(usual, name=f"{usual.name} with {', '.join(names)}", workers=workers, is_required=True)

    def runs(self, inputs: Sequence[Symbol]) -> bool:
        """Returns whether ONNX Runtime can load the model and run it on inputs of these shapes and types."""
        try:
            self._start(1)(*(np.ones(each.shape, each.dtype) for each in inputs))
        except Error:
            return False
        finally:
            self._stop()
        return True

    def _stop(self) -> None:
        self._loaded.sessions.release()

    def _start(self, callers: int) -> Callable[..., Sequence[Array]]:
        """Returns a function that runs the model, and that `callers` threads may call at once."""
        # Frames side by side use the cores better than threads within a frame, which wait at every layer.
        # The callers share the session's threads, and it counts one of them among its own.
        session = self._loaded.sessions.get(self._providers, max(1, usable_cores() - callers + 1))

        def run(*values: object) -> Sequence[Array]:
            feed: dict[str, Any] = dict(self._fixed)
            for declared, array in zip(self._inputs, map(np.asarray, values), strict=True):
                if declared.takes_number(array.shape, array.dtype):
                    number, array = array, array.astype(declared.dtype)
                    if declared.dtype.kind != "f" and array != number:
                        raise GraphError(
                            f"the number {number} does not fit {declared.dtype}, the model's type"
                        )
                declared.check(array.shape, array.dtype)
                feed[declared.name] = array
            try:
                results: Sequence[Array] = (
                    self._by_rows(session, feed) if self._stacked else session.run(None, feed)
                )
            except Exception as error:
                raise GraphError(f"ONNX Runtime cannot run it on these inputs: {one_line(error)}") from error
            shapes = [np.array(np.shape(results[position]), np.int32) for position in self._bounded]
            return [*results, *shapes, *(self._next_state(each, results) for each in self._states)]

        return run

    def _next_state(self, state: StateInput, results: Sequence[Array]) -> Array:
        """Returns a copy of the result that is fed back, since the user may be given the result and change it."""
        array = np.array(results[self._loaded.body.outputs.index(state.output)])
        state.check_result(array.shape, array.dtype)
        return array

    def _by_rows(self, session: Any, feed: dict[str, Any]) -> list[Array]:
        """Runs the model on each row of the stacked inputs in turn, and stacks the results."""
        rows = zip(*(feed[name][:, None] for name in self._stacked), strict=True)
        singles = [session.run(None, feed | dict(zip(self._stacked, row, strict=True))) for row in rows]
        if self._pads_rows:
            return padded_rows(singles)
        return [
            np.stack(parts).reshape(-1, *row_shape(parts[0].shape)) for parts in zip(*singles, strict=True)
        ]
