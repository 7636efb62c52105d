"""What Keras spells out op by op reaches the kernels that the same layers reach from ONNX."""

from dataclasses import replace

import pytest
from ir_text import assert_close, normal, on_machine, op_names, optimized
from tensorflow_graph import tf, traced

import nnopt
from nnopt.targets.cpu import AVX2

layers = tf.keras.layers


def graph_of(network, x, shape=None):
    """With weights that are neither 0 nor 1, which would fold away."""
    network(x)
    for seed, weight in enumerate(network.weights):
        if "kernel" not in weight.name:
            weight.assign(0.5 + abs(normal(*weight.shape, seed=seed)) / 4)
    return traced(lambda x: network(x), x, shapes=[shape or x.shape])


def kernel_names(graph, x, module=None):
    model = nnopt.compile(module or graph.module(), 2, threads=2)
    assert_close(model.run({"x0": x})["y0"], graph.expected({"x0": x})["y0"])
    return [kernel.name.partition("_v")[0] for kernel in model.kernels]


@pytest.mark.parametrize("shape", [(2, 5, 16), (None, None, 16)])
def test_layer_norm_and_activations(shape):
    def tanh_gelu(x):
        return tf.nn.gelu(x, approximate=True)

    dense = [layers.Dense(8, activation) for activation in ("gelu", tanh_gelu, "swish")]
    x = normal(2, 5, 16)
    graph = graph_of(tf.keras.Sequential([layers.LayerNormalization(), *dense]), x, shape)
    expected = ["layer_norm", "matmul_gelu", "matmul_gelu", "matmul_sigmoid_mul"]
    assert kernel_names(graph, x) == expected


def test_layer_norm_as_keras_2_wrote_it():
    def layer_norm(x):
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, normal(16), normal(5, 16), 1e-3)

    x = normal(2, 5, 16)
    graph = traced(layer_norm, x)
    names = op_names(optimized(graph.module(), "fold,canonicalize,recognize"))
    assert names == ["reshape", "layer_norm", "reshape", "mul", "add"]
    kernel_names(graph, x)


def test_a_convolutional_network_has_no_transposes_and_no_batch_norms():
    network = tf.keras.Sequential(
        [
            layers.Conv2D(8, 3, 2, "same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.ZeroPadding2D(),
            layers.MaxPooling2D(3, 2),
            layers.ZeroPadding2D(((0, 1), (0, 1))),
            layers.DepthwiseConv2D(3, depth_multiplier=2),
            layers.BatchNormalization(),
            layers.ReLU(6),
            layers.Conv2D(8, 2, dilation_rate=2, padding="same"),
            layers.BatchNormalization(),
            layers.Activation("swish"),
        ]
    )
    x = normal(1, 20, 20, 3)
    expected = ["pad", "conv3x3_relu", "max_pool", "depthwise3x3_clip", "conv2x2_sigmoid_mul"]
    assert kernel_names(graph_of(network, x), x) == expected


@pytest.mark.parametrize("dropout", [0, 0.1], ids=["scaled after", "scaled before"])
def test_attention_becomes_a_chain_of_three(dropout):
    x, tokens = normal(1, 150, 16), tf.keras.Input((150, 16))
    attended = layers.MultiHeadAttention(2, 8, dropout=dropout)(tokens, tokens)
    graph = graph_of(tf.keras.Model(tokens, attended), x)
    module = on_machine(graph.module(), replace(AVX2, l1_bytes=2048, l2_bytes=32 << 10, threads=2))
    assert kernel_names(graph, x, module).count("attention") == 1
    assert "add" not in op_names(optimized(graph.module(), "fold"))
