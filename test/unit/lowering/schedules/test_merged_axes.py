"""Merged axes are read with whole vectors, also where a vector crosses the end of a row."""

import numpy as np
import pytest
from ir_text import traced

import nnopt
from nnopt.compilation.codegen import make_text
from nnopt.dialects.stages import Stage
from nnopt.passes.manager import Pipeline
from nnopt.targets.cpu import NAMED_CPUS


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(1, 64, 56, 56), (2, 32, 7, 7), (3, 5, 14, 14)], ids=str)
def test_an_elementwise_op_gathers_nothing(shape, dtype):
    x, y = np.random.default_rng(0).integers(0, 100, (2, *shape)).astype(dtype)
    module, cpu = traced(lambda x, y: x + y, x, y), NAMED_CPUS["x86-64-v3"]
    np.testing.assert_array_equal(nnopt.compile(module)(x, y), x + y)
    Pipeline.of(2, cpu).run(module, Stage.LLVM)
    text = make_text(module, cpu, "llvm-ir")
    assert "gather" not in text and "scatter" not in text
