"""The math functions that PTX kernels bring with them, against the C library in long double."""

import math

import numpy as np
import pytest
from gpu_host import on_host
from ir_text import one_kernel

from nnopt.dialects.dtypes import F32, F64, NAMES
from nnopt.lowering.gpu.math_library import FUNCTIONS

COUNT = 6000

both_types = pytest.mark.parametrize("dtype", [F32, F64], ids=NAMES.get)


def applied(name, *args):
    kind = NAMES[args[0].dtype]
    buffers = [f"%{x}: {kind}[{len(args[0])}]" for x in (*"ab"[: len(args)], "out")]
    loads = " ".join(f"%{x}_i = loop.load %{x}[i]" for x in "ab"[: len(args)])
    body = f"""loop.for [i < {len(args[0])}] {{ {loads}
        %y = loop.compute {name} {", ".join(f"%{x}_i" for x in "ab"[: len(args)])} : {kind}
        loop.store %y, %out[i] }}"""
    return on_host(one_kernel(buffers, body))(*args)


def samples(dtype, seed=0):
    """Every exponent, the range in which exp is finite, small numbers, and the neighbours of 1."""
    rng, part = np.random.default_rng(seed), COUNT // 4
    anything = np.frombuffer(rng.bytes(part * dtype.itemsize), dtype)
    near_one = rng.choice([-1, 1], part) * (
        1 + rng.normal(size=part) * 0.5 ** rng.integers(50, size=part)
    )
    usual = [rng.uniform(-750, 750, part), rng.normal(size=part) * 2, near_one]
    return np.concatenate([anything, *(x.astype(dtype) for x in usual)])


def assert_within(units, got, exact):
    """In units of the last place. Results that overflow or are NaN must do so too."""
    expected = exact.astype(got.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    errors = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(expected[finite]))
    assert errors.max() <= units


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, F64) for name in FUNCTIONS if name != "pow"]
    + [(x, F32) for x in ("log", "sin", "cos", "tan")],
)
def test_accuracy(name, dtype):
    x = samples(dtype)
    with np.errstate(all="ignore"):
        reference = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
        exact = reference(x if name == "erf" else x.astype(np.longdouble))
        units = 3 if dtype == F32 else 16 if name == "erf" else 4
        assert_within(units, applied(name, x), exact)


@both_types
def test_pow(dtype):
    x, y = samples(dtype), np.random.default_rng(1).permutation(samples(dtype, seed=1))
    with np.errstate(all="ignore"):
        y[::3] = np.rint(y[::3])
        y[1::3] = (
            np.log(np.finfo(dtype).max) * np.linspace(-1, 1, COUNT // 3) / np.log(abs(x[1::3]))
        )
        exact = np.power(x.astype(np.longdouble), y)
        assert_within(0.55 if dtype == F32 else 16, applied("pow", x, y), exact)


def test_whole_powers_are_exact():
    pairs = [(x, y) for x in range(-200, 200) for y in range(54) if abs(x) ** y <= 2**53]
    got = applied("pow", *np.array(pairs, F64).T.copy())
    assert got.tolist() == [x**y for x, y in pairs]


@both_types
def test_the_remainder_is_exact(dtype):
    x, y = samples(dtype), np.random.default_rng(1).permutation(samples(dtype, seed=1))
    y[:50] = np.finfo(dtype).smallest_subnormal * np.arange(50)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(applied("rem", x, y), np.fmod(x, y))
