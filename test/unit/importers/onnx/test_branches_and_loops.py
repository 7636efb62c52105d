"""If, Loop and Scan against onnxruntime. One compilation serves all the inputs of a test."""

import numpy as np
import pytest
from engines import check, every_engine, one_program
from onnx import TensorProto
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime

import nnopt

YES, NO = np.array(True), np.array(False)
HEADER = {"i": (np.int64, []), "go": (bool, [])}
FLOATS = (np.float32, None)


def branches(g, if_true, if_false, name=""):
    """Each function is given a graph, and gives the names of its outputs."""
    yes, no = g.inner(f"yes{name}"), g.inner(f"no{name}")
    return {"then_branch": yes.giving(*if_true(yes)), "else_branch": no.giving(*if_false(no))}


def total(g, x):
    return g.op("ReduceSum", x, keepdims=0)


def rows(g, *counts):
    return [{"x": g.normal(count, 3)} for count in counts]


def trips(*counts):
    return [{"count": i64(count)} for count in counts]


def with_rows(name="net"):
    g = Graph(name)
    g.input("x", g.normal(4, 3), ["n", 3])
    return g


class TestIf:
    @every_engine
    def test_branches_use_the_values_around_them(self, engine):
        g = with_rows()
        outer, weights = g.op("Tanh", "x"), g.constant(g.normal(3, 3))
        arms = branches(
            g,
            lambda b: [b.op("MatMul", outer, weights), "x"],
            lambda b: [b.op("Add", "x", b.normal(3)), outer],
        )
        g.outputs = g.ops("y z", "If", g.op("Greater", total(g, "x"), f32(0)), **arms)
        check(one_program(engine), g, {"x": f32([[1, 2, 3]])}, {"x": -np.ones((7, 3), "f4")})

    @every_engine
    def test_nested(self, engine):
        g = with_rows()
        first, second = g.input("first", YES), g.input("second", YES.reshape(1))

        def inner(b):
            local = b.op("Exp", "x")
            arms = branches(b, lambda c: [c.op("Sub", local, "x")], lambda c: [local], "_inner")
            return [b.op("If", second, **arms)]

        g.output("y", "If", first, **branches(g, inner, lambda b: [b.op("Neg", "x")]))
        check(one_program(engine), g, {"first": NO}, {"second": NO.reshape(1)})

    @every_engine
    def test_branches_of_different_sizes(self, engine):
        g = with_rows()
        arms = branches(
            g, lambda b: [b.op("Concat", "x", "x", axis=0)], lambda b: [b.op("Transpose", "x")]
        )
        g.output("y", "Softmax", g.op("If", g.input("flag", YES), **arms))
        check(one_program(engine), g, {"flag": NO}, *rows(g, 0, 9))

    @every_engine
    def test_a_size_found_inside_a_branch(self, engine):
        g = with_rows()
        count = g.input("count", i64([2]))
        arms = branches(g, lambda b: [b.op("Slice", "x", i64([0]), count)], lambda b: ["x"])
        g.output("y", "If", g.input("flag", YES), **arms)
        check(one_program(engine), g, {"flag": NO}, *trips([0], [-1], [9]))

    @every_engine
    def test_branches_of_different_ranks(self, engine):
        """This is how PyTorch exports `squeeze(0)` on a dimension that is not fixed."""
        g = with_rows()
        is_one = g.op("Equal", g.op("Gather", g.op("Shape", "x"), i64(0)), i64(1))
        arms = branches(g, lambda b: [b.op("Squeeze", "x", i64([0]))], lambda b: ["x"])
        g.output("y", "If", is_one, **arms)
        check(engine, g, *rows(g, 1, 2, 1))

    @every_engine
    def test_only_the_branch_taken_can_fault(self, engine):
        g = with_rows()
        at = g.input("at", i64(9))
        arms = branches(
            g,
            lambda b: [b.op("Gather", "x", at, name="pick")],
            lambda b: [b.op("Gather", "x", i64(0))],
        )
        g.output("y", "If", g.input("flag", NO), **arms)
        run = check(one_program(engine), g)
        with pytest.raises(nnopt.InputError, match=r"'pick'.*9"):
            run(g.feeds | {"flag": YES})

    def test_a_constant_condition_leaves_no_branch(self):
        g = with_rows()
        arms = branches(g, lambda b: [b.op("Exp", "x")], lambda b: [b.op("Neg", "x")])
        g.output("y", "If", NO, **arms)
        names = {op.name for op in nnopt.load(g.model()).walk()}
        assert names & {"nn.if", "nn.exp", "nn.neg"} == {"nn.neg"}

    def test_branches_must_give_as_many_outputs(self):
        g = with_rows()
        g.output("y", "If", g.input("flag", YES), **branches(g, lambda b: "x", lambda b: "xx"))
        with pytest.raises(nnopt.ModelError, match=r"'y' \(If\).*same number of outputs"):
            nnopt.compile(g.model())


class TestLoop:
    @every_engine
    def test_counted_with_scan_outputs(self, engine):
        g = with_rows()
        outer = g.op("Sigmoid", "x")
        body = g.inner("body", **HEADER, state=FLOATS)
        step = body.op("Cast", "i", to=TensorProto.FLOAT)
        mixed = body.op("Add", body.op("MatMul", "state", g.normal(3, 3) / 2), outer)
        graph = body.giving("go", body.op("Sub", mixed, step), "state", "i")
        g.outputs = g.ops("y states steps", "Loop", g.input("count", i64(3)), YES, "x", body=graph)
        run = check(one_program(engine), g, *trips(1, 6), *rows(g, 1, 11))
        nothing = {"y": g.feeds["x"], "states": np.zeros((0, 4, 3), "f4"), "steps": i64([])}
        for change in trips(0, -2):
            assert_same(run(g.feeds | change), nothing)

    @every_engine
    @pytest.mark.parametrize("limit", ["", "count"])
    def test_until_a_condition_fails(self, engine, limit):
        g = with_rows()
        g.input("count", i64(3))
        body = g.inner("body", **HEADER, state=FLOATS)
        doubled = body.op("Add", "state", "state")
        small = body.op("Less", total(body, doubled), f32(500))
        graph, start = body.giving(small, doubled, total(body, doubled)), g.op("Abs", "x")
        g.outputs = g.ops("y sums", "Loop", limit, g.input("enter", YES), start, body=graph)
        run = check(one_program(engine), g, *trips(1, 100), *rows(g, 40))
        assert_same(run(g.feeds | {"enter": NO}), {"y": abs(g.feeds["x"]), "sums": f32([])})

    @every_engine
    def test_carried_values_that_change_places(self, engine):
        g = with_rows()
        body = g.inner("body", **HEADER, a=FLOATS, b=FLOATS, c=FLOATS)
        graph = body.giving("go", "b", body.op("Add", "a", "c"), "a")
        starts = ["x", g.op("Neg", "x"), g.op("Exp", "x")]
        g.outputs = g.ops("p q r", "Loop", g.input("count", i64(5)), "", *starts, body=graph)
        check(one_program(engine), g, *trips(0, 1, 2))

    @every_engine
    def test_nested_with_a_branch_and_an_inner_count_that_varies(self, engine):
        g = with_rows()
        outer = g.inner("outer", **HEADER, state=FLOATS)
        inner = outer.inner("inner", j=(np.int64, []), on=(bool, []), part=FLOATS)
        odd = inner.op("Equal", inner.op("Mod", inner.op("Add", "i", "j"), i64(2)), i64(1))
        arms = branches(
            inner, lambda b: [b.op("Add", "part", "x")], lambda b: [b.op("Sin", "part")]
        )
        graph = inner.giving("on", inner.op("If", odd, **arms))
        graph = outer.giving("go", outer.op("Loop", "i", "", "state", body=graph), "state")
        g.outputs = g.ops("y states", "Loop", g.input("count", i64(5)), "", "x", body=graph)
        check(one_program(engine), g, *trips(1, 8), *rows(g, 2))

    @every_engine
    def test_a_size_that_changes_inside_the_body_only(self, engine):
        g = with_rows()
        body = g.inner("body", **HEADER)
        prefix = body.op("Slice", "x", i64([0]), body.op("Reshape", "i", i64([1])))
        graph = body.giving("go", total(body, prefix))
        g.output("y", "Loop", g.input("count", i64(6)), "", body=graph)
        check(one_program(engine), g, *trips(1), *rows(g, 300))

    @every_engine
    @pytest.mark.parametrize("count", [i64(3), "count"], ids=["constant", "input"])
    def test_a_value_that_grows(self, engine, count):
        g = with_rows()
        g.input("count", i64(3))
        body = g.inner("body", **HEADER, state=FLOATS)
        longer = body.op("Concat", body.op("Cos", "state"), "x", axis=0)
        graph = body.giving("go", longer, body.op("ReduceMax", longer, keepdims=0))
        g.outputs = g.ops("y peaks", "Loop", count, "", "x", body=graph)
        check(one_program(engine), g, *trips(1, 100), *rows(g, 1, 700))

    @every_engine
    def test_values_that_grow_and_shrink_until_the_data_says_stop(self, engine):
        g = with_rows()
        body = g.inner("body", **HEADER, left=FLOATS, taken=FLOATS, sum=FLOATS)
        head = body.op("Slice", "left", i64([0]), i64([1]))
        tail = body.op("Slice", "left", i64([1]), i64([10**6]))
        more = body.op("Concat", "taken", body.op("Transpose", head), axis=1)
        added = body.op("Add", "sum", total(body, body.op("Abs", head)))
        left_over = body.op("Greater", body.op("Size", tail), i64(0))
        again = body.op("And", left_over, body.op("Less", added, f32(30)))
        starts, graph = ["x", np.zeros((3, 0), "f4"), f32(0)], body.giving(again, tail, more, added)
        g.outputs = g.ops("rest done amount", "Loop", "", YES, *starts, body=graph)
        check(one_program(engine), g, *rows(g, 1, 500))

    @every_engine
    def test_a_value_whose_rank_grows(self, engine):
        g = with_rows()
        body = g.inner("body", **HEADER, state=FLOATS)
        graph = body.giving("go", body.op("Unsqueeze", "state", i64([0])), "x")
        g.outputs = g.ops("y copies", "Loop", g.input("count", i64(2)), "", "x", body=graph)
        run = check(engine, g, *trips(3))
        nothing = {"y": g.feeds["x"], "copies": np.zeros((0, 4, 3), "f4")}
        assert_same(run(g.feeds | {"count": i64(0)}), nothing)

    @every_engine
    def test_the_body_can_break_out_of_a_counted_loop(self, engine):
        g = with_rows()
        body = g.inner("body", **HEADER, state=FLOATS)
        graph = body.giving(body.op("Less", "i", i64(2)), body.op("Add", "state", "x"))
        g.output("y", "Loop", g.input("count", i64(9)), "", "x", body=graph)
        check(one_program(engine), g, *trips(0, 2))

    @every_engine
    def test_with_no_header_the_body_ends_it(self, engine):
        g = Graph()
        body = g.inner("body", **HEADER, state=FLOATS)
        doubled = body.op("Add", "state", "state")
        graph = body.giving(body.op("Less", total(body, doubled), f32(20)), doubled)
        g.output("y", "Loop", "", "", g.input("x", f32([1, 2])), body=graph)
        check(one_program(engine), g, {"x": f32([30, 1])})

    @every_engine
    @pytest.mark.parametrize("grows", [False, True])
    @pytest.mark.parametrize(("counter", "flag"), [([1], []), ([], [1]), ([1], [1])], ids=str)
    def test_the_counter_and_the_condition_have_their_declared_ranks(
        self, engine, counter, flag, grows
    ):
        g = Graph()
        body = g.inner("body", i=(np.int64, counter), go=(bool, flag), state=FLOATS)
        state = body.op("Concat", "state", "x", axis=0) if grows else "state"
        graph = body.giving("go", state, body.op("Gather", "x", "i"), "go", "i")
        x = g.input("x", g.normal(4, 3))
        g.outputs = g.ops(
            "y rows flags numbers", "Loop", i64([3]), YES.reshape(flag), x, body=graph
        )
        check(engine, g)

    def test_a_fault_ends_the_loop_and_leaves_the_model_usable(self):
        g = with_rows()
        body = g.inner("body", **HEADER)
        graph = body.giving("go", body.op("Gather", "x", "i", name="pick"))
        g.output("y", "Loop", g.input("count", i64(4)), "", body=graph)
        model = nnopt.compile(g.model())
        with pytest.raises(nnopt.InputError, match="'pick': index 4"):
            model.run(g.feeds | {"count": i64(1000)})
        with pytest.raises(nnopt.InputError, match=r"memory|size"):
            model.run(g.feeds | {"count": i64(2**62)})
        assert_same(model.run(g.feeds), {"y": g.feeds["x"]})

    @pytest.mark.parametrize(
        ("header", "outputs", "cause"),
        [
            (["", ""], ["go", "state"], "never end"),
            ([i64(2), ""], ["go"], "must give a condition and each"),
            ([f32(2), ""], ["go", "state"], "trip count has the wrong type"),
            (["", i64(1)], ["go", "state"], "condition has the wrong type"),
            ([i64([2, 2]), ""], ["go", "state"], "reshape"),
        ],
    )
    def test_malformed(self, header, outputs, cause):
        g = with_rows()
        graph = g.inner("body", **HEADER, state=FLOATS).giving(*outputs)
        g.output("y", "Loop", *header, "x", body=graph)
        with pytest.raises(nnopt.ModelError, match=rf"'y' \(Loop\).*{cause}"):
            nnopt.compile(g.model())


def running_sums(g):
    body = g.inner("body", state=FLOATS, a=FLOATS, b=FLOATS)
    state = body.op("Add", body.op("Tanh", "state"), body.op("Mul", "a", "b"))
    return body.giving(state, state, body.op("Sub", "a", "state"))


class TestScan:
    @every_engine
    @pytest.mark.parametrize("backwards", [0, 1])
    def test_axes_and_directions(self, engine, backwards):
        g = with_rows()
        settings = {
            "scan_input_axes": [0, -1],
            "scan_input_directions": [backwards, 0],
            "scan_output_axes": [1, 0],
            "scan_output_directions": [1 - backwards, backwards],
        }
        inputs = [g.normal(3), "x", g.op("Transpose", "x")]
        g.outputs = g.ops(
            "last p q", "Scan", *inputs, body=running_sums(g), num_scan_inputs=2, **settings
        )
        check(one_program(engine), g, *rows(g, 1, 17))

    @every_engine
    def test_no_steps(self, engine):
        g, start, empty = with_rows(), f32([1, 2, 3]), np.zeros((0, 3), "f4")
        graph = running_sums(g)
        g.outputs = g.ops("last p q", "Scan", start, "x", "x", body=graph, num_scan_inputs=2)
        assert_same(engine(g.model())({"x": empty}), {"last": start, "p": empty, "q": empty})

    @every_engine
    def test_nested(self, engine):
        g = with_rows()
        outer = g.inner("outer", carry=FLOATS, row=FLOATS)
        graph = running_sums(outer)
        results = outer.ops("s t u", "Scan", "carry", "row", "row", body=graph, num_scan_inputs=2)
        graph = outer.giving(*results)
        g.outputs = g.ops("last p q", "Scan", f32(0), "x", body=graph, num_scan_inputs=1)
        check(one_program(engine), g, *rows(g, 9))

    @every_engine
    def test_with_a_batch_axis_in_opset_8(self, engine):
        g = Graph(opset=8)
        start, x = g.input("start", g.normal(2, 3)), g.input("x", g.normal(2, 5, 3))
        body = g.inner("body", state=(np.float32, [3]), a=(np.float32, [3]))
        graph = body.giving(body.op("Add", "state", "a"), "state")
        settings = {"num_scan_inputs": 1, "directions": [1]}
        g.outputs = g.ops("last states", "Scan", "", start, x, body=graph, **settings)
        check(engine, g)

    def test_lengths_that_differ_are_refused(self):
        g = with_rows()
        other = g.input("other", g.normal(5, 3), ["m", 3])
        graph = running_sums(g)
        g.outputs = g.ops("last", "Scan", g.normal(3), "x", other, body=graph, num_scan_inputs=2)
        with pytest.raises(nnopt.InputError, match="'last'"):
            nnopt.compile(g.model()).run(g.feeds)


@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
def test_control_flow_survives_being_saved(cli, tmp_path, stage):
    g = with_rows()
    body = g.inner("body", **HEADER, state=FLOATS)
    graph = body.giving("go", body.op("Concat", "state", "x", axis=0))
    grown = g.op("Loop", g.input("count", i64(3)), "", "x", body=graph)
    arms = branches(g, lambda b: [grown], lambda b: ["x"])
    g.output("y", "If", g.input("flag", YES), **arms)
    g.save(tmp_path / "net.onnx")
    cli("net.onnx", "-O3", "--emit", stage, "-o", "net.mlir")
    assert_same(nnopt.compile("net.mlir").run(g.feeds), run_onnxruntime(g.model(), g.feeds))
