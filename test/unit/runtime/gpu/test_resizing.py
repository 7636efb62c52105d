"""Calls whose sizes keep changing share one recording, and each still gets its own results."""

import numpy as np
import pytest
from gpu_target import gpu_target
from onnx_graph import Graph, i64
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.runtime.gpu.device import Replay
from nnopt.runtime.gpu.plan import Launch
from nnopt.runtime.gpu.resizing import ResizableRun


def test_sizes_that_change_the_grids_the_versions_and_the_copies():
    g = Graph()
    x = g.input("x", g.normal(1, 96), ["rows", 96])
    g.output("y", "Softmax", g.op("MatMul", x, g.normal(96, 40)))
    g.output("same", "Identity", g.input("z", g.normal(3), ["n"]))
    g.output("picked", "Gather", x, g.input("at", i64([0])), axis=1)
    source = g.model()
    model = nnopt.compile(source, target=gpu_target())
    rows = [3000, 9, 8, 7, 6, 7, 7, 5, 0, 1, 2, 3, 4, 700, 701, 702, 703, 3001, 2, 1, 3, 4]
    for number, count in enumerate(rows):
        feeds = g.feeds | {"x": g.normal(count, 96), "z": g.normal(9 - number // 5)}
        assert_same(model.run(feeds), run_onnxruntime(source, feeds))
    with pytest.raises(nnopt.InputError, match="96"):
        model.run(feeds | {"x": g.normal(5, 96), "at": i64([96])})
    feeds["x"] = g.normal(6, 96)
    np.testing.assert_array_equal(model.run(feeds)["picked"], feeds["x"][:, :1])


def test_an_update_that_is_interrupted_leaves_no_old_size_behind():
    class Interrupted(Replay):
        def replace(self, position, launch):
            if position == 1:
                raise KeyboardInterrupt
            super().replace(position, launch)

    steps, ran = [Launch(name, "n", 1, (), ("n",), 0, False) for name in "ab"], []
    run = ResizableRun([], steps, Interrupted)

    def call(size):
        run.resize({"n": size}, lambda step: [lambda: ran.append((step.kernel, size))])
        run.queue()

    for _ in range(3):
        call(1)
    with pytest.raises(KeyboardInterrupt):
        call(2)
    call(1)
    assert ran[-2:] == [("a", 1), ("b", 1)]
