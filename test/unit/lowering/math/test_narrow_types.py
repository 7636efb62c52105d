"""Every element type through whole models, and every conversion of a narrow one, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from engines import check, every_engine
from ir_text import traced
from onnx_graph import Graph, i64
from oracles import read_npz

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.dtypes import BY_NAME, F32, F64, NAMES, WIDER

HALVES = ["f16", "bf16"]
NARROW_FLOATS = [NAMES[dtype] for dtype, wide in WIDER.items() if wide == F32]
INTEGERS = [f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

both_levels = pytest.mark.parametrize("level", [0, 3], ids="O{}".format)


def cast(x, dtype, level):
    module = traced(lambda x: x.cast(dtype), nn.TensorType.of(x.dtype, x.shape))
    return nnopt.compile(module, level)(x)


def every_value(dtype):
    bits = (ml_dtypes.finfo if WIDER[dtype] == F32 else ml_dtypes.iinfo)(dtype).bits
    return np.arange(2**bits).astype(f"u{dtype.itemsize}").view(dtype)


def assert_identical(got, expected):
    assert got.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        got, expected = got.astype(F64), expected.astype(F64)
    np.testing.assert_array_equal(got, expected, strict=True)
    assert np.array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@both_levels
@pytest.mark.parametrize("dtype", WIDER, ids=NAMES.get)
def test_every_value_widens_exactly_and_comes_back(dtype, level):
    x = every_value(dtype)
    wide = cast(x, WIDER[dtype], level)
    assert_identical(wide, x.astype(WIDER[dtype]))
    assert_identical(cast(wide, dtype, level), x)


@both_levels
@pytest.mark.parametrize("name", [name for name in NARROW_FLOATS if name != "f8E8M0FNU"])
def test_rounding_at_and_around_every_tie(name, level):
    dtype = BY_NAME[name]
    with np.errstate(all="ignore"):
        values = np.unique(every_value(dtype).astype(F64))
        values = values[np.isfinite(values)]
        ties = np.append((values[1:] + values[:-1]) / 2, 1.5 * values[-1] - 0.5 * values[-2])
        ties = ties.astype(F32)
        x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        assert_identical(cast(x, dtype, level), x.astype(dtype))


@both_levels
def test_float64_is_rounded_to_float16_once(level):
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 2.0**-25 + 2.0**-60])
    assert cast(x, BY_NAME["f16"], level).tolist() == [1 + 2.0**-10, 1 + 2.0**-10, 2.0**-24]


def run_on(engine, g):
    return engine(g.model())(g.feeds)


@every_engine
@pytest.mark.parametrize("name", HALVES)
def test_half_arithmetic_rounds_once_at_the_output(engine, name):
    g, dtype = Graph(opset=22), BY_NAME[name]
    x, w = (g.normal(5, 37).astype(dtype) for _ in range(2))
    g.output("y", "Sub", g.op("Mul", g.op("Add", g.input("x", x), w), "x"), w)
    x, w = x.astype(np.float32), w.astype(np.float32)
    assert_identical(run_on(engine, g)["y"], ((x + w) * x - w).astype(dtype))


@every_engine
@pytest.mark.parametrize("name", HALVES)
def test_half_sums_do_not_stall(engine, name):
    """Kept in the narrow type, a sum of ones would stop growing at 256 or at 2048."""
    g, dtype = Graph(opset=22), BY_NAME[name]
    x = g.input("x", np.ones((2, 4096), dtype))
    g.output("sum", "ReduceSum", x, i64([1]))
    g.output("product", "MatMul", x, np.ones((4096, 1), dtype))
    for got in run_on(engine, g).values():
        assert_identical(got, np.full((2, 1), 4096, dtype))


@every_engine
def test_float64_keeps_its_precision(engine):
    g = Graph()
    x, w = g.rng.standard_normal((7, 33)), g.rng.standard_normal((33, 19))
    g.output("y", "Softmax", g.op("Tanh", g.op("MatMul", g.input("x", x), w)))
    powers = np.exp(np.tanh(x @ w))
    expected = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(run_on(engine, g)["y"], expected, 1e-13, strict=True)


@every_engine
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_and_compare_over_their_whole_range(engine, name):
    g, dtype = Graph(opset=22), BY_NAME[name]
    limits = np.iinfo(dtype)
    x, w = (g.rng.integers(limits.min, limits.max, (3, 37), dtype, True) for _ in range(2))
    g.output("wrapped", "Sub", g.op("Mul", g.input("x", x), w), "x")
    g.output("less", "Less", "x", w)
    g.output("largest", "Max", "x", w)
    g.output("rest", "Mod", "x", w | 1)
    expected = {"wrapped": x * w - x, "less": x < w, "largest": np.maximum(x, w)}
    check(engine, g, oracle=lambda *_: expected | {"rest": x % (w | 1)})


@pytest.mark.parametrize("dtype", WIDER, ids=NAMES.get)
def test_narrow_values_move_through_a_loop(dtype):
    g, x = Graph(opset=25), np.resize(every_value(dtype)[1:], (4, 5))
    body = g.inner("body", i=(np.int64, []), go=(bool, []), state=(dtype, None))
    graph = body.giving("go", body.op("Concat", body.op("Transpose", x.T), "state", axis=0))
    g.output("y", "Loop", g.input("count", i64(2)), "", g.input("x", x[::-1]), body=graph)
    assert_identical(nnopt.compile(g.model())(**g.feeds), np.concatenate([x, x, x[::-1]]))


def test_the_command_reads_back_the_bfloat16_that_it_writes(cli, tmp_path):
    g = Graph(opset=22)
    x = g.normal(5).astype(BY_NAME["bf16"])
    g.output("y", "Neg", g.input("x", x))
    np.savez("in.npz", x=x)
    assert (
        "bfloat16[5]" in cli("run", g.save(tmp_path / "m.onnx"), "-i", "in.npz", "-o", "y.npz").out
    )
    assert_identical(read_npz("y.npz")["y"].view(x.dtype), -x)
