"""Elementwise operators, casts and reductions, on the values that ONNX's own cases leave out."""

import numpy as np
import pytest
from engines import check, every_engine
from onnx import TensorProto
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_reference

import nnopt

EDGES = f32([-np.inf, -90, -2.5, -1, -0.5, -1e-4, -0.0, 0, 1e-4, 0.5, 1, 1.5, 30, np.inf, np.nan])


@every_engine
def test_trigonometric_functions_outside_their_domains(engine):
    g = Graph(opset=11)
    x = g.input("x", EDGES, ["n"])
    for kind in ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Round"):
        g.output(kind, kind, x)
    check(engine, g, {"x": f32([])}, oracle=run_reference)


@every_engine
def test_activations_far_from_zero(engine):
    g = Graph(opset=18)
    x = g.input("x", EDGES[1:-2])
    for kind in ("Elu", "Celu", "ThresholdedRelu", "Selu"):
        g.output(kind, kind, x, alpha=0.7)
    for kind in ("Softsign", "Softplus", "Mish", "HardSwish", "Sign"):
        g.output(kind, kind, x)
    g.output("Shrink", "Shrink", x, bias=0.25, lambd=1.0)
    check(engine, g)


@every_engine
def test_gelu_by_tanh_keeps_the_digits_of_its_tail(engine):
    g = Graph(opset=20)
    g.output("y", "Gelu", g.input("x", f32([-1e6, -50, -8, -6, -4, 0, 3, 1e6])), approximate="tanh")
    x = g.feeds["x"].astype(np.float64)
    exact = x * np.exp(-np.logaddexp(0, -2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert_same(engine(g.model())(g.feeds), {"y": f32(exact)}, atol=1e-30)


@every_engine
def test_integer_powers_are_exact(engine):
    g = Graph()
    base = g.input("base", i64([3, -7, -1, -1, 2, 0, 5]))
    g.output("y", "Pow", base, g.input("exponent", i64([39, 21, -3, -4, -1, 0, 1])))
    g.output("cube", "Pow", base, i64(3))
    expected = {"y": i64([3**39, (-7) ** 21, -1, 1, 0, 1, 5]), "cube": g.feeds["base"] ** 3}
    assert_same(engine(g.model())(g.feeds), expected)


@every_engine
def test_bitwise_operators_and_erf_on_integers(engine):
    g = Graph(opset=28)
    x = g.input("x", np.int16([[-32768], [-5], [0], [77]]))
    count = g.input("count", np.int16([0, 3, 15, 16, 200]))
    for kind in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        g.output(kind, kind, x, count)
    for direction in ("LEFT", "RIGHT"):
        g.output(direction, "BitShift", x, count, direction=direction)
    g.output("not", "BitwiseNot", x)
    check(engine, g, oracle=run_reference)

    g = Graph(opset=9)
    g.output("y", "Erf", g.input("x", np.int32([-9, -1, 0, 2, 9])))
    assert_same(engine(g.model())(g.feeds), {"y": np.int32([-1, 0, 0, 0, 1])})


def as_float32(outputs):
    return {name: value.astype(np.float32) for name, value in outputs.items()}


@every_engine
@pytest.mark.parametrize("saturate", [0, 1])
def test_casts_to_low_bit_floats(engine, saturate):
    g = Graph(opset=28)
    ties = np.arange(-64, 65) / 16
    x = g.input("x", f32([*ties, *g.normal(200) * 300, 1e5, -1e5, np.inf, -np.inf]))
    eight_bit = ("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ")
    for name in (*eight_bit, "FLOAT6E2M3", "FLOAT6E3M2", "FLOAT4E2M1"):
        narrow = g.output(name, "Cast", x, to=getattr(TensorProto, name), saturate=saturate)
        g.output(f"{name}_back", "CastLike", narrow, x)
    got, expected = engine(g.model())(g.feeds), run_reference(g.model(), g.feeds)
    assert [x.dtype for x in got.values()] == [x.dtype for x in expected.values()]
    assert_same(as_float32(got), as_float32(expected), rtol=0, atol=0)


@every_engine
def test_rounding_to_powers_of_two(engine):
    g = Graph(opset=24)
    x = g.input("x", f32([1, 1.25, 1.5, 1.75, 0.3, 3e38]))
    for mode in ("up", "down", "nearest"):
        g.output(mode, "Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode)
    g.output("strict", "Cast", x, to=TensorProto.FLOAT8E8M0, saturate=0)
    expected = {
        "up": f32([1, 2, 2, 2, 0.5, 2.0**127]),
        "down": f32([1, 1, 1, 1, 0.25, 2.0**127]),
        "nearest": f32([1, 1, 2, 2, 0.25, 2.0**127]),
        "strict": f32([1, 2, 2, 2, 0.5, np.nan]),
    }
    assert_same(as_float32(engine(g.model())(g.feeds)), expected)


@every_engine
def test_reductions_of_any_length_including_none(engine):
    g = Graph(opset=20)
    x = g.input("x", g.uniform(-1, 3, 2, 9), [2, "n"])
    for kind in ("L1", "L2", "LogSum", "LogSumExp", "SumSquare"):
        g.output(kind, f"Reduce{kind}", x, i64([-1]), keepdims=0)
        g.output(f"{kind}_of_each", f"Reduce{kind}", x, noop_with_empty_axes=1)
    positive = g.op("Greater", x, f32(0))
    g.output("any", "ReduceMax", positive, i64([1]))
    g.output("all", "ReduceMin", positive, i64([1]))
    check(engine, g, {"x": g.normal(2, 0)}, oracle=run_reference)


@every_engine
def test_reductions_do_not_overflow_on_the_way(engine):
    g = Graph(opset=13)
    g.output("single", "ReduceL2", g.input("a", f32([[3e30, -4e30], [3e-30, 4e-30]])), axes=[1])
    doubles = np.array([[3e300, -4e300], [0, 0], [np.inf, 1]])
    g.output("double", "ReduceL2", g.input("b", doubles), axes=[1])
    g.output("mean", "ReduceMean", g.input("c", np.int32([2**31 - 1, 2**31 - 3])))
    logits = f32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [-1000, -np.inf], [np.nan, 0]])
    g.output("soft", "ReduceLogSumExp", g.input("d", logits), axes=[1], keepdims=0)
    expected = {
        "single": f32([[5e30], [5e-30]]),
        "double": np.array([[5e300], [0], [np.inf]]),
        "mean": np.int32([2**31 - 2]),
        "soft": f32([1000 + np.log(2), -np.inf, np.inf, -1000, np.nan]),
    }
    assert_same(engine(g.model())(g.feeds), expected, rtol=1e-6, atol=0)


@every_engine
def test_log_softmax_of_a_near_certainty(engine):
    g = Graph()
    x = f32([[0, -30, -25], [7, 7, -np.inf], [1e4, 0, 1], [np.nan, 0, 1]])
    g.output("y", "LogSoftmax", g.input("x", x))
    with np.errstate(invalid="ignore"):
        exact = x - np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=True)
    assert_same(engine(g.model())(g.feeds), {"y": f32(exact)}, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("kind", "count", "attributes", "message"),
    [
        ("BitShift", 2, {"direction": "UP"}, "direction"),
        ("Mod", 2, {"fmod": 2}, "fmod"),
        ("Cast", 1, {"to": TensorProto.FLOAT8E8M0, "round_mode": "even"}, "round_mode"),
        ("BitCast", 1, {"to": TensorProto.INT4}, "width"),
    ],
)
def test_wrong_attributes(kind, count, attributes, message):
    g = Graph(opset=28)
    g.output("y", kind, *[g.input("x", np.uint8([1]))] * count, **attributes)
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.evaluate(g.model(), g.feeds)
