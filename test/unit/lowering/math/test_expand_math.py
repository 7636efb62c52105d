"""The float32 math functions against NumPy's float64, over all of float32."""

import math
import platform
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ir_text import tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build
from nnopt.dialects.primitives import TRANSCENDENTALS
from nnopt.lowering.math.functions import FUNCTIONS
from nnopt.targets.cpu import NAMED_CPUS

STATED_ERROR = 4e-7
TINIEST, LARGEST = float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).max)
UNARY = [name for name in FUNCTIONS if name != "pow"]
SSE2 = replace(NAMED_CPUS["x86-64-v3"], name="sse2", llvm_cpu="x86-64", needs=())
ENGINES = {
    "scalar": {"opt_level": 0},
    "vector": {},
    "without-fma": {"target": SSE2},
}

every_function = pytest.mark.parametrize("name", UNARY)
every_engine = pytest.mark.parametrize("engine", ENGINES)


@cache
def compiled(name, engine):
    if engine == "without-fma" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("this is not an x86 processor")
    op, operands = (
        getattr(nn, f"{name.capitalize()}Op"),
        [tensor("n")] * (2 if name == "pow" else 1),
    )
    return nnopt.compile(traced(lambda *x: build(op, *x), *operands), **ENGINES[engine])


def exact(name, *args):
    with np.errstate(all="ignore"):
        function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
        result = function(*(x.astype(float) for x in args))
        return np.where(np.isinf(result.astype(np.float32)), result * np.inf, result)


def both_signs(*sizes):
    sizes = np.concatenate(sizes, dtype=np.float32)
    return np.concatenate([sizes, -sizes])


def neighbours(centres, count):
    bits = np.asarray(centres, np.float32).view(np.int32)[:, None]
    return (bits + np.arange(-count, count + 1, dtype=np.int32)).view(np.float32).ravel()


EVERY_EXPONENT = np.arange(0, 0x7F800000, 8191, np.uint32).view(np.float32)
SWEEP = both_signs(
    EVERY_EXPONENT,
    np.linspace(0, 10, 200_001),
    np.linspace(86, 106, 50_001),
    neighbours([0.5, 1, 6400, 8192, math.log(LARGEST), math.log(2 * LARGEST)], 500),
    neighbours(np.arange(1, 5000) * (math.pi / 2), 2),
)


def test_every_transcendental_has_a_formula():
    assert FUNCTIONS.keys() == TRANSCENDENTALS


@every_function
@every_engine
def test_accuracy(name, engine):
    y = compiled(name, engine)(SWEEP)
    np.testing.assert_allclose(y, exact(name, SWEEP), rtol=STATED_ERROR, atol=TINIEST)
    if name in ("erf", "tanh", "sin", "cos"):
        assert np.abs(y).max() <= 1
    if name in ("exp", "cosh"):
        assert y.min() >= (name == "cosh")


@every_function
@every_engine
def test_special_values_are_exact(name, engine):
    x = both_signs([np.nan, np.inf, 0.0, 1.0, 3e38])
    expected = exact(name, x).astype(np.float32)
    special = ~np.isfinite(x) | ~np.isfinite(expected) | (x == 0) | np.isin(expected, [0, 1, -1])
    y = compiled(name, engine)(x)
    assert list(map(str, y[special])) == list(map(str, expected[special]))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_a_large_angle_does_not_change_its_neighbours(name):
    x = np.random.default_rng(0).normal(0, 100, 1000).astype(np.float32)
    alone = compiled(name, "vector")(x).copy()
    x[::7] = 1e20
    np.testing.assert_array_equal(compiled(name, "vector")(x)[x < 1e20], alone[x < 1e20])


@every_engine
def test_pow_is_all_but_correctly_rounded(engine):
    x = both_signs(EVERY_EXPONENT[1:], neighbours([1], 5000), np.linspace(0.5, 2, 100_000))
    with np.errstate(divide="ignore"):
        y = np.random.default_rng(0).uniform(-110, 95, len(x)) / np.log(abs(x))
    y = np.where(np.arange(len(x)) % 2, np.rint(y), y).astype(np.float32)
    got = compiled("pow", engine)(x, y)
    np.testing.assert_allclose(got, exact("pow", x, y), rtol=1e-7, atol=TINIEST)


@every_engine
def test_whole_powers_are_exact(engine):
    pairs = [(x, y) for x in range(-300, 300) for y in range(25) if abs(x) ** y <= 2**24]
    got = compiled("pow", engine)(*np.array(pairs, np.float32).T.copy())
    assert got.tolist() == [x**y for x, y in pairs]


@every_engine
def test_special_values_of_pow(engine):
    values = both_signs([np.nan, np.inf, 0, 1e-45, 0.25, 1, 4, 3, 2**24 - 1, 2**24, 3e38])
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    got, expected = compiled("pow", engine)(x, y), exact("pow", x, y).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=1.2e-7)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[is_number]), np.signbit(expected[is_number]))
