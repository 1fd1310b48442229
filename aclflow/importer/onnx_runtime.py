"""Runs a model on ONNX Runtime."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..graph.errors import DeviceError, GraphError
from ..graph.network import Symbol
from ..graph.operations import Fallback
from ..graph.records import Array
from .loading import one_line
from .signature import Declared

_MOST_WORKERS = 4
_FATAL_ONLY = 4  # its errors reach the caller as exceptions


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class OnnxRuntime:
    def __init__(
        self, proto: onnx.ModelProto, inputs: Sequence[Declared], fixed: Mapping[str, Symbol]
    ) -> None:
        self._proto, self._inputs = proto, inputs
        self._fixed = {name: each.value for name, each in fixed.items()}
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def fallback(self, missing: Sequence[str]) -> Fallback:
        return Fallback("ONNX Runtime", self._start, min(_cores(), _MOST_WORKERS), missing)

    def _start(self, callers: int) -> Callable[..., Sequence[Array]]:
        # Frames side by side use the cores better than threads within a frame, which wait at every layer.
        threads = max(1, _cores() // callers)
        with self._lock:
            if threads not in self._sessions:
                self._sessions[threads] = self._session(threads)
        session = self._sessions[threads]

        def run(*values: object) -> Sequence[Array]:
            feed = dict(self._fixed)
            for declared, array in zip(self._inputs, map(np.asarray, values), strict=True):
                if declared.takes_number(array.shape, array.dtype):
                    array = array.astype(declared.dtype)
                declared.check(array.shape, array.dtype)
                feed[declared.name] = array
            try:
                results: Sequence[Array] = session.run(None, feed)
            except Exception as error:
                raise GraphError(f"ONNX Runtime cannot run it on these inputs: {one_line(error)}") from error
            return results

        return run

    def _session(self, threads: int) -> Any:
        try:
            import onnxruntime
        except ImportError:
            raise DeviceError(
                'ONNX Runtime is not installed; in a clone of aclflow, run pip install ".[onnx]"'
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
