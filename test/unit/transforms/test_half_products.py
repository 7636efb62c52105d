"""Products that read f16 give what those of the widened values do."""

import numpy as np
import pytest
from ir_text import assert_close, conv, normal, numpy_conv, optimized, tensor_ops, traced
from oracles import run_onnxruntime

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import constant

X = normal(1, 3, 6, 5, dtype=np.float16)


def reads_halves(module):
    (product,) = (op for op in tensor_ops(module) if isinstance(op, nn.MatmulOp | nn.ConvOp))
    return nn.type_of(product.input).dtype == np.float16


@pytest.mark.parametrize("exact", [True, False])
def test_weights_narrow_only_if_nothing_is_lost(exact):
    weights = normal(4, 3, 3, 3, dtype=np.float16 if exact else np.float32).astype(F32)
    bias = normal(4)
    module = optimized(
        traced(lambda x: conv(x.cast(F32), weights, bias, pad=1), X), "half-products"
    )
    assert reads_halves(module) == exact
    assert_close(nnopt.compile(module, 0)(X), numpy_conv(X.astype(F32), weights, bias, pad=1))


def test_views_move_to_the_halves():
    def gram(x):
        rows = x.cast(F32).reshape([9, 10])
        return rows @ rows.transpose([1, 0])

    module, rows = optimized(traced(gram, X), "half-products"), X.reshape(9, 10).astype(np.float64)
    assert reads_halves(module)
    assert_close(nnopt.compile(module, 0)(X), rows @ rows.T)


@pytest.mark.parametrize("exact", [True, False])
def test_many_weights_narrow_beside_a_float32_factor(exact, tmp_path):
    x = 1e6 * normal(1, 12, 4, 4)
    weights = normal(12, 12, 3, 3, dtype=np.float16 if exact else np.float32).astype(F32)
    module = optimized(traced(lambda x: conv(x, weights, pad=1), x), "half-products")
    stored, _ = tensor_ops(module)
    assert (stored.type.dtype == np.float16) == exact and not reads_halves(module)
    assert_close(nnopt.compile(module, 0)(x), numpy_conv(x, weights, pad=1))
    nnopt.save(module, tmp_path / "m.onnx")
    exported = run_onnxruntime(tmp_path / "m.onnx", {"x0": x})["y0"]
    assert_close(exported, numpy_conv(x, weights, pad=1))


def test_float32_inputs_stay():
    module = traced(lambda x: x @ constant(np.ones((5, 2), F32)), X.astype(F32))
    assert not reads_halves(optimized(module, "half-products"))
