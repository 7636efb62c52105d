"""A long scan, colliding updates and joined launches on the device itself, where threads race."""

import numpy as np
from gpu_target import gpu_target
from onnx_graph import Graph, i64

import nnopt


def check(g, expected):
    model = nnopt.compile(g.model(), target=gpu_target())
    for _ in range(3):  # The second run records its launches, and the third replays them.
        for found, wanted in zip(model.run(g.feeds).values(), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_a_long_sum():
    g = Graph("sums")
    x = g.integers(-3, 3, np.float32, 100_000)  # Every order of addition gives these exactly.
    g.output("y", "CumSum", g.input("x", x), i64(0))
    check(g, [np.cumsum(x)])


def test_updates_that_collide():
    g = Graph("scatter", opset=18)
    x, updates = g.integers(-9, 9, np.float32, 300), g.integers(-9, 9, np.float32, 20_000)
    places = g.integers(-300, 299, np.int64, updates.size)
    inputs = g.input("x", x), g.input("places", places), g.input("updates", updates)
    g.output("y", "ScatterElements", *inputs, reduction="add")
    np.add.at(expected := x.copy(), places, updates)
    check(g, [expected])


def test_a_split_with_the_most_arguments_that_a_launch_joins():
    g = Graph("split")
    x, names = g.normal(130), " ".join(f"y{n}" for n in range(130))
    g.outputs += g.ops(names, "Split", g.input("x", x), i64([1] * 130))
    check(g, x[:, None])
