"""The polynomials for exp, erf, tanh, sin and cos against float64, over all of float32."""

import math

import numpy as np
import pytest
from ir_text import tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build

FUNCTIONS = {
    "exp": (nn.ExpOp, np.exp),
    "erf": (nn.ErfOp, np.vectorize(math.erf)),
    "tanh": (nn.TanhOp, np.tanh),
    "sin": (nn.SinOp, np.sin),
    "cos": (nn.CosOp, np.cos),
}
STATED_ERROR = 4e-7
TINIEST = float(np.finfo(np.float32).smallest_subnormal)

pytestmark = [pytest.mark.parametrize("name", FUNCTIONS), pytest.mark.parametrize("level", [0, 2])]


def compiled(name, level):
    return nnopt.compile(traced(lambda x: build(FUNCTIONS[name][0], x), tensor("n")), level)


def test_accuracy(name, level):
    every_exponent = np.arange(0, 0x7F800000, 8191, np.uint32).view(np.float32)
    dense = np.concatenate([np.linspace(0, 10, 300_001), np.linspace(86, 106, 200_001)])
    sizes = np.concatenate([every_exponent, dense], dtype=np.float32)
    x = np.concatenate([sizes, -sizes])
    y = compiled(name, level)(x)
    with np.errstate(over="ignore"):
        expected = FUNCTIONS[name][1](x.astype(float))
    expected[expected > np.finfo(np.float32).max] = np.inf
    np.testing.assert_allclose(y, expected, rtol=STATED_ERROR, atol=TINIEST)
    assert y.min() >= 0 if name == "exp" else np.abs(y).max() <= 1


def test_special_values_are_exact(name, level):
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38], np.float32)
    x = x[:6] if name in ("sin", "cos") else x
    with np.errstate(over="ignore", invalid="ignore"):
        expected = FUNCTIONS[name][1](x.astype(float))
    assert list(map(str, compiled(name, level)(x))) == list(map(str, expected))
