"""The route from TOSA that docs/linalg.md gives, against onnxruntime and NumPy."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx_graph import Graph
from oracles import run_onnxruntime
from upstream import mlir_opt

import nnopt

DOCS = Path(__file__).parents[4] / "docs" / "linalg.md"


def converted(text, folder):
    (pipeline,) = re.findall(r"'(--pass-pipeline=.*)'", DOCS.read_text())
    (path := folder / "linalg.mlir").write_text(mlir_opt(text, pipeline))
    return path


def constant(name, array):
    element = f"{array.dtype.kind}{8 * array.itemsize}"
    kind = f"tensor<{'x'.join(map(str, array.shape))}x{element}>"
    values = f'dense<"0x{array.tobytes().hex()}"> : {kind}'
    return f'%{name} = "tosa.const"() <{{values = {values}}}> : () -> {kind}'


def shape(name, sizes):
    values = f"dense<{sizes}> : tensor<{len(sizes)}xindex>"
    return f"%{name} = tosa.const_shape {{values = {values}}} : () -> !tosa.shape<{len(sizes)}>"


@pytest.mark.parametrize("batch", ["2", "?"])
def test_a_classifier(batch, tmp_path):
    g = Graph("classifier")
    filters, bias, depthwise = g.normal(8, 3, 3, 3), g.normal(8), g.normal(3, 3, 8, 1)
    dense = g.normal(5, 1, 1, 8) / 8
    x = g.input("x", g.normal(2, 3, 12, 12))
    x = g.op("Conv", x, filters.transpose(0, 3, 1, 2), bias, pads=[1, 1, 1, 1])
    x = g.op("Clip", x, np.float32(0), np.float32(6))
    x = g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.op("Conv", x, depthwise.transpose(2, 3, 0, 1), bias, pads=[1, 1, 1, 1], group=8)
    x = g.op("AveragePool", g.op("Sigmoid", y), kernel_shape=[6, 6])
    scores = g.op("Flatten", g.op("Conv", x, dense.transpose(0, 3, 1, 2)))
    g.output("y", "Softmax", scores)

    def t(sizes):
        return f"tensor<{batch}x{sizes}xf32>"

    one, same = "tensor<1xf32>", "pad = array<i64: 1, 1, 1, 1>"
    steps = "stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>, acc_type = f32"
    whole = "pad = array<i64: 0, 0, 0, 0>"
    text = f"""func.func @main(%x: {t("12x12x3")}) -> {t("5")} {{
      {constant("filters", filters)}
      {constant("bias", bias)}
      {constant("depthwise", depthwise)}
      {constant("dense", dense)}
      {constant("zero", np.zeros(1, np.float32))}
      {constant("shift", np.zeros(1, np.int8))}
      {shape("flat", [-1, 5])}
      %0 = tosa.conv2d %x, %filters, %bias, %zero, %zero {{{same}, {steps}}}
        : ({t("12x12x3")}, tensor<8x3x3x3xf32>, tensor<8xf32>, {one}, {one}) -> {t("12x12x8")}
      %1 = tosa.clamp %0 {{min_val = 0.0 : f32, max_val = 6.0 : f32}}
        : ({t("12x12x8")}) -> {t("12x12x8")}
      %2 = tosa.max_pool2d %1 {{kernel = array<i64: 2, 2>, stride = array<i64: 2, 2>, {whole}}}
        : ({t("12x12x8")}) -> {t("6x6x8")}
      %3 = tosa.depthwise_conv2d %2, %depthwise, %bias, %zero, %zero {{{same}, {steps}}}
        : ({t("6x6x8")}, tensor<3x3x8x1xf32>, tensor<8xf32>, {one}, {one}) -> {t("6x6x8")}
      %4 = tosa.sigmoid %3 : ({t("6x6x8")}) -> {t("6x6x8")}
      %5 = tosa.avg_pool2d %4, %zero, %zero
        {{kernel = array<i64: 6, 6>, stride = array<i64: 1, 1>, {whole}, acc_type = f32}}
        : ({t("6x6x8")}, {one}, {one}) -> {t("1x1x8")}
      %6 = tosa.conv2d %5, %dense, %zero, %zero, %zero {{{whole}, {steps}}}
        : ({t("1x1x8")}, tensor<5x1x1x8xf32>, {one}, {one}, {one}) -> {t("1x1x5")}
      %7 = tosa.reshape %6, %flat : ({t("1x1x5")}, !tosa.shape<2>) -> {t("5")}
      %8 = tosa.reduce_max %7 {{axis = 1 : i32}} : ({t("5")}) -> {t("1")}
      %9 = tosa.sub %7, %8 : ({t("5")}, {t("1")}) -> {t("5")}
      %10 = tosa.exp %9 : ({t("5")}) -> {t("5")}
      %11 = tosa.reduce_sum %10 {{axis = 1 : i32}} : ({t("5")}) -> {t("1")}
      %12 = tosa.reciprocal %11 : ({t("1")}) -> {t("1")}
      %13 = tosa.mul %10, %12, %shift : ({t("5")}, {t("1")}, tensor<1xi8>) -> {t("5")}
      return %13 : {t("5")}
    }}"""
    path = converted(text, tmp_path)
    got = nnopt.compile(path)(g.feeds["x"].transpose(0, 2, 3, 1))
    np.testing.assert_allclose(got, run_onnxruntime(g.model(), g.feeds)["y"], 1e-4)
    names = [op.name for op in nnopt.load(path).walk()]
    assert {"nn.conv", "nn.max_pool", "nn.sigmoid", "nn.softmax"} <= {*names}
    assert "nn.if" not in names


def test_a_quantized_layer(tmp_path):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, sizes, np.int8) for sizes in ((1, 5, 16), (1, 16, 7)))
    multiplier, shift, byte = 1518500250, 39, "tensor<1xi8>"
    text = f"""func.func @main(%x: tensor<1x5x16xi8>) -> (tensor<1x5x7xi8>, tensor<1x5xi32>) {{
      {constant("w", w)}
      {constant("three", np.int8([3]))}
      {constant("zero", np.int8([0]))}
      {constant("none", np.int32([0]))}
      {constant("multiplier", np.int32([multiplier]))}
      {constant("shift", np.int8([shift]))}
      %0 = tosa.matmul %x, %w, %three, %zero
        : (tensor<1x5x16xi8>, tensor<1x16x7xi8>, {byte}, {byte}) -> tensor<1x5x7xi32>
      %1 = tosa.rescale %0, %multiplier, %shift, %none, %three {{scale32 = true,
        rounding_mode = SINGLE_ROUND, per_channel = false, input_unsigned = false,
        output_unsigned = false}}
        : (tensor<1x5x7xi32>, tensor<1xi32>, {byte}, tensor<1xi32>, {byte}) -> tensor<1x5x7xi8>
      %2 = tosa.argmax %1 {{axis = 2 : i32}} : (tensor<1x5x7xi8>) -> tensor<1x5xi32>
      return %1, %2 : tensor<1x5x7xi8>, tensor<1x5xi32>
    }}"""
    sums = (x.astype(np.int64) - 3) @ w
    expected = np.clip(((sums * multiplier + (1 << shift - 1)) >> shift) + 3, -128, 127)
    codes, best = nnopt.compile(converted(text, tmp_path))(x)
    np.testing.assert_array_equal(codes, expected)
    np.testing.assert_array_equal(best, expected.argmax(2))
