"""Requantisation and the quantised LSTM, against references in Python's own integers."""

import math
from fractions import Fraction

import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.nodes import nn
from tests.support import apply, finish_in_batches, noise, on, same

LOW, HIGH = -(2**31), 2**31 - 1


def nearest(numerator, denominator):
    """Halves go away from zero."""
    size = math.floor(Fraction(abs(numerator), denominator) + Fraction(1, 2))
    return size if numerator >= 0 else -size


def held(x, low, high):
    return max(low, min(x, high))


def by_fixed_point(x, multiplier, shift):
    x = held(x << max(-shift, 0), LOW, HIGH)
    return nearest(math.floor(Fraction(x * multiplier, 2**31) + Fraction(1, 2)), 2 ** max(shift, 0))


def each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(e).astype(object) for e in arrays))


def test_the_fixed_point_stage_is_exact(device):
    random = np.random.default_rng(0)
    shifts = np.tile(np.arange(-31, 32), 3)
    multipliers = np.concatenate([random.integers(0, HIGH, 63), [2**30] * 63, [HIGH] * 63])
    # Most of the sums have the size that makes a 16-bit result, and the small ones meet many ties.
    sums = noise((60, len(shifts)), np.int32) >> np.clip(16 - shifts, 0, 30).astype(np.int32)
    edges = np.int32([LOW, LOW + 1, HIGH, 65535, -65536, *range(-12, 13)])
    sums = np.concatenate([sums, np.broadcast_to(edges[:, None], (len(edges), len(shifts)))])
    result = apply(
        lambda s: nn.requantize(s, multiplier=multipliers, shift=shifts, dtype="int16"), sums, device=device
    )
    same(result, each(by_fixed_point, sums, multipliers, shifts).clip(-32768, 32767).astype(np.int16))
    assert len(np.unique(result)) > 3000


@on("cpu")
def test_a_product_is_requantised_in_its_own_kernel(device):
    x, w, bias = noise((6, 40)), noise((5, 40), np.int8), [900, -7000, 0, 3, 12345]
    scales = np.array([2**-11, 0.00071, 1e-12, 0.0009999, 1 - 2**-40])
    sums = nn.fully_connected(n.input("x"), w)
    with Graph(y=nn.requantize(sums, scales, 100, bias=bias, low=20, high=250)).run(
        device, strict=True
    ) as run:
        result, plan = run.submit(x=x)["y"], run.explain()
    exact = x.astype(int) @ w.T + bias
    multipliers = [2**30, round(0.00071 * 2**41), 0, round(0.0009999 * 2**40), 2**30]
    expected = each(by_fixed_point, exact, multipliers, [10, 10, 0, 9, -1]) + 100
    same(result, expected.clip(20, 250).astype(np.uint8))
    assert np.abs(result - (exact * scales + 100).clip(20, 250)).max() < 0.51
    assert "matmul+add+fixed-point multiply+saturate: 1 launch" in plan.replace(" on matrix units", "")


def test_the_stages_with_a_whole_multiplier(device):
    sums = np.arange(-3000, 3000, dtype=np.int32).reshape(2, -1)
    options = {"multiplier": 3, "shift": 6, "bias": -5, "dtype": "int8"}
    build = lambda s: [nn.requantize(s, mode=mode, **options) for mode in ("scale", "scale_floor")]  # noqa: E731
    rounded, floored = apply(build, sums, device=device)
    same(rounded, each(nearest, (sums - 5) * 3, 64).clip(-128, 127).astype(np.int8))
    same(floored, ((sums - 5) * 3 // 64).clip(-128, 127).astype(np.int8))


def lstm_in_integers(x, w, r, bias, zero, multiplier, shift, hidden, cell):
    def q15(value):
        return held(round(value * 32768), -32768, 32767)

    def unit(i, f, c, o, state):
        i, f, c, o = (held(by_fixed_point(e, multiplier, shift), -32768, 32767) / 4096 for e in (i, f, c, o))
        i, f, o = (q15(1 / (1 + math.exp(-e))) for e in (i, f, o))
        state = held(nearest(f * state, 2**15) + nearest(i * q15(math.tanh(c)), 2**19), -32768, 32767)
        return held(nearest(nearest(o * q15(math.tanh(state / 2048)), 2**15), 256) + 128, 0, 255), state

    outputs, weights = [], np.concatenate([w, r], 1).astype(int) - zero
    for step in x:
        gates = (np.concatenate([step, hidden], 1).astype(int) - 128) @ weights.T + bias
        hidden, cell = np.frompyfunc(unit, 5, 2)(*np.split(gates.astype(object), 4, 1), cell.astype(object))
        outputs.append(hidden)
    return np.uint8(outputs), hidden.astype(np.uint8), cell.astype(np.int16)


@pytest.mark.parametrize(
    ("dtype", "zero", "scale", "shift"), [("uint8", 131, 3 / 512, 2), ("int8", -3, 3 / 64, -1)]
)
@on("cpu", "gles")
def test_a_quantised_lstm_is_exact(dtype, zero, scale, shift, device):
    w, r, bias = noise((76, 7), dtype, 1), noise((76, 19), dtype, 2), noise(76, np.int16).astype(np.int32)
    hidden, cell = noise((2, 19), seed=3), noise((2, 19), np.int16)
    arrays = [noise((12, 2, 7), seed=seed) for seed in range(5)]
    streams = nn.quantized_lstm(
        n.frames(arrays), w, r, bias, scale=scale, zero_point=zero, hidden=hidden, cell=cell
    )
    graph = Graph(**dict(zip("yhc", streams, strict=True)))
    for frame, x in zip(finish_in_batches(graph, device, depth=5, strict=True)[0], arrays, strict=True):
        expected = lstm_in_integers(x, w, r, bias, zero, 3 << 29, shift, hidden, cell)
        for ours, theirs in zip(frame.values(), expected, strict=True):
            same(ours, theirs)


def test_a_quantised_lstm_is_near_the_one_in_floats():
    x, w, r, scale = noise((9, 3, 8)), noise((2, 24, 8), np.int8, 1), noise((2, 24, 6), np.int8, 2), 0.004
    options = {"direction": "bidirectional", "lengths": [9, 4, 0]}
    ours = apply(lambda s: nn.quantized_lstm(s, w, r, scale=scale, **options), x, device="cpu")
    exact = apply(
        lambda s: nn.lstm(s, w * scale, r * scale, **options), np.float32(x / 128 - 1), device="cpu"
    )
    for quantised, (step, zero), real in zip(ours, [(128, 1), (128, 1), (2048, 0)], exact, strict=True):
        same(np.float32(quantised / step - zero), real, 0.01)


W, R = noise((8, 3)), noise((8, 2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: nn.requantize(s, 0.5), "takes int32"),
        (lambda s: nn.requantize(s), "either scale"),
        (lambda s: nn.requantize(s, 0.5, shift=3), "either scale"),
        (lambda s: nn.requantize(s, -0.5), "scale=-0.5 is not valid"),
        (lambda s: nn.requantize(s, multiplier=0.5), "whole numbers"),
        (lambda s: nn.requantize(s, multiplier=5, shift=-1, mode="scale"), "from 0 to 31"),
        (lambda s: nn.requantize(s, 0.5, 256), "zero_point=256"),
        (lambda s: nn.requantize(s, 0.5, low=9, high=8), "high=8"),
        (lambda s: nn.requantize(nn.cast(s, "int32"), [0.5] * 7), "give one number, or 2"),
        (lambda s: nn.quantized_lstm(s, W / 2, R, scale=1), "8-bit weights"),
        (lambda s: nn.quantized_lstm(s, W, R.view(np.int8), scale=1), "recurrent_weights must be uint8"),
        (lambda s: nn.quantized_lstm(s, W, R, scale=1, zero_point=-1), "zero_point"),
        (lambda s: nn.quantized_lstm(s, W, R, scale=0), "scale=0"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 2, 3)), device="cpu")
