"""Makes the task that suits a stage."""

from __future__ import annotations

from collections.abc import Mapping

from ...compiler.stages import Stage
from ...graph.operations import Control, Map, Write
from ...graph.stream import Node
from ...ir.operations import Network
from ..device_use import DeviceUse
from ..session import Session
from .device import DeviceStage
from .fallback import FallbackStage
from .host import ControlStage, FunctionStage
from .network import NetworkStage
from .queueing import QueueingStage
from .sink import SinkStage
from .stage import StageTask


def task_for(stage: Stage, session: Session, intake: DeviceUse, fallbacks: Mapping[Node, str]) -> StageTask:
    """`fallbacks` has the reason for each network that another library runs."""
    match stage.nodes[0].operation:
        case Control() as control:
            return ControlStage(stage, session, control)
        case Map() as function:
            return FunctionStage(stage, session, function, intake)
        case Write() as sink:
            return (QueueingStage if sink.sees_skipped else SinkStage)(stage, session, sink)
        case Network() if stage.device is None:
            return FallbackStage(stage, session, fallbacks[stage.nodes[0]])
        case Network():
            return NetworkStage(stage, session)
    return DeviceStage(stage, session)
