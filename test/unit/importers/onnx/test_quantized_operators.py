"""Quantised operators, whose integer results must be exact."""

import ml_dtypes
import numpy as np
import pytest
from engines import check, every_engine
from onnx import TensorProto
from onnx_graph import Graph, f32
from oracles import assert_same, run_reference

import nnopt
from nnopt.dialects.nn.decompositions.gguf_blocks import FORMATS


@every_engine
@pytest.mark.parametrize("opset", [10, 21])
def test_ties_go_to_even_before_an_odd_zero_point_is_added(engine, opset):
    g = Graph(opset=opset)
    x = g.input("x", f32([*np.arange(-6, 7) / 4, 1e4, -1e4, np.inf, -np.inf]), ["n"])
    for zero_point in (np.uint8(3), np.int8(-5)):
        codes = g.output(f"q{zero_point}", "QuantizeLinear", x, f32(0.5), zero_point)
        g.output(f"d{zero_point}", "DequantizeLinear", codes, f32(0.5), zero_point)
    g.output("default", "QuantizeLinear", x, f32(0.5))
    check(engine, g, {"x": f32([])})


@every_engine
def test_blocks_on_an_axis_of_any_length(engine):
    g = Graph(opset=25)
    x = g.input("x", g.normal(2, 7) * 5, [2, "n"])
    scale = g.input("scale", g.uniform(0.5, 2, 2, 3), [2, "blocks"])
    for name in ("INT4", "UINT4", "INT2", "UINT2", "INT16", "FLOAT4E2M1", "FLOAT8E4M3FN"):
        codes = g.op(
            "QuantizeLinear",
            x,
            scale,
            axis=-1,
            block_size=3,
            output_dtype=getattr(TensorProto, name),
        )
        g.output(name, "DequantizeLinear", codes, scale, axis=-1, block_size=3)
    longer = {"x": g.normal(2, 12), "scale": g.uniform(0.1, 1, 2, 4)}
    run = check(engine, g, longer, oracle=run_reference)
    with pytest.raises(nnopt.InputError):
        run(g.feeds | {"x": longer["x"]})


@every_engine
def test_per_axis_low_bit_weights_with_zero_points(engine):
    g = Graph(opset=21)
    codes, zero_points = (
        g.integers(-8, 7, ml_dtypes.int4, 3, 5),
        np.array([-8, 0, 7], ml_dtypes.int4),
    )
    w = g.op("DequantizeLinear", codes, f32([0.5, -1, 2]), zero_points, axis=0)
    g.output("y", "MatMul", g.input("x", g.normal(2, 3)), w)
    check(engine, g)


@every_engine
def test_precision_of_the_division(engine):
    g = Graph(opset=23)
    x = g.input("x", f32([101.48, 101.4]))
    g.output("single", "QuantizeLinear", x, f32(1))
    g.output("half", "QuantizeLinear", x, f32(1), precision=TensorProto.FLOAT16)
    check(engine, g, oracle=run_reference)


@every_engine
def test_dynamic_quantization(engine):
    g = Graph(opset=11)
    g.outputs += g.ops("y s z", "DynamicQuantizeLinear", g.input("x", g.normal(3, 9), ["n", 9]))
    one_sided = g.uniform(1, 2, 2, 9)
    check(engine, g, {"x": one_sided}, {"x": -one_sided}, {"x": 0 * one_sided})


@every_engine
@pytest.mark.parametrize("after_pool", [False, True])
def test_dynamic_quantization_of_a_large_tensor(engine, after_pool):
    g = Graph(opset=11)
    x = g.input("x", g.normal(1, 512, 300))
    x = g.op("MaxPool", x, kernel_shape=[2]) if after_pool else x
    g.outputs += g.ops("y s z", "DynamicQuantizeLinear", x)
    check(engine, g)


@every_engine
def test_integer_products_are_exact_beyond_float32(engine):
    g = Graph(opset=10)
    a = g.input("a", g.integers(200, 255, np.uint8, 3, 2001), ["m", 2001])
    b, rows = g.integers(-128, -90, np.int8, 2001, 5), g.input("rows", np.uint8([0, 1, 9]), ["m"])
    columns = np.int8([127, 0, 3, 100, -1])
    g.output("y", "MatMulInteger", a, b, rows, columns)
    centred = g.feeds["a"].astype(np.int32) - g.feeds["rows"][:, None]
    assert_same(engine(g.model())(g.feeds), {"y": centred @ (b.astype(np.int32) - columns)})


@every_engine
def test_quantized_matmul_per_column(engine):
    g = Graph(opset=10)
    a = g.input("a", g.integers(0, 255, np.uint8, 2, 3, 17), ["batch", 3, 17])
    b = g.integers(0, 255, np.uint8, 17, 4), g.uniform(0.01, 0.03, 4), np.uint8([120, 128, 99, 140])
    g.output("y", "QLinearMatMul", a, f32(0.02), np.uint8(131), *b, f32(0.1), np.uint8(101))
    check(engine, g)


@every_engine
def test_quantized_convolutions_pad_with_the_zero_point(engine):
    g = Graph(opset=10)
    x = g.input("x", g.integers(0, 255, np.uint8, 2, 4, 7, 6), ["n", 4, "h", 6])
    w = g.integers(0, 255, np.uint8, 6, 2, 3, 2)
    window = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
    g.output("sums", "ConvInteger", x, w, np.uint8(113), np.uint8(7), **window)
    scaled = x, f32(0.02), np.uint8(113), w, g.uniform(0.01, 0.02, 6), np.full(6, 128, np.uint8)
    bias = g.integers(-5000, 5000, np.int32, 6)
    g.output("y", "QLinearConv", *scaled, f32(0.08), np.uint8(127), bias, **window)
    check(engine, g, {"x": g.integers(0, 255, np.uint8, 1, 4, 3, 6)})


@every_engine
def test_every_packed_format_on_random_bytes(engine):
    g = Graph(opset=29)
    for name, layout in FORMATS.items():
        x = g.input(f"x_{name}", g.integers(0, 255, np.uint8, 6 * layout.bytes))
        g.output(name, "DequantizePacked", x, format=f"gguf:{name}", shape=[3, 2 * layout.elements])
    g.feeds["x_mxfp4"][[0, 17, 34]] = 0, 1, 255
    g.feeds["x_nvfp4"][:4] = 0, 127, 128, 255
    check(engine, g, oracle=run_reference)


@pytest.mark.parametrize(
    ("kind", "arguments", "attributes", "message"),
    [
        ("DequantizeLinear", [f32([1, 2])], {"axis": 1}, "does not broadcast"),
        ("DequantizeLinear", [f32([[1], [2]])], {}, "scalar or a vector"),
        ("DequantizeLinear", [f32([[1], [2]])], {"block_size": 2}, "must have the shape"),
        ("DequantizeLinear", [f32(1), np.int8(0)], {}, "zero point must be ui8"),
        ("MatMulInteger", [np.ones((3, 2), np.uint8), np.ones((1, 3), np.uint8)], {}, "not suit"),
        ("DequantizePacked", [], {"format": "gguf:q4_0", "shape": [33]}, "whole blocks"),
        ("DequantizePacked", [], {"format": "gguf:q4_0", "shape": [32]}, "must have the shape"),
        ("DequantizePacked", [], {"format": "gguf:iq2_s", "shape": [256]}, "not supported"),
    ],
)
def test_errors(kind, arguments, attributes, message):
    g = Graph(opset=29)
    g.output("y", kind, g.input("x", np.ones((2, 3), np.uint8)), *arguments, **attributes)
    with pytest.raises(nnopt.Error, match=message):
        nnopt.evaluate(g.model(), g.feeds)
