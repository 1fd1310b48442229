from . import backend, cluster, nodes, pipelines
from ._facade import Graph, empty, register
from .compiler.registry import Call
from .devices.catalog import available_devices
from .graph.datum import Item
from .graph.errors import DeviceError, Error, GraphError, NodeError, SinkError, SourceError
from .graph.params import Param
from .graph.records import COORDINATES, DETECTION, KEYPOINT, SIZE
from .graph.routine import Launch
from .graph.stream import Stream
from .nodes._kernel import kernel
from .preview.settings import Preview
from .runtime.frame import Frame
from .runtime.reports.bottleneck import bottleneck
from .runtime.reports.plan import Plan
from .runtime.run import Run
from .runtime.stats import Stats

__all__ = [
    "COORDINATES",
    "DETECTION",
    "KEYPOINT",
    "SIZE",
    "Call",
    "DeviceError",
    "Error",
    "Frame",
    "Graph",
    "GraphError",
    "Item",
    "Launch",
    "NodeError",
    "Param",
    "Plan",
    "Preview",
    "Run",
    "SinkError",
    "SourceError",
    "Stats",
    "Stream",
    "available_devices",
    "backend",
    "bottleneck",
    "cluster",
    "empty",
    "kernel",
    "nodes",
    "pipelines",
    "register",
]
