"""Integer layers on Helium's vectors, under QEMU and against LiteRT, onnx and NumPy."""

import numpy as np
import pytest
from int8_layers import SAME, VALID, check, conv, dense, depthwise
from onnx.reference import ReferenceEvaluator
from onnx_graph import Graph as OnnxGraph
from tflite_models import Graph, Op, fixed, given, model_of, options, packed, result
from toolchains import require_tools

import nnopt
from nnopt.sources import Serialized

M55 = "cortex-m55"
RELU, RELU6 = 1, 3


def activated(op, activation, zero_point):
    op.options.fusedActivationFunction, op.outputs[0].zero_point = activation, zero_point
    return op


def pool(rng, kind, image, side, stride, padding):
    x = given(rng.integers(-128, 128, image, np.int8), 0.5, 9)
    window = {"filterHeight": side, "filterWidth": side, "strideH": stride, "strideW": stride}
    settings = options("Pool2D", padding=padding, **window)
    return Op(f"{kind}_POOL_2D", [x], [result(np.int8, 0.5, 9)], settings)


def binary(rng, kind, shape, other, scale):
    a, b = (
        given(rng.integers(-128, 128, x, np.int8), rng.uniform(0.1, 1), -7) for x in (shape, other)
    )
    return Op(kind, [a, b], [result(np.int8, scale, 5)], options(kind.title()))


def test_convolutions():
    rng = np.random.default_rng(0)
    layers = [
        conv(rng, (1, 3, 9, 8), 16, (1, 1)),
        activated(conv(rng, (1, 5, 5, 28), 10, (1, 1)), RELU, -128),
        activated(conv(rng, (2, 4, 4, 64), 8, (1, 1), stride=2), RELU6, -20),
        conv(rng, (1, 9, 8, 3), 8, (3, 3), stride=2),
        conv(rng, (1, 12, 6, 1), 6, (10, 4), stride=2),
        conv(rng, (1, 7, 7, 13), 5, (3, 3), dilation=2, least=-128),
        conv(rng, (1, 4, 4, 12), 16, (2, 3), padding=VALID, groups=2),
        conv(rng, (1, 3, 3, 163), 3, (3, 3)),
        conv(rng, (2, 4, 5, 9), 1, (3, 3)),
    ]
    check(layers, M55)


@pytest.mark.parametrize("rounding", ["litert", "tflite-micro"])
def test_dense_layers(rounding):
    rng = np.random.default_rng(1)
    sizes = [
        (1, 128, 16),
        (1, 257, 11),
        (1, 4, 1),
        (2, 7, 9),
        (7, 200, 6),
        (3, 2000, 4),
        (2, 8200, 5),
    ]
    check([dense(rng, *size) for size in sizes], M55, rounding=rounding)


def test_depthwise_layers():
    rng = np.random.default_rng(2)
    layers = [
        activated(depthwise(rng, (1, 4, 5, 32), (3, 3)), RELU, -128),
        activated(depthwise(rng, (2, 5, 5, 8), (3, 3), stride=2), RELU, 40),
        depthwise(rng, (1, 6, 5, 29), (5, 5)),
        depthwise(rng, (1, 5, 5, 6), (3, 2), dilation=2),
        depthwise(rng, (1, 4, 4, 8), (3, 3), copies=2),
    ]
    check(layers, M55)


def test_large_images_have_loops_of_their_own_at_the_edges():
    rng = np.random.default_rng(7)
    layers = [depthwise(rng, (1, 14, 15, 16), (3, 3)), conv(rng, (1, 30, 31, 3), 4, (3, 3))]
    check(layers, M55)


@pytest.mark.parametrize("weight", [-128, -127])
def test_two_products_are_added_in_16_bits_only_if_they_fit(weight):
    layer = depthwise(np.random.default_rng(3), (1, 3, 3, 16), (3, 3))
    x, w, _ = layer.inputs
    x.data[:], w.data[:], x.zero_point, layer.outputs[0].scale = -128, weight, 0, 8.0
    check([layer], M55)


def test_pools_and_arithmetic():
    rng = np.random.default_rng(4)
    layers = [
        pool(rng, "MAX", (1, 5, 5, 19), 3, 2, SAME),
        pool(rng, "AVERAGE", (1, 6, 6, 10), 3, 3, VALID),
        pool(rng, "AVERAGE", (1, 4, 4, 8), 3, 1, SAME),
        binary(rng, "ADD", (1, 7, 9, 5), (1, 7, 9, 5), 1.0),
        binary(rng, "SUB", (3, 50), (50,), 0.7),
        binary(rng, "MUL", (4, 61), (4, 61), 30.0),
    ]
    check(layers, M55)


def test_tables_and_transposes_after_a_layer():
    rng = np.random.default_rng(8)
    layers = [depthwise(rng, (1, 3, 4, 16), (3, 3)), conv(rng, (1, 3, 3, 20), 7, (1, 1))]
    after = [Op("HARD_SWISH", x.outputs, [result(np.int8, 0.9, -100)]) for x in layers]
    turned = [
        conv(rng, (1, 3, 5, 8), 6, (3, 3)),
        depthwise(rng, (1, 3, 5, 18), (3, 3)),
        pool(rng, "MAX", (1, 4, 6, 20), 2, 2, VALID),
    ]
    for x in (layer.outputs[0] for layer in turned):
        results = [result(np.int8, x.scale, x.zero_point)]
        after.append(Op("TRANSPOSE", [x, fixed([0, 3, 1, 2])], results))
    check([*layers, *turned, *after], M55)


def test_float_multipliers():
    require_tools(M55)
    g, rng = OnnxGraph("layer"), np.random.default_rng(9)
    x = g.input("x", rng.integers(0, 256, (1, 12, 5, 5), np.uint8)), np.float32(0.5), np.uint8(99)
    scales = np.float32([2.0**-7, 2.0**-8, 1e-42, 3 * 2.0**-9] * 2)
    w = rng.integers(-127, 128, (8, 12, 3, 3), np.int8), scales, np.zeros(8, np.int8)
    g.output("y", "QLinearConv", *x, *w, np.float32(4), np.uint8(128), pads=[1] * 4)
    got = nnopt.compile(g.model(), target=M55).run(g.feeds)
    (expected,) = ReferenceEvaluator(g.model()).run(None, g.feeds)
    np.testing.assert_array_equal(got["y"], expected)


def test_tiles_for_a_small_memory():
    rng = np.random.default_rng(10)
    layers = [conv(rng, (1, 6, 6, 24), 18, (3, 3)), dense(rng, 3, 700, 9)]
    layers += [conv(rng, (1, 6, 6, 3), 8, (3, 3)), depthwise(rng, (1, 8, 8, 24), (3, 3))]
    check(layers, M55, memory="l1=2K,l2=64K")


def test_threads_share_the_layers():
    rng = np.random.default_rng(5)
    layers = [conv(rng, (1, 8, 8, 16), 18, (3, 3)), depthwise(rng, (1, 16, 16, 24), (3, 3))]
    check(layers, M55, threads=3)


@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)])
def test_the_largest_sums(types):
    require_tools(M55)
    g = OnnxGraph("extremes")
    ends = [np.array([np.iinfo(x).min, np.iinfo(x).max, 1, 100, 127], x) for x in types]
    x, w = np.repeat(ends[0][:, None], 603, 1), np.repeat(ends[1][None], 603, 0)
    g.output("y", "MatMulInteger", g.input("x", x), w)
    got = nnopt.compile(g.model(), target=M55).run(g.feeds)
    np.testing.assert_array_equal(got["y"], x.astype(np.int32) @ w.astype(np.int32))


def test_floats_keep_their_subnormals():
    require_tools(M55)
    g = OnnxGraph("tiny")
    x = np.full(16, 1e-30, np.float32)
    g.output("y", "Mul", g.input("x", x), np.float32(1e-10))
    got = nnopt.compile(g.model(), target=M55).run(g.feeds)
    np.testing.assert_array_equal(got["y"], x * np.float32(1e-10))


@pytest.mark.parametrize(
    ("layer", "most"),
    [
        (lambda rng: conv(rng, (1, 6, 6, 32), 32, (3, 3)), 60),
        (lambda rng: conv(rng, (1, 6, 6, 64), 32, (1, 1)), 14),
        (lambda rng: depthwise(rng, (1, 6, 6, 32), (3, 3)), 12),
        (lambda rng: conv(rng, (1, 6, 6, 32), 32, (3, 3), groups=2), 50),
        (lambda rng: conv(rng, (1, 32, 36, 16), 1, (3, 3)), 150),
    ],
)
def test_the_instructions_for_each_result(layer, most):
    require_tools(M55)
    graph = Graph([layer(np.random.default_rng(6))])
    model = nnopt.compile(Serialized(packed(model_of(graph))), target=M55)
    assert model.measure({model.inputs[0].name: graph.feeds[0]}).total_count < 6 * 6 * 32 * most


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)

    def some(*limits):
        return tuple(int(rng.integers(1, limit + 1)) for limit in limits)

    def image():
        return *some(2, 9, 12), some(18)[0] * int(rng.choice([1, 4]))

    layers = [conv(rng, image(), *some(40), some(n, n), *some(2, 2)) for n in (1, 1, 3, 4)]
    layers += [depthwise(rng, image(), some(n, n), *some(2, 2)) for n in (3, 4, 7)]
    layers += [dense(rng, *some(rows, 400, 30)) for rows in (1, 12)]
    for layer in layers:
        activated(layer, int(rng.choice([0, RELU, RELU6])), int(rng.choice([-128, -128, -5, 60])))
    check(layers, M55)
