"""Element-wise layers, whose kernel source, NumPy evaluation and range all come from one function on `Expr`."""

import numpy as np
import pytest
from scipy import special

from aclflow.ir.expr import where
from aclflow.ir.intervals import Interval
from aclflow.ir.math_library import log1p
from aclflow.ir.network import Symbol, constant
from aclflow.layers import activations
from aclflow.layers import formulas as f
from aclflow.layers.pointwise import Formula, elementwise
from aclflow.nodes import nn
from aclflow.nodes.build.network import network
from tests.support import apply, noise, same

NARROW = ["uint8", "int8", "uint16", "int16"]
WRAPPING = {
    f.add: np.add,
    f.subtract: np.subtract,
    f.multiply: np.multiply,
    f.fmod: np.fmod,
    f.modulo: np.mod,
    f.maximum: np.maximum,
    f.bitwise_xor: np.bitwise_xor,
    f.shift_left: np.left_shift,
    f.shift_right: np.right_shift,
    (lambda a, _: f.negative(a)): lambda a, _: -a,
    (lambda a, _: f.absolute(a)): lambda a, _: abs(a),
    (lambda a, _: f.bitwise_not(a)): lambda a, _: ~a,
    (lambda a, _: f.sign(a)): lambda a, _: np.sign(a),
    (lambda a, b: f.less(f.add(a, b), b)): lambda a, b: a + b < b,
}


@elementwise
def signed_log(x):
    return where(x < 0, -log1p(-x), log1p(x))


def layer(formula, *streams):
    return network(formula, *streams, device=None)


def awkward_pairs(dtype):
    limits = np.iinfo(dtype)
    values = {0, 1, -1, 2, -7, 7, 8, 31, 32, 100, limits.min, limits.min + 1, limits.max - 1, limits.max}
    return np.meshgrid(*[np.array(sorted(v for v in values if limits.min <= v <= limits.max), dtype)] * 2)


def test_one_function_defines_a_layer_for_every_device(device):
    x = np.float32([-1e6, -2.5, -1e-6, 0, 0.1, 3, np.inf, np.nan])
    actual = apply(lambda s: layer(signed_log, s), x, device=device)
    np.testing.assert_allclose(actual, np.sign(x) * np.log1p(abs(x)), 2e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int32"])
def test_integers_wrap_round_as_in_numpy(device, dtype):
    a, b = awkward_pairs(dtype)
    results = apply(lambda a, b: [layer(each, a, b) for each in WRAPPING], a, b, device=device)
    with np.errstate(all="ignore"):
        for actual, function in zip(results, WRAPPING.values(), strict=True):
            same(actual, function(a, b))


@pytest.mark.parametrize("dtype", [*NARROW, "int64", "uint64"])
def test_constants_of_any_integer_type_fold_exactly(dtype):
    a, b = awkward_pairs(dtype)
    with np.errstate(all="ignore"):
        for formula, function in WRAPPING.items():
            assert formula(constant(a), constant(b)).value.tolist() == function(a, b).tolist()


def test_float64_constants_keep_their_precision():
    x = np.linspace(-9, 9, 37)
    np.testing.assert_allclose(activations.silu(constant(x)).value, x * special.expit(x), 1e-14)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_integer_powers_of_any_exponent(device, dtype):
    def power(base, exponent):
        return pow(base, exponent, 2**32) if exponent >= 0 else base ** (exponent % 2) * (abs(base) == 1)

    a, b = awkward_pairs(dtype)
    expected = np.array(list(map(power, a.ravel().tolist(), b.ravel().tolist())))
    same(apply(nn.power, a, b, device=device), expected.astype(dtype).reshape(a.shape))


def test_activations_keep_a_nan(device):
    names = "relu sigmoid tanh silu hard_swish hard_sigmoid mish selu softplus softsign leaky_relu elu gelu erf sign"
    x = np.float32([np.nan, 1])
    for actual in apply(lambda s: [getattr(nn, name)(s) for name in names.split()], x, device=device):
        assert np.isnan(actual).tolist() == [True, False]


def float_formulas():
    found = [e for module in (f, activations) for e in vars(module).values() if isinstance(e, Formula)]
    integer = f.bitwise_and, f.bitwise_or, f.bitwise_xor, f.bitwise_not, f.shift_left, f.shift_right
    return [each for each in dict.fromkeys(found) if each not in integer and not each.must_fit]


def test_large_arrays_give_the_same_results_and_are_left_unchanged():
    """Only large intermediate arrays are overwritten."""
    for formula in float_formulas():
        shapes = [(40, 200), (200,), (40, 1)][: formula.define.__code__.co_argcount]
        arrays = [noise(shape, "float32") for shape in shapes]
        for each in arrays:
            each.flags.writeable = False
        whole = formula(*map(constant, arrays)).value
        row = formula(*(constant(each[0] if each.ndim > 1 else each) for each in arrays)).value
        np.testing.assert_allclose(whole[0], row, 1e-6, err_msg=formula.name)


def test_floats_lie_in_their_proved_ranges():
    random = np.random.default_rng(0)
    for formula in float_formulas() * 20:
        ends = np.sort(
            random.normal(0, 10 ** random.uniform(-1, 3), (formula.define.__code__.co_argcount, 2))
        )
        arrays = [random.uniform(low, high, 50).astype(np.float32) for low, high in ends]
        step = formula(*(Symbol(each.shape, each.dtype) for each in arrays)).step
        [proved] = step.layer.ranges(step.inputs, [Interval.of_array(each) for each in arrays])
        values = formula(*map(constant, arrays)).value
        values = values[values == values]
        assert not values.size or proved.holds(Interval.of_array(values)), (formula.name, ends)


@pytest.mark.parametrize("formula", [f.sigmoid, f.tanh, f.erf, f.sin, f.sign])
def test_bounded_functions_have_bounded_ranges(formula):
    step = formula(Symbol((1,), np.dtype(np.float32))).step
    [proved] = step.layer.ranges(step.inputs, [Interval.of_type(step.inputs[0].dtype)])
    assert proved.size < 1.1
