"""Strassen's products give the values of plain ones."""

import numpy as np
import pytest
from ir_text import assert_close, normal, op_names, optimized, tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant


@pytest.mark.parametrize("rows", [(64,), (3, 23)], ids=str)
def test_values(rows):
    x, w, b = normal(*rows, 514), normal(514, 530), normal(530)
    layer = traced(lambda x: build(nn.MatmulOp, x, constant(w), constant(b)), x)
    module = optimized(layer, "strassen")
    assert op_names(module).count("concat") == 2
    assert_close(nnopt.compile(module)(x), x.astype(np.float64) @ w + b, terms=514**0.5)


def test_an_open_number_of_rows_stays():
    layer = traced(lambda x: x @ constant(normal(512, 512)), tensor("n", 512))
    assert op_names(optimized(layer, "strassen")) == ["matmul"]
