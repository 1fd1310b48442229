"""Describes an OpenGL ES device to the compiler, from its name and the limits that it reports."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...ir.routine import Target
from ..backend import DISCRETE_OPERATIONS
from ..dispatching import usable_bytes, usable_group

# OpenGL ES cannot be asked any of these, so they are told from the renderer's name.
EMULATED = re.compile("llvmpipe|softpipe|SwiftShader")
INTEGRATED = re.compile(f"{EMULATED.pattern}|Mali|Adreno|V3D|PowerVR|Tegra|Intel(?!.*Arc)")
_FEW_REGISTERS = re.compile("Mali|V3D")
_FEW_OPERATIONS = 256  # with more in a block of pixels, Mesa's compilers for these GPUs spill registers


def target_of(renderer: str, limits: Mapping[str, int]) -> Target:
    """Returns the target for a device whose `Gl.limits` are `limits`."""
    return Target(
        "glsl",
        max_group=usable_group(1024, limits["invocations"], limits["group_x"], limits["group_y"]),
        shared_bytes=min(limits["shared_bytes"], 32768),
        max_buffers=min(limits["blocks"], limits["bindings"]),
        max_buffer_bytes=usable_bytes(limits["block_bytes"]),
        item_operations=_item_operations(renderer),
        # Some drivers give each element of an array a whole vector.
        max_arguments=min(limits["uniform_components"] // 4, 1024),
        few_registers=bool(_FEW_REGISTERS.search(renderer)),
    )


def _item_operations(renderer: str) -> int:
    if EMULATED.search(renderer):
        return 0  # it takes seconds to compile what is unrolled
    if _FEW_REGISTERS.search(renderer):
        return _FEW_OPERATIONS
    return Target.item_operations if INTEGRATED.search(renderer) else DISCRETE_OPERATIONS
