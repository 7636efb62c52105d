"""What `chain` takes for attention on a GPU, and that a running softmax keeps NaN and infinity."""

import numpy as np
import pytest
from gpu_engines import both_engines
from gpu_schedule_cases import H100, PASSES
from ir_text import kernels, on_machine, optimized
from onnx_graph import Graph, f32
from oracles import assert_same, run_reference

import nnopt

KEYS = 70


def attention(between=lambda g, weights: weights, queries=9, axis=-1, keys=KEYS):
    g = Graph("attention")
    q, k = g.input("q", g.normal(2, queries, 4)), g.input("k", g.normal(2, 4, KEYS), [2, 4, keys])
    mask = g.input("mask", np.zeros((2, queries, KEYS), np.float32), [2, queries, keys])
    weights = g.op("Softmax", g.op("Add", g.op("MatMul", q, k), mask), axis=axis)
    g.output("y", "MatMul", between(g, weights), g.input("v", g.normal(2, KEYS, 5), [2, keys, 5]))
    return g


def without_nan(g, weights, fill=0):
    return g.op("Where", g.op("IsNaN", weights), f32(fill), weights)


def also_an_output(g, weights):
    g.outputs.append(weights)
    return weights


def scheduled(g):
    return optimized(on_machine(nnopt.load(g.model()), H100), PASSES)


@pytest.mark.parametrize("between", [lambda g, weights: weights, without_nan], ids=["", "guarded"])
def test_extreme_scores_and_values(between):
    g = attention(between)
    mask = g.feeds["mask"]
    mask[:, 0], mask[:, 1, :-1], mask[:, 2, 1:] = -np.inf, -np.inf, -np.inf
    mask[:, 3, 66], mask[:, 4, 2], mask[:, 5, 66] = np.nan, np.nan, np.inf
    mask[:, 6], mask[:, 7, 66] = np.finfo(np.float32).min, 50
    g.feeds["v"][1, 3, 0], g.feeds["v"][1, -1, 1] = np.nan, np.inf
    module = scheduled(g)
    assert len(kernels(module)) == 1
    with np.errstate(invalid="ignore"):
        assert_same(nnopt.compile(module, 0).run(g.feeds), run_reference(g.model(), g.feeds))


@both_engines
def test_values_near_the_largest_float_do_not_overflow(engine):
    g = attention()
    g.feeds["q"][0] = 0  # Equal scores make the sum of the weights as large as it can be.
    g.feeds["v"] = np.abs(g.feeds["v"]).clip(1, 3) * np.float32(1e38)
    g.feeds["v"][..., 0] = 1e-36
    expected = run_reference(g.model(), g.feeds)["y"]
    assert np.isfinite(expected).all()
    model = engine(nnopt.load(g.model()), 3)
    assert [kernel.name for kernel in model.kernels] == ["attention"]
    np.testing.assert_allclose(model.run(g.feeds)["y"], expected, rtol=1e-5)


def test_no_keys_give_zeros():
    g = attention(keys="keys")
    module = scheduled(g)
    assert len(kernels(module)) == 1
    empty = {"k": g.normal(2, 4, 0), "mask": g.normal(2, 9, 0), "v": g.normal(2, 0, 5)}
    result = nnopt.compile(module, 0).run(g.feeds | empty)["y"]
    np.testing.assert_array_equal(result, np.zeros((2, 9, 5)))


@pytest.mark.parametrize(
    "settings",
    [
        {"between": also_an_output},
        {"between": lambda g, weights: g.op("Sqrt", weights)},
        {"between": lambda g, weights: without_nan(g, weights, fill=1)},
        {"axis": 1},
        {"queries": 2},
    ],
    ids=["weights are read", "weights change", "another fill", "across queries", "few queries"],
)
def test_other_chains_stay_apart(settings):
    names = [kernel.sym_name.data for kernel in kernels(scheduled(attention(**settings)))]
    assert len(names) >= 3 and "attention" not in names
