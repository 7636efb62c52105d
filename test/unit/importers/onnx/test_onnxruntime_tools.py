"""Files that onnxruntime's own tools make from small seeded models, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx_graph import Graph, f32
from onnxruntime import quantization
from oracles import assert_near_in_norm, assert_same, run_onnxruntime

import nnopt
from nnopt.dialects import nn


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node if node.domain}


def saved_at_the_highest_level(source, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    ort.InferenceSession(source, options)
    return path


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    g, folder = Graph("lstm"), tmp_path_factory.mktemp("lstm")
    x = g.input("x", g.normal(4, 2, 5), ["time", "batch", 5])
    weights = g.normal(1, 12, 5) / 2, g.normal(1, 12, 3) / 2, g.normal(1, 24)
    g.output("y", "LSTM", x, *weights, hidden_size=3)
    # Weights of 7 bits, as onnxruntime's products of 8 saturate on some processors.
    quantization.quantize_dynamic(g.save(folder / "a.onnx"), folder / "b.onnx", reduce_range=True)
    assert operators_in(folder / "b.onnx") == {"DynamicQuantizeLSTM"}
    return folder / "b.onnx", g


@pytest.mark.parametrize("level", range(4))
def test_dynamically_quantized_lstm(lstm, level):
    path, g = lstm
    run = nnopt.compile(path, level).run
    for feeds in (g.feeds, {"x": g.normal(7, 1, 5)}):
        assert_same(run(feeds), run_onnxruntime(path, feeds))


def branching_network():
    """Every kind of convolution and pool, with the joins that onnxruntime leaves in blocks."""
    g = Graph("branching")

    def conv(x, *shape, **attributes):
        weights = g.normal(*shape) / f32(np.sqrt(np.prod(shape[1:])))
        return g.op("Conv", x, weights, g.normal(shape[0]), pads=[shape[2] // 2] * 4, **attributes)

    stem = g.op("Relu", conv(g.input("x", g.normal(2, 3, 12, 8)), 32, 3, 3, 3))
    x = g.op("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2])
    x = g.op("Relu", g.op("Add", conv(conv(x, 32, 1, 3, 3, group=32), 32, 32, 1, 1), x))
    gate = g.op("Sigmoid", conv(g.op("GlobalAveragePool", x), 32, 32, 1, 1))
    x = g.op("Mul", x, gate)
    x = conv(x, 32, 16, 3, 3, group=2)
    x = g.op("Mul", x, g.op("Sigmoid", x))
    x = g.op(
        "AveragePool", g.op("HardSwish", conv(x, 32, 32, 1, 1)), kernel_shape=[3, 3], pads=[1] * 4
    )
    x = g.op("Resize", x, "", f32([1, 1, 2, 2]), mode="linear")
    g.output("y", "Conv", g.op("Concat", x, stem, axis=1), g.normal(5, 64, 1, 1) / 8)
    return g


def test_network_in_blocks_of_channels(tmp_path):
    g = branching_network()
    path = saved_at_the_highest_level(g.save(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    if "ReorderOutput" not in operators_in(path):
        pytest.skip("onnxruntime has no blocked layout on this processor")
    assert operators_in(path) >= {"Conv", "MaxPool", "AveragePool", "Upsample"}
    assert_near_in_norm(nnopt.evaluate(path, g.feeds), run_onnxruntime(g.model(), g.feeds))
    nnopt.optimize(module := nnopt.load(path), "fold,canonicalize")
    assert not [op for op in module.walk() if isinstance(op, nn.TransposeOp)]


def test_quantized_network_with_channels_last(tmp_path):
    g = branching_network()
    samples = iter([g.feeds])
    reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
    source, quantized = g.save(tmp_path / "a.onnx"), tmp_path / "b.onnx"
    unsigned = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
    quantization.quantize_static(source, quantized, reader, **unsigned)
    path = saved_at_the_highest_level(quantized, tmp_path / "c.onnx")
    assert operators_in(path) >= {"QLinearConv", "NhwcMaxPool"}
    got, expected = nnopt.evaluate(path, g.feeds)["y"], run_onnxruntime(path, g.feeds)["y"]
    assert abs(got - expected).max() <= 2.01 * np.diff(np.unique(expected)).min()
