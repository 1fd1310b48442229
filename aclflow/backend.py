"""Everything needed to add a device from outside aclflow. See docs/backends.md."""

from .compiler.dialect import Dispatch
from .compiler.kernel import Step
from .compiler.memory import MemoryManager
from .compiler.render.bands import HostCall, render_numpy
from .compiler.render.step import render
from .devices.backend import (
    Allocator,
    Backend,
    Completion,
    Context,
    DeviceArray,
    Function,
    HostBlock,
    HostView,
    Job,
    TracedJob,
)
from .devices.catalog import add_backend
from .graph.foreign import ForeignMemory
from .ir.routine import Target

__all__ = [
    "Allocator",
    "Backend",
    "Completion",
    "Context",
    "DeviceArray",
    "Dispatch",
    "ForeignMemory",
    "Function",
    "HostBlock",
    "HostCall",
    "HostView",
    "Job",
    "MemoryManager",
    "Step",
    "Target",
    "TracedJob",
    "add_backend",
    "render",
    "render_numpy",
]
