"""Creates and shares ONNX Runtime's sessions, on the execution providers that the user asks for."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import onnx

from ..graph.errors import DeviceError, GraphError, brief
from ..system.forking import fork_safe, left_to_parent
from .loading import one_line

_log = logging.getLogger("aclflow")
_FATAL_ONLY = 4  # its errors reach the caller as exceptions


class Provider(NamedTuple):
    """One of ONNX Runtime's execution providers, with its options as text."""

    name: str
    options: tuple[tuple[str, str], ...] = ()


CPU_ONLY = (Provider("CPUExecutionProvider"),)


def _onnx_runtime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError:
        raise DeviceError("ONNX Runtime is not installed; install aclflow with its `onnx` extra") from None
    module: ModuleType = onnxruntime
    return module


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 2
        and isinstance(value[0], str)
        and isinstance(value[1], Mapping)
    )


def checked_providers(given: Any) -> tuple[Provider, ...]:
    """Returns the providers that a user has given, after checking that ONNX Runtime has them all."""
    entries = [given] if isinstance(given, str) or _is_pair(given) else given
    is_list = isinstance(entries, list | tuple) and len(entries) > 0
    if not is_list or not all(isinstance(each, str) or _is_pair(each) for each in entries):
        raise GraphError(
            "providers must be a name such as 'CUDAExecutionProvider', or a list of names and (name, options) "
            f"pairs in which the options are a dict, not {brief(given)}"
        )
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in entries]
    names = [name for name, _ in pairs]
    _check_present(names)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise GraphError(f"providers lists {repeated[0]} twice; list each one once")
    return tuple(
        Provider(name, tuple(sorted((str(key), str(value)) for key, value in options.items())))
        for name, options in pairs
    )


def _check_present(names: list[str]) -> None:
    present = _onnx_runtime().get_available_providers()
    if missing := [name for name in names if name not in present]:
        raise DeviceError(
            f"ONNX Runtime has no provider {brief(missing[0])}; this build has {', '.join(present)}. Others come "
            "in packages that replace onnxruntime, such as onnxruntime-gpu and onnxruntime-openvino"
        )


class Sessions:
    """The sessions of one model, with one for each list of providers and number of threads. Any thread may use it."""

    def __init__(self, proto: onnx.ModelProto, *, are_kept: bool) -> None:
        self._proto, self.are_kept = proto, are_kept
        # The key has the number of the process too, since a fork copies no threads.
        self._sessions: dict[tuple[int, tuple[Provider, ...], int], Any] = {}
        self._lock = fork_safe(threading.Lock())

    def get(self, providers: tuple[Provider, ...], threads: int) -> Any:
        """Returns the session for these settings, or raises `DeviceError` if it cannot be created as they ask."""
        with self._lock:
            if (key := (threads, providers, os.getpid())) not in self._sessions:
                self._sessions[key] = left_to_parent(self._create(providers, threads))
            return self._sessions[key]

    def release(self) -> None:
        """Drops the sessions that may have threads of their own, unless sessions `are_kept`."""
        if not self.are_kept:
            with self._lock:
                self._sessions = {key: e for key, e in self._sessions.items() if key[:2] == (1, CPU_ONLY)}

    def _create(self, providers: tuple[Provider, ...], threads: int) -> Any:
        onnxruntime, names = _onnx_runtime(), [each.name for each in providers]
        _check_present(names)  # A worker on another machine may have another build.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if providers != CPU_ONLY:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        listed = [(each.name, dict(each.options)) for each in providers]
        try:
            session = onnxruntime.InferenceSession(
                self._proto.SerializeToString(), options, listed, enable_fallback=False
            )
        except Exception as error:
            where = "" if providers == CPU_ONLY else f" on {', '.join(names)}"
            raise DeviceError(f"ONNX Runtime cannot load the model{where}: {one_line(error)}") from error
        # Even without `enable_fallback`, it only logs that a provider's libraries are missing, and goes on without it.
        if failed := [name for name in names if name not in session.get_providers()]:
            raise DeviceError(
                f"ONNX Runtime has {failed[0]} but cannot start it, and has printed why; check that the provider's "
                "driver and libraries are installed, or leave it out of providers="
            )
        session.disable_fallback()  # Older versions ignore `enable_fallback`, and would move a failed call to the CPU.
        _warn_if_unused(session, names)
        return session


def _warn_if_unused(session: Any, names: list[str]) -> None:
    """Logs a warning if the providers have started but left the whole model to the CPU's own provider.

    OpenVINO does that for a device type that it does not know. ONNX Runtime can report it from version 1.24 on.
    """
    cpu = CPU_ONLY[0].name
    if names[0] == cpu or not hasattr(session, "get_provider_graph_assignment_info"):
        return
    if {each.ep_name for each in session.get_provider_graph_assignment_info()} == {cpu}:
        _log.warning(
            "%s runs no part of the model, so all of it runs on %s; check its options", names[0], cpu
        )
