"""Quantized operators."""

import numpy as np
from onnx_graph import Graph, f32

from hard_cases.registry import case, exact


@exact
def quantize_ties_and_saturation(g: Graph) -> None:
    """Halves round to even before an odd zero point is added, and large values saturate."""
    steps = f32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5, 130, 300, 70000, -140, -70000])
    x = g.input("x", steps / 4)
    g.output("unsigned", "QuantizeLinear", x, f32(0.25), np.uint8(101))
    g.output("signed", "QuantizeLinear", x, f32(0.25), np.int8(-3))


@case(opset=19, rtol=0.0, atol=0.0)
def quantize_pair_is_not_identity(g: Graph) -> None:
    """Quantizing and dequantizing rounds and clamps, so the pair cannot be removed."""
    scale, zero = g.constant(f32(0.125)), g.constant(np.int8(100))
    packed = g.op("QuantizeLinear", g.input("x", g.uniform(-6, 6, 3, 7)), scale, zero)
    g.output("y", "Neg", g.op("DequantizeLinear", packed, scale, zero))


@case(opset=19)
def qdq_conv_pads_with_zero_point(g: Graph) -> None:
    """A quantized convolution pads with the input zero point and scales each filter separately."""
    x = g.input("x", g.integers(60, 140, np.uint8, 1, 3, 4, 5))
    real_x = g.op("DequantizeLinear", x, f32(1 / 16), np.uint8(97))
    w, scales = g.integers(-20, 20, np.int8, 3, 3, 3, 3), f32([1 / 64, 1 / 32, 1 / 128])
    real_w = g.op("DequantizeLinear", w, scales, np.zeros(3, np.int8), axis=0)
    conv = g.op("Conv", real_x, real_w, pads=[1, 1, 1, 1])
    scale, zero = g.constant(f32(0.125)), g.constant(np.uint8(120))
    g.output("y", "DequantizeLinear", g.op("QuantizeLinear", conv, scale, zero), scale, zero)


@exact
def matmul_u8_s8_full_range(g: Graph) -> None:
    """Two neighbouring uint8 by int8 products can exceed 16 bits and must not saturate."""
    a = g.integers(225, 255, np.uint8, 3, 32)
    b = g.integers(105, 127, np.int8, 32, 6) * np.array([1, -1, 1, -1, 1, -1], np.int8)
    g.output("y", "MatMulInteger", g.input("a", a), b)
    g.from_spec["y"] = a.astype(np.int32) @ b.astype(np.int32)
