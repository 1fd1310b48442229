from . import backend, cluster, nodes, pipelines
from ._facade import Graph, empty, register
from ._version import __version__
from .compiler.registry import Call
from .devices.catalog import available_devices
from .graph.errors import DeviceError, Error, GraphError, NodeError, SinkError, SourceError
from .graph.masks import Masks
from .graph.params import Param
from .graph.protocols import Sink, Source, SourceContext
from .graph.records import COORDINATES, DETECTION, KEYPOINT, SIZE
from .graph.stream import Stream
from .graph.values import FrameInfo, Item
from .ir.routine import Launch
from .nodes.detection.model import Model
from .nodes.pointwise.kernel import kernel
from .observe.bottleneck import bottleneck
from .observe.page.settings import Preview
from .observe.plan import Plan
from .observe.stats import Stats
from .runtime.results import Frame
from .runtime.run import Run

__all__ = [
    "COORDINATES",
    "DETECTION",
    "KEYPOINT",
    "SIZE",
    "Call",
    "DeviceError",
    "Error",
    "Frame",
    "FrameInfo",
    "Graph",
    "GraphError",
    "Item",
    "Launch",
    "Masks",
    "Model",
    "NodeError",
    "Param",
    "Plan",
    "Preview",
    "Run",
    "Sink",
    "SinkError",
    "Source",
    "SourceContext",
    "SourceError",
    "Stats",
    "Stream",
    "__version__",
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
