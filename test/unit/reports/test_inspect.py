"""What `inspect` tells of kernels, and of the nodes that are in none."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_graph import Graph, f32, i64, lookup, small_cnn
from processes import run_python
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import nnopt
from bench.models import MODELS
from nnopt.dialects import index
from nnopt.reports.inspection import inspect
from nnopt.reports.sizes import Sizes


def fates(report):
    return {node["name"]: node["fate"] for node in report["nodes"]}


def records(report, kind):
    return [op for kernel in report["kernels"] for op in kernel["ops"] if op["op"] == kind]


def kernel_of(report, source):
    (kernel,) = (kernel for kernel in report["kernels"] if source in kernel["sources"])
    return kernel


@pytest.fixture(scope="module")
def every_fate():
    g = Graph()
    x = g.input("x", g.normal(4, 6))
    g.op("Exp", x, name="unread")
    weights = g.op("Transpose", g.normal(5, 6), name="turned")
    product = g.op("MatMul", g.op("Dropout", x, name="dropout"), weights, name="product")
    shape = g.op("Shape", g.op("Tanh", product, name="measured"), name="shape")
    same = g.op("Mul", g.op("Softmax", product, name="softmax"), f32(1), name="times_one")
    g.output("y", "Reshape", g.op("Reshape", same, shape, name="reshape"), i64([20]))
    return nnopt.compile(g.model(), threads=1)


def test_each_node_has_the_fate_that_befell_it(every_fate):
    found = fates(inspect(every_fate))
    assert found.pop("reshape") in ("identity", "view", "removed")
    assert found == {
        "unread": "dead",
        "turned": "constant",
        "dropout": "identity",
        "product": "computed",
        "measured": "dead",
        "shape": "constant",
        "softmax": "computed",
        "times_one": "removed",
        "y": "view",
    }


def test_a_node_without_code_belongs_to_the_kernel_next_to_it(every_fate):
    report = inspect(every_fate)
    assert sorted(kernel_of(report, "product")["absorbed"]) == ["dropout", "turned"]
    assert {"times_one", "y"} <= set(kernel_of(report, "softmax")["absorbed"])
    assert not any({"unread", "measured"} & set(x["sources"]) for x in report["kernels"])


def test_one_node_can_be_asked_about(every_fate):
    about = inspect(every_fate, node="turned")
    assert "'fold'" in about["node"]["reason"]
    assert [kernel["name"] for kernel in about["kernels"]] == [every_fate.kernels[0].name]
    (entry,) = inspect(every_fate, node="product")["not_fused"]
    assert (entry["reader"], entry["reason"]) == ("softmax", "the kernel has a reduction already")
    with pytest.raises(nnopt.InputError, match="no node 'sofmax'; did you mean 'softmax'"):
        inspect(every_fate, node="sofmax")


def test_without_fuse_that_is_the_reason():
    report = inspect(small_cnn().model(), opt_level=0)
    (entry,) = kernel_of(report, "act")["not_fused"]
    assert (entry["sources"], entry["reason"]) == (["norm"], "the pass 'fuse' did not run")


@pytest.mark.parametrize(
    ("channels", "attributes", "algorithm"),
    [
        (64, {"strides": [1, 1], "pads": [1, 1, 1, 1], "dilations": [1, 1]}, "winograd"),
        (3, {"strides": [2, 5], "pads": [2, 1, 0, 1], "dilations": [1, 2]}, "pad"),
    ],
)
def test_a_convolution_keeps_its_own_parameters_and_arithmetic(channels, attributes, algorithm):
    g = Graph()
    x = g.input("x", g.normal(1, channels, 28, 28))
    g.output("conv", "Conv", x, g.normal(64, channels, 3, 3), g.normal(64), **attributes)
    model = nnopt.compile(g.model(), threads=1)
    report = inspect(model)
    assert any(algorithm in kernel["name"] for kernel in report["kernels"])
    (conv,) = records(report, "conv")
    assert {key: conv[key] for key in attributes} == attributes
    assert (conv["groups"], conv["sources"]) == (1, ["conv"])
    assert report["operations"] == 2 * model(g.feeds["x"]).size * channels * 9


@pytest.mark.parametrize("dilations", [[1, 1], [2, 1]])
def test_a_transposed_convolution_shows_its_own_parameters(dilations):
    g = Graph()
    stated = {"strides": [2, 3], "pads": [1, 0, 0, 1], "dilations": dilations}
    x = g.input("x", g.normal(1, 4, 5, 5))
    g.output("y", "ConvTranspose", x, g.normal(4, 3, 3, 3), group=2, **stated)
    (op,) = records(inspect(g.model(), opt_level=1), "conv_transpose")
    assert op.items() >= {**stated, "groups": 2, "sources": ["y"]}.items()


def test_operations_do_not_depend_on_the_level_or_on_when_sizes_are_fixed():
    source = small_cnn("batch").model()
    module = nnopt.load(source)
    nnopt.optimize(module, "fold")
    plain = inspect(source, opt_level=0, dims={"batch": 2})["operations"]
    assert 2 * (2 * 8 * 6 * 5) * 27 < plain < 2 * (2 * 8 * 6 * 5) * 31
    assert inspect(module, opt_level=1, dims={"batch": 2})["operations"] == plain
    assert Sizes({"batch": 2})[inspect(source, opt_level=1)["operations"]] == plain


def test_memory_is_that_of_the_weights_and_of_the_tensors_between_kernels():
    g = Graph()
    hidden = g.op("MatMul", g.input("x", g.normal(16, 8)), g.normal(8, 32), name="first")
    g.output("y", "MatMul", hidden, g.normal(32, 4))
    report = inspect(g.model(), opt_level=1)
    assert report["weight_bytes"] == 4 * (8 * 32 + 32 * 4)
    assert report["peak_activation_bytes"] == 4 * 16 * 32
    assert [(x["first"], x["last"]) for x in report["activations"]] == [(0, 1)]
    assert kernel_of(report, "first")["bytes"] == 4 * (16 * 8 + 8 * 32 + 16 * 32)


def test_a_lookup_counts_the_rows_that_it_reads_and_not_the_table():
    (kernel,) = inspect(lookup().model(), dims={"n": 3})["kernels"]
    assert kernel["bytes"] == 3 * 8 + 2 * (3 * 4 * 4)


def test_no_source_is_lost_from_a_long_chain():
    g = Graph()
    x = g.op("MatMul", g.input("x", g.normal(4, 8)), g.normal(8, 8))
    for _ in range(300):
        x = g.op("Add", x, g.normal(8))
    g.outputs.append(x)
    (kernel,) = inspect(g.model(), opt_level=1)["kernels"]
    assert kernel["ops"][0]["sources"] == [node.name for node in g.nodes]


def test_branches_and_functions_are_accounted_for():
    g = Graph()
    x = g.input("x", g.normal(3))
    body = [helper.make_node("Exp", ["a"], ["b"], "exp")]
    g.functions.append(
        helper.make_function("local", "F", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    )
    g.nodes.append(helper.make_node("F", [x], ["called"], "call", domain="local"))
    for name, condition in (("open", g.input("c", np.array(True))), ("shut", np.array(True))):
        yes, no = g.inner(f"{name}_yes"), g.inner(f"{name}_no")
        then = yes.giving(yes.op("Neg", "called", name=f"{name}_neg"))
        otherwise = no.giving(no.op("Abs", "called", name=f"{name}_abs"))
        g.output(name, "If", condition, then_branch=then, else_branch=otherwise)
    report = inspect(g.model(), opt_level=1)
    expected = {"call": "inlined", "call/exp": "computed", "open": "control", "shut": "inlined"}
    expected |= {"open_abs": "computed", "shut_neg": "computed", "shut_abs": "dead"}
    assert fates(report).items() >= expected.items()
    assert kernel_of(report, "open_abs")["within"] == ["if"]


def test_what_a_loop_passes_on_belongs_to_the_kernel_that_made_it():
    g = Graph()
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(np.float32, [4]))
    passed = body.giving("go", body.op("Identity", body.op("Exp", "v", name="exp"), name="pass"))
    g.output("y", "Loop", g.input("trips", i64(2)), "", g.input("x", g.normal(4)), body=passed)
    report = inspect(g.model(), opt_level=1)
    assert kernel_of(report, "pass") is kernel_of(report, "exp")


def test_nodes_that_share_a_name_are_told_apart():
    g = Graph()
    wide = g.op("Conv", g.input("x", g.normal(1, 4, 8, 8)), g.normal(8, 4, 3, 3), strides=[2, 2])
    g.output("y", "Conv", g.op("Identity", wide, name="same"), g.normal(2, 8, 1, 1))
    for node in g.nodes:
        node.name = "layer"
    report = inspect(g.model(), opt_level=1)
    assert fates(report) == {
        "layer": "computed",
        "layer (same)": "identity",
        "layer (y)": "computed",
    }
    assert kernel_of(report, "layer (y)")["operations"] == 2 * 8 * 2 * 3 * 3
    assert nnopt.verify(g.model(), g.feeds, "onnxruntime", opt_level=1)["ok"]


def test_a_plain_xdsl_pass_is_named_as_what_removed_a_node():
    class DropRelu(ModulePass):
        name = "drop-relu"

        def apply(self, ctx, module):
            (relu,) = (op for op in module.walk() if op.name == "nn.relu")
            Rewriter.replace_op(relu, [], relu.operands)

    node = inspect(small_cnn().model(), passes=[DropRelu], node="act")["node"]
    assert node["fate"] == "removed" and "'drop-relu'" in node["reason"]


def test_quantized_ops_show_their_scale_and_zero_point():
    g = Graph()
    g.output("q", "QuantizeLinear", g.input("x", g.normal(8)), f32(0.25), np.uint8(3))
    (op,) = records(inspect(g.model()), "quantize")
    assert (op["scale"], op["zero_point"]) == (0.25, 3)


def test_the_nodes_of_a_qdq_model_are_in_its_integer_kernels():
    g = Graph()

    def pair(x, scale):
        codes = g.op("QuantizeLinear", x, f32(scale), np.int8(-3))
        return g.op("DequantizeLinear", codes, f32(scale), np.int8(-3))

    weights = g.op("DequantizeLinear", g.integers(-9, 9, np.int8, 8, 8, 3, 3), f32(0.1))
    x = pair(g.input("x", g.normal(1, 8, 6, 6)), 0.5)
    g.outputs.append(pair(g.op("Conv", x, weights, strides=[2, 2], name="conv"), 0.25))
    report = inspect(g.model(), opt_level=1)
    assert {x for kernel in report["kernels"] for x in kernel["sources"]} == set(fates(report))
    ((conv,), (requantize,)) = records(report, "conv"), records(report, "requantize")
    assert (conv["strides"], conv["operands"][1]["dtype"]) == ([2, 2], "int8")
    assert (requantize["scale"], requantize["zero_point"]) == (0.25, -3)
    # Decoding the weights was folded away, and is charged to no kernel.
    assert sum(op["operations"] for op in records(report, "dequantize")) < 8 * 8 * 3 * 3


def test_a_quantized_model_shows_the_report_of_its_quantization(cli, tmp_path):
    g = small_cnn("batch")
    np.savez(tmp_path / "samples.npz", x=g.normal(8, 3, 6, 5))
    cli("quantize", g.save(tmp_path / "m.onnx"), "--calibration", "samples.npz", "-o", "q.mlir")
    report = json.loads(cli("inspect", "q.mlir", "-O1", "--json").out)["quantization"]
    assert "stem" in [layer["name"] for layer in report["layers"]]
    assert "SNR" in cli("inspect", "q.mlir", "-O1").out


def test_the_text_of_a_size_reads_back():
    a, b = index.symbol("a"), index.symbol('b" é\\')
    for size in (-a, 3 - a * b, (a + 1) // 2 * b, 5 - (a % 3), index.maximum(a, 2 * b) // 4):
        assert Sizes()[str(size)] == size


def test_a_stored_module_is_a_source_of_its_own(cli, tmp_path):
    small_cnn().save(tmp_path / "net.onnx")
    whole = json.loads(cli("inspect", "net.onnx", "-O1", "--json").out)
    for stage in ("nn", "loop", "llvm"):
        cli("net.onnx", "-O0" if stage == "nn" else "-O1", "--emit", stage, "-o", "net.mlir")
        report = json.loads(cli("inspect", "net.mlir", "-O1", "--json").out)
        assert report["operations"] == whole["operations"], stage
        assert fates(report)["norm"] == "computed"
        assert "strides=[1, 1] pads=[1, 1, 1, 1]" in cli("inspect", "net.mlir", "-O1").out


def test_an_artifact_is_inspected_without_the_compiler(cli, tmp_path):
    small_cnn("batch").save(tmp_path / "net.onnx")
    cli("build", "net.onnx", "-o", "net.nnx")
    script = (
        "import sys; from nnopt.cli.main import main; "
        f"main(['inspect', {str(tmp_path / 'net.nnx')!r}, '--json']); "
        "assert not {'xdsl', 'onnx'} & sys.modules.keys()"
    )
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["kernels"][1].pop("ir").startswith("loop.kernel")
    fresh = inspect(tmp_path / "net.onnx")
    assert (report["nodes"], report["operations"]) == (fresh["nodes"], fresh["operations"])


@pytest.mark.parametrize("target", ["cuda:sm_90", "aarch64", "cortex-m4"])
def test_no_device_is_needed(target):
    report = inspect(small_cnn().model(), target=target)
    assert set(fates(report)) == {node.name for node in small_cnn().nodes}
    assert records(report, "conv")[0]["pads"] == [1, 1, 1, 1]


def test_names_cannot_steer_a_terminal(cli, tmp_path):
    g = Graph()
    g.output("a\x1b[2J\nb", "Neg", g.input("x", g.normal(2)))
    text = cli("inspect", g.save(tmp_path / "m.onnx")).out
    assert "\x1b" not in text
    assert "a\\x1b[2J\\nb" in text


def test_a_model_whose_structure_depends_on_its_inputs(cli, tmp_path):
    g = Graph()
    g.output("y", "ReduceSum", g.input("x", g.normal(2, 3)), g.input("axes", i64([1])), keepdims=0)
    with pytest.raises(nnopt.UnsupportedError, match="no kernels until it has run"):
        inspect(g.model())
    np.savez(tmp_path / "in.npz", **g.feeds)
    assert "axes=[1]" in cli("inspect", g.save(tmp_path / "m.onnx"), "-i", "in.npz").out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_every_node_of_a_real_model_is_in_a_kernel(name):
    path = MODELS[name].path()
    report, nodes = inspect(path), onnx.load(path, load_external_data=False).graph.node
    assert list(fates(report)) == [node.name for node in nodes]
    assert {x for kernel in report["kernels"] for x in kernel["sources"]} == set(fates(report))
    layers = [node.name for node in nodes if node.op_type in ("Conv", "MatMul", "Gemm")]
    assert {fates(report)[layer] for layer in layers} == {"computed"}
