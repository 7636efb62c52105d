"""`verify` finds planted faults: the kernel, the pass, and a reproducer that fails as well."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx_graph import Graph, f32, i64, small_cnn

import nnopt
from nnopt.dialects import index, loop, nn
from nnopt.dialects.blob import Blob, BlobAttr
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.parameters import Dim, Real, Word
from nnopt.lowering.llvm.convert import LoopToLlvmPass
from nnopt.lowering.math.expand_math import ExpandMathPass
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.lowering.schedules.apply import ApplySchedulesPass
from nnopt.lowering.tile_and_fuse.chain_pass import ChainPass
from nnopt.transforms.canonicalize import CanonicalizePass
from nnopt.transforms.rewriting import apply_rewrites, rewrite
from nnopt.verification.api import verify


@pytest.fixture
def plant(monkeypatch):
    """Makes a built-in pass do some harm after its own work."""

    def after(kind, harm):
        apply = kind.apply
        monkeypatch.setattr(kind, "apply", lambda *args: (apply(*args), harm(args[2])))

    return after


@pytest.fixture
def caught(cli, monkeypatch, tmp_path):
    """Verifies a graph, and sees the reproducer fail with the fault in place and pass without."""

    def run(g, step, *flags, most_ops=4):
        np.savez("in.npz", **g.feeds)
        path = g.save(tmp_path / "model.onnx")
        result = json.loads(cli("verify", path, "-i", "in.npz", "--json", *flags, status=1).out)
        assert (result["ok"], result["pass"]) == (False, step)
        ops = list(nnopt.load(result["reproducer"]["model"]).walk())
        assert sum(isinstance(op, nn.TensorOp) and bool(op.operands) for op in ops) <= most_ops
        _, *command = shlex.split(Path("nnopt-reproducer/command.sh").read_text())
        again = json.loads(cli(*command, "--json", status=1).out)
        assert again["pass"] == step
        if result["stage"] != "importer":
            monkeypatch.undo()
            cli(*command)
        return result

    return run


def rewriting(function):
    return lambda module: apply_rewrites(nn.Graph.of(module), [rewrite(function)], repeat=False)


def ops_of(module, kind):
    return [op for op in module.walk() if isinstance(op, kind)]


def layers(batch=4):
    g = Graph("layers")
    x = g.input("x", g.normal(4, 16), [batch, 16])
    for number, function in enumerate(["Relu", "Tanh", "Sigmoid", "Relu"]):
        product = g.op("MatMul", x, g.normal(16, 16) / 2, name=f"dense{number}")
        x = g.op(function, product, name=f"act{number}")
    g.output("y", "Softmax", x)
    return g


@pytest.mark.parametrize("batch", [4, "batch"])
def test_a_graph_pass_that_swaps_an_op(plant, caught, batch):
    def swap(op: nn.TanhOp):
        return build(nn.ErfOp, Tensor(op.input))

    plant(CanonicalizePass, rewriting(swap))
    result = caught(layers(batch), "canonicalize", most_ops=1)
    assert (result["stage"], result["nodes"]) == ("graph pass", ["act1"])
    assert result["kernel"]["sources"] == ["dense1", "act1"]
    assert 0.01 < result["kernel"]["error"] < 0.2


def test_a_rewrite_that_exposing_tensors_would_hide(plant, caught):
    def drop(op: nn.SigmoidOp):
        return Tensor(op.input) if op.input.has_one_use() else None

    plant(CanonicalizePass, rewriting(drop))
    assert caught(layers(), "canonicalize", most_ops=2)["nodes"] == ["act2"]


def test_one_weight_in_a_million_that_is_a_little_off(plant, caught):
    def nudge(module):
        for op in ops_of(module, nn.ConstantOp):
            weights = op.value.data.array.copy()
            weights[5, 77] *= 1.05
            op.value = BlobAttr(Blob.of(weights))

    g = Graph()
    weights = g.normal(256, 4096)
    weights[5, 77] = 1
    g.output("y", "MatMul", g.input("x", np.sign(g.normal(1, 256)) * f32(0.7)), weights)
    plant(CanonicalizePass, nudge)
    assert caught(g, "canonicalize")["outputs"][0]["wrong"] == 1


def test_a_small_value_beside_large_ones(plant, caught):
    def clip(op: nn.ExpOp):
        return build(nn.MaxOp, build(nn.ExpOp, Tensor(op.input)), 1e-12)

    g = Graph()
    g.output("y", "Exp", g.input("x", f32([20.5, 0.5, -30.5])))
    plant(CanonicalizePass, rewriting(clip))
    assert caught(g, "canonicalize")["outputs"][0]["wrong"] == 1


def test_a_fault_in_the_body_of_a_loop(plant, caught):
    def swap(op: nn.TanhOp):
        return build(nn.ErfOp, Tensor(op.input))

    g = Graph()
    x = g.input("x", g.normal(8))
    body = g.inner("body", i=(np.int64, []), go=(bool, []), s=(np.float32, [8]))
    step = body.op("Add", body.op("Tanh", body.op("Mul", "s", x), name="squash"), x)
    g.output("y", "Loop", g.input("n", i64(3)), "", x, body=body.giving("go", step))
    plant(CanonicalizePass, rewriting(swap))
    result = caught(g, "canonicalize", most_ops=1)
    assert any("squash" in name for name in result["kernel"]["sources"])


def replace_primitive(old, new):
    def harm(module):
        for op in ops_of(module, loop.ComputeOp):
            if op.function.data == old:
                op.function = Word(new)

    return harm


def test_a_lowering_with_the_wrong_primitive(plant, caught):
    plant(NnToLoopPass, replace_primitive("tanh", "erf"))
    result = caught(layers(), "nn-to-loop")
    assert (result["stage"], result["kernel"]["sources"]) == ("lowering", ["dense1", "act1"])


def test_a_lowering_with_the_wrong_padding(plant, caught):
    def fill(module):
        for op in ops_of(module, loop.LoadOp):
            op.fill = op.fill and Real(0.01)

    plant(NnToLoopPass, fill)
    assert "stem" in caught(small_cnn(), "nn-to-loop")["kernel"]["sources"]


def test_a_schedule_that_drops_the_last_term(plant, caught):
    def shorten(module):
        for op in ops_of(module, loop.ReduceOp):
            first, *rest = op.axes.data
            if op.function.data == "fmax":
                continue
            op.set_axes([loop.Axis(first.name, index.maximum(first.extent - 1, 1)), *rest])

    plant(ApplySchedulesPass, shorten)
    result = caught(layers(), "apply-schedules")
    assert (result["stage"], result["kernel"]["position"]) == ("loop pass", 0)


def test_a_wrong_coefficient_in_a_math_function(plant, caught):
    def nudge(module):
        for op in ops_of(module, loop.LiteralOp):
            if 0.1 < op.value.data < 0.6:
                op.value = Real(op.value.data * 1.01)

    g = Graph()
    g.output("y", "Tanh", g.input("x", g.normal(100)))
    plant(ExpandMathPass, nudge)
    caught(g, "expand-math")


def test_a_memory_plan_that_overlaps_live_buffers(plant, caught):
    def overlap(module):
        for op in ops_of(loop.ProgramOp.within(module), loop.AllocOp):
            op.offset = Dim(0)

    g = Graph()
    x = g.op("Neg", g.op("Abs", g.input("x", g.normal(8))))
    g.output("y", "Sub", g.op("Exp", x), g.op("Sin", x))
    plant(PlanMemoryPass, overlap)
    caught(g, "plan-memory", "-O0")


def test_code_that_crashes(plant, caught):
    def misplace(module):
        for op in ops_of(module, loop.StoreOp):
            op.at = type(op.at)(tuple(replace(x, index=x.index + (1 << 50)) for x in op.at.data))

    g = Graph()
    g.output("y", "Exp", g.op("Abs", g.input("x", g.normal(8))))
    plant(NnToLoopPass, misplace)
    result = caught(g, "nn-to-loop", "-O0", most_ops=1)
    assert "the generated code crashed (SIG" in result["outputs"][0]["problem"]


@pytest.mark.slow
def test_a_fault_that_only_a_chain_has(plant, caught):
    def harm(module):
        kernels = {op.sym_name.data: op for op in ops_of(module, loop.KernelOp)}
        for call in ops_of(module, loop.CallOp):
            if sum(record["op"] == "matmul" for record in call.ops.value) > 1:
                replace_primitive("exp", "expm1")(kernels[call.callee.data])

    g = Graph()
    q, k = g.input("q", g.normal(2, 512, 16)), g.input("k", g.normal(2, 16, 512))
    scores = g.op("MatMul", g.op("Tanh", q), k, name="scores")
    mixed = g.op("MatMul", g.op("Softmax", scores), g.input("v", g.normal(2, 512, 16)), name="mix")
    g.output("y", "ReduceMax", mixed, axes=[1])
    plant(ChainPass, harm)
    assert {"scores", "mix"} <= {*caught(g, "chain", "--threads", "1")["kernel"]["sources"]}


def test_wrong_code_generation(monkeypatch, caught):
    apply, harm = LoopToLlvmPass.apply, replace_primitive("div", "mul")  # Of the expanded tanh.
    monkeypatch.setattr(LoopToLlvmPass, "apply", lambda *args: (harm(args[2]), apply(*args)))
    result = caught(layers(), "loop-to-llvm")
    assert (result["stage"], result["kernel"]["position"]) == ("code generation", 1)


def quantized_layers():
    g = Graph(opset=21)

    def pair(x, scale):
        code = g.op("QuantizeLinear", x, f32(scale), np.int8(3))
        return g.op("DequantizeLinear", code, f32(scale), np.int8(3))

    x = pair(g.op("MatMul", g.input("x", g.normal(512, 64)), g.normal(64, 64) / 8), 0.03)
    for number in range(3):
        weights = g.op("DequantizeLinear", g.integers(-127, 127, np.int8, 64, 64), f32(0.0017))
        x = pair(g.op("MatMul", x, weights, name=f"dense{number}"), 0.031)
    g.output("y", "Identity", x)
    return g


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_codes_that_rounding_flips_are_no_fault(against):
    g = quantized_layers()
    assert verify(g.model(), g.feeds, against)["ok"]


def test_an_integer_layer_whose_sums_are_off_by_one(plant, caught):
    def harm(module):
        for op in ops_of(module, loop.ReduceOp):
            if loop.dtype_of(op.result).kind == "i":
                one = loop.LiteralOp.of(1, loop.dtype_of(op.result))
                more = loop.ComputeOp.of("or", [op.result, one.result], loop.dtype_of(op.result))
                op.result.replace_all_uses_with(more.result)
                more.operands[0] = op.result
                op.parent.insert_ops_after([one, more], op)

    plant(NnToLoopPass, harm)
    assert "dense0" in caught(quantized_layers(), "nn-to-loop")["kernel"]["sources"]


def test_a_wrong_importer(monkeypatch, caught):
    from nnopt.importers.onnx import frontend

    def swap(op: nn.SigmoidOp):
        return build(nn.TanhOp, Tensor(op.input))

    def wrong(*args):
        imported = right(*args)
        rewriting(swap)(imported.module)
        return imported

    right = frontend.import_model
    monkeypatch.setattr(frontend, "import_model", wrong)
    g = layers()
    assert verify(g.model(), g.feeds)["ok"]
    result = caught(g, "import", "--against", "onnxruntime", most_ops=1)
    assert (result["stage"], result["kernel"]["sources"]) == ("importer", ["dense2", "act2"])


def test_a_model_whose_ops_have_no_names(plant, tmp_path):
    module = nnopt.load(layers().model())
    for op in module.walk():
        op.location = provenance.location_of([])
    plant(NnToLoopPass, replace_primitive("tanh", "erf"))
    result = verify(module, reproducer=tmp_path)
    assert result["kernel"]["sources"] == ["matmul#2", "tanh#3"]


def test_an_artifact_is_run_as_it_was_built(plant, monkeypatch, cli, tmp_path):
    path = layers().save(tmp_path / "model.onnx")
    cli("build", path, "-o", "good.nnx")
    assert "ok: the compiled model matches reference" in cli("verify", "good.nnx").out
    plant(NnToLoopPass, replace_primitive("tanh", "erf"))
    cli("verify", "good.nnx")
    cli("build", path, "-o", "bad.nnx")
    text = cli("verify", "bad.nnx", status=1).out
    assert "dense1, act1" in text and "'nn-to-loop'" in text
    monkeypatch.undo()
    assert "does not show when" in cli("verify", tmp_path / "bad.nnx", status=1).out


def test_bad_requests(cli, tmp_path):
    path = layers().save(tmp_path / "model.onnx")
    assert "needs a TensorFlow" in cli("verify", path, "--against", "tensorflow", status=2).err
    assert "choose from" in cli("verify", path, "--against", "torch", status=2).err
    np.savez("in.npz", x=np.zeros((3, 3)))
    assert "takes the shape" in cli("verify", path, "-i", "in.npz", status=1).err
    cli(path, "--emit", "loop", "-o", "loop.mlir")
    assert "nn stage" in cli("verify", "loop.mlir", status=2).err
    assert not Path("nnopt-reproducer").exists()
