"""Upstream's tools read every stage, and what they print runs to the same results."""

import re
from pathlib import Path

import gpu_host
import numpy as np
import pytest
import upstream
from hard_cases import CASES
from onnx import TensorProto
from onnx_graph import Graph, f32, i64, small_cnn
from oracles import assert_same, read_npz, run_onnxruntime

import nnopt

FORMAT1 = Path(__file__).parents[2] / "fixtures" / "format1"
UNREGISTERED, GENERIC = "--allow-unregistered-dialect", "--mlir-print-op-generic"
ODD = 'größe <"a"> \\ // {-#\n'


def control_flow():
    """Dynamic sizes, a branch, a loop, a checked index and float16 weights, under odd names."""
    g = Graph("control", opset=20)
    x = g.input(f"x {ODD}", g.normal(3, 6), [ODD, 6])
    count = g.input("count", i64(2))
    yes, no = g.inner("yes"), g.inner("no")
    branches = {"then_branch": yes.giving(yes.op("Exp", x)), "else_branch": no.giving(x)}
    chosen = g.op("If", g.op("Less", i64(0), count), **branches)
    body = g.inner("body", i=(np.int64, []), go=(bool, []), state=(np.float32, None))
    step = body.giving("go", body.op("Tanh", body.op("MatMul", "state", g.normal(6, 6))))
    g.output(f"y {ODD}", "Max", g.op("Loop", count, "", chosen, body=step), f32(-np.inf))
    picked = g.op("Gather", g.normal(40).astype(np.float16), g.input("ids", i64([3, -1, 17])))
    g.output("picked", "Cast", picked, to=TensorProto.FLOAT)
    return g


def integers():
    g = Graph("integers")
    x = g.input("x", g.integers(0, 256, np.uint8, 5, 24))
    g.output("y", "MatMulInteger", x, g.integers(-60, 60, np.int8, 24, 19))
    g.output("floats", "Cast", x, to=TensorProto.FLOAT)
    return g


def reshape_only():
    """On a GPU it needs no kernel."""
    g = Graph("reshape")
    g.output("y", "Reshape", g.input("x", g.normal(2, 3)), i64([6]))
    return g


MODELS = {"cnn": lambda: small_cnn("batch"), "control": control_flow, "integers": integers}
CPU = ("-O2", "--target", "x86-64-v3", "--threads", "2")
GPU = ("-O2", "--target", "cuda:sm_80")


def printings(text):
    """Both of upstream's forms. The second has aliases for its locations, after the module."""
    Path("generic.mlir").write_text(upstream.mlir_opt(text, UNREGISTERED, GENERIC))
    Path("custom.mlir").write_text(upstream.mlir_opt(text, UNREGISTERED, "--mlir-print-debuginfo"))
    return ["generic.mlir", "custom.mlir"]


def llvm_ir(text):
    translated = upstream.call("mlir-translate", "--mlir-to-llvmir", text=text)
    upstream.call("opt", "-passes=verify", "-disable-output", text=translated)
    return translated


@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
@pytest.mark.parametrize("name", MODELS)
def test_round_trip(cli, name, stage):
    g = MODELS[name]()
    text = cli(g.save(Path("model.onnx")), *CPU, "--emit", stage, GENERIC).out
    for path in printings(text):
        assert_same(nnopt.compile(path, 0).run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    if stage == "llvm":
        assert "@nnopt_run" in llvm_ir(text)


@pytest.mark.parametrize("stage", ["gpu", "llvm"])
@pytest.mark.parametrize("name", MODELS)
def test_round_trip_for_a_gpu(cli, name, stage):
    g = MODELS[name]()
    text = cli(g.save(Path("model.onnx")), *GPU, "--emit", stage, GENERIC).out
    expected = run_onnxruntime(g.model(), g.feeds)
    for path in printings(text):
        assert_same(gpu_host.on_host(nnopt.load(path)).run(g.feeds), expected)
    if stage == "llvm":
        assert "define ptx_kernel" in llvm_ir(text)


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (integers, "--target x86-64-v4-vnni"),
        (integers, "--target aarch64-dotprod"),
        (integers, "--target riscv32 --memory l1=4K,l2=64K"),
        (small_cnn, "--target cortex-m4"),
        (small_cnn, "--target cuda:sm_80"),
        (reshape_only, "--target cuda:sm_80"),
    ],
)
def test_the_llvm_stage_is_upstreams_as_printed(cli, graph, options):
    arguments = ["-O2", *options.split()]
    text = cli(graph().save(Path("model.onnx")), *arguments, "--emit", "llvm").out
    assert not re.search(r"declare .*@nnopt\.dot", llvm_ir(text))
    Path("back.mlir").write_text(upstream.mlir_opt(text))
    code = [cli(x, *arguments, "--emit", "asm").out for x in ("model.onnx", "back.mlir")]
    assert code[0] == code[1]


def test_the_llvm_stage_runs_after_upstreams_passes(cli):
    g = control_flow()
    text = cli(g.save(Path("model.onnx")), *CPU, "--emit", "llvm").out
    Path("back.mlir").write_text(upstream.mlir_opt(text, "--canonicalize", "--cse"))
    assert_same(nnopt.compile("back.mlir").run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_the_plain_dot_products_give_the_same_sums(cli):
    """Under another name, they are functions like any other."""
    g = integers()
    text = cli(g.save(Path("model.onnx")), *CPU, "--emit", "llvm").out
    assert "llvm.call @nnopt.dot." in text
    Path("plain.mlir").write_text(text.replace("@nnopt.dot.", "@plain."))
    assert_same(nnopt.compile("plain.mlir").run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.slow
@pytest.mark.parametrize("options", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", CASES)
def test_the_hard_cases_come_back_as_they_were(cli, name, options):
    model = CASES[name].graph().save(Path("model.onnx"))
    for stage in ("nn", "loop", "gpu", "llvm") if options is GPU else ("nn", "loop", "llvm"):
        text = cli(model, *options, "--emit", stage, GENERIC).out
        Path("ours.mlir").write_text(text)
        ir = [
            cli(x, *options[1:], "--emit", "llvm-ir").out for x in ("ours.mlir", *printings(text))
        ]
        assert len({re.sub(r"%[\w.]+", "%", x) for x in ir}) == 1
    llvm_ir(text)


@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
def test_state_is_kept(cli, stage):
    text = cli(FORMAT1.with_name("format2") / "sums.mlir", "--emit", stage, GENERIC).out
    for model in map(nnopt.compile, printings(text)):
        assert [model([1, -2])[0].tolist() for _ in range(2)] == [[1, -2], [2, -4]]


def test_a_stored_file_keeps_its_weights_file_and_its_source_nodes(cli):
    cli(FORMAT1 / "nn.mlir", GENERIC, "-o", "out.mlir")
    inputs, expected = (read_npz(FORMAT1 / f"nn_{part}.npz") for part in ("inputs", "expected"))
    generic, with_locations = printings(Path("out.mlir").read_text())
    assert_same(nnopt.evaluate(generic, inputs), expected)
    names = (set(re.findall(r'loc\("\w+"\)', cli(x).out)) for x in (with_locations, "out.mlir"))
    assert next(names) == next(names) != set()


def test_bytecode_is_refused_with_a_way_out(cli):
    g = small_cnn()
    text = cli(g.save(Path("model.onnx")), GENERIC).out
    upstream.mlir_opt(text, UNREGISTERED, "--emit-bytecode", "-o", "model.mlirbc")
    assert "is MLIR bytecode" in cli("model.mlirbc", status=1).err
    upstream.mlir_opt("", UNREGISTERED, "model.mlirbc", "-o", "model.mlir")
    assert_same(nnopt.evaluate("model.mlir", g.feeds), run_onnxruntime(g.model(), g.feeds))
