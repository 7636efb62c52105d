"""Operators that read and write at positions from data, with symbolic sizes and bad positions."""

import numpy as np
import pytest
from engines import ENGINES, check, every_engine
from onnx_graph import Graph, f32, i64
from oracles import run_reference

import nnopt


def positions(g, rows, columns, count):
    return {
        "x": g.normal(rows, columns, 2),
        "at": g.integers(-columns, columns - 1, np.int64, rows, count, 1),
        "new": g.normal(rows, count, 1),
    }


@every_engine
def test_gathers_and_scatters_serve_every_size(engine):
    g = Graph(opset=18)
    feeds = positions(g, 3, 4, 9)
    x = g.input("x", feeds["x"], ["rows", "columns", 2])
    at, new = (g.input(name, feeds[name], ["rows", "count", 1]) for name in ("at", "new"))
    g.output("elements", "GatherElements", x, at, axis=1)
    g.output("slices", "GatherND", x, at, batch_dims=1)
    for reduction in ("none", "add", "mul", "max"):
        g.output(reduction, "ScatterElements", x, at, new, axis=-2, reduction=reduction)
    check(engine, g, positions(g, 1, 37, 50), positions(g, 2, 1, 1))


@every_engine
def test_repeated_slices_accumulate(engine):
    g = Graph(opset=18)
    at = g.input("at", g.integers(-2, 1, np.int64, 30, 2), ["count", 2])
    new = g.input("new", g.normal(30, 19), ["count", 19])
    g.output("y", "ScatterND", g.input("x", g.normal(2, 3, 19)), at, new, reduction="add")
    check(engine, g, {"at": i64(np.zeros((0, 2))), "new": g.normal(0, 19)})


@every_engine
def test_masks_and_running_totals_serve_every_size(engine):
    g = Graph()
    x = g.input("x", g.normal(4, 3), ["n", "m"])
    lengths = g.input("lengths", i64([4, 1, 2]), ["m"])
    g.output("lower", "Trilu", x, g.input("k", i64(-1)), upper=0)
    g.output("eye", "EyeLike", x, k=1)
    g.output("sums", "CumSum", x, i64(-2), exclusive=1, reverse=1)
    g.output("reversed", "ReverseSequence", x, lengths)
    g.output(
        "hot", "OneHot", g.op("Neg", lengths), g.input("depth", i64([3])), f32([-1, 2]), axis=0
    )
    check(engine, g, {"x": g.normal(1, 2), "lengths": i64([1, 1]), "k": i64(7), "depth": i64([6])})


@every_engine
def test_losses_serve_every_batch(engine):
    g = Graph()
    scores = g.input("scores", g.normal(4, 5) * 30, ["batch", 5])
    labels, weights = g.input("labels", i64([0, -100, 4, 4]), ["batch"]), g.uniform(0.5, 2, 5)
    g.output("entropy", "SoftmaxCrossEntropyLoss", scores, labels, weights, ignore_index=-100)
    g.output("picked", "NegativeLogLikelihoodLoss", scores, labels, ignore_index=-100)
    check(engine, g, {"scores": g.normal(1, 5), "labels": i64([2])}, oracle=run_reference)


@pytest.mark.parametrize("engine", ["evaluate", "O3"])
@pytest.mark.parametrize(
    ("kind", "good", "bad", "rest"),
    [
        ("GatherElements", [[0, 1, 1]], [[0, 2, 1]], []),
        ("GatherND", [[0, 2]], [[0, 3]], []),  # Its offset is still inside the tensor.
        ("ScatterElements", [[0]], [[-3]], [f32([[1]])]),
        ("ScatterND", [[1, 0]], [[1, -4]], [f32([1])]),
        ("ReverseSequence", [2, 1, 2], [2, 3, 2], []),
        ("NegativeLogLikelihoodLoss", [2, 0], [3, 0], []),
    ],
)
def test_a_position_out_of_range_names_the_node(engine, kind, good, bad, rest):
    g = Graph()
    g.output("culprit", kind, g.input("x", g.normal(2, 3)), g.input("at", i64(good)), *rest)
    run = check(ENGINES[engine], g)
    with pytest.raises(nnopt.InputError, match="'culprit'"):
        run(g.feeds | {"at": i64(bad)})
