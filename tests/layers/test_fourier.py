"""Fourier transforms and complex products, against SciPy in float64 and ONNX Runtime."""

import numpy as np
import pytest
import scipy.fft

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.nodes import nn
from tests.support import apply, finish_in_batches, on, same
from tests.support.onnx_support import agree, by_aclflow, by_onnx_runtime, saved
from tests.support.products import close, normal

ACCURACY = 2e-6


def joined(x):
    return x[..., 0].astype(float) + 1j * x[..., 1]


def pairs(z):
    return np.stack([z.real, z.imag], axis=-1)


@on("cpu")
def test_every_kind_of_length(device):
    for length in (1, 2, 3, 4, 8, 30, 49, 143, 17, 2 * 97, 4096, 10_007, 3 * 5 * 4096):
        x = normal(3, length, 2)
        half = x[:, : length // 2 + 1]

        def build(s, t, real, length=length):
            return nn.fft(s), nn.ifft(s), nn.rfft(real), nn.irfft(t, length=length)

        forward, inverse, spectrum, signal = apply(build, x, half, x[..., 0], device=device)
        close(forward, pairs(scipy.fft.fft(joined(x))), ACCURACY)
        close(inverse, pairs(scipy.fft.ifft(joined(x))), ACCURACY)
        close(spectrum, pairs(scipy.fft.rfft(x[..., 0].astype(float))), ACCURACY)
        close(signal, scipy.fft.irfft(joined(half), length), ACCURACY)


@on("cpu")
def test_any_axis_is_cut_or_padded(device):
    x = normal(6, 10, 7, 2)
    for axis, length in [(0, None), (0, 19), (1, 4), (-2, 24), (-1, 5), (-1, 34)]:
        options = {"axis": axis, "length": length}

        def build(s, column, options=options):
            return nn.fft(s, **options), nn.irfft(s, **options), nn.fft(column, **options)

        forward, signal, of_real = apply(build, x, x[..., :1], device=device)
        close(forward, pairs(scipy.fft.fft(joined(x), length, axis)), ACCURACY)
        close(signal, scipy.fft.irfft(joined(x), length, axis), ACCURACY)
        close(of_real, pairs(scipy.fft.fft(x[..., 0].astype(float), length, axis)), ACCURACY)


@on("cpu", "cl")
def test_two_axes(device):
    x = normal(5, 12, 17, 2)
    for axes, lengths in [((-2, -1), None), ((2, 0), (8, 9))]:
        options = {"axes": axes, "lengths": lengths}

        def build(s, real, options=options):
            return [each(s, **options) for each in (nn.fft2, nn.ifft2, nn.irfft2)] + [
                nn.rfft2(real, **options)
            ]

        forward, inverse, signal, spectrum = apply(build, x, x[..., 0], device=device)
        close(forward, pairs(scipy.fft.fft2(joined(x), lengths, axes)), ACCURACY)
        close(inverse, pairs(scipy.fft.ifft2(joined(x), lengths, axes)), ACCURACY)
        close(signal, scipy.fft.irfft2(joined(x), lengths, axes), ACCURACY)
        close(spectrum, pairs(scipy.fft.rfft2(x[..., 0].astype(float), lengths, axes)), ACCURACY)


def test_complex_products_broadcast(device):
    for a_shape, b_shape in [
        ((3, 4, 2), (3, 4, 2)),
        ((3, 4, 2), (1, 4, 2)),
        ((4, 2), (3, 1, 2)),
        ((5, 2), (2,)),
    ]:
        a, b = normal(*a_shape), normal(*b_shape, seed=1)
        build = lambda s, t, a=a: [nn.complex_multiply(s, t), nn.complex_multiply(a, t, conjugate=True)]  # noqa: E731
        product, conjugated = apply(build, a, b, device=device)
        close(product, pairs(joined(a) * joined(b)), 1e-6)
        close(conjugated, pairs(joined(a) * joined(b).conj()), 1e-6)


@on("cpu", "gles")
def test_a_batch_of_frames_finds_each_shift(device):
    pattern = normal(20, 34)
    shifts = [(k, 2 * k + 1) for k in range(12)]
    frames = n.frames([np.roll(pattern, shift, (0, 1)) for shift in shifts])
    spectrum = nn.complex_multiply(nn.rfft2(frames), pairs(scipy.fft.rfft2(pattern)), conjugate=True)
    results, _, _ = finish_in_batches(Graph(match=nn.irfft2(spectrum)), device, depth=12, strict=True)
    assert [divmod(frame["match"].argmax(), 34) for frame in results] == shifts


@on("cpu")
def test_float16_may_be_large_between_the_axes(device):
    x = (300 * normal(256, 4, 2)).astype(np.float16)
    x[0, :, 0] = 20_000  # The sum of this row is beyond float16, but the next row cancels it.
    x[1, :, 0] = -20_000
    result = apply(nn.fft2, x, device=device)
    close(result[:8], pairs(scipy.fft.fft2(joined(x)))[:8], 1e-3, np.float16)


@pytest.mark.parametrize("opset", [17, 20])
@on("cpu")
def test_onnx_agrees_with_onnx_runtime(opset, device, tmp_path):
    for parts, axis, length, inverse, onesided in [
        (1, 1, 12, 0, 1),
        (2, 2, 8, 1, 0),
        (1, -2, 23, 0, 0),
        (2, 1, 6, 0, 0),
    ]:
        attribute, operand = (f", axis = {axis}", "") if opset == 17 else ("", ", axis")
        path = saved(
            f"""<ir_version: 10, opset_import: ["": {opset}]>
            dft (float[2, 9, 10, {parts}] x) => (float[A, B, C, 2] y)
            <int64 length = {{{length}}}, int64 axis = {{{axis}}}> {{
                y = DFT<inverse = {inverse}, onesided = {onesided}{attribute}>(x, length{operand})
            }}""",
            tmp_path,
        )
        x = normal(2, 9, 10, parts)
        agree(by_aclflow(path, x, device=device)[0], by_onnx_runtime(path, x))


@on("cpu")
def test_a_constant_is_folded_and_an_overflow_of_float16_is_an_error(device, tmp_path):
    path = saved(
        """dft (float[1, 4, 1] x) => (float[1, 4, 2] y) <float[1, 4, 1] taps = {1, 2, 0, -1}> {
            fixed = DFT(taps)
            spectrum = DFT(x)
            least = ReduceMin(spectrum)
            y = Add(least, fixed)
        }""",
        tmp_path,
    )
    x = np.float32([[[1], [2], [-3], [5]]])
    results, plan = by_aclflow(path, x, device=device, float16=True)
    same(results[0]["y"], by_onnx_runtime(path, x)[0]["y"], 1e-2)
    assert plan.count("fft: ") == 1
    with pytest.raises(GraphError, match="65,504"):
        by_aclflow(path, np.full_like(x, 20_000), device=device, float16=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (nn.fft, "last axis of 2.*nn.rfft"),
        (nn.irfft, "last axis of 2"),
        (lambda s: nn.rfft(s, axis=2), "has no axis 2; use -2 to 1"),
        (lambda s: nn.rfft(s, length=0), "length=0 is not valid"),
        (lambda s: nn.rfft(nn.cast(s, "uint8")), "takes floats"),
        (lambda s: nn.rfft2(s, axes=(1, -1)), "twice"),
        (lambda s: nn.rfft2(s, lengths=8), "use two numbers"),
        (lambda s: nn.irfft(nn.reshape(s, (12, 1, 2))), "is empty"),
        (lambda s: nn.complex_multiply(s, s), "last axis of 2"),
        (lambda s: nn.complex_multiply(nn.rfft(s), normal(3, 2)), "do not broadcast"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, normal(4, 6), device="cpu")
