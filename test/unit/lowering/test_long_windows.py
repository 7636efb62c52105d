"""Schedules for symbolic sizes that must be far above the typical one."""

from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime

import nnopt


def test_a_window_longer_than_the_typical_size_is_scheduled():
    g = Graph()
    x = g.input("x", g.normal(1, 2, 700), [1, 2, "length"])
    g.output("y", "Conv", x, g.normal(16, 2, 400) / 20, strides=[160])
    assert_same(nnopt.compile(g.model(), 2).run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    module = nnopt.load(g.model())
    nnopt.optimize(module, "layout,fuse,schedule")
    assert "panel" in str(module)
