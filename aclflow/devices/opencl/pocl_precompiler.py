"""Has PoCL make a kernel's machine code in a child process.

PoCL makes that code at the kernel's first launch, under a lock that every launch in the process takes, and needs up
to seconds for it. Once the code is in its cache on disk, the first launch only loads it.
"""

from __future__ import annotations

from collections.abc import Hashable

from ...compiler.dialect import Dispatch
from ...ir.routine import MAX_GROUPS
from ..dispatching import scalar_bytes
from . import pocl_cache
from .compiler_pool import Request
from .precompiler import Precompiler


class PoclPrecompiler(Precompiler):
    """A precompiler whose processes also launch each kernel, and leave the result in PoCL's cache."""

    _can_build_here = False

    def finish(self, dispatch: Dispatch) -> bytes:
        if self._is_new(dispatch):
            super().finish(dispatch)
            pocl_cache.note_kernel(self._key(dispatch))
        return b""

    def _key(self, dispatch: Dispatch) -> Hashable:
        # PoCL has one version of a kernel for such grids, and one for the rest.
        is_wide = max(_grid(dispatch)) >= MAX_GROUPS
        return self._device.platform.version, dispatch.source, dispatch.entry, dispatch.group, is_wide

    def _is_new(self, dispatch: Dispatch) -> bool:
        return pocl_cache.would_add(self._key(dispatch))

    def _request(self, dispatch: Dispatch) -> Request:
        sides = zip(_grid(dispatch), dispatch.group, strict=True)
        launch = {
            "entry": dispatch.entry,
            "buffers": [storage.spec.nbytes for storage in dispatch.storages],
            "words": _words(dispatch),
            "grid": [side if side >= MAX_GROUPS else size for side, size in sides],
            "group": dispatch.group,
        }
        return {**super()._request(dispatch), "launch": launch}

    def _variables(self) -> dict[str, str]:
        return {**pocl_cache.variables(), "POCL_MAX_PTHREAD_COUNT": "1"}


def _grid(dispatch: Dispatch) -> list[int]:
    return [count * size for count, size in zip(dispatch.groups, dispatch.group, strict=True)]


def _words(dispatch: Dispatch) -> list[str | None]:
    """Returns the arguments that follow the buffers, in hexadecimal. What varies with the frame is 1."""
    ones = {scalar.value: 1 for scalar in dispatch.scalars if scalar.op == "argument"}
    scalars = [scalar_bytes(scalar, ones).hex() for scalar in dispatch.scalars]
    zero = bytes(4).hex()
    return [
        *filter(None, ["".join(scalars[: dispatch.packed])]),
        *scalars[dispatch.packed :],
        *[zero] * (len(dispatch.storages) * dispatch.offsets),
        *([None, zero, zero] if dispatch.frame_table else []),
    ]
