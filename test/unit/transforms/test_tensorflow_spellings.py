"""Values after the rewrites for the ways in which TensorFlow graphs spell their layers."""

import math

import numpy as np
import pytest
from ir_text import (
    assert_close,
    max_pool,
    normal,
    numpy_layer_norm,
    numpy_max_pool,
    op_names,
    optimized,
    relu,
    traced,
)

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant, maximum, sqrt


def rewritten(function, x, passes):
    module = optimized(traced(function, x), passes)
    return op_names(module), nnopt.evaluate(module, {"x0": x})["y0"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("spelling", ["centred", "subtracted", "negated"])
def test_layer_norm(spelling, axis):
    x, scale, bias = normal(4, 6) + 3, normal(6), normal(6, seed=1)

    def layer_norm(x):
        mean = x.reduce("mean", [axis])
        d, b = x - mean, constant(bias)
        noise = d.reduce("mean", [axis])
        variance = maximum((d * d).reduce("mean", [axis]) - noise * noise, 0)
        f = 1 / sqrt(variance + 1e-3) * constant(scale)
        if spelling == "centred":
            return d * f + b
        return x * f + (b - mean * f if spelling == "subtracted" else -mean * f + b)

    names, result = rewritten(layer_norm, x, "recognize")
    assert (names == ["layer_norm", "mul", "add"]) == (axis == 1)
    assert_close(result, numpy_layer_norm(x, 1e-3, axis) * scale + bias)


@pytest.mark.parametrize("sign", [-1, 1])
def test_gelu_with_erfc(sign):
    x = 3 * normal(40)
    names, result = rewritten(
        lambda x: 0.5 * x * build(nn.ErfcOp, (-x if sign < 0 else x) * math.sqrt(0.5)),
        x,
        "recognize",
    )
    assert (names == ["gelu"]) == (sign < 0)
    assert_close(result, 0.5 * x * np.vectorize(math.erfc)(sign * x * math.sqrt(0.5)))


@pytest.mark.parametrize(
    ("shape", "folds"), [((3, 2), True), ((1, 3, 1), True), ((2,), True), ((4, 1, 1), False)]
)
def test_a_constant_after_a_reshaped_layer(shape, folds):
    x, w, c = normal(4, 5), normal(5, 6), normal(*shape)
    names, result = rewritten(
        lambda x: ((x @ constant(w)).reshape([4, 3, 2]) - constant(c)) * constant(c), x, "fold"
    )
    assert (names == ["matmul", "reshape"]) == folds
    assert_close(result, ((x @ w).reshape(4, 3, 2) - c) * c)


def test_a_flattened_product():
    x, w = normal(2, 3, 5), normal(5, 4)
    names, result = rewritten(
        lambda x: (x.reshape([6, 5]) @ constant(w)).reshape([2, 3, 4]), x, "canonicalize"
    )
    assert names == ["matmul"]
    assert_close(result, x @ w)


@pytest.mark.parametrize(
    ("rectified", "width", "merges"), [(True, 1, True), (False, 1, False), (True, 2, False)]
)
def test_zeros_before_a_max_pool(rectified, width, merges):
    x, pads = normal(1, 2, 5) - 1, (0, 0, width) * 2
    names, result = rewritten(
        lambda x: max_pool(build(nn.PadOp, relu(x) if rectified else x, pads=pads), 2),
        x,
        "canonicalize",
    )
    assert ("pad" not in names) == merges
    padded = np.pad(np.maximum(x, 0) if rectified else x, [(0, 0), (0, 0), (width, width)])
    assert_close(result, numpy_max_pool(padded, 2))
