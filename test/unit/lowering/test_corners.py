"""Values that are easy to get silently wrong."""

import math

import numpy as np
import pytest
from ir_text import max_pool, normal, numpy_max_pool, optimized, parse, tensor, traced

import nnopt
from nnopt.dialects import nn, storage
from nnopt.dialects.nn.builder import build


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_infinite_vectors_survive_the_text_of_the_llvm_stage(dtype):
    x = normal(1, 16, 4, 4, dtype=dtype)
    module = optimized(traced(lambda x: max_pool(x, 2), x), "layout,schedule,loop-to-llvm")
    assert np.array_equal(nnopt.compile(parse(storage.to_text(module)))(x), numpy_max_pool(x, 2))


@pytest.mark.parametrize("level", [0, 3])
def test_open_sizes_of_zero_and_one_broadcast_to_zero(level):
    module = traced(lambda a, b: (a - b) * a + b, tensor("m", 4), tensor("n", 4))
    model = nnopt.compile(module, level)
    for m, n in [(0, 1), (1, 0), (0, 0), (1, 1), (3, 1), (1, 3), (3, 3)]:
        a, b = normal(m, 4), normal(n, 4, seed=1)
        np.testing.assert_allclose(model(a, b), (a - b) * a + b, atol=1e-6, strict=True)
    with pytest.raises(nnopt.InputError, match="broadcast"):
        model(normal(0, 4), normal(3, 4))


@pytest.mark.parametrize("level", [0, 3])
def test_a_very_long_mean_stays_accurate(level):
    x = np.random.default_rng(0).uniform(1, 2, (12_000_000, 1)).astype(np.float32)
    mean = nnopt.compile(traced(lambda x: x.reduce("mean", [0]), x), level)(x)
    np.testing.assert_allclose(mean, x.mean(dtype=np.float64), rtol=1e-6)


def test_the_square_root_of_minus_infinity_as_a_power():
    x = np.float32([-np.inf, -0.0, -4, 4])
    module = traced(lambda x: build(nn.PowOp, x, 0.5), x)
    for y in (nnopt.evaluate(module, {"x0": x})["y0"], nnopt.compile(module)(x)):
        np.testing.assert_array_equal(y, [math.pow(-math.inf, 0.5), 0, np.nan, 2])
