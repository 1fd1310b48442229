"""Copies between the buffers of single frames and the one that holds a batch of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.records import Array
from ...graph.spec import Spec
from ...ir.expr import INT, make
from ...ir.network import Symbol
from ...ir.routine import MAX_GROUPS, Launch, Routine, Target
from ...ir.settings import Argument
from ...ir.tensor import Storage, View
from .work import frame_step

PRESENT = Argument("frames present", int)  # a batch may be planned for more frames than it holds
_MAX_FRAMES_PER_LAUNCH = 8
_GROUPS = 64


def batch_copies(
    singles: Sequence[Storage], batch: Storage, target: Target, *, inward: bool
) -> list[Routine]:
    """Returns the steps that gather the frames' buffers into `batch` if `inward`, or else scatter it to them."""
    count = min(_MAX_FRAMES_PER_LAUNCH, target.max_buffers - 1)
    return [
        _copy_step(singles[first : first + count], first, batch, inward, count, target)
        for first in range(0, len(singles), count)
    ]


def _copy_step(
    singles: Sequence[Storage], first: int, batch: Storage, inward: bool, count: int, target: Target
) -> Routine:
    spec = singles[0].spec
    unit = np.dtype(np.uint8 if spec.nbytes % 4 else np.int32)
    size = spec.nbytes // unit.itemsize
    step = frame_step(Symbol(spec.shape, spec.dtype)) * spec.dtype.itemsize // unit.itemsize
    # The last buffer is repeated to fill the arguments, so that batches of every size share one kernel.
    padded = [*singles, *[singles[-1]] * (count - len(singles))]
    parts = {f"part{number}": storage for number, storage in enumerate(padded)}
    statement = "store(whole, at + i, load({}, i))" if inward else "store({}, i, load(whole, at + i))"
    cases = "".join(
        f"        if (global_y == {n}) {statement.format(name)};\n" for n, name in enumerate(parts)
    )
    source = (
        "void move_frames() {\n"
        f"    int at = (first + global_y) * pitch;\n"
        f"    int end = {'size' if inward else 'first + global_y < present ? size : 0'};\n"
        f"    for (int i = global_x; i < end; i += groups_x * GROUP_X) {{\n{cases}    }}\n}}\n"
    )
    per_item = (
        1024 if target.schedule == "strips" else 8
    )  # A GPU needs many loads in flight to reach its bandwidth.
    items = min(size, max(_GROUPS * 128, size // per_item), MAX_GROUPS * 128)
    grid = items, len(singles)
    launch = Launch(
        source, "move_frames", grid, (128,), scalars={"first": first, "pitch": step, "size": size}
    )

    def on_host(whole: Array, present: int, **arrays: Array) -> None:
        for frame in range(first, first + len(singles) if inward else min(first + len(singles), present)):
            single = arrays[f"part{frame - first}"].reshape(-1).view(unit)
            slot = whole.reshape(-1).view(unit)[frame * step :][:size]
            np.copyto(*((slot, single) if inward else (single, slot)))

    def views(storages: dict[str, Storage]) -> dict[str, View]:
        on_device = target.language != "numpy"
        return {name: View(s, Spec((1,), unit) if on_device else s.spec) for name, s in storages.items()}

    ends = views(parts), views({"whole": batch})
    scalars = {"present": make("argument", (), INT, None, PRESENT)}
    name = "gather frames" if inward else "scatter frames"
    return Routine(
        name, ends[not inward], ends[inward], scalars, on_host, lambda _: [launch], mergeable=False
    )
