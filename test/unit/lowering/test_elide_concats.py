"""Layers that write straight into a concat, and read their neighbours there, keep their values."""

import numpy as np
import pytest
from ir_text import assert_close, normal
from onnx_graph import Graph
from oracles import ort

import nnopt


def dense_block(g, x, axis):
    """Each layer reads all that came before it, with padding."""
    channels = 16
    x = g.op("Relu", g.op("Conv", x, g.constant(normal(16, 16, 1, 1))))
    for seed, width in enumerate((16, 16) if axis != 1 else (32, 5)):
        weights = g.constant(normal(width, channels, 3, 3, seed=seed) / 12)
        new = g.op("Relu", g.op("Conv", x, weights, pads=[1, 1, 1, 1]))
        x, channels = g.op("Concat", x, new, axis=axis), channels + width * (axis == 1)
    return x, channels


@pytest.mark.parametrize(
    ("axis", "shape"), [(1, [1, 16, 12, 12]), (1, ["n", 16, "h", "w"]), (3, [2, 16, 9, "w"])]
)
def test_a_dense_block(axis, shape):
    g = Graph()
    x = normal(*(size if isinstance(size, int) else 7 for size in shape))
    joined, channels = dense_block(g, g.input("x", x, shape), axis)
    g.output("y", "Conv", joined, g.constant(normal(16, channels, 1, 1)))
    model = nnopt.compile(g.model(), threads=2)
    # Along an axis that a window is padded on, a piece cannot be read in place.
    assert any(kernel.name.startswith("concat") for kernel in model.kernels) == (axis == 3)
    assert_close(
        model(x), ort.InferenceSession(g.model().SerializeToString()).run(None, g.feeds)[0]
    )


def test_a_piece_that_is_given_twice_or_is_an_output():
    g = Graph()
    x, w = g.input("x", normal(5, 8), ["m", 8]), normal(8, 8, seed=1)
    twice, once = (g.op("MatMul", x, g.constant(w * n)) for n in (1, 2))
    g.output("shown", "MatMul", x, g.constant(w * 3))
    g.output("y", "Concat", twice, once, twice, "shown", axis=0)
    products = [g.feeds["x"] @ (w * n) for n in (1, 2, 1, 3)]
    shown, y = nnopt.compile(g.model())(g.feeds["x"])
    assert_close(shown, products[3])
    assert_close(y, np.concatenate(products))
