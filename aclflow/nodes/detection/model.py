"""Loads ONNX models. The importer is imported only when one is loaded, since it needs the optional `onnx` package."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...graph.errors import GraphError, printable
from ...graph.records import DType
from ...hub import model_file
from ..build import checks as check

if TYPE_CHECKING:
    from ...importer.loaded import LoadedModel
    from ...importer.model import Model as ModelInUse


class TensorInfo(NamedTuple):
    """The name, shape and type that a model declares for an input or an output.

    A side that may vary is its name, and `shape` is None if the number of axes may vary too. Both `shape` and
    `dtype` are None for an output that is not a tensor.
    """

    name: str
    shape: tuple[int | str, ...] | None
    dtype: DType | None

    def __str__(self) -> str:
        sides = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return printable(self.name) + ("" if self.dtype is None else f": {self.dtype}[{sides}]")


class Model:
    """An ONNX model that is loaded once, and can then be used by any number of graphs and threads.

    `path` is a file or an `hf://owner/name[/file.onnx]` address. Pass the model to `n.onnx` or to a pipeline in place
    of a path.

    Each use has its own constants, `float16` setting, device, providers and state. All uses share the weights, their
    copies on each device and the ONNX Runtime sessions, which last as long as the model does. A model can be pickled,
    and the copy does not need the file.
    """

    def __init__(self, path: check.PathLike) -> None:
        self._loaded = _load(path, keeps_sessions=True)

    @property
    def path(self) -> Path:
        """The local file from which the model was loaded."""
        return self._loaded.path

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The model's inputs, in order. Each has a `name`, a `shape` and a `dtype`.

        In a shape, an axis whose length can vary appears as a name instead of a number.
        """
        return tuple(TensorInfo(each.name, each.sides, each.dtype) for each in self._loaded.inputs)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The model's outputs, in order, in the same form as `inputs`."""
        return tuple(
            TensorInfo(name, None, None) if each is None else TensorInfo(name, each.sides, each.dtype)
            for name, each in self._loaded.outputs.items()
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.inputs, self.outputs))
        return f"<Model {self.path.name!r} ({inputs}) -> ({outputs})>"


def _load(path: check.PathLike, *, keeps_sessions: bool) -> LoadedModel:
    try:
        from ...importer.loaded import LoadedModel
        from ...importer.loading import load
    except ModuleNotFoundError as error:
        raise GraphError(f"an ONNX model needs {error.name}; install aclflow with its `onnx` extra") from None
    is_address = isinstance(path, str) and path.startswith("hf://")
    file = model_file(path if is_address else check.file_path(path))
    return LoadedModel(file, *load(file), keeps_sessions)


def open_model(path: check.PathLike | Model | ModelInUse, *, float16: bool = False) -> ModelInUse:
    """Returns a new use of a model, in which no input is bound yet. Only a path or an address is loaded."""
    loaded = getattr(path, "_loaded", None) or _load(path, keeps_sessions=False)  # type: ignore[arg-type]
    from ...importer.model import Model as ModelInUse

    return ModelInUse(loaded, float16=float16)
