"""Runs a model on ONNX Runtime."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..graph.errors import DeviceError, Error, GraphError
from ..graph.records import Array
from ..ir.network import Symbol
from ..ir.operations import Fallback
from ..system.cores import usable_cores
from ..system.forking import fork_safe, left_to_parent
from .loading import one_line
from .rows import row_shape
from .signature import TensorDeclaration

_MOST_WORKERS = 8
_FATAL_ONLY = 4  # its errors reach the caller as exceptions


class OnnxRuntime:
    """Runs one model on ONNX Runtime's CPU provider. It keeps one session for each number of threads."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        inputs: Sequence[TensorDeclaration],
        fixed: Mapping[str, Symbol],
        stacked: Collection[str],
    ) -> None:
        self._proto, self._inputs, self._stacked = proto, inputs, stacked
        self._fixed = {name: each.value for name, each in fixed.items()}
        self._sessions: dict[tuple[int, int], Any] = {}  # by threads and process: a fork copies no threads
        self._lock = fork_safe(threading.Lock())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the sessions and the lock, so that a worker process makes its own."""
        return vars(self) | {"_sessions": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=fork_safe(threading.Lock()))

    def fallback(self, missing: Sequence[str]) -> Fallback:
        return Fallback("ONNX Runtime", self._start, self._stop, min(usable_cores(), _MOST_WORKERS), missing)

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
        """Drops the sessions that have threads of their own."""
        with self._lock:
            self._sessions = {key: each for key, each in self._sessions.items() if key[0] == 1}

    def _start(self, callers: int) -> Callable[..., Sequence[Array]]:
        """Returns a function that runs the model, and that `callers` threads may call at once."""
        # Frames side by side use the cores better than threads within a frame, which wait at every layer.
        # The callers share the session's threads, and it counts one of them among its own.
        threads = max(1, usable_cores() - callers + 1)
        with self._lock:
            if (key := (threads, os.getpid())) not in self._sessions:
                self._sessions[key] = left_to_parent(self._session(threads))
            session = self._sessions[key]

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
            return results

        return run

    def _by_rows(self, session: Any, feed: dict[str, Any]) -> list[Array]:
        """Runs the model on each row of the stacked inputs in turn, and stacks the results."""
        rows = zip(*(feed[name][:, None] for name in self._stacked), strict=True)
        singles = [session.run(None, feed | dict(zip(self._stacked, row, strict=True))) for row in rows]
        return [
            np.stack(parts).reshape(-1, *row_shape(parts[0].shape)) for parts in zip(*singles, strict=True)
        ]

    def _session(self, threads: int) -> Any:
        try:
            import onnxruntime
        except ImportError:
            raise DeviceError(
                "ONNX Runtime is not installed; install aclflow with its `onnx` extra"
            ) from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(
                self._proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise DeviceError(f"ONNX Runtime cannot load the model: {one_line(error)}") from error
