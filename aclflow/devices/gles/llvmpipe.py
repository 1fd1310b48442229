"""Notices when llvmpipe has cut a loop short, which it does silently after 65,535 turns in one invocation.

From then on each loop makes one turn. So every shader ends with a loop of two, and raises a flag if it made fewer.
"""

from __future__ import annotations

import re

from ...graph.errors import DeviceError
from ..backend import HostView
from . import gl as constants
from .gl import Gl
from .memory import PlainMemory

_MAIN = re.compile(r"\bvoid\s+main\s*\(")
_ENDING = """
layout(std430, binding = %d) buffer LoopWatch { uint loop_was_cut; };
void main() {
    watched_main();
    uint turns = 0u;
    while (turns < 2u + (gl_NumWorkGroups.z >> 31)) turns++;
    if (turns < 2u) loop_was_cut = 1u;
}
"""


class LoopWatch:
    """The flag that shaders raise, which occupies `binding`. Call `start` and `check` on the context's thread."""

    def __init__(self, gl: Gl, memory: PlainMemory, binding: int) -> None:
        self._gl, self._memory, self._binding = gl, memory, binding
        block = memory.allocate_host(4)
        self._view = HostView(block.memory[:4], block)

    def watched(self, source: str) -> str:
        return _MAIN.sub("void watched_main(", source) + _ENDING % self._binding

    def start(self) -> None:
        self._flag = self._memory.create(4)
        self._gl.bind_range(constants.STORAGE_BUFFER, self._binding, self._flag.buffer.glo, 0, 4)
        self._lower()

    def _lower(self) -> None:
        self._view.memory[:] = 0
        self._memory.upload(self._view, self._flag)

    def check(self) -> None:
        self._memory.download(self._view, self._flag)
        self._gl.finish()
        if self._view.memory.any():
            self._lower()
            raise DeviceError(
                "llvmpipe, the software OpenGL driver, ends a kernel's loops after 65,535 turns, and this "
                "frame needs more; use device='cl' or 'cpu'"
            )
