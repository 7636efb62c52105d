"""Convolutions and pools in each layout and schedule that the cost model picks, by onnxruntime."""

import pytest
from engines import ENGINES, check
from onnx_graph import Graph

CONVOLUTIONS = {
    "few filters": (12, 3, 1, {"pads": [2, 1, 0, 2]}),
    "small groups": (16, 16, 4, {"pads": [1, 1, 1, 1]}),
    "multiplier": (5, 10, 5, {"pads": [1, 2, 1, 2], "dilations": [1, 2]}),
    "strided": (3, 4, 1, {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
}

POOLS = {
    "max": ("MaxPool", {"dilations": [2, 1]}),
    "max in ceil mode": ("MaxPool", {"strides": [1, 3], "ceil_mode": 1}),
    "average": ("AveragePool", {"strides": [1, 2]}),
    "average with padding": ("AveragePool", {"count_include_pad": 1}),
}


def image(g, channels, is_dynamic):
    values = g.normal(2, channels, 15, 37)
    return g.input("x", values, ["n", channels, "h", "w"] if is_dynamic else list(values.shape))


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_few_channels(name, is_dynamic):
    (channels, filters, groups, attributes), g = CONVOLUTIONS[name], Graph("few_channels")
    x, weights = image(g, channels, is_dynamic), g.normal(filters, channels // groups, 3, 3) / 3
    g.output("y", "Conv", x, weights, g.normal(filters), group=groups, **attributes)
    check(ENGINES["O3"], g, *[{"x": g.normal(1, channels, 3, 2)}] * is_dynamic)


@pytest.mark.parametrize("filters", [1, 3])
def test_last_layer_of_a_decoder(filters):
    g = Graph("decoder")
    x = g.op("Conv", image(g, 16, True), g.normal(72, 16, 2, 2) / 8)
    g.output("y", "Conv", x, g.normal(filters, 72, 3, 3) / 25, g.normal(filters), pads=[1] * 4)
    check(ENGINES["O3"], g, {"x": g.normal(1, 16, 2, 3)})


@pytest.mark.parametrize(("window", "strides"), [([4, 4], [2, 2]), ([2, 3], [3, 2])])
def test_depthwise_transposed_convolution(window, strides):
    g = Graph("upsampling")
    x, weights = image(g, 20, True), g.normal(20, 1, *window)
    g.output("y", "ConvTranspose", x, weights, group=20, strides=strides, pads=[1, 0, 0, 1])
    check(ENGINES["O3"], g, {"x": g.normal(1, 20, 1, 2)})


@pytest.mark.parametrize("name", POOLS)
def test_separated_pool(name):
    (operator, attributes), g = POOLS[name], Graph("pool")
    g.output("y", operator, image(g, 3, True), kernel_shape=[7, 9], pads=[3, 4, 2, 1], **attributes)
    check(ENGINES["O3"], g, {"x": g.normal(1, 3, 8, 4)})


@pytest.mark.parametrize(("reader", "attributes"), [("Floor", {}), ("Cast", {"to": 2})])
def test_a_whole_average_of_whole_numbers_stays_whole(reader, attributes):
    g = Graph("blur")
    x = g.input("x", g.integers(0, 255, "f4", 1, 2, 60, 60))
    g.output("y", reader, g.op("AveragePool", x, kernel_shape=[7, 7]), **attributes)
    check(ENGINES["O3"], g)
