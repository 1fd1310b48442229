"""Pickles what goes between the caller and its actors, with the user's own code inside."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..graph.errors import Error, GraphError

_PACKAGE = Path(__file__).resolve().parent.parent
_registering = threading.Lock()


def pickler() -> Any:
    """This is Ray's first import. Its crash handler would abort the process three seconds after a SIGTERM."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    try:
        from ray import cloudpickle
    except ModuleNotFoundError as error:
        raise GraphError(f"a cluster needs {error.name}; install aclflow with its `cluster` extra") from None
    return cloudpickle


def own_modules(functions: Iterable[object]) -> list[ModuleType]:
    """The modules that were imported from beside these functions' files, unless those are installed."""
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
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and vars(module).get("__name__") == name
        and (path := str(vars(module).get("__file__"))).endswith(".py")
        and not {"site-packages", "dist-packages"} & set(Path(path).parts)
        and name.partition(".")[0] not in (*sys.stdlib_module_names, _PACKAGE.name)
        and _import_root(Path(path).resolve(), name) in folders
    ]


def _import_root(file: Path, module: str) -> Path:
    return file.parents[min(module.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]


def pack(what: str, value: object, modules: Iterable[ModuleType]) -> bytes:
    """Whatever `value` uses of `modules` goes with it, so that no node needs their files."""
    cloudpickle = pickler()
    with _registering, ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(value))
        except Exception as error:
            raise GraphError(
                f"{what} cannot be sent to the nodes ({error}); open files, locks and generators inside "
                "a function, so that each node makes its own"
            ) from error


def pack_error(error: Error | None) -> bytes | None:
    """Pickle leaves a cause out, and some causes cannot be pickled or rebuilt."""
    if error is None:
        return None
    with suppress(Exception):
        pickle.loads(packed := bytes(pickler().dumps((error, error.__cause__))))
        return packed
    return pickle.dumps((type(error)(str(error)), None))


def unpack_error(packed: bytes, actor: str) -> Error:
    error, cause = pickle.loads(packed)
    assert isinstance(error, Error)
    error.__cause__ = cause
    error.add_note(f"It happened on {actor}.")
    return error
