"""Winograd convolutions give the values of direct ones."""

import numpy as np
import pytest
from ir_text import conv, normal, numpy_conv, op_names, optimized, relu, tensor, traced
from oracles import assert_near_in_norm

import nnopt
from nnopt.dialects import nn


def tiles_of(module):
    return [op.tile.data for op in module.walk() if isinstance(op, nn.WinogradInputOp)]


def assert_near(got, expected):
    assert_near_in_norm({"y": got}, {"y": expected.astype(np.float32)}, relative_l2=2e-6)


@pytest.mark.parametrize(
    ("shape", "filters", "pad", "tile"),
    [
        ((1, 48, 20, 20), 64, 1, 4),
        ((2, 67, 15, 18), 45, 0, 4),
        ((1, 64, 17, 30), 50, (2, 0, 1, 3), 4),
        ((3, 80, 3, 61), 80, 1, 4),
        ((1, 200, 5, 7), 150, 1, 2),
        ((2, 130, 203), 140, 1, 4),
    ],
    ids=str,
)
def test_values(shape, filters, pad, tile):
    x, b = normal(*shape), normal(filters)
    w = normal(filters, shape[1], *[3] * (len(shape) - 2))
    direct = numpy_conv(x, w, b, pad=pad)
    residual = normal(*direct.shape)
    module = traced(lambda x, r: relu(conv(x, w, b, pad=pad) + r), x, residual)
    expected = np.maximum(direct + residual, 0)

    rewritten = optimized(module, "winograd")
    assert tiles_of(rewritten) == [tile]
    assert_near(nnopt.evaluate(rewritten, {"x0": x, "x1": residual})["y0"], expected)
    assert_near(nnopt.compile(rewritten, 0)(x, residual), expected)
    assert_near(nnopt.compile(module, 3, threads=2)(x, residual), expected)


def test_one_compilation_serves_every_image_size():
    w = normal(40, 40, 3, 3)
    model = nnopt.compile(traced(lambda x: conv(x, w, pad=1), tensor("n", 40, "h", "w")))
    assert any("winograd" in kernel.name for kernel in model.kernels)
    for shape in [(1, 40, 1, 1), (2, 40, 9, 14), (1, 40, 16, 3)]:
        assert_near(model(normal(*shape)), numpy_conv(normal(*shape), w, pad=1))


def test_an_infinity_spoils_only_the_tiles_that_read_it():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    clean = numpy_conv(x, w, pad=1)
    x[0, 5, 9, 9] = np.inf
    y = nnopt.compile(traced(lambda x: conv(x, w, pad=1), x))(x)
    assert not np.isfinite(y[..., 8:11, 8:11]).any()
    y[..., 8:12, 8:12] = clean[..., 8:12, 8:12]
    assert_near(y, clean)


def test_infinite_weights_stay_direct():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    w[3, 2, 1, 0] = np.inf
    assert op_names(optimized(traced(lambda x: conv(x, w), x), "winograd")) == ["conv"]
