"""Functions that a model defines for itself."""

import numpy as np
import pytest
from engines import check, every_engine
from onnx import AttributeProto, helper
from onnx_graph import Graph, f32, i64

import nnopt
from nnopt.dialects.debug_info import provenance

LOCAL = {"domain": "local"}
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def node(kind, inputs, outputs, **attributes):
    return helper.make_node(kind, inputs.split(), outputs.split(), **attributes)


def referring(node, attribute, to):
    node.attribute.append(AttributeProto(name=attribute, ref_attr_name=to, type="FLOAT"))
    return node


def function(name, inputs, outputs, *nodes, **options):
    return helper.make_function(
        "local", name, inputs.split(), outputs.split(), nodes, OPSETS, **options
    )


def model_with(*functions):
    g = Graph()
    g.functions, g.ir_version = list(functions), 10
    g.input("x", g.normal(4, 3), ["n", 3])
    return g


LEAK = function(
    "Leak",
    "x",
    "y",
    referring(node("LeakyRelu", "x", "y"), "alpha", "slope"),
    attribute_protos=[helper.make_attribute("slope", 0.5)],
)
TWICE = function(
    "Twice",
    "x",
    "y",
    referring(node("Leak", "x", "t0", **LOCAL), "slope", "first"),
    node("Leak", "t0", "y", slope=3.0, **LOCAL),
    attributes=["first"],
)


@every_engine
def test_attributes_pass_through_nested_calls(engine):
    g = model_with(LEAK, TWICE)
    g.output("default", "Leak", "x", **LOCAL)
    g.output("y", "Twice", g.op("Twice", "x", first=0.1, **LOCAL), first=7.0, **LOCAL)
    check(engine, g, {"x": g.normal(9, 3)})


@every_engine
def test_inputs_and_outputs_may_be_left_out(engine):
    clip = node("Clip", "x low high", "clipped")
    g = model_with(
        function("Both", "x low high", "negated clipped", node("Neg", "x", "negated"), clip)
    )
    g.output("p", "Both", "x", **LOCAL)
    g.nodes.append(helper.make_node("Both", ["x", "", g.constant(f32(0.2))], ["", "q"], **LOCAL))
    g.outputs.append("q")
    check(engine, g, oracle=lambda _, x: {"p": -x["x"], "q": np.minimum(x["x"], f32(0.2))})


@every_engine
def test_a_loop_in_a_function_calls_a_function(engine):
    body = Graph().inner("body", i=(np.int64, []), go=(bool, []), state=(np.float32, None))
    graph = body.giving("go", body.op("Add", body.op("Leak", "state", slope=0.3, **LOCAL), "x"))
    loop = helper.make_node("Loop", ["count", "", "x"], ["y"], body=graph)
    g = model_with(LEAK, function("Repeat", "x count", "y", loop))
    g.output("y", "Repeat", g.op("Neg", "x"), g.input("count", i64(3)), **LOCAL)
    check(engine, g, {"count": i64(0)})


def test_overloads_are_told_apart():
    g = model_with(
        *(function("F", "x", "y", node(k, "x", "y"), overload=k) for k in ("Abs", "Neg"))
    )
    g.output("y", "F", g.op("F", "x", overload="Abs", **LOCAL), overload="Neg", **LOCAL)
    assert np.array_equal(nnopt.compile(g.model())(**g.feeds), -abs(g.feeds["x"]))


def test_ops_are_traced_to_the_call_and_the_node_inside():
    g = model_with(LEAK, TWICE)
    g.output("call", "Twice", "x", first=0.1, **LOCAL)
    assert provenance.sources(*nnopt.load(g.model()).walk()) == ("call/t0/y", "call/y/y")


def test_a_standard_function_under_the_domains_long_name():
    g = Graph(opset=20)
    g.output("y", "Mish", g.input("x", g.normal(5)), domain="ai.onnx")
    x = g.feeds["x"]
    np.testing.assert_allclose(nnopt.compile(g.model())(x), x * np.tanh(np.log1p(np.exp(x))), 1e-5)


@pytest.mark.parametrize("calls", [{"A": "A"}, {"A": "B", "B": "A"}], ids=["direct", "mutual"])
def test_recursion_is_refused(calls):
    g = model_with(*(function(a, "x", "y", node(b, "x", "y", **LOCAL)) for a, b in calls.items()))
    g.output("y", "A", "x", **LOCAL)
    with pytest.raises(nnopt.UnsupportedError, match="calls itself"):
        nnopt.load(g.model())


def test_a_standard_function_may_be_inlined_at_the_deepest_level():
    calls = (
        function(f"F{n}", "x", "y", node(f"F{n - 1}", "x", "y", **LOCAL)) for n in range(1, 32)
    )
    g = model_with(
        function("F0", "x", "y", node("MeanVarianceNormalization", "x", "y", axes=[0])), *calls
    )
    g.output("y", "F31", "x", **LOCAL)
    x = g.feeds["x"]
    got = nnopt.evaluate(nnopt.load(g.model()), g.feeds)["y"]
    np.testing.assert_allclose(got, (x - x.mean(0)) / x.std(0), atol=1e-4)


def test_calls_that_double_at_every_level_are_refused():
    def doubling(n):
        halves = node(f"F{n - 1}", "x", "t", **LOCAL), node(f"F{n - 1}", "t", "y", **LOCAL)
        return function(f"F{n}", "x", "y", *halves)

    g = model_with(function("F0", "x", "y", node("Neg", "x", "y")), *map(doubling, range(1, 30)))
    g.output("y", "F29", "x", **LOCAL)
    with pytest.raises(nnopt.UnsupportedError, match="over 1,000,000 nodes"):
        nnopt.load(g.model())


def test_a_function_cannot_see_its_callers_tensors():
    g = model_with(function("Peek", "a", "y", node("Add", "a x", "y")))
    g.output("y", "Peek", "x", **LOCAL)
    with pytest.raises(nnopt.ModelError, match="reads 'x'"):
        nnopt.load(g.model())


def test_too_many_inputs():
    g = model_with(LEAK)
    g.output("y", "Leak", "x", "x", **LOCAL)
    with pytest.raises(nnopt.ModelError, match="at most 1 input"):
        nnopt.load(g.model())


def test_unsupported_operators_are_listed_from_functions_and_branches_too():
    g = model_with(function("Wrap", "x", "y", node("Blur", "x", "y", name="inside")))
    arm = g.inner("arm")
    graph = arm.giving(arm.op("Sharpen", "x", name="branch"))
    chosen = g.op("If", g.input("flag", np.array(True)), then_branch=graph, else_branch=graph)
    g.output("y", "Warp", chosen, g.op("Wrap", "x", **LOCAL))
    listed = r"Sharpen \(nodes? 'branch'.*Blur \(node 'inside'\); Warp \(node 'y'\)"
    with pytest.raises(nnopt.UnsupportedError, match=listed):
        nnopt.load(g.model())
