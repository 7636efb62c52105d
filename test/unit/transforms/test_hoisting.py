"""A product that is taken out of a loop gives the same values."""

import numpy as np
from ir_text import assert_close, normal, optimized, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant
from nnopt.dialects.nn.control_builder import repeat


def test_a_projection_with_constants_inside_the_loop():
    x, weights, bias = normal(5, 2, 3), normal(3, 4), normal(4)

    def model(x):
        def step(number, total):
            return [
                total * 0.5 + build(nn.MatmulOp, x.take(number), *map(constant, (weights, bias)))
            ]

        return repeat(5, [constant(np.zeros((2, 4), np.float32))], step)[0]

    module = optimized(traced(model, x), "canonicalize")
    assert any(isinstance(op, nn.MatmulOp) for op in nn.Graph.of(module).block.ops)
    expected = sum((row @ weights + bias) * 0.5 ** (4 - n) for n, row in enumerate(x))
    assert_close(nnopt.compile(module, 3).run({"x0": x})["y0"], expected)
