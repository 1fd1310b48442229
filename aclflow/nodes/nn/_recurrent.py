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
    """`outputs, hidden`: a simple recurrent layer over `s`, of shape (steps, batch, inputs).

    Each step computes `hidden = activation(x @ weights.T + bias + hidden @ recurrent_weights.T + recurrent_bias)`, so
    the four weights are those of `torch.nn.RNN`, in its order. `outputs` has the hidden state of every step, with shape
    (steps, batch, units). With `batch_first`, the first two axes of `s` and of `outputs` change places. `hidden`, of
    shape (batch, units), is the first state where you give it, and the last where you get it. Each frame starts anew,
    from zeros by default.

    `direction` is `"forward"`, `"reverse"` or `"bidirectional"`. For the last, all weights have a first axis of 2, and
    `outputs` and `hidden` have the units of both directions side by side. `lengths` has the number of steps in each
    sequence. Later steps give zeros, and so does the last state of an empty sequence.

    `activation` is `"tanh"`, `"sigmoid"`, `"relu"`, `"softsign"`, `"softplus"`, `"elu"`, `"leaky_relu"`,
    `"thresholded_relu"`, `"hard_sigmoid"`, `"scaled_tanh"` or `"affine"`, or a tuple that adds ONNX's alpha and beta,
    such as `("leaky_relu", 0.1)`. `clip` limits the size of its argument.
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
    """`outputs, hidden`: a layer of gated recurrent units.

    The weights have `3 * units` rows, for the reset gate, the update gate and the new state, as in `torch.nn.GRU`.
    `activations` are those of the gates and of the new state. The reset gate scales the recurrent sum, as in PyTorch,
    or with `linear_before_reset=False` the hidden state that goes into it. The rest is as in `rnn`.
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
    """`outputs, hidden, cell`: a layer of long short-term memory.

    The weights have `4 * units` rows, for the input, forget, cell and output gates, as in `torch.nn.LSTM`.
    `activations` are those of the three sigmoid gates, of the cell gate, and of the cell state. `cell` is a state
    like `hidden`, and `cell_clip` limits its size. The rest is as in `rnn`.

    `peepholes` has `3 * units` weights, by which the cell state adds to the input, forget and output gates. If the
    gates are `coupled`, the forget gate is one minus the input gate, and its own weights are not used.

    With a `projection` of shape (outputs, units), the hidden state is multiplied by it, gets `projection_bias`, and is
    limited to `projection_clip`. With `norm_weights`, `4 * units` of them, each gate is brought to a mean of 0 and a
    variance of 1 over its units, and is multiplied by them before its bias is added. Either of these two takes several
    launches for each step, and at most 1,024 steps.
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
    """`outputs, hidden, cell`: an `lstm` in integer arithmetic.

    `s`, `outputs` and `hidden` are uint8, with a scale of 1/128 and a zero point of 128. `cell` is int16, with a
    scale of 1/2048. Both weights are uint8 or both int8, with `scale` and `zero_point`. `bias` is int32, in units of
    `scale / 128`.

    Accuracy: the same bits on every device. A gate's sum is brought to 16 bits from -8 to 8 as by `requantize`. Its
    sigmoid or tanh, and each product, is then rounded to the nearest 16-bit number.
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
