"""Models in blocks of channels from either kind of processor, read on either kind."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_graph import Graph
from oracles import assert_near_in_norm, run_onnxruntime

import nnopt
from nnopt.importers.onnx import channel_blocks

DOMAIN = "com.microsoft.nchwc"


def convolution(size, filters, depth, spread=0):
    """Give a convolution as onnxruntime saves it with blocks of `size`, its inputs and results.

    The filters' strengths differ by `spread`, as trained ones do.
    """
    g = Graph()
    weights = g.normal(filters, depth, 3, 3) * np.exp(spread * g.normal(filters, 1, 1, 1))
    g.output("y", "Conv", g.input("x", g.normal(1, depth, 4, 4)), weights)
    inner = size if depth >= size else 1
    padded = np.pad(weights, [(0, -filters % size), (0, -depth % inner), (0, 0), (0, 0)])
    blocks = padded.reshape(len(padded) // size, size, -1, inner, 3, 3).transpose(0, 2, 4, 5, 3, 1)
    nodes = [
        helper.make_node("Conv", ["blocks" if inner > 1 else "x", "w"], ["z"], domain=DOMAIN),
        helper.make_node("Relu", ["z"], ["a"]),  # It hides which channels are padding.
        helper.make_node("Neg", ["z"], ["n"]),
        helper.make_node("Relu", ["n"], ["b"]),
        helper.make_node("Sub", ["a", "b"], ["same"]),
        helper.make_node("ReorderOutput", ["same"], ["y"], domain=DOMAIN, channels=filters),
    ]
    if inner > 1:
        nodes.insert(0, helper.make_node("ReorderInput", ["x"], ["blocks"], domain=DOMAIN))
    graph = helper.make_graph(
        nodes,
        "blocked",
        g.model().graph.input,
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(blocks.reshape(padded.shape), "w")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets)
    return model, g.feeds, run_onnxruntime(g.model(), g.feeds)


@pytest.fixture(params=[8, 16])
def host(request, monkeypatch):
    monkeypatch.setattr(channel_blocks, "host_block_size", lambda: request.param)
    return request.param


@pytest.mark.parametrize(
    ("size", "filters", "depth"), [(8, 20, 16), (8, 16, 24), (8, 16, 8), (16, 16, 8), (16, 20, 16)]
)
def test_padding_or_a_plain_input_decides_the_size(host, size, filters, depth):
    model, feeds, expected = convolution(size, filters, depth)
    assert_near_in_norm(nnopt.evaluate(model, feeds), expected)


@pytest.mark.parametrize("spread", [0, 0.3])
def test_the_hosts_own_models_run(host, spread):
    model, feeds, expected = convolution(host, 96, 32, spread)
    assert_near_in_norm(nnopt.evaluate(model, feeds), expected)


def test_weights_in_the_other_order_are_refused(host):
    other = 24 - host
    with pytest.raises(nnopt.UnsupportedError, match=f"blocks of {other} .* ORT_ENABLE_EXTENDED"):
        nnopt.load(convolution(other, 96, 32, 0.3)[0])


def test_an_ignored_attribute_is_accepted():
    model, feeds, expected = convolution(8, 20, 16)
    settings = {"kernel_shape": [1, 1], "storage_order": 0}
    model.graph.node.append(helper.make_node("MaxPool", ["same"], ["p"], domain=DOMAIN, **settings))
    model.graph.node[-2].input[0] = "p"
    assert_near_in_norm(nnopt.evaluate(model, feeds), expected)
