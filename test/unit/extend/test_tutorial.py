"""The op and the rewrite that docs/extending.md builds."""

import re

import numpy as np
import pytest
from onnx import helper
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.extend import define_op, nn


def swish(x, beta=1.0):
    return x / (1 + np.exp(-beta * x))


def spelled_out():
    g = Graph()
    x = g.op("MatMul", g.input("x", g.normal(5, 8)), g.normal(8, 70))
    g.output("y", "Mul", x, g.op("Sigmoid", x))
    z = g.input("z", g.normal(3, 70))
    g.output("alone", "Mul", g.op("Sigmoid", z), z)
    return g


def with_custom_node(dtype=np.float32, **attributes):
    g = Graph()
    x = g.input("x", g.normal(3, 70).astype(dtype))
    g.output("y", "Swish", x, domain="com.example", **attributes)
    model = g.model()
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    return model, g.feeds


@pytest.mark.parametrize("level", [1, 3])
def test_the_pass_runs_in_the_levels(example, level):
    nnopt.load_plugin(example)
    g = spelled_out()
    model = nnopt.compile(g.model(), level)
    kinds = sorted([op["op"] for op in call.ops] for call in model.kernels)
    assert kinds == [["example.swish"], ["matmul", "example.swish"]]
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.parametrize("target", ["cpu", "opencl", "riscv32"])
def test_the_op_is_bound_to_onnx_and_runs_on_every_target(example, target):
    model, feeds = with_custom_node(beta=1.5)
    with pytest.raises(nnopt.UnsupportedError, match=r"com\.example\.Swish"):
        nnopt.load(model)
    nnopt.load_plugin(example)
    expected = {"y": swish(feeds["x"], 1.5)}
    assert_same(nnopt.evaluate(model, feeds), expected)
    try:
        compiled = nnopt.compile(model, target=target)
    except (nnopt.DeviceError, nnopt.UnsupportedError) as error:
        if "install" not in str(error):
            raise
        pytest.skip(str(error))
    assert_same(compiled.run(feeds), expected)


def test_the_references_op_reduces_each_row_once(example, tmp_path):
    page = (example.parents[2] / "docs" / "plugin-api.md").read_text()
    (block,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "UnitRows" in x]
    (tmp_path / "rows.py").write_text(block)
    nnopt.load_plugin(tmp_path / "rows.py")
    g = Graph()
    x = g.input("x", g.normal(3, 70), ["n", 70])
    g.output("y", "Relu", g.op("UnitRows", x, domain="com.example", epsilon=0.5))
    model, rows = g.model(), g.feeds["x"]
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    expected = np.maximum(rows / np.sqrt((rows**2).sum(1, keepdims=True) + 0.5), 0)
    assert_same(nnopt.compile(model).run(g.feeds), {"y": expected})
    assert nnopt.inspect(model, dims={"n": 3})["operations"] < 5 * rows.size


@pytest.mark.parametrize("formula", [lambda x: x if x > 0 else x / 10, lambda x: max(x, 0)])
def test_a_formula_that_branches_in_python_is_refused(formula):
    @define_op(onnx="com.example.Swish")
    class LeakyOp(nn.UnaryOp):
        name = "example.leaky"
        scalar = staticmethod(formula)

    with pytest.raises(nnopt.ModelError, match="cannot branch on an element"):
        nnopt.load(with_custom_node()[0])


def test_the_op_takes_half_precision(example):
    nnopt.load_plugin(example)
    model, feeds = with_custom_node(np.float16)
    expected = swish(feeds["x"].astype(np.float32)).astype(np.float16)
    np.testing.assert_array_max_ulp(got := nnopt.compile(model)(feeds["x"]), expected, 1)
    assert got.dtype == np.float16


def test_ir_that_needs_a_plugin_says_so(cli, example):
    model = example.parent / "tests" / "swish_op.mlir"
    assert "load that with --plugin" in cli(model, status=1).err


def test_an_attribute_that_the_op_lacks_is_refused(example):
    nnopt.load_plugin(example)
    with pytest.raises(nnopt.UnsupportedError, match="gamma"):
        nnopt.load(with_custom_node(gamma=2.0)[0])


def test_the_op_is_bound_to_tensorflow(example):
    tf = pytest.importorskip("tensorflow")
    nnopt.load_plugin(example)
    graph, kind = tf.compat.v1.GraphDef(), {"type": tf.float32.as_datatype_enum}
    shape = {"shape": {"dim": [{"size": 9}]}}
    graph.node.add(name="x", op="Placeholder", attr={"dtype": kind, "shape": shape})
    graph.node.add(name="a", op="ExampleSwish", input=["x"], attr={"T": kind, "beta": {"f": 2}})
    graph.node.add(name="b", op="ExampleSwish", input=["a"])
    x = np.linspace(-3, 3, 9, dtype=np.float32)
    np.testing.assert_allclose(nnopt.compile(graph)(x), swish(swish(x, 2)), rtol=1e-5)
