"""Equal nodes of arithmetic on shapes share their ops, and nearly equal ones do not."""

import numpy as np
from onnx import numpy_helper
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime

import nnopt


def test_nodes_that_differ_in_one_thing():
    g = Graph()
    x, y = g.input("x", g.normal(2, 3), ["n", 3]), g.input("y", g.normal(5, 3), ["m", 3])
    for name, tensor, start in (("a", x, 0), ("b", x, 0), ("c", y, 0), ("d", x, 1)):
        shape = g.op("Shape", tensor, start=start)
        g.output(name, "Mul", shape, g.op("Constant", value_int=2))
    shape, step = g.op("Shape", x), g.constant(i64([7, 1]))
    g.output("e", "Sub", shape, step)
    g.output("f", "Sub", step, shape)
    for name, zero in (("g", 0.0), ("h", -0.0)):
        g.output(name, "Div", x, g.op("Constant", value=numpy_helper.from_array(f32(zero))))
    got = nnopt.compile(g.model()).run(g.feeds)
    assert_same(got, run_onnxruntime(g.model(), g.feeds))
    assert not np.shares_memory(got["a"], got["b"])
