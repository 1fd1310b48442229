"""Renders a step as launches for a device that compiles OpenCL C or GLSL ES."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...graph.records import HEADER_WORDS, DType
from ...graph.spec import Spec
from ...ir.arithmetic import HALF
from ...ir.expr import wrap
from ...ir.routine import MAX_GROUPS, Launch, Routine, Target, as_scalar, buffer_words
from ...ir.tensor import Storage
from ..choices import Chooser, Tunable
from ..dialect import Buffer, Dispatch, has_type, translate, type_text
from ..kernel import Kernel, Scheduled, Step
from .blocks import block_shapes, render_blocks
from .scalar_code import literal
from .strips.schedule import render_strips
from .tiles import render_tiles

_NATIVE_GLSL = re.compile(r"\s*#version\b")
# These start with plain text and look behind for the start of the word, which is searched for many times faster.
_NATIVE_OPENCL = re.compile(r"kernel(?:(?<=\bkernel)|(?<=\b__kernel))\s+void\b")
# A kernel that asks OpenCL itself for its place in the grid would see the other frames of a merged launch.
_OWN_GRID = re.compile(r"get_(?<=\bget_)(global|group|num)_")


def obstacle(step: Step, target: Target) -> str | None:
    """Returns why `target` cannot run `step`, or None if it can."""
    if isinstance(step, Routine):
        if (step.numpy if target.language == "numpy" else step.launches) is None:
            return f"{step.name} has no {target.language} implementation"
        dtypes = {_element(view.spec) for view in (*step.inputs.values(), *step.outputs.values())}
    else:
        dtypes = {expr.dtype for expr in step.exprs} | {
            plane.element for plane in (*step.loaded, *step.outputs)
        }
    if target.language == "numpy":
        return None
    if wide := sorted(str(dtype) for dtype in dtypes if not has_type(dtype)):
        return f"it has no {' or '.join(wide)}; cast to a 32-bit type"
    try:
        dispatches = render(step, target)
    except Exception:  # the step itself is at fault, and configuring it will say so
        return None
    return next(filter(None, (_excess(dispatch, target) for dispatch in dispatches)), None)


def _excess(dispatch: Dispatch, target: Target) -> str | None:
    buffers = len(dispatch.storages)
    if (
        largest := max((each.spec.nbytes for each in dispatch.storages), default=0)
    ) > target.max_buffer_bytes:
        return f"a buffer of {largest:,} bytes is over its limit of {target.max_buffer_bytes:,}"
    needs = {
        "buffers": (buffers, target.max_buffers),
        "words of arguments": (len(dispatch.scalars) + buffer_words(target) * buffers, target.max_arguments),
        "items in a group": (math.prod(dispatch.group), target.max_group),
        "groups along an axis": (max(dispatch.groups), MAX_GROUPS if target.language == "glsl" else math.inf),
    }
    for what, (needed, allowed) in needs.items():
        if needed > allowed:
            return f"one kernel needs {needed:,} {what} and it allows {allowed:,}"
    return None


def render(step: Step, target: Target) -> list[Dispatch]:
    """Returns a step's programs in the target's language, OpenCL C or GLSL ES, in the order of their launches."""
    if target not in step.rendered:
        step.rendered[target] = _render(step, target)
    return list(step.rendered[target])


def _render(step: Step, target: Target) -> list[Dispatch]:
    if not isinstance(step, Routine):
        launch, buffers = step.tuned or _scheduled(step, target, Chooser())
        return [_dispatch(launch, buffers, target)]
    assert step.launches is not None
    buffers = {name: Buffer(view.storage, _element(view.spec), False) for name, view in step.inputs.items()}
    buffers |= {name: Buffer(view.storage, _element(view.spec), True) for name, view in step.outputs.items()}
    dispatches = []
    for launch in step.launches(target):
        for name, spec in launch.scratch.items():
            buffers.setdefault(name, Buffer(Storage(spec), _element(spec), True))
        dispatches.append(_dispatch(launch, buffers, target, step))
    return dispatches


def tunable(kernel: Kernel, name: str, target: Target) -> Tunable[Kernel]:
    def facts() -> object:
        """Describes the kernel without the values of its numbers, so that another threshold shares the result."""
        return (
            [
                (*plane.domain, plane.channels, str(plane.dtype))
                for plane in (*kernel.outputs, *kernel.loaded)
            ],
            [(level.halo_y, level.halo_x, level.border.mode) for level in kernel.levels],
            sorted(Counter((each.op, each.dtype.char) for each in kernel.exprs if each.varies).items()),
        )

    return Tunable(
        f"{name}, {kernel.domain.width}x{kernel.domain.height}",
        facts,
        lambda choose: replace(kernel, tuned=_scheduled(kernel, target, choose)),
    )


def _scheduled(kernel: Kernel, target: Target, choose: Chooser) -> Scheduled:
    if target.schedule == "strips":
        return render_strips(kernel, target, choose)

    def gpu_schedule(name: str) -> Scheduled | None:
        if name == "tiles":
            return render_tiles(kernel, target, choose)
        shapes = block_shapes(kernel, target)
        return choose.attempt("block", shapes, lambda block: render_blocks(kernel, target, block, choose))

    scheduled = choose.attempt("schedule", ("blocks", "tiles"), gpu_schedule)
    assert scheduled is not None
    return scheduled


def _element(spec: Spec) -> DType:
    return np.dtype(np.uint16) if spec.element == HALF else spec.element


def _constant(value: float | DType) -> str:
    if isinstance(value, np.dtype):
        return type_text(value)
    number = wrap(int(value) if isinstance(value, bool) else value)
    return literal(number.value, number.dtype)


def _dispatch(
    launch: Launch, buffers: Mapping[str, Buffer], target: Target, routine: Routine | None = None
) -> Dispatch:
    if routine is not None and not routine.mergeable:
        # Reading the table keeps PoCL from vectorising a group's items, on which element-wise layers rely.
        target = replace(target, frame_table=False)
    scalars = {**(routine.scalars if routine else {}), **{k: as_scalar(v) for k, v in launch.scalars.items()}}
    gx, gy, gz = (*launch.group, 1, 1)[:3]
    nx, ny, nz = (*launch.grid, 1, 1)[:3]
    if native := bool(_NATIVE_GLSL.match(launch.source) or _NATIVE_OPENCL.search(launch.source)):
        source, buffer_names, scalar_names, packed = launch.source, list(buffers), list(scalars), 0
    else:
        constants = {
            name: _constant(value) for name, value in {"HEADER": HEADER_WORDS, **launch.constants}.items()
        }
        source, buffer_names, scalar_names, packed = translate(
            target, launch.source, launch.entry, (gx, gy, gz), buffers, scalars, constants
        )
    offsets = target.language == "opencl" and not native
    frame_table = offsets and target.frame_table
    return Dispatch(
        source,
        launch.entry,
        tuple(buffers[name].storage for name in buffer_names),
        tuple(scalars[name] for name in scalar_names),
        (-(-nx // gx), -(-ny // gy), -(-nz // gz)),
        (gx, gy, gz),
        offsets,
        frame_table,
        mergeable=frame_table and not _OWN_GRID.search(launch.source),
        packed=packed,
    )
