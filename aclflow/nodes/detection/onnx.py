"""Imports ONNX models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

import numpy.typing as npt

from ...compiler.network.program import input_symbol
from ...graph.errors import GraphError, brief, one_of
from ...graph.params import Param
from ...graph.stream import Node, Stream
from ..build import checks as check
from ..build.construction import node
from ..build.network import network_many, param_stream
from ._bounded import before_trimming, without_spare_rows
from .model import Model, open_model
from .recognition import OutputOrigin

if TYPE_CHECKING:
    from ...importer.model import Model as ModelInUse

__all__ = ["Outputs", "onnx", "open_model", "origin_of"]

Provider: TypeAlias = str | tuple[str, Mapping[str, object]]
_models: WeakKeyDictionary[Node, ModelInUse] = WeakKeyDictionary()


class Outputs(Mapping[str, Stream]):
    """The streams of a model's outputs, which are looked up by name or by position."""

    def __init__(self, names: Sequence[str], streams: Sequence[Stream]) -> None:
        self._ordered, self._named = streams, dict(zip(names, streams, strict=True))

    def __getitem__(self, key: str | int) -> Stream:
        if isinstance(key, Integral) and -len(self._ordered) <= int(key) < len(self._ordered):
            return self._ordered[int(key)]
        if isinstance(key, str) and key in self._named:
            return self._named[key]
        names = one_of(map(repr, self._named))
        raise _NoOutput(f"the model has no output {brief(key)}; ask for {names}")._at(
            self._ordered[0]._port.node
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __repr__(self) -> str:
        return f"<outputs {', '.join(map(repr, self._named))} of a model>"


class _NoOutput(GraphError, KeyError):
    """The error for an output that the model lacks. It is also a `KeyError`, so that `in` and `get` work."""

    __str__ = GraphError.__str__


def origin_of(streams: Sequence[Stream]) -> OutputOrigin | None:
    """Returns the model whose outputs these streams are, or None unless all come straight from one `onnx` node."""
    streams = list(map(before_trimming, streams))
    node = streams[0]._port.node
    if (model := _models.get(node)) is None or any(each._port.node is not node for each in streams):
        return None
    return OutputOrigin(model, [model.body.outputs[each._port.output] for each in streams])


@node
def onnx(
    path: check.PathLike | Model | ModelInUse,
    *inputs: Stream | Param | npt.ArrayLike,
    float16: bool = False,
    providers: Provider | Sequence[Provider] | None = None,
    state: Mapping[str, str] | None = None,
    initial_state: Mapping[str, npt.ArrayLike] | None = None,
    device: str | None = None,
) -> Outputs:
    """Runs an ONNX model. Returns a mapping of its output streams, which you can index by name or by position.

    - `path` is a file, an `hf://owner/name[/file.onnx]` address, or an `aclflow.Model` that is already loaded.
    - `inputs` are the model's inputs, in order. Each is a stream of tensors, a `Param` or a constant array.
    - `float16` stores a float32 model's weights and activations in half the memory, and lets a GPU's matrix units
      multiply them. The inputs and outputs stay float32. A frame in which a value overflows raises an error.
    - `providers` runs the model on these ONNX Runtime execution providers, regardless of the device. `float16` then has
      no effect. Each provider is a name or a `(name, options)` pair. A provider that is missing or cannot start raises
      an error.
    - `state={"input": "output"}` feeds that output back into that input on the source's next frame. Leave the input out
      of `inputs`.
    - `initial_state` maps the name of a state input to its first value. The default is zeros, with a length of 1 for
      each axis whose length can vary.

    The state is reset at a discontinuity, and when it no longer fits because the shapes of the inputs have changed. It
    is unchanged by a frame that is skipped or on which the model fails.

    The model runs on ONNX Runtime if the device is `auto` and there is no GPU, or if it has an operator that aclflow
    does not support. This node needs the `onnx` extra. See [Networks](networks.md) for details.

    Accuracy: ONNX's backend test cases pass for the supported operators, and networks agree with ONNX Runtime.
    """
    model = open_model(path, float16=float16)
    if state is not None or initial_state is not None:
        model.feed_back({} if state is None else state, {} if initial_state is None else initial_state)
    model.check_count(len(inputs))
    for each in inputs:
        if isinstance(each, tuple) and any(isinstance(part, Stream) for part in each):
            check.stream(each, "an input")  # explains the mistake of passing both results of `letterbox`
    inputs = tuple(
        param_stream(each, declared.dtype, inputs) if isinstance(each, Param) else each
        for each, declared in zip(inputs, model.inputs, strict=True)
    )
    model.fix({k: each for k, each in enumerate(inputs) if not isinstance(each, Stream)})
    streams = [each if each._padded else each._presented() for each in inputs if isinstance(each, Stream)]
    if model.states and any(each._padded for each in streams):
        raise GraphError(
            "state belongs to a source, so it cannot follow the boxes of n.crops; give whole frames"
        )
    model.stack([position for position, each in enumerate(streams) if each._padded])
    tiled = [position for position, each in enumerate(streams) if each._is_tiled]
    if model.states and tiled:
        raise GraphError("state belongs to a source, so it cannot follow n.tiles; give whole frames")
    model.stack(tiled, as_tiles=True)
    known = [None if each._known.spec is None else input_symbol(each._known.spec) for each in streams]
    names = model.body.outputs
    reads_crops = any(each._padded or each._is_tiled for each in streams)
    fallback = (
        model.fallback(known, reads_crops=reads_crops) if providers is None else model.on_providers(providers)
    )
    made = network_many(
        model.define,
        *streams,
        count=len(names) + len(model.bounded),
        device=device,
        fallback=fallback,
        checks_overflow=float16,
        initial_state=[each.initial for each in model.states],
    )
    _models[made[0]._port.node] = model
    outputs = list(made[: len(names)])
    for position, shape in zip(model.bounded, made[len(names) :], strict=True):
        outputs[position] = without_spare_rows(made[position], shape)
    return Outputs(names, outputs)
