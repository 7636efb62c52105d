"""`nnopt MODEL` and `nnopt passes`."""

import io
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx_graph import Graph
from oracles import assert_same, read_npz
from safetensors.numpy import save_file


def test_no_passes_run_unless_asked(cli):
    done = cli("net.onnx")
    assert "nn.batch_norm" in done.out
    assert done.err == ""


@pytest.mark.parametrize("level", ["-O0", "-O3"])
@pytest.mark.parametrize(
    ("stage", "mark"), [("nn", "nn.conv"), ("loop", "loop.kernel"), ("llvm", "llvm.func")]
)
def test_each_ir_stage_can_be_written_and_run(cli, expected, stage, mark, level):
    assert cli("net.onnx", level, "--emit", stage, "-o", "out.mlir").out == ""
    assert mark in Path("out.mlir").read_text()
    cli("run", "out.mlir", "-i", "in.npz", "-o", "out.npz")
    assert_same(read_npz("out.npz"), expected)


def test_llvm_ir_is_valid(cli):
    module = llvm.parse_assembly(cli("net.onnx", "-O3", "--emit", "llvm-ir").out)
    module.verify()
    assert not module.get_function("nnopt_run").is_declaration


@pytest.mark.parametrize(
    ("target", "mark"),
    [("cpu", "nnopt_run"), ("x86-64-v3", "ymm"), ("x86-64-v4", "zmm"), ("aarch64", "fmla")],
)
def test_assembly_for_any_target(cli, target, mark):
    g = Graph()
    g.output("y", "MatMul", g.input("x", g.normal(16, 32)), g.normal(32, 64))
    cli(g.save(Path("dense.onnx")), "-O3", "--target", target, "--emit", "asm", "-o", "out.s")
    assert mark in Path("out.s").read_text()


@pytest.mark.parametrize("level", ["-O0", "-O1", "-O2", "-O3"])
def test_a_levels_list_gives_the_same_as_the_level(cli, level):
    rows = [line.split(maxsplit=1) for line in cli("passes", level).out.splitlines()]
    assert all(len(row) == 2 for row in rows), "each pass has a description"
    names = ",".join(name for name, _ in rows)
    for emit in ([], ["--emit", "llvm-ir"]):
        assert cli("net.onnx", "-p", names, *emit).out == cli("net.onnx", level, *emit).out


def test_a_levels_list_follows_the_precision(cli):
    assert "int16-products" in cli("passes", "-O2", "--precision", "high").out
    assert "int16-products" not in cli("passes", "-O2").out


def test_every_listed_pass_runs_alone(cli, expected):
    names = [line.split()[0] for line in cli("passes").out.splitlines()]
    assert {"fold", "fuse", "canonicalize"} <= set(names)
    for name in names:
        cli("run", "net.onnx", "-p", name, "-i", "in.npz", "-o", "out.npz")
        assert_same(read_npz("out.npz"), expected)


@pytest.mark.parametrize("command", ["net.onnx", "passes"])
def test_a_level_above_three_says_so_in_one_line(cli, command):
    high, highest = cli(command, "-O9"), cli(command, "-O3")
    assert high.out == highest.out
    assert high.err.count("\n") == 1
    assert "-O3" in high.err


@pytest.mark.parametrize("shape", ["--shape x=7x3x6x5", "--shape x=7,3,6,5", "--dim batch=7"])
def test_fixing_sizes(cli, shape):
    text = cli("net.onnx", *shape.split()).out
    assert "f32[7, 3, 6, 5]" in text
    assert "batch" not in text.replace("batch_norm", "")


def test_standard_input(cli, monkeypatch, expected):
    cli("net.onnx", "-o", "plain.mlir")

    def pipe(*arguments):
        text = Path("plain.mlir").read_bytes()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
        return cli(*arguments)

    assert pipe("-", "-p", "fold").out == cli("net.onnx", "-p", "fold").out
    pipe("run", "-", "-i", "in.npz", "-o", "out.npz")
    assert_same(read_npz("out.npz"), expected)


def test_a_file_can_be_optimised_onto_itself(cli, expected):
    cli("net.onnx", "-o", "out.mlir")
    cli("out.mlir", "-p", "fuse", "-o", "out.mlir")
    cli("run", "out.mlir", "-i", "in.npz", "-o", "out.npz")
    assert_same(read_npz("out.npz"), expected)
    assert [path.name for path in Path().glob("*.safetensors")] == ["out.safetensors"]


def test_a_users_own_safetensors_file_is_never_overwritten(cli, expected):
    save_file({"trained": np.ones(3)}, "model.safetensors")
    checkpoint = Path("model.safetensors").read_bytes()
    for level in ("-O0", "-O1"):
        cli("net.onnx", level, "-o", "model.mlir")
        assert Path("model.safetensors").read_bytes() == checkpoint
    cli("run", "model.mlir", "-i", "in.npz", "-o", "out.npz")
    assert_same(read_npz("out.npz"), expected)


def test_help_and_version(cli):
    assert all(f"nnopt {name}" in cli("--help").out for name in ("run", "bench", "passes"))
    assert cli("--version").out == f"nnopt {version('nnopt')}\n"
