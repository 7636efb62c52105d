"""Exported models pass ONNX's checker, and onnxruntime gives the source model's results on them."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from hard_cases import CASES
from onnx_graph import Graph, f32, i64, small_cnn
from oracles import assert_near_in_norm, assert_same, run_onnxruntime
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.irdl import irdl_op_definition, operand_def

import nnopt
from bench.models import MODELS
from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F32
from nnopt.dialects.formula import apply
from nnopt.exporters.onnx import export_model, save_model

LEVELS = {
    "O0": [],
    "O1": "fold,canonicalize,recognize,fuse",
    "O3": "fold,canonicalize,recognize,layout,winograd,fuse",
}


def optimized(source, level="O3", **fixed):
    module = nnopt.load(source, **fixed)
    nnopt.optimize(module, LEVELS[level])
    return module


def exported(source, level="O3", **fixed):
    model = export_model(optimized(source, level, **fixed))
    onnx.checker.check_model(model, full_check=True)
    assert {opset.domain for opset in model.opset_import} == {""}
    return model


def check(g, *changes):
    model = exported(g.model())
    for feeds in (g.feeds | change for change in ({}, *changes)):
        assert_same(run_onnxruntime(model, feeds), run_onnxruntime(g.model(), feeds))
    return model


@cache
def expected(name):
    return CASES[name].expected()


@pytest.mark.parametrize("level", ["O0", "O3"])
@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, level):
    case, graph = CASES[name], CASES[name].graph()
    got = run_onnxruntime(exported(graph.model(), level), graph.feeds)
    assert_same(got, expected(name), case.rtol, case.atol)


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_real_model(name, level):
    path, feeds = MODELS[name].path(), MODELS[name].inputs()
    assert_near_in_norm(run_onnxruntime(exported(path, level), feeds), run_onnxruntime(path, feeds))


def test_names_and_symbolic_dimensions_are_kept():
    g = small_cnn("batch")
    model = check(g, {"x": g.normal(5, 3, 6, 5)})
    (conv,) = (node for node in model.graph.node if node.op_type == "Conv")
    assert (conv.name, conv.doc_string) == ("stem", "nn.conv from stem, norm")
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    for info in (*model.graph.input, *model.graph.output):
        assert info.type.tensor_type.shape.dim[0].dim_param == "batch"


def test_winograd_at_open_sizes():
    g = Graph()
    x = g.input("x", g.normal(1, 32, 30, 29), [1, 32, "h", "w"])
    g.output("y", "Relu", g.op("Conv", x, g.normal(32, 32, 3, 3) / 17, pads=[1, 0, 1, 1]))
    assert any(isinstance(op, nn.WinogradInputOp) for op in optimized(g.model()).walk())
    model = exported(g.model())
    for feeds in (g.feeds, {"x": g.normal(1, 32, 7, 13)}):
        assert_near_in_norm(run_onnxruntime(model, feeds), run_onnxruntime(g.model(), feeds), 1e-5)
    for outlier in (np.nan, np.inf, 1e7):
        g.feeds["x"][0, 3, 29, 28] = outlier
        got, want = (run_onnxruntime(x, g.feeds)["y"] for x in (model, g.model()))
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_pads_that_depend_on_the_input_size():
    g = Graph()
    x = g.input("x", g.normal(1, 2, 7, 8), [1, 2, "h", "w"])
    same = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}
    g.output("conv", "Conv", x, g.normal(3, 2, 3, 3), **same)
    g.output("max", "MaxPool", x, kernel_shape=[3, 3], **same)
    g.output("mean", "AveragePool", x, kernel_shape=[3, 3], **same)
    g.output("back", "Slice", x, i64([-2]), i64([0]), i64([3]), i64([-2]))
    check(g, {"x": g.normal(1, 2, 4, 5)})


def test_branch_inside_a_loop():
    g = Graph()
    x, trips = g.input("x", g.normal(3)), g.input("trips", i64(4))
    body = g.inner("body", i=(np.int64, []), go=(bool, []), s=(np.float32, [3]))
    then, otherwise = body.inner("then"), body.inner("else")
    step = body.op(
        "If",
        body.op("Less", "i", i64(2)),
        then_branch=then.giving(then.op("Add", "s", x)),
        else_branch=otherwise.giving(otherwise.op("Mul", "s", x)),
    )
    g.outputs += g.ops("last rows", "Loop", trips, "", x, body=body.giving("go", step, step))
    check(g, {"trips": i64(1)})


def test_loop_that_ends_on_data():
    g = Graph()
    body = g.inner("body", i=(np.int64, []), go=(bool, []), s=(np.float32, []))
    doubled = body.op("Add", "s", "s")
    steps = body.giving(body.op("Less", doubled, f32(100)), doubled)
    g.output("y", "Loop", "", np.array(True), g.input("x", f32(3)), body=steps)
    check(g, {"x": f32(80)})


def test_sizes_from_data_and_sorting():
    g = Graph()
    x = g.input("x", f32([[0, 3, -1, 0], [2, 0, 0, 7]]))
    g.output("where", "NonZero", x)
    g.outputs += g.ops("top at", "TopK", x, i64([2]))
    check(g, {"x": f32([[1, 2, 3, 4], [0, 0, 5, 6]])})


def test_outputs_that_are_inputs_constants_or_repeats():
    g = Graph()
    x = g.input("x", g.normal(3))
    g.output("copy", "Identity", x)
    g.output("fixed", "Identity", f32([1, 2]))
    g.output("again", "Identity", g.output("once", "Neg", x))
    check(g)


def test_random_numbers_change_from_run_to_run():
    g = Graph()
    g.output("y", "RandomUniformLike", g.input("x", g.normal(4000)))
    session = pytest.importorskip("onnxruntime").InferenceSession(
        exported(g.model()).SerializeToString()
    )
    first, second = (session.run(None, g.feeds)[0] for _ in range(2))
    assert abs(first.mean() - 0.5) < 0.03 and abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_weights_past_the_limit_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr("nnopt.exporters.onnx.model.MAX_MESSAGE", 10_000)
    g = Graph()
    hidden = g.op("MatMul", g.input("x", g.normal(2, 50)), g.normal(50, 51))
    g.output("y", "MatMul", hidden, g.normal(51, 40))
    module, path = optimized(g.model()), tmp_path / "out.onnx"
    with pytest.raises(nnopt.UsageError, match="over 2 GiB"):
        export_model(module)
    save_model(module, path)
    assert path.stat().st_size < 2000 < (tmp_path / "out.onnx.data").stat().st_size
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_onnxruntime(path, g.feeds), run_onnxruntime(g.model(), g.feeds))


@irdl_op_definition
class SoftsignOp(nn.UnaryOp):
    name = "test.softsign"

    def scalar(self, x):
        return x / (1 + apply("abs", x))


@irdl_op_definition
class FirstOp(nn.TensorOp):
    name = "test.first"
    input = operand_def(nn.TensorType)

    def infer(self, require, operands):
        return nn.TensorType.of(F32, ())

    def element(self, at, operands):
        return operands[0][(0,)]


def module_of(kind):
    block = Block(arg_types=[nn.TensorType.of(F32, (3,))])
    block.add_op(op := kind.of(block.args[0]))
    op.location = provenance.location_of(["mine"])
    return ModuleOp([nn.Graph.around(block, ["x"], {"y": op.result}).function])


def test_a_new_elementwise_op_is_exported_from_its_formula():
    got = run_onnxruntime(export_model(module_of(SoftsignOp)), {"x": f32([-3, 0, 1])})
    assert_same(got, {"y": f32([-0.75, 0, 0.5])})


def test_an_op_with_no_onnx_form_is_named():
    with pytest.raises(nnopt.UnsupportedError, match=r"node 'mine' \(test.first\).*no ONNX form"):
        export_model(module_of(FirstOp))


def test_integer_layers_become_quantize_pairs(cli, tmp_path):
    g = Graph(opset=21)

    def pair(x, scale):
        code = g.op("QuantizeLinear", x, f32(scale), np.int8(3))
        return g.op("DequantizeLinear", code, f32(scale), np.int8(3))

    # With scales that are powers of two, float arithmetic is exact too.
    weights = g.op("DequantizeLinear", g.integers(-9, 9, np.int8, 4, 3, 3, 3), f32(2**-5))
    conv = g.op("Conv", pair(g.input("x", g.normal(1, 3, 6, 6)), 2**-5), weights, pads=[1] * 4)
    g.output("y", "Identity", pair(g.op("Relu", conv), 2**-4))
    assert any(isinstance(op, nn.RequantizeOp) for op in optimized(g.model()).walk())
    kinds = {node.op_type for node in check(g).graph.node}
    assert {"QuantizeLinear", "DequantizeLinear", "Conv"} <= kinds
    path, expected = g.save(tmp_path / "m.onnx"), run_onnxruntime(g.model(), g.feeds)
    for passes, is_spelled_out in (("-O3", False), ("-pfold,layout,dot-operands,fuse", True)):
        cli(path, passes, "--target", "x86-64-v3", "-o", "out.onnx")
        model = onnx.load(tmp_path / "out.onnx")
        assert_same(run_onnxruntime(model, g.feeds), expected)
        assert any(node.op_type == "Cast" for node in model.graph.node) == is_spelled_out


def test_onnxruntimes_exact_mode_loads_layers_with_equal_zero_points():
    g = Graph(opset=21)

    def pair(x):
        code = g.op("QuantizeLinear", x, f32(2**-4), np.uint8(128))
        return g.op("DequantizeLinear", code, f32(2**-4), np.uint8(128))

    x = pair(g.input("x", g.normal(1, 4, 6, 6)))
    for _ in range(2):
        codes = g.integers(-127, 127, np.int8, 4, 4, 3, 3)
        x = pair(g.op("Conv", x, g.op("DequantizeLinear", codes, f32(2**-9), np.int8(0))))
    g.outputs.append(x)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(exported(g.model(), "O1").SerializeToString(), options)
    assert_same({x: session.run(None, g.feeds)[0]}, run_onnxruntime(g.model(), g.feeds))
