"""Transposed convolutions, as ordinary ones that multiply none of the zeros between the inputs.

Along an axis, the outputs that are a stride apart use the same few taps of the filter. Each such set of outputs is a
*phase*, and is an ordinary convolution of the input with those taps. Phases with equally many taps become further
filters of one convolution, and an axis has at most two such sets. `Interleave` puts the results in order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.limits import check_size
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Application, Layer, Placed, Shape, Symbol, Work, constant
from ..ir.routine import Launch
from .convolution import Convolution, Numbers, convolution, shaped_bias, with_defaults
from .convolution_shape import ConvolutionAxis, ConvolutionGeometry, geometry
from .epilogue import epilogue_code, extended, is_along, read_by_channel
from .formulas import add
from .joining import concatenate
from .pointwise import Pointwise
from .shapes import reshape, strided

_RUN = 8  # the filters that one work item moves, which share the search for their place


class Phases(NamedTuple):
    """Some `number` of phases of one axis, which have `taps` taps each.

    Phase `k` has the filter's tap `first + k` and those that follow at equal gaps. Its result `i`, of `length`, is the
    output at `origin + i * stride + k * dilation`, which may lie outside the output.
    """

    first: int
    number: int
    taps: int
    origin: int
    length: int


def _gap(axis: ConvolutionAxis) -> int:
    """Returns the distance in the filter between the taps of a phase."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _phases(axis: ConvolutionAxis) -> list[Phases]:
    """Returns the sets of phases of an axis, each with the results that an input reaches and that are not cut off."""
    gap, found = _gap(axis), []
    fewer, longer = divmod(axis.taps, gap)
    for first, count, taps in ((0, longer, fewer + 1), (longer, gap - longer, fewer)):
        origin = first * axis.dilation - axis.pad
        reached = axis.side + (taps - 1) * gap * axis.dilation // axis.stride
        start = max(0, -((origin + (count - 1) * axis.dilation) // axis.stride))
        end = min(reached, (axis.made - 1 - origin) // axis.stride + 1)
        if count and taps and start < end:
            found.append(Phases(first, count, taps, origin + start * axis.stride, end - start))
    return found


@dataclass(frozen=True)
class Interleave(Layer):
    """Assembles the output of a transposed convolution from the results of its phases. Outputs in no phase are 0.

    The input has the result of each combination of the axes' phases, one after another. Each has the axes (group,
    phase, filter, position, inner), where `groups` counts those of all images. The other inputs are for the `epilogue`.
    """

    shape: Shape
    axes: tuple[ConvolutionAxis, ...]
    groups: int
    filters: int
    inner: int = 1
    epilogue: Pointwise | None = None

    @property
    def name(self) -> str:
        return "interleave" if self.epilogue is None else f"interleave+{self.epilogue.name}"

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(self.shape, self.epilogue.terms[-1].dtype if self.epilogue else inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        made = np.zeros(
            (self.groups, self.filters, *(a.made for a in self.axes), self.inner), inputs[0].dtype
        )
        rest = inputs[0].reshape(-1)
        for sets in itertools.product(*map(_phases, self.axes)):
            counts, lengths = [each.number for each in sets], [each.length for each in sets]
            part, rest = np.split(rest, [self._size(sets)])
            part = part.reshape(self.groups, *counts, self.filters, *lengths, self.inner)
            for phase in np.ndindex(*counts):
                results, places = zip(*map(_cuts, self.axes, sets, phase), strict=True)
                made[:, :, *places] = part[:, *phase, :, *results]
        made = made.reshape(self.shape)
        return made if self.epilogue is None else self.epilogue.numpy(made, *inputs[1:])

    def _size(self, sets: Sequence[Phases]) -> int:
        return self.groups * self.filters * self.inner * math.prod(each.number * each.length for each in sets)

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        moved = given[0].union(Interval(0, 0))
        return self.epilogue.ranges(inputs, [moved, *given[1:]]) if self.epilogue else [moved]

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        if not isinstance(reader.layer, Pointwise) or self.shape != reader.outputs[0].shape:
            return None
        found = extended(self.epilogue, own, 1, reader)
        return found and (replace(self, epilogue=found[0]), found[1])

    def _table(self, axes: Sequence[ConvolutionAxis]) -> Array:
        """Returns the table that `kernels/nn_interleave.kernel` describes."""
        starts, start, each_axis = np.zeros((2, 2, 2), int), 0, list(map(_phases, axes))
        for numbers in np.ndindex(*map(len, each_axis)):
            starts[numbers] = start
            start += self._size([sets[number] for sets, number in zip(each_axis, numbers, strict=True)])
        tables = [np.full((axis.made, 5), -1) for axis in axes]
        for axis, table, sets in zip(axes, tables, each_axis, strict=True):
            for number, phases in enumerate(sets):
                for phase in range(phases.number):
                    results, places = _cuts(axis, phases, phase)
                    table[places, :4] = number, phases.number, phase, phases.length
                    table[places, 4] = np.arange(phases.length)[results]
        return np.concatenate([starts, *tables], axis=None)

    def launches(self, work: Work) -> Sequence[Launch]:
        def read(name: str, operand: Placed) -> str | None:
            is_known = self.inner == 1 and is_along(operand.symbol, self.shape, 1)
            return read_by_channel(name, operand.symbol) if is_known else None

        axes = (ConvolutionAxis(),) * (3 - len(self.axes)) + self.axes
        work.bind("places", constant(self._table(axes), np.int32))
        (source, scalars), value = epilogue_code(self.epilogue, work, 1, work.inputs[0].dtype, read)
        source += "void finish(int frame, int i, int channel, in0_type total) {\n"
        source += f"    out0_set(frame, i, {value});\n}}\n"
        runs, plane = math.ceil(self.filters / _RUN), self.inner * math.prod(axis.made for axis in axes)
        scalars |= {f"made_{name}": axis.made for name, axis in zip("dhw", axes, strict=True)}
        scalars |= {"filters": self.filters, "inner": self.inner, "runs": runs, "channels": self.shape[1]}
        source += kernel_source("nn_interleave")
        size = self.groups * runs * plane
        return [each_element(source, "interleave", work, size, scalars=scalars, constants={"RUN": _RUN})]


def _cuts(axis: ConvolutionAxis, phases: Phases, phase: int) -> tuple[slice, slice]:
    """Returns the results of one phase that lie within the output, and their places there."""
    origin = phases.origin + phase * axis.dilation
    start = max(0, -(origin // axis.stride))
    end = max(start, min(phases.length, (axis.made - 1 - origin) // axis.stride + 1))
    return slice(start, end), slice(origin + start * axis.stride, origin + end * axis.stride, axis.stride)


def _convolved(
    g: ConvolutionGeometry,
    sets: Sequence[Phases],
    x: Symbol,
    weights: Symbol,
    bias: Symbol | None,
    method: str,
) -> Symbol:
    """Returns the ordinary convolution that computes these phases. Each group has the filters of one after another."""
    phase_axes, tap_axes, start, dilations, before, after = [], [], 0, [], [], []
    for number, (axis, phases) in enumerate(zip(g.axes, sets, strict=True)):
        step, gap = math.prod(weights.shape[3 + number :]), _gap(axis)
        start += (phases.first + (phases.taps - 1) * gap) * step  # The taps are reversed.
        phase_axes.append((phases.number, step))
        tap_axes.append((phases.taps, -gap * step))
        dilations.append(gap * axis.dilation // axis.stride if phases.taps > 1 else 1)
        skipped = (phases.origin + axis.pad - phases.first * axis.dilation) // axis.stride
        before.append((phases.taps - 1) * dilations[-1] - skipped)
        after.append(skipped + phases.length - axis.side)
    channel = g.filters * g.taps
    groups, filters, channels = (g.groups, g.channels * channel), (g.filters, g.taps), (g.channels, channel)
    picked = strided(weights, [groups, *phase_axes, filters, channels, *tap_axes], start)
    count = g.groups * g.filters * math.prod(each.number for each in sets)
    picked = reshape(picked, (count, g.channels, *(each.taps for each in sets)))
    return convolution(
        x, picked, bias, pads=before + after, dilations=dilations, groups=g.groups, method=method
    )


def transposed_convolution(
    x: Symbol,
    weights: Symbol,
    bias: Symbol | None = None,
    *,
    strides: Numbers = None,
    pads: Numbers = None,
    dilations: Numbers = None,
    groups: int = 1,
    output_padding: Numbers = None,
    method: str = "auto",
) -> Symbol:
    """Returns the transposed convolution of `x` with `weights` of shape (channels, filters / groups, ...).

    `pads` are removed from the output, and may be negative.
    """
    strides, pads, dilations = with_defaults(x, strides, pads, dilations)
    if output_padding and len(pads) == 2 * (rank := x.ndim - 2):
        if len(output_padding) != rank:
            raise GraphError(f"output_padding={output_padding} is not valid for {x}; use {rank} numbers")
        pads = (
            *pads[:rank],
            *(end - int(more) for end, more in zip(pads[rank:], output_padding, strict=True)),
        )
    g = geometry(x.shape, weights.shape, strides, pads, dilations, groups, transposed=True)
    if max(strides) == 1:
        return _convolved(g, [Phases(0, 1, a.taps, 0, a.made) for a in g.axes], x, weights, bias, method)
    dtype = Convolution(g).describe(x, weights)[0][1]
    check_size(g.shape, dtype)
    parts = [
        _convolved(g, sets, x, weights, None, method) for sets in itertools.product(*map(_phases, g.axes))
    ]
    joined = concatenate([reshape(each, (each.size,)) for each in parts] or [constant([], dtype)], 0)
    result = Interleave(g.shape, g.axes, g.images * g.groups, g.filters)(joined)
    if bias is not None and bias.dtype != dtype:
        raise GraphError(f"the bias must be {dtype}, not {bias.dtype}")
    return result if bias is None else add(result, shaped_bias(bias, g))
