"""The parts of an ONNX model that all of its uses share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx

from ..graph.errors import GraphError
from ..graph.limits import folding
from .body import opsets_of, read_graph
from .loading import damaged
from .metadata import Metadata
from .sessions import Sessions
from .signature import TensorDeclaration, declared, inputs_of


class LoadedModel:
    """A model that has been read from the file `path`, of `nbytes` bytes. Any thread may use it.

    What is folded, transformed or uploaded from a weight is kept with that weight in `body`, so every use finds it.
    With `keeps_sessions`, ONNX Runtime's sessions last as long as this object, and not only until a run ends.
    """

    def __init__(self, path: Path, proto: onnx.ModelProto, nbytes: int, keeps_sessions: bool = False) -> None:
        self.path, self.proto, self.nbytes = path, proto, nbytes
        try:
            self.inputs = tuple(inputs_of(proto.graph))
            with folding(nbytes):
                self.body = read_graph(proto.graph, opsets_of(proto.opset_import))
        except GraphError:
            raise
        except Exception as error:
            raise damaged(path, error) from error
        self.metadata, self.sessions = Metadata(proto), Sessions(proto, are_kept=keeps_sessions)

    @property
    def outputs(self) -> dict[str, TensorDeclaration | None]:
        """The declaration of each output by its name, which is None for one that is not a tensor."""
        return {each.name: declared(each) for each in self.proto.graph.output}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the weights once, without what has been made from them, which other threads may be changing."""
        return LoadedModel, (self.path, self.proto, self.nbytes, self.sessions.are_kept)
