"""`--emit linalg`: what it writes, and that upstream's runner computes the model's values."""

import re

import numpy as np
import pytest
from linalg_trips import exported, run_exported, through_upstream
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime
from upstream import mlir_opt
from xdsl.irdl import irdl_op_definition, operand_def

import nnopt
from nnopt.dialects import formula, nn
from nnopt.dialects.nn.builder import build
from nnopt.importers.context import ImportContext


def check(module, feeds, expected, folder):
    """The text gives these values under upstream's runner, and again when it is read back."""
    text = exported(module)
    assert_same(run_exported(module, text, feeds), expected)
    assert_same(nnopt.compile(through_upstream(text, folder)).run(feeds), expected)
    return set(re.findall(r"(?<![\w.\"'(])[a-z]+\.\w+(?![\w.]| =|[,}])", mlir_opt(text)))


def check_graph(g, folder, passes=None):
    module = nnopt.load(g.model())
    if passes:
        nnopt.optimize(module, passes)
    return check(module, g.feeds, run_onnxruntime(g.model(), g.feeds), folder)


def classifier():
    g = Graph("classifier")
    x = g.input("x", g.normal(2, 4, 9, 8), ["batch", 4, "height", 8])
    x = g.op("Relu", g.op("Conv", x, g.normal(6, 4, 3, 3), g.normal(6), pads=[1, 1, 1, 1]))
    x = g.op("Conv", x, g.normal(6, 1, 3, 3) / 9, group=6, strides=[2, 1], pads=[1, 1, 1, 1])
    x = g.op("MaxPool", g.op("Conv", x, g.normal(4, 3, 1, 1), group=2), kernel_shape=[2, 2])
    x = g.op("AveragePool", x, kernel_shape=[2, 2], pads=[1, 0, 0, 1])
    x = g.op("Flatten", g.op("GlobalAveragePool", x))
    g.output("y", "Softmax", g.op("Gemm", x, g.normal(4, 5) / 8, g.normal(5)))
    return g


@pytest.mark.parametrize(
    ("passes", "layouts"),
    [
        (None, "conv_2d_nchw_fchw depthwise_conv_2d_nchw_chw conv_2d_ngchw_gfchw pooling_nchw_max"),
        ("fold,layout,fuse", "conv_2d_nhwc_hwcf depthwise_conv_2d_nhwc_hwc conv_2d_nhwgc_gfhwc"),
    ],
)
def test_products_and_windows_get_their_names(passes, layouts, tmp_path):
    ops = check_graph(classifier(), tmp_path, passes)
    assert ops >= {f"linalg.{name}" for name in ("matmul", "generic", *layouts.split())}
    assert {op.partition(".")[0] for op in ops} <= {
        "func",
        "arith",
        "math",
        "tensor",
        "linalg",
        "cf",
    }


def test_the_command_writes_one_file_that_keeps_the_signature(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(classifier().model().SerializeToString())
    cli("model.onnx", "-O3", "--emit", "linalg", "-o", "out.mlir")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["model.onnx", "out.mlir"]
    text = (tmp_path / "out.mlir").read_text()
    assert cli("model.onnx", "-O3", "--emit", "linalg").out == text
    (x,) = nnopt.compile(through_upstream(text, tmp_path)).inputs
    assert (x.name, x.shape) == ("x", ("batch", 4, "height", 8))


def test_attention_with_dynamic_sizes(tmp_path):
    g = Graph("attention")
    ids = g.input("ids", g.integers(-9, 8, np.int64, 2, 5), ["batch", "length"])
    mask = g.input("mask", g.normal(2, 1, 1), ["batch", 1, "keys"])
    x = g.op("LayerNormalization", g.op("Gather", g.normal(9, 8), ids), g.normal(8), g.normal(8))
    keys = g.op("Transpose", g.op("MatMul", x, g.normal(8, 8) / 8), perm=[0, 2, 1])
    g.output("y", "MatMul", g.op("Softmax", g.op("Add", g.op("MatMul", x, keys), mask)), x)
    assert "linalg.batch_matmul" in check_graph(g, tmp_path)


def test_loops_branches_and_sizes_from_data(tmp_path):
    g = Graph("control")
    x = g.input("x", g.normal(5, 2, 3), ["steps", 2, 3])
    g.output("states", "GRU", x, g.normal(1, 12, 3), g.normal(1, 12, 4), hidden_size=4)
    g.output("sums", "CumSum", x, i64(0))
    g.output("positive", "NonZero", g.op("Relu", x))
    g.output("updated", "ScatterND", x, i64([[1], [1], [-1]]), g.normal(3, 2, 3), reduction="add")
    assert "scf.for" in check_graph(g, tmp_path)


def test_while_and_if(tmp_path):
    text = """func.func @main(%x: !nn.tensor<f32[]>) -> !nn.tensor<f32[]> {
      %limit = nn.constant [100.0] : f32[]
      %small = nn.less %x, %limit : i1[]
      %0, %1 = nn.while (%small, %x) {
      ^bb0(%flag: !nn.tensor<i1[]>, %y: !nn.tensor<f32[]>):
        %square = nn.mul %y, %y : f32[]
        %again = nn.less %square, %limit : i1[]
        nn.yield %again, %square
      }
      %2 = nn.if (%small) { nn.yield %1 } { nn.yield %limit }
      func.return %2 : !nn.tensor<f32[]>
    }"""
    (path := tmp_path / "model.mlir").write_text(text)
    for x, y in ((3, 6561), (200, 100)):
        ops = check(nnopt.load(path), {"input0": f32(x)}, {"output0": f32(y)}, tmp_path)
        assert {"scf.while", "scf.if"} <= ops


def test_quantized_layers(tmp_path):
    g = Graph("quantized")
    x, zero = g.input("x", g.integers(0, 255, np.uint8, 1, 4, 6, 6)), np.uint8(120)
    w = g.integers(-60, 60, np.int8, 3, 4, 3, 3)
    scales = f32(0.1), zero, w, f32(0.013), np.int8(0), f32(0.37), zero
    g.output("y", "QLinearConv", x, *scales, pads=[1, 1, 1, 1])
    g.output("sums", "MatMulInteger", x, g.integers(-60, 60, np.int8, 6, 2), zero)
    check_graph(g, tmp_path)


@pytest.mark.slow
def test_winograd_and_its_guard_go_out_by_their_formulas(tmp_path):
    g = Graph("winograd")
    x = g.input("x", g.normal(1, 64, 28, 28))
    g.output("y", "Conv", x, g.normal(64, 64, 3, 3) / 500, pads=[1, 1, 1, 1])
    assert "scf.if" in check_graph(g, tmp_path, "layout,winograd")


def module_of(function, feeds):
    context = ImportContext()
    with context.building():
        results = function(
            *(context.add_input(name, x.dtype, x.shape) for name, x in feeds.items())
        )
    return context.module(results, {})


def test_what_upstream_leaves_undefined_keeps_its_meaning(tmp_path):
    low, high = -(2**31), 2**31 - 1
    feeds = {
        "a": np.int32([7, low, -7, 1, -8]),
        "b": np.int32([0, -1, 2, 33, -1]),
        "x": f32([np.nan, 1e20, -1e20, -3.7, 200.9]),
    }

    def function(a, b, x):
        return {
            "quotient": a / b,
            "remainder": a % b,
            "shifted": a << b,
            "whole": x.cast(a.dtype),
            "byte": x.cast(np.dtype("u1")),
            "largest": build(nn.MaxOp, x, 0.0),
        }

    expected = {
        "quotient": np.int32([0, low, -3, 0, 8]),
        "remainder": np.int32([0, 0, -1, 1, 0]),
        "shifted": np.int32([7, 0, -28, 2, 0]),
        "whole": np.int32([0, high, low, -3, 200]),
        "byte": np.uint8([0, 255, 0, 0, 200]),
        "largest": f32([np.nan, 1e20, 0, 0, 200.9]),
    }
    check(module_of(function, feeds), feeds, expected, tmp_path)


def test_an_index_out_of_range_is_still_an_error(tmp_path):
    feeds = {"x": f32([1, 2]), "at": i64([-3])}
    text = exported(module_of(lambda x, at: {"y": x.take(at)}, feeds))
    with pytest.raises(nnopt.Error, match="out of range"):
        nnopt.compile(through_upstream(text, tmp_path)).run(feeds)


def test_inputs_that_share_a_size_are_checked(tmp_path):
    g = Graph("shared")
    g.output("y", "Add", *(g.input(name, g.normal(3), ["n"]) for name in "ab"))
    text = exported(nnopt.load(g.model()))
    assert text.count("cf.assert") == 1
    assert "axis 0 of the input 'b' must have the size @n" in text
    unnamed = through_upstream(text.replace('nn.dims = ["n"]', "other.flag"), tmp_path)
    with pytest.raises(nnopt.Error, match="'b'"):
        nnopt.compile(unnamed).run({"a": f32([1, 2]), "b": f32([1, 2, 3])})


def test_a_plugins_op_needs_no_code_of_its_own(tmp_path):
    @irdl_op_definition
    class MirroredShare(nn.TensorOp):
        name = "mine.mirrored_share"
        input = operand_def(nn.TensorType)

        def infer(self, require, operands):
            return operands[0]

        def element(self, at, operands):
            (x,), (row, column) = operands, at
            total = formula.reduce("add", ["k"], x.shape[1:], lambda k: x[row, k[0]] ** 2)
            return x[row, x.shape[1] - 1 - column] / total

    x = Graph().normal(3, 4)
    module = module_of(lambda x: {"y": build(MirroredShare, x)}, {"x": x})
    check(module, {"x": x}, {"y": x[:, ::-1] / (x * x).sum(1, keepdims=True)}, tmp_path)


def test_random_numbers_are_refused_by_name(cli, tmp_path):
    g = Graph("noise")
    g.output("noise", "RandomNormalLike", g.input("x", g.normal(3)))
    (tmp_path / "model.onnx").write_bytes(g.model().SerializeToString())
    error = cli("model.onnx", "--emit", "linalg", "-o", "out.mlir", status=1).err
    assert re.search("cannot export node 'noise' .*random numbers", error)
    assert not (tmp_path / "out.mlir").exists()
