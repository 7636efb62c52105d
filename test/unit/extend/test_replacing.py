"""Querying a graph, and replacing several of its tensors at once."""

import numpy as np
import pytest
from ir_text import parse
from onnx_graph import Graph
from oracles import assert_near_in_norm, assert_same, run_onnxruntime
from xdsl.passes import ModulePass

import nnopt
from bench.models import MODELS
from nnopt.dialects import storage
from nnopt.extend import (
    GraphPass,
    Tensor,
    apply_rewrites,
    concat,
    constant,
    flops_of,
    index,
    nn,
    replace_tensors,
    rewrite,
    value_of,
)


def edit(module, function):
    """Runs `function(graph, results)` as a pass, with the results of the ops by source node."""

    class Edit(GraphPass):
        name = "edit"

        def transform(self, graph):
            function(graph, {x: Tensor(op.result) for op in graph.ops() for x in op.sources})

    nnopt.optimize(module, [Edit])
    return module


def parallel():
    """Each product's weights are defined only after the previous product has been read."""
    g = Graph()
    x = g.input("x", g.normal(3, 8), ["n", 8])
    for name, width in (("q", 4), ("k", 5)):
        weights = g.op("Neg", g.input(f"w{name}", g.normal(8, width)), name=f"neg_{name}")
        g.output(f"relu_{name}", "Relu", g.op("MatMul", x, weights, name=name))
    return g


def test_queries():
    def look(graph, results):
        q, k = graph.ops(nn.MatmulOp)
        x = Tensor(graph.inputs["x"])
        x + 1  # An op that is not in the graph is no user.
        assert (x.producer, set(x.users), results["q"].producer) == (None, {q, k}, q)
        assert [op.name for op in Tensor(graph.outputs["relu_q"]).users] == ["func.return"]
        assert (q.sources, q.bias, q.parameters) == (("q",), None, {"widening": False})
        assert results["k"].shape == (index.symbol("n"), 5) and value_of(k.weights) is None
        assert flops_of(k) == 2 * 8 * 5 * index.symbol("n")

    module = edit(nnopt.load(parallel().model()), look)
    assert "nn.add" not in storage.to_text(module)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda graph, t: graph.ops("nn.matmul"), "takes a class of ops"),
        (lambda graph, t: graph.set_outputs({"y": t["q"]}), "takes values by name"),
        (lambda graph, t: replace_tensors([t["q"]]), "takes a dict"),
        (lambda graph, t: replace_tensors({t["q"].producer: t["q"]}), "not a MatmulOp"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, message):
    with pytest.raises(nnopt.UsageError, match=rf"{message}.*\(test_replacing.py:\d+\)"):
        edit(nnopt.load(parallel().model()), mistake)


def test_what_a_replacement_needs_is_moved_up_and_the_flops_follow():
    def merge(graph, results):
        merged = Tensor(graph.inputs["x"]) @ concat([results["neg_q"], results["neg_k"]], 1)
        replace_tensors(
            dict(zip([results["q"], results["k"]], merged.split([4, 5], 1), strict=True))
        )

    g = parallel()
    module = edit(nnopt.load(g.model()), merge)
    (product,) = nn.Graph.of(module).ops(nn.MatmulOp)
    assert product.sources == ("q", "k")
    assert [op.sources for op in nn.Graph.of(module).ops(nn.SliceOp)] == [("q",), ("k",)]
    assert_same(nnopt.compile(module).run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    before, after = (nnopt.inspect(x, dims={"n": 3}) for x in (g.model(), module))
    assert after["operations"] == before["operations"]


def test_a_tensor_is_replaced_by_a_function_of_itself_and_outputs_are_added():
    def change(graph, results):
        x = Tensor(graph.inputs["x"])
        replace_tensors({x: x * 2, results["k"]: results["k"] + 1})
        graph.set_outputs({**graph.outputs, "extra": abs(results["neg_q"]).value})

    g = parallel()
    x, wq, wk = g.feeds.values()
    expected = [np.maximum(2 * x @ -wq, 0), np.maximum(2 * x @ -wk + 1, 0), abs(wq)]
    got = nnopt.compile(edit(nnopt.load(g.model()), change)).run(g.feeds)
    assert_same(got, dict(zip(["relu_q", "relu_k", "extra"], expected, strict=True)))


def test_a_plain_xdsl_pass_builds_too():
    class Double(ModulePass):
        name = "double"

        def apply(self, ctx, op):
            last = nn.Graph.of(op).terminator
            last.operands[0] = (Tensor(last.operands[0]) * 2).value

    g = parallel()
    expected = run_onnxruntime(g.model(), g.feeds)
    expected["relu_q"] *= 2
    assert_same(nnopt.compile(g.model(), passes=[Double]).run(g.feeds), expected)


CONTROL = """
func.func @main(%x: !nn.tensor<f32[4]>, %c: !nn.tensor<i1[]>, %n: !nn.tensor<i64[]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[4]>, !nn.tensor<i64[@m]>) {
  %a = nn.neg %x : f32[4] loc("a")
  %b = nn.relu %a : f32[4] loc("b")
  %choice = nn.if (%c) {
    %one = nn.constant [1.0] : f32[]
    %t = nn.add %b, %one : f32[4] loc("t")
    nn.yield %t
  } {
    %f = nn.exp %b : f32[4] loc("f")
    nn.yield %f
  }
  %z = nn.abs %choice : f32[4] loc("z")
  %p = nn.tanh %x : f32[4] loc("p")
  %r = nn.sqrt %p : f32[4] loc("r")
  nn.bind @m = %n
  %i = nn.iota {count = @m} : i64[@m] loc("i")
  func.return %z, %r, %i : !nn.tensor<f32[4]>, !nn.tensor<f32[4]>, !nn.tensor<i64[@m]>
}
"""  # noqa: E501


def counted(t):
    return t["i"].reduce("sum", 0).cast("float32")


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        (lambda t: {t["a"]: t["a"][:2]}, r"node 'a' \(nn.neg\), which is f32\[4\], with f32\[2\]"),
        (lambda t: {t["a"]: t["a"].cast("float64")}, r"with f64\[4\]"),
        (lambda t: {t["a"]: t["b"] * 2}, r"replace .*'a'.* depends on node 'b'"),
        (lambda t: {t["p"]: t["a"] * 2, t["a"]: t["b"]}, "depends on node 'b'"),
        (lambda t: {t["a"]: t["r"], t["p"]: t["b"]}, "depends on node '[br]'"),
        (lambda t: {t["z"]: t["t"]}, "'t'.* inside another loop, branch or model"),
        (lambda t: {t["f"]: t["t"] + 1}, "'t'.* inside another"),
        (lambda t: {t["a"]: t["z"] + 1}, "nn.if, which comes later and cannot be moved"),
        (lambda t: {t["p"]: t["a"] + counted(t)}, "needs the size @m"),
    ],
)
def test_an_impossible_replacement_is_refused_and_changes_nothing(replacements, message):
    def attempt(graph, results):
        with pytest.raises(nnopt.ModelError, match=message):
            replace_tensors(replacements(results))

    assert storage.to_text(edit(parse(CONTROL), attempt)) == storage.to_text(parse(CONTROL))


@pytest.mark.parametrize("condition", [True, False])
def test_replacing_inside_branches(condition):
    def change(graph, t):
        one = t["t"].producer.rhs  # It is defined in the other branch.
        replace_tensors(
            {t["t"]: t["b"] + t["p"], t["f"]: t["b"] - one, t["r"]: t["a"] + counted(t)}
        )

    x = np.array([-2, -1, 1, 3], np.float32)
    model = nnopt.compile(edit(parse(CONTROL), change))
    z, r, _ = model.run(
        dict(zip([s.name for s in model.inputs], [x, condition, 4], strict=True))
    ).values()
    b = np.maximum(-x, 0)
    np.testing.assert_allclose(z, abs(b + np.tanh(x) if condition else b - 1), 1e-5)
    np.testing.assert_allclose(r, 6 - x)


def test_a_tensor_that_has_been_replaced_is_not_used_again():
    def reuse(graph, t):
        replace_tensors({t["p"]: t["a"]})
        with pytest.raises(nnopt.UsageError, match="not in the graph"):
            replace_tensors({t["p"]: t["b"]})
        replace_tensors({t["r"]: t["p"] + 1})

    with pytest.raises(nnopt.ModelError, match=r"replaced already \(test_replacing.py:\d+\)"):
        edit(parse(CONTROL), reuse)


def test_rewrites_use_what_the_pass_built_but_do_not_replace_by_themselves():
    def with_rewrites(graph, t):
        half = constant(0.5, "float32")

        @rewrite
        def halve(op: nn.ExpOp | nn.SqrtOp):
            return Tensor(op.input) * half

        apply_rewrites(graph, [halve])

    assert storage.to_text(edit(parse(CONTROL), with_rewrites)).count("nn.mul") == 2

    @rewrite
    def wrong(op: nn.ExpOp):
        replace_tensors({op.result: op.input})

    with pytest.raises(nnopt.UsageError, match=r"returns its replacement instead \(test_repl"):
        nnopt.optimize(parse(CONTROL), [wrong])


def test_the_example_merges_attention_in_minilm(load_example):
    model = MODELS["minilm"]
    plain = nnopt.inspect(model.path(), opt_level=1, shapes=model.shapes)
    load_example("merge_products.py")
    compiled = nnopt.compile(model.path())
    for shape in [(1, 128), (2, 37)]:
        feeds = model.draw_inputs(dict.fromkeys(model.shapes, shape), np.random.default_rng(1))
        assert_near_in_norm(compiled.run(feeds), run_onnxruntime(model.path(), feeds))

    merged = nnopt.inspect(model.path(), opt_level=1, shapes=model.shapes)
    assert merged["operations"] == plain["operations"]
    fates = [{x["name"]: x["fate"] for x in report["nodes"]} for report in (plain, merged)]
    assert fates[0] == fates[1]
    products = [
        sum(op["op"] == "matmul" for kernel in report["kernels"] for op in kernel["ops"])
        for report in (plain, merged)
    ]
    assert products[0] - products[1] == 2 * 6  # Three become one, in each layer.


def test_rewrites_leave_alone_the_ops_that_are_not_in_the_graph_yet():
    @rewrite
    def negate_by_product(op: nn.NegOp):
        return Tensor(op.input) * -1

    def change(graph, results):
        pending = -results["neg_q"]
        apply_rewrites(graph, [negate_by_product])
        graph.set_outputs({"y": pending.value})

    g = parallel()
    assert_same(nnopt.evaluate(edit(nnopt.load(g.model()), change), g.feeds), {"y": g.feeds["wq"]})


def test_a_loops_argument_cannot_be_read_after_the_loop():
    module = parse("""
    func.func @main(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
      %y = nn.for [3] (%x) {
      ^bb0(%i: !nn.tensor<i64[]>, %carried: !nn.tensor<f32[2]>):
        %next = nn.neg %carried : f32[2]
        nn.yield %next
      }
      func.return %y : !nn.tensor<f32[2]>
    }""")

    def change(graph, results):
        graph.set_outputs({"y": graph.ops(nn.NegOp)[0].input, "z": graph.outputs["output0"]})

    with pytest.raises(nnopt.ModelError, match="uses a value before it is defined"):
        edit(module, change)
