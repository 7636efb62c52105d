"""Transposed convolutions and pools, in the forms that ONNX's own cases leave out."""

import numpy as np
import pytest
from engines import ENGINES, check, every_engine
from onnx_graph import Graph, f32, i64
from oracles import run_reference

import nnopt

O3 = ENGINES["O3"]

TRANSPOSED = [
    ((7,), (16,), {"strides": [8], "pads": [4, 4]}),
    ((5,), (2,), {"strides": [3], "output_padding": [2]}),
    ((9,), (3,), {"strides": [2], "pads": [7, 6]}),
    ((5,), (3,), {"dilations": [3], "pads": [1, 2]}),
    (
        (4, 5),
        (3, 3),
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1], "group": 2},
    ),
    ((4, 5), (3, 2), {"strides": [2, 3], "dilations": [2, 2], "pads": [1, 0, 2, 1], "group": 2}),
    ((4, 5), (3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
    ((4, 5), (3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER", "group": 4}),
    ((4, 5), (3, 4), {"strides": [2, 3], "output_shape": [6, 13]}),
    ((2, 3, 2), (2, 3, 1), {"strides": [2, 2, 1], "auto_pad": "VALID"}),
]


@pytest.mark.parametrize(("space", "kernel", "attributes"), TRANSPOSED)
def test_conv_transpose(space, kernel, attributes):
    g = Graph()
    x, bias = g.input("x", g.normal(2, 4, *space)), g.normal(3 * attributes.get("group", 1))
    g.output("y", "ConvTranspose", x, g.normal(4, 3, *kernel), bias, **attributes)
    check(O3, g)


@every_engine
@pytest.mark.parametrize("dilations", [[1, 1], [2, 1]])
def test_conv_transpose_serves_every_size(engine, dilations):
    g = Graph()
    x = g.input("x", g.normal(2, 3, 4, 5), ["n", 3, "h", "w"])
    geometry = {"strides": [2, 2], "pads": [1, 1, 1, 0], "dilations": dilations}
    g.output("y", "ConvTranspose", x, g.input("w", g.normal(3, 2, 4, 3)), **geometry)
    check(engine, g, {"x": g.normal(1, 3, 1, 1)}, {"x": g.normal(3, 3, 7, 2)})


def test_conv_transpose_of_a_length_that_is_data():
    g = Graph()
    ends = g.input("end", i64([5]))
    x = g.op("Slice", g.input("x", g.normal(1, 4, 9)), i64([0]), ends, i64([2]))
    g.output("y", "ConvTranspose", x, g.normal(4, 2, 8), strides=[4], pads=[2, 2])
    check(O3, g, {"end": i64([1])}, {"end": i64([9])})


def test_conv_transpose_spreads_infinity_no_further_than_the_window():
    g = Graph()
    x = g.input("x", f32([[[1, 2, np.inf, 3, 4]]]))
    g.output("y", "ConvTranspose", x, f32([[[1, 2, 3]]]), strides=[2])
    check(O3, g)


POOLS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
    {
        "kernel_shape": [2, 3],
        "strides": [3, 2],
        "dilations": [2, 2],
        "pads": [0, 2, 1, 1],
        "ceil_mode": 1,
    },
    {"kernel_shape": [2, 3], "strides": [2, 1], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("attributes", POOLS)
def test_pools_serve_every_size(attributes):
    g = Graph(opset=19)
    x = g.input("x", g.normal(2, 3, 7, 8), ["n", 3, "h", "w"])
    g.outputs += g.ops("peaks rows", "MaxPool", x, **attributes)
    g.outputs += g.ops("same columns", "MaxPool", x, storage_order=1, **attributes)
    g.output("mean", "AveragePool", x, **attributes)
    g.output("padded_mean", "AveragePool", x, count_include_pad=1, **attributes)
    g.output("norm", "LpPool", x, p=3, **attributes)
    g.output("whole", "GlobalLpPool", x)
    ties = f32(g.integers(-2, 0, np.int32, 1, 3, 6, 5))
    check(O3, g, {"x": ties})


@every_engine
def test_max_unpool_puts_the_peaks_back(engine):
    g = Graph()
    x = g.input("x", g.normal(2, 3, 5, 6), ["n", 3, "h", "w"])
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = g.ops("peaks places", "MaxPool", x, **window)
    g.output("y", "MaxUnpool", *pooled, g.op("Shape", x), **window)
    check(engine, g, {"x": g.normal(1, 3, 4, 7)}, oracle=run_reference)


@pytest.mark.parametrize("place", [-1, 4])
def test_max_unpool_checks_its_indices(place):
    g = Graph()
    operands = g.input("x", f32([[[1, 2]]])), g.input("at", i64([[[0, place]]]))
    g.output("y", "MaxUnpool", *operands, kernel_shape=[2], strides=[2])
    with pytest.raises(nnopt.InputError, match="'y'"):
        O3(g.model())(g.feeds)
