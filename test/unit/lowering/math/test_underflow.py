"""What is made of exp underflows gradually, so that a logarithm after it stays finite."""

import numpy as np
import pytest
from engines import ENGINES
from gpu_engines import GPU_ENGINES
from ir_text import numpy_softmax
from onnx_graph import Graph, f32
from oracles import assert_same, run_onnxruntime

import nnopt

X = f32([[0, -80, -87.2, -88, -90, -95, -200, -10_000, -np.inf]] * 2)

everywhere = pytest.mark.parametrize("engine", [*ENGINES, *GPU_ENGINES])


def run(engine, g):
    if engine in GPU_ENGINES:
        return GPU_ENGINES[engine](nnopt.load(g.model()), 2).run(g.feeds)
    return ENGINES[engine](g.model())(g.feeds)


@everywhere
def test_logarithms_of_tiny_results(engine):
    g = Graph()
    x = g.input("x", X)
    for kind in ("Exp", "Softplus"):
        g.output(kind, "Log", g.op(kind, x))
    g.output("shifted", "Log", g.op("Exp", g.op("Sub", x, f32(1))))
    g.output("Softmax", "Log", g.op("Softmax", x))
    with np.errstate(divide="ignore"):
        expected = run_onnxruntime(g.model(), g.feeds) | {"Softmax": np.log(f32(numpy_softmax(X)))}
    assert_same(run(engine, g), expected)


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("is_output", [False, True])
def test_only_the_weights_of_attention_are_flushed(level, is_output):
    g = Graph()
    shares = (g.output if is_output else lambda _, *args: g.op(*args))(
        "shares", "Softmax", g.input("x", X)
    )
    g.output("y", "MatMul", shares, g.input("v", np.eye(9, dtype=np.float32)))
    exact = numpy_softmax(X)
    expected = exact if is_output else np.where(exact < 1.7e-38, 0, exact)
    got = nnopt.compile(g.model(), level).run(g.feeds)["y"]
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=2e-45)


@pytest.mark.parametrize("level", [0, 1, 3])
def test_a_logarithm_near_a_product_sees_tiny_shares(level):
    g, x = Graph(), X[:, :6]
    given, v = g.input("x", x), g.input("v", np.eye(6, dtype=np.float32))

    def shares(shift):
        return g.op("Softmax", g.op("Add", given, f32(shift)))

    g.output("before", "MatMul", g.op("Log", shares(1)), v)
    g.output("after", "Log", g.op("MatMul", shares(2), v))
    g.output("beside", "Add", g.op("MatMul", given, v), g.op("Log", shares(3)))
    logs = np.log(f32(numpy_softmax(x)))
    expected = {"before": logs, "after": logs, "beside": x + logs}
    assert_same(nnopt.compile(g.model(), level).run(g.feeds), expected)
