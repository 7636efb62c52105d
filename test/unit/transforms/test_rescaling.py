"""`fold-requantization` against LiteRT, on every sum that a layer can have."""

import numpy as np
import pytest
from ir_text import op_names, optimized
from tflite_models import Graph, Op, fixed, given, litert, model_of, options, packed, result

import nnopt
from nnopt.sources import Serialized

NONE, RELU, RELU6 = 0, 1, 3


def every_pair(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    return np.stack(np.meshgrid(values, values), -1)[None]


def folded(op):
    """Checks the values of one operator after the pass, and returns the names of its ops."""
    graph = Graph([op])
    data = packed(model_of(graph))
    module = optimized(nnopt.load(Serialized(data)), "fold,fold-requantization")
    feeds = {f"t{number}": x for number, x in enumerate(graph.feeds)}
    (actual,) = nnopt.evaluate(module, feeds).values()
    np.testing.assert_array_equal(actual, litert(data, graph.feeds)[0])
    return op_names(module)


def layer(multipliers, activation, zero_point, bias=None):
    """Its sums are `a + 254 * b` and the bias, which leaves out no integer in their range."""
    count = len(multipliers)
    x = given(every_pair(np.int8)[..., [0, 1, 1]], 0.05, 7)
    w = fixed(np.tile(np.int8([1, 127, 127]), (count, 1, 1, 1)), np.array(multipliers))
    bias = np.random.default_rng(0).integers(-9000, 9000, count) if bias is None else bias
    settings = options("Conv2D", fusedActivationFunction=activation, strideH=1, strideW=1)
    inputs = [x, w, fixed(np.int32(bias), x.scale * w.scale)]
    return Op("CONV_2D", inputs, [result(np.int8, 0.05, zero_point)], settings)


@pytest.mark.parametrize(
    ("activation", "zero_point"), [(RELU, -128), (RELU6, -100), (NONE, 11), (NONE, 127)]
)
def test_a_convolution_rounds_every_sum_alike(activation, zero_point):
    multipliers = [*2.0 ** np.random.default_rng(1).uniform(-10, -5, 10), 2.0**-7, 3 * 2.0**-8]
    assert "requantize" not in folded(layer(multipliers, activation, zero_point))


@pytest.mark.parametrize("activation", [RELU, NONE])
def test_filters_of_one_result_do_not_stop_the_others(activation):
    multipliers = [0.004, 2.0**-22, 1e-9, 0.002, 1e-6]
    bias = [0, 1 << 27, -5, -(1 << 20), 1 << 30]
    assert "requantize" not in folded(layer(multipliers, activation, -20, bias))


@pytest.mark.parametrize("activation", [RELU, NONE])
@pytest.mark.parametrize(
    ("multipliers", "bias"),
    [
        ([0.004, 2.0**-22], [0, 3 << 21]),
        ([1e-7, 1e-8], [1 << 28, -(1 << 30)]),
        ([0.004, 1e-12], [0, -5]),
        ([0.004, 0.3], [0, 0]),
        ([0.7, 0.26], [3, -3]),
        ([1.9, 0.01], [3, -3]),
    ],
)
def test_extreme_scales_stay_exact(multipliers, bias, activation):
    folded(layer(multipliers, activation, -20, bias))


@pytest.mark.parametrize("multiplier", [2.0**-7, 0.00613])
def test_a_dense_layer_rounds_every_sum_alike(multiplier):
    x = given(every_pair(np.int8).reshape(-1, 2)[:, [0, 1, 1]], 0.5, -3)
    w = fixed(np.int8([[1, 127, 127], [-1, -127, -127]]), multiplier)
    inputs = [x, w, fixed([500, -77], 0.5 * multiplier)]
    names = folded(
        Op("FULLY_CONNECTED", inputs, [result(np.int8, 0.5, 9)], options("FullyConnected"))
    )
    assert "requantize" not in names


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", ["ADD", "SUB"])
def test_sums_of_tensors_are_alike_for_every_pair(name, dtype):
    random, middle, kept = np.random.default_rng(2), 128 * (dtype == np.uint8), 0
    for scales in [(0.5, 0.5, 1), *random.uniform(0.02, 0.1, (5, 3))]:
        a, b, c = ((scale, middle + int(random.integers(-90, 90))) for scale in scales)
        pairs = every_pair(dtype)
        inputs = [given(pairs[..., 0], *a), given(pairs[..., 1], *b)]
        settings = options(name.title(), fusedActivationFunction=int(random.integers(2)))
        kept += "requantize" in folded(Op(name, inputs, [result(dtype, *c)], settings))
    assert kept <= 1
