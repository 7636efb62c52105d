"""A program for the usual calls keeps its proofs, and the other calls are compiled for."""

import os
import pickle

import numpy as np
import pytest
from engines import check, every_engine
from onnx import TensorProto, helper
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime
from wild_cases import CASES
from wild_cases.registry import branch

import nnopt


def compiled(model):
    return nnopt.compile(model, 1).run


def masked_rows():
    g = Graph()
    x = g.input("x", g.normal(2, 3), ["batch", "length"])
    g.output("y", "Add", x, g.input("mask", g.normal(2, 3), ["batch", "length"]))
    return g


class TestOneNameForSeveralSizes:
    def test_names_that_agree_need_one_program_that_knows_it(self, compilations):
        g = masked_rows()
        model = nnopt.compile(g.model())
        check(lambda _: model.run, g, {"x": g.normal(4, 1), "mask": g.normal(4, 1)})
        assert model.outputs[0].shape == ("batch", "length")
        assert len(compilations) == 1

    def test_no_size_needs_a_program_of_its_own(self, compilations):
        g = masked_rows()
        calls = ({"x": g.normal(n, n + 1), "mask": g.normal(1, n + 1)} for n in range(1, 7))
        check(compiled, g, *calls, {"x": g.normal(1, 3)}, {})
        assert len(compilations) == 2

    def test_one_name_for_every_axis(self, compilations):
        g = Graph()
        x, mask = (g.input(name, g.normal(2, 3), ["size", "size"]) for name in ("x", "mask"))
        g.output("y", "Mul", x, mask)
        shapes = [(5, 1), (4, 4), (1, 7)]
        check(compiled, g, *({"x": g.normal(*n), "mask": g.normal(*n)} for n in shapes))
        assert len(compilations) == 2

    @every_engine
    def test_sizes_that_must_agree_are_an_error(self, engine):
        run = check(engine, g := masked_rows())
        with pytest.raises(nnopt.InputError, match=r"length is 3 elsewhere.*do not broadcast"):
            run(g.feeds | {"mask": g.normal(2, 4)})

    def test_fixed_shapes_may_disagree(self):
        g = masked_rows()
        g.feeds["mask"] = g.normal(1, 3)
        shapes = {name: x.shape for name, x in g.feeds.items()}
        check(lambda model: nnopt.compile(model, 1, shapes=shapes).run, g)

    def test_a_name_for_any_size_can_still_be_fixed(self):
        model, _ = CASES["one_name_for_batch_and_image"].model_and_calls()
        assert nnopt.compile(model, 0, dims={"dynamic": 4}).inputs[0].shape == (4, 3, 4, 4)

    def test_state_lasts_through_an_unusual_call(self):
        g = masked_rows()
        g.output("sum.next", "Add", "y", g.input("sum", g.normal(2, 3), [2, 3]))
        g.output("total", "Identity", "sum.next")
        model, ones = nnopt.compile(g.model(), 1, state="auto"), np.ones((2, 3), np.float32)
        totals = [model(ones, mask)[1][0, 0] for mask in (ones, ones[:1], ones)]
        assert totals == [2, 4, 6]


class TestUnreadInputs:
    def test_a_saved_program_takes_the_dummy(self, tmp_path):
        model, calls = CASES["merged_decoder_dummy_cache"].model_and_calls()
        nnopt.compile(model, 1).save(tmp_path / "net.nnx")
        saved = nnopt.load_compiled(tmp_path / "net.nnx")
        for feeds in calls:
            assert_same(saved.run(feeds), run_onnxruntime(model, feeds))
        with pytest.raises(nnopt.InputError, match="batch is 2 elsewhere"):
            saved.run(calls[0] | {"use_cache": np.array([True])})

    @every_engine
    def test_reading_only_the_shape_is_reading(self, engine):
        g = Graph()
        new, past = g.input("new", g.normal(2), ["n"]), g.input("past", g.normal(5), ["n"])
        arms = branch(g, "Shape", new), branch(g, "Shape", past)
        cached = g.input("use_cache", np.array([False]))
        g.output("y", "If", cached, then_branch=arms[0], else_branch=arms[1])
        check(engine, g, {"use_cache": np.array([True])})


@every_engine
@pytest.mark.parametrize("kind", ["AveragePool", "MaxPool", "LpPool"])
def test_a_window_that_hangs_over(engine, kind):
    g = Graph()
    x = g.input("x", g.normal(1, 2, 4), [1, 2, "length"])
    g.output("y", kind, x, kernel_shape=[5], strides=[2])
    run = check(engine, g, {"x": g.normal(1, 2, 2)}, {"x": g.normal(1, 2, 9)})
    with pytest.raises(nnopt.InputError, match="larger than the padded input"):
        run({"x": g.normal(1, 2, 1)})


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_the_divisor_of_a_window_that_hangs_over(opset, ceil_mode):
    g = Graph(opset=opset)
    window = {"kernel_shape": [5], "strides": [2], "pads": [1, 1], "ceil_mode": ceil_mode}
    g.output("y", "AveragePool", g.input("x", g.normal(1, 2, 2)), count_include_pad=1, **window)
    check(compiled, g)


def test_concat_skips_only_what_is_empty(compilations):
    model, calls = CASES["concat_empty_cache"].model_and_calls()
    with pytest.raises(nnopt.InputError, match="do not join"):
        compiled(model)(calls[0] | {"past": np.ones((1, 1, 4), np.float32)})
    assert len(compilations) == 1


def test_many_empty_caches_need_one_more_program(compilations):
    g = Graph()
    new = g.input("new", g.normal(2, 3), [None, None])
    for n in range(4):
        g.output(f"y{n}", "Concat", g.input(f"past{n}", g.normal(0, 0), [None, None]), new, axis=1)
    check(compiled, g)
    assert len(compilations) == 2


def test_an_input_of_unknown_rank_becomes_dynamic_where_it_varies(compilations):
    g = Graph()
    g.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    g.feeds["x"] = g.normal(1, 3)
    g.output("y", "Neg", "x")
    check(compiled, g, *({"x": g.normal(n, 3)} for n in range(2, 6)))
    assert len(compilations) == 2


def test_declared_shapes_of_results_are_ignored():
    g = Graph()
    g.output("y", "Relu", g.op("Neg", g.input("x", g.normal(2, 3), ["n", 3]), name="negated"))
    model = g.model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 7, 2]))
    model.graph.value_info.append(
        helper.make_tensor_value_info("negated", TensorProto.FLOAT, [9, 9])
    )
    assert_same(compiled(model)(g.feeds), run_onnxruntime(model, g.feeds))


class TestRanksFromData:
    @every_engine
    def test_nested_branches_of_three_ranks(self, engine):
        g = Graph()
        x, inner = g.input("x", g.normal(300)), g.inner("inner")
        peak = g.op("ReduceMax", x, keepdims=0)
        cube, rows = (
            branch(g, "Reshape", x, i64([3, 10, 10])),
            branch(g, "Reshape", x, i64([3, -1])),
        )
        shaped = inner.op("If", g.op("Greater", peak, f32(9)), then_branch=cube, else_branch=rows)
        arms = {"then_branch": inner.giving(shaped), "else_branch": branch(g, "Identity", f32([]))}
        g.output("y", "If", g.op("Greater", peak, f32(0)), **arms)
        check(engine, g, {"x": 99 * g.normal(300)}, {"x": -abs(g.normal(300))}, {})

    def test_pytorchs_squeeze_of_a_dynamic_axis(self, compilations):
        g = Graph()
        x = g.input("x", g.normal(1, 3), ["n", "m"])
        is_one = g.op("Equal", g.op("Shape", x, end=1), i64([1]))
        arms = branch(g, "Squeeze", x, i64([0])), branch(g, "Identity", x)
        g.output("y", "If", is_one, then_branch=arms[0], else_branch=arms[1])
        check(compiled, g, *({"x": g.normal(n, m)} for n in (1, 2, 3) for m in (2, 5)))
        assert len(compilations) == 2

    def test_a_branch_that_cannot_run_is_an_error_once_it_is_taken(self):
        model, (feeds,) = CASES["if_untaken_branch_cannot_run"].model_and_calls()
        with pytest.raises(nnopt.ModelError, match=r"cannot reshape \[20, 20\] to \[16, 16\]"):
            compiled(model)({"x": -abs(feeds["x"])})

    @every_engine
    def test_the_assumed_branch_does_not_restrict_the_sizes_of_the_other(self, engine):
        g = Graph()
        x = g.input("x", abs(g.normal(1, 1, 8)), [1, 1, "length"])
        total = g.op("ReduceSum", x, keepdims=0)
        filtered, plain = branch(g, "Conv", x, g.normal(1, 1, 5)), branch(g, "Identity", total)
        g.output("y", "If", g.op("Greater", total, f32(0)), then_branch=filtered, else_branch=plain)
        run = check(engine, g, {"x": f32([[[-1, -2]]])}, {})
        with pytest.raises(nnopt.InputError, match="larger than the padded input"):
            run({"x": f32([[[1, 2]]])})

    def test_a_pickle_adapts_and_a_saved_program_refuses(self, tmp_path):
        model, (_, one_found, _) = CASES["squeeze_after_nonzero"].model_and_calls()
        (original := nnopt.compile(model, 1)).save(tmp_path / "net.nnx")
        copy = pickle.loads(pickle.dumps(original))
        assert_same(copy.run(one_found), run_onnxruntime(model, one_found))
        with pytest.raises(nnopt.InputError, match="only its source can be compiled"):
            nnopt.load_compiled(tmp_path / "net.nnx").run(one_found)


class TestSecondGuesses:
    @every_engine
    def test_a_squeeze_that_must_drop_its_axis(self, engine):
        g = Graph()
        x = g.input("x", f32(np.arange(300) == 7))
        row = g.op("Gather", g.normal(300, 3), g.op("Squeeze", g.op("NonZero", x)))
        g.output("y", "Concat", row, f32([1, 2]), axis=0)
        check(engine, g, {"x": f32(np.arange(300) == 200)})

    def test_a_wrong_guess_within_a_branch_does_not_spoil_the_branch(self, compilations):
        """scikit-learn's `KNNImputer` has such a branch for each feature."""
        g = Graph()
        x = g.input("x", f32(np.ones(300)))
        for n in range(10):
            arm = g.inner(f"arm{n}")
            found = arm.op("Squeeze", arm.op("NonZero", arm.op("Slice", x, i64([n]), i64([n + 1]))))
            row = arm.op("Concat", arm.op("Gather", g.normal(1, 2), found), f32([n]), axis=0)
            is_set = g.op("Greater", g.op("Gather", x, i64(n)), f32(0))
            nothing = branch(g, "Identity", f32([0, 0, 0]))
            g.output(f"y{n}", "If", is_set, then_branch=arm.giving(row), else_branch=nothing)
        check(compiled, g, {"x": f32(np.arange(300) % 2)})
        assert len(compilations) == 1

    @staticmethod
    def loop_around(step):
        g = Graph()
        body = g.inner("body", i=(np.int64, ()), go=(bool, ()), value=(np.float32, None))
        header = g.input("trips", i64(3)), np.True_, g.input("x", g.normal(300))
        g.output("y", "Loop", *header, body=body.giving("go", step(g, body)))
        return g

    @every_engine
    def test_a_branch_in_a_loop_that_cannot_run(self, engine):
        def step(g, body):
            is_huge = body.op("Greater", body.op("ReduceMax", "value", keepdims=0), f32(1e9))
            stale = branch(g, "Reshape", "value", g.op("Abs", i64([7, 7])))
            return body.op("If", is_huge, then_branch=stale, else_branch=branch(g, "Neg", "value"))

        check(engine, self.loop_around(step), {"trips": i64(4)})

    @every_engine
    def test_a_loop_that_cannot_run(self, engine):
        g = self.loop_around(lambda g, body: body.op("Reshape", "value", g.op("Abs", i64([7, 7]))))
        g.feeds["trips"] = i64(0)
        with pytest.raises(nnopt.ModelError, match="cannot reshape"):
            check(engine, g)(g.feeds | {"trips": i64(1)})

    def test_a_rank_that_changes_within_a_loop(self):
        g = Graph()
        x = g.input("x", f32([[1, 2, 0], [0, 3, 0], [4, 5, 6]]))
        body = g.inner("body", i=(np.int64, ()), go=(bool, ()))
        found = body.op("Squeeze", body.op("NonZero", body.op("Gather", x, "i")))
        rank = body.op("Size", body.op("Shape", found))
        g.output("y", "Loop", i64(3), np.True_, body=body.giving("go", rank))
        check(compiled, g)


class TestTheSourceOfALargeModel:
    @pytest.fixture
    def g(self):
        g = masked_rows()
        g.constant(np.zeros(1 << 19, np.float32))
        g.feeds["mask"] = g.normal(1, 3)
        return g

    def test_may_be_deleted(self, g, tmp_path):
        model = nnopt.compile(path := g.save(tmp_path / "net.onnx"), 1)
        path.unlink()
        check(lambda _: model.run, g)

    def test_may_not_be_written_over(self, g, tmp_path):
        model = nnopt.compile(path := g.save(tmp_path / "net.onnx"), 1)
        g.nodes[-1].op_type = "Sub"
        os.utime(g.save(path), (0, 0))
        with pytest.raises(nnopt.ModelError, match="changed"):
            model.run(g.feeds)

    def test_may_change_if_it_is_a_message(self, g):
        model = nnopt.compile(message := g.model(), 1)
        message.graph.node[-1].op_type = "Sub"
        check(lambda _: model.run, g)


def test_an_unread_input_may_have_a_type_that_nnopt_lacks():
    g = masked_rows()
    g.inputs.append(helper.make_tensor_value_info("spectrum", TensorProto.COMPLEX64, [2]))
    given = g.feeds | {"spectrum": np.ones(2, np.complex64)}
    assert_same(compiled(g.model())(given), {"y": g.feeds["x"] + g.feeds["mask"]})
