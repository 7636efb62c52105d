"""Operators of old opsets, of other domains, and that onnxruntime has beyond the specification."""

import numpy as np
from onnx_graph import Graph, f32

from wild_cases.registry import case

MICROSOFT = "com.microsoft"


@case(opset=6, ir_version=4)
def opset6_conv_relu_pool(g: Graph):
    """All the operators of this opset 6 model mean what they mean in opset 7."""
    conv = g.op("Conv", g.input("x", g.normal(1, 2, 6, 6)), g.normal(3, 2, 3, 3), g.normal(3))
    pooled = g.op("MaxPool", g.op("Relu", conv), kernel_shape=[2, 2], strides=[2, 2])
    g.output("y", "Softmax", g.op("Flatten", pooled))


@case(opset=7, ir_version=4)
def image_scaler_before_conv(g: Graph):
    """Models converted from Core ML start with the former experimental operator ImageScaler."""
    x = g.input("x", g.uniform(0, 255, 1, 3, 4, 4))
    scaled = g.op("ImageScaler", x, scale=1 / 255, bias=[-0.5, -0.4, -0.3])
    g.output("y", "Conv", scaled, g.normal(2, 3, 3, 3))


@case(opset=12)
def layernorm_in_opset12(g: Graph):
    """onnxruntime's optimiser writes LayerNormalization into models older than opset 17."""
    x = g.input("x", g.normal(2, 3, 8))
    g.output("y", "LayerNormalization", x, g.normal(8), g.normal(8), axis=-1, epsilon=1e-5)


@case(opset=14)
def simplified_layernorm(g: Graph):
    """Language models built for onnxruntime write RMS norm as SimplifiedLayerNormalization."""
    x = g.input("x", g.normal(2, 3, 8))
    g.output("y", "SimplifiedLayerNormalization", x, g.normal(8), axis=-1, epsilon=1e-6)


@case(opset=14, rtol=1e-2, atol=1e-2)
def half_layernorm_with_outlier(g: Graph):
    """A spelled-out float16 layer norm squares an outlier past 65504, yet its result is small."""
    values = g.normal(3, 32) * 20
    values[:, 5] = 700
    x = g.input("x", values.astype(np.float16))
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Pow", centred, np.float16(2)), axes=[-1])
    g.output("y", "Div", centred, g.op("Sqrt", g.op("Add", variance, np.float16(1e-5))))


@case()
def skip_layernorm_and_bias_gelu(g: Graph):
    """A transformer optimised for onnxruntime holds BiasGelu and SkipLayerNormalization."""
    x = g.input("x", g.normal(1, 3, 8))
    hidden = g.op("BiasGelu", g.op("MatMul", x, g.normal(8, 8)), g.normal(8), domain=MICROSOFT)
    g.output("y", "SkipLayerNormalization", hidden, x, g.normal(8), g.normal(8), domain=MICROSOFT)


@case(rtol=0.0, atol=2e-2)
def dynamically_quantized_lstm(g: Graph):
    """onnxruntime's quantize_dynamic turns an LSTM into DynamicQuantizeLSTM."""
    x = g.input("x", g.normal(4, 2, 5), ["time", "batch", 5])
    weights = [g.integers(-60, 60, np.int8, 1, size, 12) for size in (5, 3)]
    encodings = [f32([1 / 128]), np.zeros(1, np.int8)] * 2
    arguments = x, *weights, g.normal(1, 24), "", "", "", "", *encodings
    g.output("y", "DynamicQuantizeLSTM", *arguments, hidden_size=3, domain=MICROSOFT)


@case()
def scaler_before_dense_layer(g: Graph):
    """A scikit-learn pipeline standardises its input with Scaler before a dense layer."""
    x = g.input("x", g.normal(4, 3), [None, 3])
    scaled = g.op("Scaler", x, offset=[1.0, -2.0, 0.5], scale=[0.5, 2.0, 4.0], domain="ai.onnx.ml")
    g.output("y", "MatMul", scaled, g.normal(3, 2))
