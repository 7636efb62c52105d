"""One compilation of a model with named dimensions serves every size."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graph import INT64_MAX, INT64_MIN, Graph, f32, i64, small_cnn
from oracles import assert_same, run_onnxruntime

import nnopt


def size_of(g, x, axis):
    return g.op("Gather", g.op("Shape", x), i64([axis]))


def elementwise(g, x):
    g.output("y", "Tanh", g.op("Add", x, g.normal(6)))


def dense(g, x):
    g.output("y", "Relu", g.op("MatMul", x, g.normal(6, 19)))


def products(g, x):
    transposed = g.op("Transpose", x)
    g.output("outer", "MatMul", x, transposed)
    g.output("inner", "MatMul", transposed, x)


def reductions(g, x):
    g.output("sum", "ReduceSum", x, i64([0]))
    g.output("softmax", "Softmax", x, axis=0)


def slices(g, x):
    g.output("tail", "Slice", x, i64([1]), i64([INT64_MAX]))
    g.output("last", "Slice", x, i64([-3]), i64([INT64_MAX]))
    g.output("even", "Slice", x, i64([0]), i64([-1]), i64([0]), i64([2]))
    g.output("reversed", "Slice", x, i64([-1]), i64([INT64_MIN]), i64([0]), i64([-1]))


def joined(g, x):
    g.output("concat", "Concat", x, g.normal(2, 6), x, axis=0)
    g.output("pad", "Pad", x, i64([1, 0, 2, 0]), f32(3))
    g.output("tile", "Tile", x, i64([2, 1]))


def shape_arithmetic(g, x):
    rows = size_of(g, x, 0)
    shape = g.op("Concat", g.op("Mul", rows, i64([2])), i64([3]), axis=0)
    g.output("reshaped", "Reshape", x, shape, allowzero=1)
    g.output("half", "Slice", x, i64([0]), g.op("Div", rows, i64([2])))
    g.output("zeros", "ConstantOfShape", g.op("Add", rows, i64([1])))
    g.output("expanded", "Expand", g.normal(1, 6), g.op("Shape", x))
    g.output("positions", "Range", i64(0), g.op("Squeeze", rows), i64(2))


def shape_as_data(g, x):
    g.output("shape", "Shape", x)
    g.output("scaled", "Mul", x, g.op("Cast", g.op("Size", x), to=TensorProto.FLOAT))


@pytest.mark.parametrize("level", [0, 1, 3], ids="O{}".format)
@pytest.mark.parametrize(
    "build",
    [
        elementwise,
        dense,
        products,
        reductions,
        slices,
        joined,
        shape_arithmetic,
        shape_as_data,
    ],
)
def test_any_number_of_rows(build, level):
    g = Graph()
    build(g, g.input("x", g.normal(1, 6), ["rows", 6]))
    module = nnopt.load(g.model())
    model = nnopt.compile(module, opt_level=level)
    for rows in (5, 0, 1, 67, 2):
        feeds = {"x": g.normal(rows, 6)}
        expected = run_onnxruntime(g.model(), feeds)
        assert_same(model.run(feeds), expected)
        assert_same(nnopt.evaluate(module, feeds), expected)


def pictures():
    g = Graph()
    x = g.input("x", g.normal(1, 3, 8, 8), ["batch", 3, "height", "width"])
    conv = g.op("Conv", x, g.normal(20, 3, 3, 3) / 4, strides=[2, 2], auto_pad="SAME_UPPER")
    pooled = g.op("MaxPool", conv, kernel_shape=[2, 2], strides=[2, 2], name="pool")
    g.output("map", "Conv", pooled, g.normal(20, 1, 3, 3), group=20, pads=[1, 1, 1, 1])
    g.output("mean", "GlobalAveragePool", conv)
    return g


@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
def test_any_picture_size(level):
    g = pictures()
    model = nnopt.compile(g.model(), opt_level=level)
    for shape in [(1, 3, 8, 8), (2, 3, 3, 4), (3, 3, 21, 34), (0, 3, 5, 5)]:
        feeds = {"x": g.normal(*shape)}
        assert_same(model.run(feeds), run_onnxruntime(g.model(), feeds))


def test_signature_keeps_the_names():
    model = nnopt.compile(small_cnn("batch").model(), opt_level=0)
    assert [x.shape for x in (*model.inputs, *model.outputs)] == [("batch", 3, 6, 5), ("batch", 4)]


@pytest.mark.parametrize("unnamed", [None, "?", -1])
def test_unnamed_dimensions_are_independent(unnamed):
    g = Graph()
    g.output("y", "Transpose", g.input("x", g.normal(2, 5), [unnamed, unnamed]))
    assert_same(nnopt.compile(g.model()).run(g.feeds), {"y": g.feeds["x"].T})


def test_one_name_must_have_one_size():
    g = Graph()
    g.output("y", "Add", g.input("a", g.normal(2), ["n"]), g.input("b", g.normal(3), ["n"]))
    with pytest.raises(nnopt.InputError, match=r"input 'b'.*\[3\].*n is 2"):
        nnopt.compile(g.model()).run(g.feeds)


def test_differently_named_dimensions_may_be_equal():
    g = Graph()
    g.output("y", "Add", g.input("a", g.normal(5), ["n"]), g.input("b", g.normal(5), ["m"]))
    assert_same(nnopt.compile(g.model()).run(g.feeds), {"y": g.feeds["a"] + g.feeds["b"]})


def pairs(g, x):
    g.output("culprit", "Reshape", x, i64([-1, 2]))


def fixed_addend(g, x):
    g.output("culprit", "Add", x, g.normal(4))


def fixed_depth(g, x):
    g.output("culprit", "MatMul", x, g.normal(4, 3))


@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
@pytest.mark.parametrize("build", [pairs, fixed_addend, fixed_depth])
def test_a_size_that_breaks_a_condition_is_refused(build, level):
    g = Graph()
    build(g, g.input("x", g.normal(4), ["n"]))
    model, wrong = nnopt.compile(g.model(), opt_level=level), {"x": g.normal(5)}
    with pytest.raises(nnopt.InputError, match=r"culprit.*n = 5"):
        model.run(wrong)
    with pytest.raises(nnopt.InputError, match="culprit"):
        nnopt.evaluate(nnopt.load(g.model()), wrong)
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
def test_a_picture_smaller_than_the_window_is_refused(level):
    g = Graph()
    x = g.input("x", g.normal(1, 2, 1, 1), [1, 2, "height", "width"])
    g.output("culprit", "Conv", x, g.normal(4, 2, 5, 5))
    with pytest.raises(nnopt.InputError, match=r"culprit.*height = 1"):
        nnopt.compile(g.model(), opt_level=level).run(g.feeds)


def test_an_input_without_a_rank_needs_shapes():
    g = Graph()
    g.output("y", "Abs", g.input("x", g.normal(2, 3)))
    g.inputs[0].type.tensor_type.ClearField("shape")
    with pytest.raises(nnopt.Error, match=r"'x'.*--shape"):
        nnopt.load(g.model())
    got = nnopt.compile(g.model(), shapes={"x": (2, 3)}).run(g.feeds)
    assert_same(got, {"y": np.abs(g.feeds["x"])})
