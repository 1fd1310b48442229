"""The devices of this process, by name."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TypeAlias

from ..graph.errors import DeviceError, GraphError, brief, one_of, wrap_error
from ..system.forking import fork_safe, in_each_child, left_to_parent
from .backend import RANK_GLES_GPU, RANK_NUMPY, Backend
from .cpu import NumpyBackend
from .probe import ProbedDevice, probe_devices

Driver: TypeAlias = tuple[Callable[[], list[tuple[str, int]]], Callable[..., Backend]]

_log = logging.getLogger("aclflow")
_LAST_RANK = 1 << 10
_ADVICE = {
    "cl": "install your GPU's OpenCL driver, or PoCL for the CPU (Debian and Ubuntu: apt install pocl-opencl-icd)",
    "gles": "install your GPU's EGL driver, or Mesa (Debian and Ubuntu: apt install libegl1 libgl1-mesa-dri)",
}
_LINKER_ADVICE = "PoCL links each kernel with ld: install binutils and the C library's development files"
_NO_MODERNGL = (
    'the Python package moderngl is not installed; add the `gles` extra, as in `pip install ".[gles]"`. '
    "On Arm Linux that compiles moderngl, which needs a C++ compiler and Python's headers "
    "(Debian, Ubuntu and Raspberry Pi OS: apt install g++ python3-dev libegl1 libgl1-mesa-dri)"
)
_FORKED = (
    "drivers do not work after a fork, and this process was forked from one that had opened a device; "
    "start it with multiprocessing's 'spawn' method, or use device='cpu'"
)


def load_driver(kind: str) -> Driver:
    """Imports the backend of a kind, which is put off until now so that `cpu` needs no driver at all."""
    if kind == "cl":
        from .opencl import backend as opencl

        return opencl.list_devices, opencl.OpenCLBackend
    from .gles import backend as gles

    return gles.list_devices, gles.GlesBackend


@dataclass
class Entry:
    """A device that may not have been opened yet. `broken` tells a failing driver from an absent one.

    Beside a GPU that works, other devices are tried only when they are needed, since a trial takes about a second.
    """

    name: str
    description: str
    rank: int
    problem: str | None = None
    broken: bool = False
    is_tried: bool = True
    needs_tiles: bool = False
    backend: Backend | None = None
    initialized: bool = False
    reported: bool = False
    driver_loaded: bool = False


_lock = fork_safe(threading.RLock())
_entries: dict[str, list[Entry]] = {}


def add_backend(backend: Backend) -> None:
    """Registers a third-party backend, which makes it available as the device `backend.name`."""
    if not re.fullmatch(r"[a-z]\w*(:\d+)?", backend.name) or backend.kind in (*_ADVICE, "auto"):
        raise GraphError(
            f"a new device needs a name of its own, such as 'npu' or 'npu:0', not {backend.name!r}"
        )
    problem = None if backend.is_supported() else backend.problem or "it is not supported here"
    with _lock:
        siblings = _entries.setdefault(backend.kind, [])
        if any(entry.name == backend.name for entry in siblings):
            raise GraphError(f"there is already a device named {backend.name!r}")
        siblings.append(Entry(backend.name, backend.description, backend.rank, problem, backend=backend))


add_backend(NumpyBackend())


def added_backends() -> list[Backend]:
    """Returns the devices that were added from outside aclflow."""
    with _lock:
        entries = [
            entry for kind, each in _entries.items() if kind not in (*_ADVICE, "cpu") for entry in each
        ]
    return [entry.backend for entry in entries if entry.backend is not None]


def _disable_drivers() -> None:
    """Disables both kinds in a forked child if its parent opened either, since they can be one driver."""
    if any(entry.driver_loaded for entries in _entries.values() for entry in entries):
        for kind in _ADVICE:
            entries = _entries.get(kind) or [Entry(kind, "", _LAST_RANK)]
            _entries[kind] = [
                replace(each, problem=_FORKED, broken=each.driver_loaded, reported=False) for each in entries
            ]


in_each_child(_disable_drivers)


def _kinds() -> list[str]:
    return list(dict.fromkeys([*_ADVICE, *_entries]))


def check_name(device: object) -> str:
    kind, colon, index = device.partition(":") if isinstance(device, str) else ("", "", "")
    if (kind, colon) != ("auto", "") and (kind not in _kinds() or (colon and not index.isdecimal())):
        choices = one_of(map(repr, ["auto", *_kinds()]))
        raise DeviceError(f"unknown device {brief(device)}; use {choices}, or one of several such as 'cl:1'")
    return str(device)


def _entry(kind: str, device: ProbedDevice) -> Entry:
    if (problem := device.problem) is not None:
        problem += f"; {_LINKER_ADVICE if re.search('link|ld', problem) else _ADVICE[kind]}"
    broken = bool(problem and device.description)
    name = f"{kind}:{device.number}"
    return Entry(name, device.description, device.rank, problem, broken, device.is_tried, device.needs_tiles)


def _try_rest(kind: str, *, fresh: bool = False) -> None:
    """Tries the devices of a kind that were passed over for a GPU."""
    with _lock:
        untried = [each for each in _of_kind(kind, fresh=fresh) if not each.is_tried and each.problem is None]
        found = [_entry(kind, each) for each in probe_devices(kind, "rest", fresh=fresh)] if untried else []
        for entry in untried:
            # If a GPU has dropped out of the list since, the numbers of the others have changed.
            alike = [each for each in found if each.description == entry.description]
            tried = next((each for each in alike if each.name == entry.name), alike[0] if alike else None)
            entry.problem = tried.problem if tried else "its driver no longer lists it"
            entry.is_tried, entry.broken = True, entry.problem is not None
            entry.needs_tiles = bool(tried and tried.needs_tiles)


def _of_kind(kind: str, *, fresh: bool = False) -> list[Entry]:
    with _lock:
        if kind == "gles" and kind not in _entries and find_spec("moderngl") is None:
            _entries[kind] = [Entry(kind, "", _LAST_RANK, _NO_MODERNGL)]
        if kind not in _entries:
            _entries[kind] = [_entry(kind, each) for each in probe_devices(kind, "best", fresh=fresh)]
        return _entries[kind] or [Entry(kind, "", _LAST_RANK, f"no device was found; {_ADVICE[kind]}")]


def _in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Sorts devices with the fastest first. Of two CPU drivers, one that needs tiles is many times slower."""
    return sorted(entries, key=lambda entry: (entry.rank, entry.needs_tiles))


def inventory(*, fresh: bool = False) -> list[Entry]:
    """Returns every device, working or not, the fastest first."""
    for kind in _kinds():
        _try_rest(kind, fresh=fresh)
    return _in_order(entry for kind in _kinds() for entry in _of_kind(kind))


def available_devices() -> list[str]:
    """Returns the names of the devices that work, in the order that `device="auto"` prefers them."""
    return [entry.name for entry in inventory() if entry.problem is None]


def _open(entry: Entry) -> Backend:
    with _lock:
        if not entry.is_tried:
            _try_rest(entry.name.partition(":")[0])
        if entry.problem is None and not entry.initialized:
            try:
                if entry.backend is None:
                    kind, _, index = entry.name.partition(":")
                    entry.driver_loaded = True
                    options = {"needs_tiles": True} if entry.needs_tiles else {}
                    made = load_driver(kind)[1](int(index), entry.description, entry.rank, **options)
                    entry.backend = left_to_parent(made)
                entry.backend.initialize()
                entry.initialized = True
            except Exception as error:
                entry.problem, entry.broken = str(wrap_error("it failed to open", error, DeviceError)), True
        if entry.problem is not None or entry.backend is None:
            raise DeviceError(f"device {entry.name!r} cannot be used: {entry.problem}")
        return entry.backend


def _first_working(entries: list[Entry]) -> Backend:
    for entry in entries:
        try:
            backend = _open(entry)
        except DeviceError:
            continue
        passed = [other for other in entries if other.broken and not other.reported]
        if passed:
            reasons = "; ".join(f"{other.name}: {other.problem}" for other in passed)
            _log.warning("aclflow is using %s, because a driver cannot be used. %s", backend.name, reasons)
        for other in passed:
            other.reported = True
        return backend
    return _open(entries[0])


def resolve(device: str, failed: Collection[str] = ()) -> Backend:
    """Returns the initialized backend that a name stands for. `auto` passes over those that have `failed`."""
    kind, _, index = check_name(device).partition(":")
    if kind == "auto":
        # Nothing in OpenGL ES beats a GPU's OpenCL, so its drivers need not be tried then.
        has_gpu = any(
            entry.problem is None and entry.rank < RANK_GLES_GPU and entry.name not in failed
            for entry in _of_kind("cl")
        )
        entries = [entry for each in _kinds() if each != "gles" or not has_gpu for entry in _of_kind(each)]
        entries = [entry for entry in entries if entry.name not in failed]
    else:
        entries = _of_kind(kind)
        named = [
            entry for entry in entries if not index or entry.name in (device, kind if index == "0" else "")
        ]
        if not named:
            problem = entries[0].problem or f"use {one_of(repr(entry.name) for entry in entries)}"
            raise DeviceError(f"there is no device {device!r}; {problem}")
        entries = named
    return _first_working(_in_order(entries))


def next_after(backend: Backend, failed: Collection[str] = ()) -> Backend | None:
    """Returns the device to which a node moves when `backend` cannot run it. NumPy is the last."""
    if backend.name == "cpu":
        return None
    between = [entry for entry in _of_kind("cl") if backend.rank < entry.rank < RANK_NUMPY]
    return _first_working(
        [*_in_order(entry for entry in between if entry.name not in failed), *_of_kind("cpu")]
    )
