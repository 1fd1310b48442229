"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.network import Shape, Symbol, constant
from ...layers import quantized_lstm as quantized
from ...layers.cells import ACTIVATIONS, Activation, FloatCell, GruCell, LstmCell, RnnCell
from ...layers.recurrent import DIRECTIONS, RecurrentOperands, check_sequences, recurrent
from ...layers.shapes import reshape, transpose
from ...layers.unrolled_lstm import LstmVariant, unrolled_lstm
from ..build import checks as check
from ..build.construction import node
from ..build.network import network_many, tensor
from ._arguments import Weights, converted, holding, real

ActivationName: TypeAlias = str | tuple[str, float] | tuple[str, float, float]
# It takes the directions, the input with its steps first, and the other operands in the shapes that layers use.
_Definition: TypeAlias = Callable[[tuple[bool, ...], Symbol, dict[str, Symbol]], list[Symbol]]


def _activations(given: Sequence[ActivationName], count: int) -> tuple[Activation, ...]:
    if not isinstance(given, list | tuple) or len(given) != count:
        raise GraphError(f"activations={brief(given)} is not valid; use a list of {count}")
    found = []
    for each in given:
        name, *numbers = each if isinstance(each, list | tuple) and each else [each]
        defaults = ACTIVATIONS[chosen := check.choice("activation", str(name), ACTIVATIONS)][1]
        if len(numbers) > len(defaults):
            raise GraphError(f"the activation {chosen!r} takes {len(defaults)} numbers, not {len(numbers)}")
        found.append(
            Activation(chosen, (*(real("activation", e) for e in numbers), *defaults[len(numbers) :]))
        )
    return tuple(found)


def _limit(name: str, value: float | None) -> float:
    return math.inf if value is None else check.positive(name, value)


def _shaped(x: Symbol, directions: int, gates: int, given: Mapping[str, Symbol]) -> dict[str, Symbol]:
    """Checks the shapes of the user's operands, and returns them with an axis of directions."""
    weights, projection = given["weights"], given.get("projection")
    if weights.ndim < 2 or weights.shape[-2] % gates or not weights.size:
        wanted = f"({'2, ' * (directions > 1)}{gates} * units, inputs)"
        raise GraphError(f"weights must have shape {wanted}, not {weights.shape}")
    units, batch = weights.shape[-2] // gates, x.shape[1]
    outputs = projection.shape[-2] if projection and projection.ndim > 1 and projection.size else units
    shapes: dict[str, Shape] = RecurrentOperands.shapes(x, directions, gates, units) | {
        "recurrent_weights": (directions, gates * units, outputs),
        "hidden": (batch, directions, outputs),
        "projection": (directions, outputs, units),
        "projection_bias": (directions, outputs),
        "norm_weights": (directions, gates * units),
    }
    for name, symbol in given.items():
        shape = shapes[name]
        if name in ("hidden", "cell"):
            shape = batch, directions * shape[2]
        elif name != "lengths" and directions == 1:
            shape = shape[1:]
        if symbol.shape != shape:
            raise GraphError(
                f"{name} must have shape {shape}, not {symbol.shape}, for {units} units, "
                f"{x.shape[2]} inputs and a batch of {batch}"
            )
    return {name: reshape(symbol, shapes[name]) for name, symbol in given.items()}


def _layer(
    define: _Definition,
    gates: int,
    s: Stream,
    direction: str,
    batch_first: bool,
    device: str | None,
    **operands: Weights | None,
) -> tuple[Stream, ...]:
    """Returns the streams of a recurrent node. Only an LSTM, which has four gates, gives its cell state."""
    backward, count = DIRECTIONS[check.choice("direction", direction, DIRECTIONS)], 3 if gates == 4 else 2
    given = {name: tensor(name, each) for name, each in operands.items() if each is not None}
    if not given.keys() >= {"weights", "recurrent_weights"}:
        raise GraphError("weights and recurrent_weights must be streams or arrays of numbers, not None")

    def checked(x: Symbol, *rest: Symbol) -> list[Symbol]:
        check_sequences(x)
        x = transpose(x, (1, 0, 2)) if batch_first else x
        results = define(backward, x, _shaped(x, len(backward), gates, dict(zip(given, rest, strict=True))))
        outputs, *states = (reshape(e, (*e.shape[:-2], math.prod(e.shape[-2:]))) for e in results[:count])
        return [transpose(outputs, (1, 0, 2)) if batch_first else outputs, *states]

    return network_many(checked, check.stream(s), *given.values(), count=count, device=device)


def _with_cell(cell: FloatCell) -> _Definition:
    return lambda backward, x, given: recurrent(
        [cell] * len(backward), backward, holding(x, "floats"), RecurrentOperands(**given)
    )


@node
def rnn(
    s: Stream,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None = None,
    recurrent_bias: Weights | None = None,
    *,
    hidden: Weights | None = None,
    lengths: Weights | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    activation: ActivationName = "tanh",
    clip: float | None = None,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Runs a simple recurrent layer over `s`, of shape `(steps, batch, inputs)`, and returns `outputs, hidden`.

    Each step computes `hidden = activation(x @ weights.T + bias + hidden @ recurrent_weights.T + recurrent_bias)`. The
    four weight arguments are therefore those of `torch.nn.RNN`, in the same order. `outputs` contains the hidden state
    of every step, with the shape `(steps, batch, units)`. The returned `hidden` is the final state.

    - `hidden` is the initial state, with the shape `(batch, units)`, and defaults to zeros. No state is carried from
      one frame to the next.
    - `lengths` is the number of steps in each sequence. Later steps produce zeros. The final state of an empty sequence
      is also zeros.
    - `direction` is `"forward"`, `"reverse"` or `"bidirectional"`. In a bidirectional layer, all weights have an extra
      first axis of length 2, and `outputs` and `hidden` contain the units of both directions side by side.
    - `batch_first` swaps the first two axes of `s` and of `outputs`.
    - `activation` is `"tanh"`, `"sigmoid"`, `"relu"`, `"softsign"`, `"softplus"`, `"elu"`, `"leaky_relu"`,
      `"thresholded_relu"`, `"hard_sigmoid"`, `"scaled_tanh"` or `"affine"`. To set ONNX's alpha and beta, pass a tuple
      such as `("leaky_relu", 0.1)`.
    - `clip` limits the magnitude of the activation's input.
    """
    cell = RnnCell(_activations([activation], 1), clip=_limit("clip", clip))
    operands = {
        "weights": weights,
        "recurrent_weights": recurrent_weights,
        "hidden": hidden,
        "lengths": lengths,
    }
    return _layer(
        _with_cell(cell),
        1,
        s,
        direction,
        batch_first,
        device,
        bias=bias,
        recurrent_bias=recurrent_bias,
        **operands,
    )


@node
def gru(
    s: Stream,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None = None,
    recurrent_bias: Weights | None = None,
    *,
    hidden: Weights | None = None,
    lengths: Weights | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    activations: Sequence[ActivationName] = ("sigmoid", "tanh"),
    clip: float | None = None,
    linear_before_reset: bool = True,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Runs a layer of gated recurrent units (GRU), and returns `outputs, hidden`.

    As in `torch.nn.GRU`, the weights have `3 * units` rows: for the reset gate, the update gate and the new state.
    `activations` are the functions for the gates and for the new state.

    By default the reset gate scales the recurrent sum, as in PyTorch. With `linear_before_reset=False`, it scales the
    hidden state before that sum instead. The other arguments are the same as for `rnn`.
    """
    cell = GruCell(
        _activations(activations, 2),
        "rzh",
        _limit("clip", clip),
        linear_before_reset=bool(linear_before_reset),
    )
    operands = {
        "weights": weights,
        "recurrent_weights": recurrent_weights,
        "hidden": hidden,
        "lengths": lengths,
    }
    return _layer(
        _with_cell(cell),
        3,
        s,
        direction,
        batch_first,
        device,
        bias=bias,
        recurrent_bias=recurrent_bias,
        **operands,
    )


@node
def lstm(
    s: Stream,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None = None,
    recurrent_bias: Weights | None = None,
    *,
    hidden: Weights | None = None,
    cell: Weights | None = None,
    lengths: Weights | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    activations: Sequence[ActivationName] = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    cell_clip: float | None = None,
    peepholes: Weights | None = None,
    coupled: bool = False,
    projection: Weights | None = None,
    projection_bias: Weights | None = None,
    projection_clip: float | None = None,
    norm_weights: Weights | None = None,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Runs a long short-term memory (LSTM) layer, and returns `outputs, hidden, cell`.

    As in `torch.nn.LSTM`, the weights have `4 * units` rows: for the input, forget, cell and output gates.

    - `cell` is the initial cell state, and works like `hidden`. `cell_clip` limits the magnitude of the cell state.
    - `activations` are the functions for the three sigmoid gates, for the cell gate, and for the cell state.
    - `peepholes` contains `3 * units` weights, through which the cell state is added to the input, forget and output
      gates.
    - `coupled=True` makes the forget gate one minus the input gate. The forget gate's own weights are then unused.
    - `projection` is a matrix of shape `(outputs, units)` that multiplies the hidden state. `projection_bias` is then
      added, and the result is limited to `projection_clip`.
    - `norm_weights` contains `4 * units` weights for layer normalisation. Each gate is normalised to mean 0 and
      variance 1 over its units, and is multiplied by these weights before its bias is added.

    With `projection` or `norm_weights`, each step takes several kernel launches, and there may be at most 1,024 steps.
    The other arguments are the same as for `rnn`.
    """
    limits = _limit("clip", clip), _limit("cell_clip", cell_clip)
    kind = LstmCell(_activations(activations, 3), "ifco", *limits, peepholes is not None, bool(coupled))
    if projection is None and not (projection_bias is None and projection_clip is None):
        raise GraphError("projection_bias and projection_clip need a projection")
    projection_limit = _limit("projection_clip", projection_clip)

    def unrolled(backward: tuple[bool, ...], x: Symbol, given: dict[str, Symbol]) -> list[Symbol]:
        matrix, offset, scales = (given.pop(name, None) for name in LstmVariant._fields[:3])
        variant = LstmVariant(matrix, offset, scales, projection_limit)
        return unrolled_lstm(kind, backward, holding(x, "floats"), RecurrentOperands(**given), variant)

    define = _with_cell(kind) if projection is None and norm_weights is None else unrolled
    operands = {"weights": weights, "recurrent_weights": recurrent_weights, "hidden": hidden, "cell": cell}
    operands |= {"bias": bias, "recurrent_bias": recurrent_bias, "lengths": lengths, "peepholes": peepholes}
    operands |= {"projection": projection, "projection_bias": projection_bias, "norm_weights": norm_weights}
    return _layer(define, 4, s, direction, batch_first, device, **operands)


@node
def quantized_lstm(
    s: Stream,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None = None,
    *,
    scale: float,
    zero_point: int = 0,
    hidden: Weights | None = None,
    cell: Weights | None = None,
    lengths: Weights | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Runs an `lstm` in integer arithmetic, and returns `outputs, hidden, cell`.

    - `s`, `outputs` and `hidden` are uint8, with a scale of 1/128 and a zero point of 128.
    - `cell` is int16, with a scale of 1/2048.
    - `weights` and `recurrent_weights` are both uint8 or both int8, with the given `scale` and `zero_point`.
    - `bias` is int32, in units of `scale / 128`.

    The other arguments are the same as for `lstm`.

    Accuracy: bit-identical on every device. Each gate's sum is rescaled to 16 bits over the range -8 to 8, as by
    `requantize`. Its sigmoid or tanh, and each product, is then rounded to the nearest 16-bit number.
    """
    scale, zero = (
        real("scale", check.positive("scale", scale), 0, 1 << 20),
        check.fixed("zero_point", zero_point, -128, 255),
    )
    types = {"bias": "int32", "hidden": "uint8", "cell": "int16"}

    def define(backward: tuple[bool, ...], x: Symbol, given: dict[str, Symbol]) -> list[Symbol]:
        if x.dtype != np.uint8 or given["weights"].dtype not in (np.uint8, np.int8):
            raise GraphError(
                f"it takes uint8 values and 8-bit weights, not {x.dtype} and {given['weights'].dtype}; see nn.quantize"
            )
        fixed = {name: each for name, each in given.items() if name in types and each.value is not None}
        given |= {name: converted(each, np.dtype(types[name]), name) for name, each in fixed.items()}
        offset = converted(constant(zero), given["weights"].dtype, "zero_point")
        return quantized.quantized_lstm(backward, x, RecurrentOperands(**given), scale, offset)

    operands = {"weights": weights, "recurrent_weights": recurrent_weights, "hidden": hidden, "cell": cell}
    return _layer(define, 4, s, direction, batch_first, device, bias=bias, lengths=lengths, **operands)
