"""Products with repeated heads, and products of constants."""

import numpy as np
import pytest
from ir_text import assert_close, normal, numpy_softmax, tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant


def repeated(x, axis):
    shape = [*x.shape[:axis], 3, *x.shape[axis:]]
    copies = build(nn.BroadcastOp, x.unsqueeze([axis]), shape=tuple(shape))
    return copies.reshape([x.shape[0], 6, *x.shape[2:]])


@pytest.mark.parametrize("mask_heads", [1, 6, "heads"])
@pytest.mark.parametrize("axis", [1, 2], ids=["tiled", "interleaved"])
def test_grouped_query_attention(axis, mask_heads):
    def attention(q, k, v, mask):
        scores = q @ (repeated(k, axis).move_axis(-1, -2) * 0.5) + mask
        return build(nn.SoftmaxOp, scores, axis=3) @ repeated(v, axis)

    cache = tensor("b", 2, "t", 8)
    module = traced(attention, tensor("b", 6, "n", 8), cache, cache, tensor(mask_heads, "n", "t"))
    nnopt.optimize(module, "canonicalize")
    assert not any(isinstance(op, nn.BroadcastOp) for op in module.walk())
    for heads in [1, 6] if mask_heads == "heads" else [mask_heads]:
        q, mask = normal(2, 6, 5, 8), normal(heads, 5, 7)
        k, v = (normal(2, 2, 7, 8, seed=seed) for seed in (1, 2))
        keys, values = (np.tile(x, (1, 3, 1, 1)) if axis == 1 else x.repeat(3, 1) for x in (k, v))
        expected = numpy_softmax(q @ keys.swapaxes(2, 3) / 2 + mask, 3) @ values
        (got,) = nnopt.evaluate(module, {"x0": q, "x1": k, "x2": v, "x3": mask}).values()
        assert_close(got, expected)


def test_a_product_of_large_constants_is_folded():
    a, b = (np.round(normal(*shape)) for shape in [(300, 384), (384, 320)])  # The sums are exact.
    x = normal(300, 320, seed=2)
    module = traced(lambda x: x * (constant(a) @ constant(b)), x)
    nnopt.optimize(module, "fold")
    assert not any(isinstance(op, nn.MatmulOp) for op in module.walk())
    assert_close(*nnopt.evaluate(module, {"x0": x}).values(), x * (a @ b))
