"""Normalisations, in the forms that ONNX's own cases leave out."""

import numpy as np
import pytest
from engines import ENGINES, check, every_engine
from onnx_graph import Graph, f32
from oracles import assert_same, run_reference

O3 = ENGINES["O3"]


@every_engine
def test_training_takes_its_statistics_from_the_batch_even_if_the_mean_is_large(engine):
    g = Graph(opset=15)
    x, (scale, bias, mean, variance) = g.normal(8, 2, 50) + f32(1e4), g.norm_parameters(2)
    identity = g.op("Conv", g.input("x", x, ["n", 2, 50]), f32([[[1], [0]], [[0], [1]]]))
    operands = identity, scale, bias, mean, variance
    g.outputs += g.ops("y m v", "BatchNormalization", *operands, training_mode=1, momentum=0.75)
    wide = x.astype(np.float64)
    centre, spread = wide.mean((0, 2)), wide.var((0, 2))
    y = (wide - centre[:, None]) / np.sqrt(spread + 1e-5)[:, None] * scale[:, None] + bias[:, None]
    running = {"m": f32(0.75 * mean + 0.25 * centre), "v": f32(0.75 * variance + 0.25 * spread)}
    assert_same(engine(g.model())(g.feeds), {"y": f32(y), **running})


def test_batch_norm_of_a_vector_has_one_channel():
    g = Graph(opset=15)
    g.output("y", "BatchNormalization", g.input("x", g.normal(5)), *g.norm_parameters(1))
    check(O3, g)


@pytest.mark.parametrize(("opset", "parameters"), [(18, 2), (21, 6)])
def test_group_norm_scales_groups_and_later_channels(opset, parameters):
    g = Graph(opset=opset)
    x = g.input("x", g.normal(2, 6, 5), ["n", 6, "t"])
    g.output("y", "GroupNormalization", x, g.normal(parameters), g.normal(parameters), num_groups=2)
    check(O3, g, {"x": g.normal(1, 6, 9)})


@every_engine
def test_norms_serve_every_size(engine):
    g = Graph(opset=23)
    x = g.input("x", g.normal(2, 6, 3, 4), ["n", 6, "h", 4])
    g.outputs += g.ops("layer mean inverse", "LayerNormalization", x, g.normal(4), axis=2)
    g.output("rms", "RMSNormalization", x, g.normal(4))
    g.output("standard", "MeanVarianceNormalization", x, axes=[0, 2])
    g.output("local", "LRN", x, size=3, alpha=0.5, beta=0.6, bias=2.0)
    check(engine, g, {"x": g.normal(3, 6, 1, 4)})


def test_lrn_of_even_size_looks_further_ahead_than_back():
    g = Graph()
    g.output("y", "LRN", g.input("x", f32([[1, -2, 3]])), size=2, alpha=2.0)
    expected = f32([[1, -2, 3]]) / f32([1 + 1 + 4, 1 + 4 + 9, 1 + 9]) ** 0.75
    assert_same(O3(g.model())(g.feeds), {"y": expected})


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_of_zeros_and_extremes(p):
    g = Graph(opset=22)
    x = f32([[0, 0], [3e38, -2e38], [3e-30, 4e-30], [np.nan, 1]])
    g.output("y", "LpNormalization", g.input("x", x), p=p)
    check(O3, g, oracle=run_reference)
