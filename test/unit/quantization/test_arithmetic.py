"""The ops on codes against exact fractions, and the passes against onnxruntime."""

import math
from fractions import Fraction

import numpy as np
import pytest
from engines import every_engine
from ir_text import optimized, tensor_ops, traced
from onnx_graph import Graph, f32
from oracles import assert_same, run_onnxruntime, run_reference
from quantized import float_ops, products, residual_cnn

import nnopt
from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.nn.decompositions.requantization import (
    Rounding,
    fixed_point,
    quantize,
    requantize,
)

QPARAMS = QuantParams(0.5, -7)
SUMS = np.int32([*range(-300, 300), *(n * 7919**2 // 9 for n in range(-300, 300)), 2**31 - 1])


def half_up(x):
    return math.floor(x + Fraction(1, 2))


def exact_steps(total, multiplier, rounding):
    if rounding == Rounding.FLOAT:
        return round(float(np.float32(total) * np.float32(multiplier)))
    integer, shift = map(int, fixed_point(multiplier))
    assert integer / 2**shift == pytest.approx(multiplier, rel=2**-31)
    if rounding == Rounding.FIXED_POINT:
        return half_up(Fraction(total * integer, 2**shift))
    high = half_up(Fraction(total * integer, 2**31))
    return int(math.copysign(half_up(Fraction(abs(high), 2 ** (shift - 31))), high))


@every_engine
@pytest.mark.parametrize("rounding", Rounding)
def test_requantize_rounds_as_documented(engine, rounding):
    multipliers = 0.5, 0.125, 0.3, 1e-7
    module = traced(lambda x: [requantize(x, m, QPARAMS, rounding) for m in multipliers], SUMS)
    for multiplier, got in zip(multipliers, engine(module)({"x0": SUMS}).values(), strict=True):
        steps = np.array([exact_steps(int(total), multiplier, rounding) for total in SUMS])
        np.testing.assert_array_equal(got, np.clip(steps - 7, -128, 127))


@every_engine
def test_quantize_rounds_halves_to_even_and_saturates(engine):
    x = f32([-0.75, -0.25, 0.25, 0.75, 1.25, 67, 67.5, 1e30, -np.inf, np.nan])
    (got,) = engine(traced(lambda x: quantize(x, QPARAMS), x))({"x0": x}).values()
    assert got.tolist() == [-9, -7, -7, -5, -5, 127, 127, 127, -128, -128]


@every_engine
def test_sums_of_extreme_codes_never_saturate_midway(engine):
    g = Graph("extremes")
    weights = np.int8([[127, -128, 127]] * 4096 + [[127, -128, -128]] * 4096)
    x = g.input("x", np.full((5, 8192), 255, np.uint8))
    g.output("y", "MatMulInteger", x, weights)
    assert_same(engine(g.model())(g.feeds), {"y": np.int32(g.feeds["x"]) @ np.int32(weights)})


def test_equalize_keeps_the_results_and_evens_out_the_ranges():
    g = Graph("mobile")
    spread = f32(np.geomspace(0.1, 10, 6))[:, None, None, None]
    x = g.op("Conv", g.input("x", g.normal(2, 3, 6, 6)), g.normal(6, 3, 1, 1) * spread, g.normal(6))
    x = g.op("MaxPool", g.op("Clip", x, f32(-1), f32(6)), kernel_shape=[2, 2])
    x = g.op("Relu", g.op("Conv", x, g.normal(12, 1, 3, 3), g.normal(12), group=6, pads=[1] * 4))
    g.output("y", "Conv", x, g.normal(4, 6, 1, 1), group=2)
    module = optimized(nnopt.load(g.model()), "fold,equalize")
    assert_same(nnopt.evaluate(module, g.feeds), run_onnxruntime(g.model(), g.feeds), atol=1e-4)
    first, second, _ = (
        np.abs(op.weights.owner.value.data.array).reshape(6, -1).max(1)
        for op in tensor_ops(module)
        if isinstance(op, nn.ConvOp)
    )
    np.testing.assert_allclose(first, second, rtol=0.05)


def test_restored_pairs_mean_the_same_and_give_the_same_layers_again():
    g = residual_cnn()
    small = nnopt.quantize(g.model(), g.feeds)
    pairs = optimized(small, "restore-pairs")
    again, expected = optimized(pairs, "integer-layers"), nnopt.evaluate(small, g.feeds)
    assert not any(products(pairs))
    assert not float_ops(again)
    assert_same(nnopt.evaluate(pairs, g.feeds), expected, rtol=0, atol=0.02)
    assert_same(nnopt.evaluate(again, g.feeds), expected, rtol=0, atol=0)


def test_a_model_from_another_tool_says_what_stays_in_float():
    g = Graph("partly", opset=21)

    def paired(x, dtype=np.int8):
        qparams = f32(0.05), np.zeros((), dtype)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *qparams), *qparams)

    codes, x = g.integers(-127, 127, np.int8, 4, 4), g.input("x", g.normal(3, 4))
    weights = g.op("DequantizeLinear", codes, f32(0.01))
    by_row = g.op("DequantizeLinear", codes, g.uniform(0.01, 0.02, 4), axis=0)
    g.output("whole", "MatMul", paired(x), weights)
    g.output("plain input", "MatMul", x, weights)
    g.output("plain weights", "MatMul", paired(x), g.normal(4, 4))
    g.output("wide", "MatMul", paired(x, np.int16), weights)
    g.output("rows", "MatMul", paired(x), by_row)
    g.output("y", "Neg", paired(g.op("Softmax", paired(x), name="shares")))
    assert_same(nnopt.evaluate(g.model(), g.feeds), run_reference(g.model(), g.feeds))
    report = nnopt.quantization_report(g.model())
    reasons = {x.name: x.reason for x in report.float_layers}
    words = {"plain input": "its input", "plain weights": "its weights", "wide": "i16"}
    words |= {"rows": "a whole sum", "shares": "no integer form"}
    assert reasons.keys() == words.keys()
    assert all(words[name] in reason for name, reason in reasons.items())
    assert "1 of 5 convolutions and matrix products in int8" in report.text()
    assert nnopt.quantization_report(residual_cnn().model()) is None
