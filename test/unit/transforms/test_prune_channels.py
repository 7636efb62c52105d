"""`prune-channels` against onnxruntime and LiteRT."""

import numpy as np
import onnx_graph
import pytest
from ir_text import assert_close, optimized, tensor_ops
from oracles import run_onnxruntime
from tflite_models import Graph, Op, fixed, given, litert, model_of, options, packed, result

import nnopt
from nnopt.dialects import nn
from nnopt.sources import Serialized

PASSES = "fold,prune-channels{lanes=1}"
RELU, SAME, VALID = 1, 0, 1


def filter_counts(module):
    layers = (op for op in tensor_ops(module) if isinstance(op, nn.ConvOp | nn.MatmulOp))
    return [op.type.shape[op.channel_axis] for op in layers]


def float_block(pads, bias):
    """Two layers have only 3 filters that are not zero, and meet in a residual sum."""
    g = onnx_graph.Graph()
    x = g.input("x", g.normal(2, 3, 6, 6))

    def sparse():
        w = g.normal(16, 3, 1, 1)
        w[3:] = 0
        return g.op("Conv", x, w, bias * abs(g.normal(16)))

    y = g.op(
        "Conv", g.op("Relu", sparse()), g.normal(16, 1, 3, 3), g.normal(16), group=16, pads=pads
    )
    y = g.op("Mul", y, g.normal(16, 1, 1))
    y = g.op("Add", g.op("GlobalAveragePool", y), g.op("Tanh", sparse()))
    y = g.op("MaxPool", y, kernel_shape=[2, 2])
    g.output("y", "Conv", y, g.normal(5, 16, 2, 2))
    return g


@pytest.mark.parametrize(
    ("pad", "bias", "channels"),
    [(0, np.float32(1), 4), (1, np.float32(-1), 4), (1, np.float32(1), 16)],
)
def test_constant_floats_move_into_the_bias_unless_padding_differs(pad, bias, channels, tmp_path):
    g = float_block([pad] * 4, bias)
    original = nnopt.load(g.save(tmp_path / "m.onnx"))
    module = optimized(original, PASSES)
    assert filter_counts(module) == [channels] * 3 + [5]
    assert_close(nnopt.evaluate(module, g.feeds)["y"], run_onnxruntime(g.model(), g.feeds)["y"])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_zero_times_infinity_is_still_nan(bad, tmp_path):
    g = onnx_graph.Graph()
    x = np.float32([[1, 2], [bad, 1]])
    w = np.zeros((2, 16), np.float32)
    w[:, :4] = -1
    y = g.op("Sigmoid", g.op("MatMul", g.input("x", x), w))
    g.output("y", "MatMul", y, last := g.normal(16, 3))
    module = optimized(nnopt.load(g.save(tmp_path / "m.onnx")), PASSES)
    assert filter_counts(module) == [8, 3]
    with np.errstate(invalid="ignore"):
        expected = 1 / (1 + np.exp(-(x @ w))) @ last
    assert np.isnan(expected[1]).all()
    np.testing.assert_allclose(nnopt.evaluate(module, {"x": x})["y"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("padding", "shows_middle", "counts"),
    [(VALID, False, [4, 4, 4, 3]), (SAME, False, [8, 8, 4, 3]), (VALID, True, [16, 16, 4, 3])],
)
def test_integer_results_do_not_change(padding, shows_middle, counts):
    random, steps = np.random.default_rng(0), {"strideH": 1, "strideW": 1}

    def layer(name, x, w, settings, axis=0):
        scale = random.uniform(0.002, 0.004, w.shape[axis])
        bias = fixed(np.int32(random.integers(3000, 9000, len(scale))), x.scale * scale)
        return Op(
            name, [x, fixed(w, scale, axis=axis), bias], [result(np.int8, 0.05, -90)], settings
        )

    first, taps, second, last = (
        random.integers(-127, 128, shape, np.int8)
        for shape in ((16, 1, 1, 3), (1, 3, 3, 16), (12, 1, 1, 16), (3, 12))
    )
    first[4:12] = 0  # These are constant, but not at the border of a padded image.
    second[..., 8:12] = 0
    second[:4, ..., 12:] = 0  # These are unread once the last layer has lost its columns.
    second[8:] = last[:, 4:8] = 0
    x = given(random.integers(-128, 128, (2, 6, 6, 3), np.int8), 0.05, 3)
    pointwise = options("Conv2D", fusedActivationFunction=RELU, **steps)
    ops = [layer("CONV_2D", x, first, pointwise)]
    window = options("DepthwiseConv2D", depthMultiplier=1, padding=padding, **steps)
    ops.append(layer("DEPTHWISE_CONV_2D", *ops[-1].outputs, taps, window, axis=3))
    ops.append(layer("CONV_2D", *ops[-1].outputs, second, pointwise))
    side = 6 if padding == SAME else 4
    whole = options("Pool2D", filterHeight=side, filterWidth=side, padding=VALID, **steps)
    ops.append(Op("AVERAGE_POOL_2D", ops[-1].outputs, [result(np.int8, 0.05, -90)], whole))
    ops.append(layer("FULLY_CONNECTED", *ops[-1].outputs, last, options("FullyConnected")))
    graph = Graph(ops, ops[-1].outputs + ops[1].outputs * shows_middle)
    data = packed(model_of(graph))

    module = optimized(nnopt.load(Serialized(data)), PASSES)
    assert filter_counts(module) == counts
    actual = nnopt.evaluate(module, {"t0": x.data}).values()
    for ours, theirs in zip(actual, litert(data, graph.feeds), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_filters_that_round_to_one_value_are_constant():
    random, settings = np.random.default_rng(0), options("FullyConnected")
    x = given(np.int8([[-128] * 5, [127] * 5, [3, -90, 17, 0, 50]]), 0.5)
    scales = np.array([0.002] * 3 + [1e-7] * 9)
    # The sums of the fourth filter are as faint as the others', but lie around a step.
    bias = np.int32([0, 0, 0, 25_000_000, *range(-40_000_000, 40_000_000, 10_000_000)])
    first = fixed(random.integers(1, 128, (12, 5), np.int8), scales)
    hidden, y = result(np.int8, 0.5, 4), result(np.int8, 0.5)
    second = fixed(random.integers(-127, 128, (3, 12), np.int8), 0.01)
    ops = [
        Op("FULLY_CONNECTED", [x, first, fixed(bias, 0.5 * scales)], [hidden], settings),
        Op("FULLY_CONNECTED", [hidden, second, None], [y], settings),
    ]
    data = packed(model_of(Graph(ops)))
    module = optimized(nnopt.load(Serialized(data)), PASSES)
    assert filter_counts(module) == [4, 3]
    (actual,) = nnopt.evaluate(module, {"t0": x.data}).values()
    np.testing.assert_array_equal(actual, litert(data, [x.data])[0])


def test_layers_that_share_weights_get_no_copies(tmp_path):
    g = onnx_graph.Graph()
    x, first = g.input("x", g.normal(1, 4)), g.normal(4, 16)
    first[:, 3:] = 0
    first, second = g.constant(first), g.constant(g.normal(16, 4))
    for _ in range(3):
        x = g.op("MatMul", g.op("Relu", g.op("MatMul", x, first)), second)
    g.output("y", "Neg", x)
    module = optimized(nnopt.load(g.save(tmp_path / "m.onnx")), PASSES)
    assert sum(isinstance(op, nn.ConstantOp) for op in tensor_ops(module)) == 2


def test_sparse_filters_are_not_taken_for_zeros(tmp_path):
    g = onnx_graph.Graph()
    first = np.eye(70, 80, dtype=np.float32)
    y = g.op("Relu", g.op("MatMul", g.input("x", abs(g.normal(2, 70))), first))
    g.output("y", "MatMul", y, g.normal(80, 3))
    original = nnopt.load(g.save(tmp_path / "m.onnx"))
    module = optimized(original, PASSES)
    assert filter_counts(module) == [72, 3]
    assert_close(nnopt.evaluate(module, g.feeds)["y"], run_onnxruntime(g.model(), g.feeds)["y"])

    nnopt.optimize(original, "fold,prune-channels", target="cuda")
    assert filter_counts(original) == [80, 3]


def test_unsigned_constants_keep_all_64_bits(tmp_path):
    g = onnx_graph.Graph()
    x, first = g.input("x", g.integers(0, 9, np.uint64, 2, 3)), g.integers(1, 9, np.uint64, 3, 8)
    first[:, 2:] = 0
    y = g.op("Add", g.op("MatMul", x, first), g.integers(2**60, 2**62, np.uint64, 8))
    g.output("y", "MatMul", y, g.integers(1, 9, np.uint64, 8, 3))
    module = optimized(nnopt.load(g.save(tmp_path / "m.onnx")), PASSES)
    assert filter_counts(module) == [4, 3]
    expected = run_onnxruntime(g.model(), g.feeds)["y"]
    np.testing.assert_array_equal(nnopt.evaluate(module, g.feeds)["y"], expected)
