"""Renders a step as launches for a device that compiles OpenCL C or GLSL ES."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...graph.arithmetic import HALF
from ...graph.expr import wrap
from ...graph.records import HEADER_WORDS, DType
from ...graph.routine import Launch, Routine, Target, as_scalar
from ...graph.spec import Spec
from ...graph.tensor import Storage
from ..choices import Chooser, Tunable
from ..dialect import Buffer, Dispatch, has_type, translate, type_text
from ..kernel import Kernel, Scheduled, Step, storage_of
from ..strips.schedule import render_strips
from .blocks import block_shapes, render_blocks
from .scalar_code import literal
from .tiles import render_tiles

_NATIVE = re.compile(r"\A\s*#version\b|\b(__)?kernel\s+void\b")


def obstacle(step: Step, target: Target) -> str | None:
    """Why `target` cannot run `step`, or None if it can."""
    if isinstance(step, Routine):
        if (step.numpy if target.language == "numpy" else step.launches) is None:
            return f"{step.name} has no {target.language} implementation"
        views = [*step.inputs.values(), *step.outputs.values()]
        storages, dtypes = {view.storage for view in views}, {_element(view.spec) for view in views}
    else:
        planes = [*step.loaded, *step.outputs]
        storages = {storage_of(plane) for plane in planes}
        dtypes = {expr.dtype for expr in step.exprs} | {plane.element for plane in planes}
    if target.language == "numpy":
        return None
    if wide := sorted(str(dtype) for dtype in dtypes if not has_type(dtype)):
        return f"it has no {' or '.join(wide)}; cast to a 32-bit type"
    if (largest := max(storage.spec.nbytes for storage in storages)) > target.max_buffer_bytes:
        return f"a buffer of {largest:,} bytes is over its limit of {target.max_buffer_bytes:,}"
    if len(storages) > target.max_buffers:
        return f"one kernel needs {len(storages)} buffers and it allows {target.max_buffers}"
    return None


def render(step: Step, target: Target) -> list[Dispatch]:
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
        """The values of numbers are left out, so that another threshold shares the result."""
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
    scalars = {**(routine.scalars if routine else {}), **{k: as_scalar(v) for k, v in launch.scalars.items()}}
    gx, gy, gz = (*launch.group, 1, 1)[:3]
    nx, ny, nz = (*launch.grid, 1, 1)[:3]
    if native := bool(_NATIVE.search(launch.source)):
        source, buffer_names, scalar_names = launch.source, list(buffers), list(scalars)
    else:
        constants = {
            name: _constant(value) for name, value in {"HEADER": HEADER_WORDS, **launch.constants}.items()
        }
        source, buffer_names, scalar_names = translate(
            target.language, launch.source, launch.entry, (gx, gy, gz), buffers, scalars, constants
        )
    return Dispatch(
        source,
        launch.entry,
        tuple(buffers[name].storage for name in buffer_names),
        tuple(scalars[name] for name in scalar_names),
        (-(-nx // gx), -(-ny // gy), -(-nz // gz)),
        (gx, gy, gz),
        offsets=target.language == "opencl" and not native,
    )
