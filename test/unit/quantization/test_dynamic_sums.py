"""Integer sums whose length is dynamic never wrap, and stay in integers where that is proved."""

import numpy as np
import pytest
from engines import check, every_engine
from ir_text import optimized
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime
from quantized import float_ops, products

import nnopt

ZERO = np.uint8(0)


def real(g, codes, scale=1.0):
    return g.op("DequantizeLinear", codes, f32(scale), ZERO)


def codes_input(g, name, shape, length):
    sizes = [length if size == "n" else size for size in shape]
    return g.input(name, np.full(sizes, 255, np.uint8), shape)


@every_engine
@pytest.mark.parametrize(
    ("kind", "shapes"), [("MatMul", [[1, "n"], ["n", 1]]), ("Conv", [[1, "n", 1], [1, "n", 1]])]
)
def test_a_long_product_does_not_wrap(engine, kind, shapes):
    g = Graph()
    a, b = (codes_input(g, name, x, 40_000) for name, x in zip("ab", shapes, strict=True))
    g.output("y", kind, real(g, a), real(g, b))
    np.testing.assert_allclose(engine(g.model())(g.feeds)["y"], 255 * 255 * 40_000, rtol=1e-3)


def attention(axis=-1, scale=1 / 255, length=40_000):
    g = Graph()
    scores = np.zeros((2, length), np.float32)
    scores[0, ::400], scores[1, 7] = 12, 30
    shares = g.op("Softmax", g.input("scores", scores, [2, "n"]), axis=axis)
    shares = real(g, g.op("QuantizeLinear", shares, f32(scale), ZERO), scale)
    g.output("y", "MatMul", shares, real(g, codes_input(g, "v", ["n", 3], length)))
    return g


@every_engine
def test_attention_of_any_length_stays_in_integers(engine):
    assert products(nnopt.load(attention().model())) == [True]
    check(engine, attention())


@pytest.mark.parametrize("change", [{"axis": 0}, {"scale": 1e-8}])
def test_other_softmaxes_bound_nothing(change):
    g = attention(**change)
    assert products(nnopt.load(g.model())) == [False]
    assert_same(nnopt.evaluate(g.model(), g.feeds), run_onnxruntime(g.model(), g.feeds), rtol=1e-3)


@every_engine
@pytest.mark.parametrize(("scale", "in_integers"), [(100, True), (2e7, False)])
def test_a_long_sum_does_not_wrap(engine, scale, in_integers):
    g = Graph()
    x = real(g, codes_input(g, "x", [9, "n"], 1_000_000))
    g.output("y", "QuantizeLinear", g.op("ReduceSum", x, i64([0, 1])), f32(scale), ZERO)
    assert ("nn.reduce" not in float_ops(nnopt.load(g.model()))) == in_integers
    run = engine(g.model())
    for x in (g.feeds["x"], g.feeds["x"][:, :10]):
        exact = min(x.sum(dtype=np.int64) / scale, 255)
        assert abs(run({"x": x})["y"].item() - exact) <= (0.5 if in_integers else 0.1 * exact + 1)


@every_engine
def test_a_long_softmax_in_fixed_point_does_not_wrap(engine):
    g = Graph()
    shares = g.op("Softmax", real(g, codes_input(g, "x", [1, "n"], 40_000), 0.1))
    g.output("y", "QuantizeLinear", shares, f32(1 / 255), ZERO)
    module = optimized(nnopt.load(g.model()), "integer-layers{fixed_point=true}")
    assert not float_ops(module)
    run = engine(module)
    for feeds in (g.feeds, {"x": np.uint8([[0, 90, 100, 110]])}):
        assert_same(run(feeds), run_onnxruntime(g.model(), feeds))


@every_engine
def test_a_constant_factor_meets_one_of_dynamic_length(engine):
    g = Graph()
    x = g.input("x", g.integers(0, 255, np.uint8, 6, 5), ["n", 5])
    g.output("y", "MatMulInteger", g.integers(0, 255, np.uint8, 3, 6), x)
    check(engine, g)


def test_an_integer_convolution_with_a_dynamic_window_is_not_exported(tmp_path):
    g = Graph()
    x = g.input("x", g.integers(0, 255, np.uint8, 1, 1, 9))
    g.output(
        "y", "ConvInteger", x, g.input("w", g.integers(0, 255, np.uint8, 1, 1, 3), [1, 1, "k"])
    )
    with pytest.raises(nnopt.UnsupportedError, match="window of fixed size"):
        nnopt.save(nnopt.load(g.model()), tmp_path / "m.onnx")
