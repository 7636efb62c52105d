"""The habits of mlir-opt. `test/filecheck/tool/` shows them at work, and these are the corners."""

import io
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_same, read_npz

import nnopt

T = "!nn.tensor<f32[2]>"
BAD = f"func.func @f(%x: {T}) {{\n  %y = nn.neg %x : f32[3] COMMENT\n  func.return\n}}\n"


def function(name, body="%y = nn.neg %x : f32[2]"):
    return f"func.func {name}(%x: {T}) -> {T} {{\n  {body}\n  func.return %y : {T}\n}}\n"


def calling(callee):
    return f"%y = func.call {callee}(%x) : ({T}) -> {T}"


def written(*parts):
    Path("in.mlir").write_text("".join(parts))
    return "in.mlir"


@pytest.fixture
def pipe(cli, monkeypatch):
    def run(data, *arguments, status=0):
        data = data.encode() if isinstance(data, str) else data
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli(*arguments, status=status)

    return run


@pytest.mark.parametrize(
    ("comment", "complaints"),
    [
        ("", ["in.mlir:2:8: unexpected error: 'nn.neg' op the result is"]),
        (
            "// expected-error {{other}}",
            ["unexpected error", '2:30: expected error "other"'],
        ),
        ("// expected-error@+1 {{the result}}", ["unexpected error", "was not produced"]),
        ("// expected-error {{the .*}}", ["unexpected error", "was not produced"]),
        ("// expected-warning {{the result}}", ["when expecting a 'warning'", "was not produced"]),
        ("// expected-error-re {{{{(}}}}", ["invalid regex"]),
    ],
)
def test_a_diagnostic_that_is_not_as_expected_fails(cli, comment, complaints):
    lines = cli(written(BAD.replace("COMMENT", comment)), "--verify-diagnostics", status=1).err
    assert all(x in line for x, line in zip(complaints, lines.splitlines(), strict=True))


def test_only_the_expected_diagnostics_can_be_checked(cli):
    cli(written(BAD.replace("COMMENT", "")), "--verify-diagnostics=only-expected")
    missing = written("// expected-error {{anything}}\n", function("@f"))
    cli(missing, "--verify-diagnostics=only-expected", status=1)


def test_a_part_that_fails_leaves_the_others_and_the_output_file(cli):
    path = written(
        "\n// -----\n".join([function("@a"), BAD.replace("COMMENT", ""), function("@b")])
    )
    done = cli(path, "--split-input-file", status=1)
    assert ["@a" in x or "@b" in x for x in done.out.split("// -----\n")] == [True, False, True]
    assert done.err.startswith("error: in.mlir:8:8: 'nn.neg' op")
    cli(path, "--split-input-file", "-o", "out.mlir", status=1)
    assert not Path("out.mlir").exists()


def test_comments_do_not_decide_which_dialects_a_file_is_in(cli):
    path = written(f"""// CHECK: func.func @main(%0: {T})
    func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{  // CHECK: !loop.buffer<
      %y = arith.negf %x : tensor<2xf32>
      return %y : tensor<2xf32>
    }}""")
    assert "nn.neg" in cli(path).out
    assert "@f()" in cli(written("func.func @f() {\n  func.return\n}  // Not arith.")).out


def test_an_expected_error_writes_no_onnx_file(cli):
    path = written(BAD.replace("COMMENT", "// expected-error {{the result}}"))
    cli(path, "--verify-diagnostics", "-o", "out.onnx")
    assert not Path("out.onnx").exists()


def test_each_part_keeps_its_own_weights(cli, pipe):
    parts = [cli("net.onnx", level).out for level in ("-O0", "-O1")]
    assert (
        pipe("// -----\n".join(parts), "-", "--split-input-file").out.split("// -----\n") == parts
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
def test_weights_go_through_pipes(cli, pipe, expected, monkeypatch, stage, encoding):
    monkeypatch.setattr("nnopt.dialects.text.document._PIECE", 101)
    text = pipe(cli("net.onnx").out, "-", "-p", "fold", "--emit", stage).out
    pipe(text.replace("\n", "\r\n").encode(encoding), "run", "-", "-i", "in.npz", "-o", "out.npz")
    assert_same(read_npz("out.npz"), expected)


def test_a_terminal_gets_no_weights_and_nor_need_a_pipe(cli, pipe, monkeypatch):
    elided = cli("net.onnx", "--mlir-elide-resource-strings-if-larger=8").out
    assert "0x" not in elided
    assert "names the weights" in pipe(elided, "run", "-", status=1).err
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli("net.onnx").out == elided


def test_weights_that_are_cut_short_are_refused(cli, pipe):
    text = cli("net.onnx").out
    assert "cut short" in pipe(text[:-100], "-", status=1).err
    end = text.rindex('"')
    assert "damaged" in pipe(text[: end - 64] + text[end:], "-", status=1).err


def test_the_ir_after_a_pass_is_generic_too(cli):
    done = cli("net.onnx", "-p", "fold", "--print-ir-after-all", "--mlir-print-op-generic")
    assert '"nn.conv"(' in done.out
    assert '"nn.conv"(' in done.err


def test_bytecode_is_named(cli, pipe):
    Path("in.mlir").write_bytes(data := b"ML\xefR\x0dMLIR22\0")
    for done in (cli("in.mlir", status=1), pipe(data, "run", "-", status=1)):
        assert "is MLIR bytecode" in done.err
        assert "mlir-opt" in done.err


ABS = "%y = nn.abs %x : f32[2]"


@pytest.mark.parametrize(
    ("functions", "signature", "result"),
    [
        ([function("@other", ABS), function("@main")], None, [-1, 2]),
        ([function("@other", ABS), function("@main")], "other", [1, 2]),
        ([function("@other", ABS), function("private @main")], None, [-1, 2]),
        ([function("private @inner", ABS), function("@outer", calling("@inner"))], None, [1, 2]),
    ],
)
@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
def test_which_function_runs(cli, functions, signature, result, stage):
    cli(written(*functions), "--emit", stage, "-o", "out.mlir")
    assert nnopt.compile("out.mlir", signature=signature)([1, -2]).tolist() == result


def test_python_keeps_every_function_until_one_runs(tmp_path):
    (path := tmp_path / "in.mlir").write_text(function("@other", ABS) + function("@main"))
    nnopt.optimize(module := nnopt.load(path), "fold,fuse")
    assert len(module.ops) == 2
    x = {"input0": np.float32([1, -2])}
    assert nnopt.evaluate(module, x)["output0"].tolist() == [-1, 2]
    assert nnopt.evaluate(module, x, signature="other")["output0"].tolist() == [1, 2]


@pytest.mark.parametrize("arguments", [("run", "in.mlir"), ("in.mlir", "--emit", "asm")])
def test_an_ambiguous_choice_is_refused(cli, arguments):
    written(function("@a"), function("@b"))
    assert "@a, @b, and none is called @main; choose one" in cli(*arguments, status=2).err
    assert "no function @c" in cli(*arguments, "--signature", "c", status=2).err


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        (function("private @inner", calling("@main")), "is recursive"),
        (f"func.func private @inner({T}) -> {T}", "needs a body"),
    ],
)
def test_a_call_that_cannot_be_inlined(cli, others, reason):
    path = written(function("@main", calling("@inner")), others)
    cli(path, "-O1")
    assert reason in cli("run", path, status=1).err


def test_a_callee_cannot_bind_a_size_of_its_callers_inputs(cli):
    path = written("""
    func.func private @count(%k: !nn.tensor<i64[]>) {
      nn.bind @n = %k
      func.return
    }
    func.func @main(%x: !nn.tensor<f32[@n]>, %k: !nn.tensor<i64[]>) -> !nn.tensor<f32[1]> {
      func.call @count(%k) : (!nn.tensor<i64[]>) -> ()
      %y = nn.reduce %x {kind = sum, axes = [0]} : f32[1]
      func.return %y : !nn.tensor<f32[1]>
    }""")
    assert "would bind the size @n a second time" in cli("run", path, status=1).err


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("--canonicalize", "in place of --canonicalize, use -p canonicalize"),
        ("-cse", "use -p canonicalize"),
        ("--pass-pipeline=builtin.module(fold)", "in place of --pass-pipeline, use -p PASS,PASS"),
        ("-pass-pipeline=builtin.module(fold)", "in place of -pass-pipeline, use -p"),
        ("--mlir-timing", "use --time-passes"),
        ("--mlir-print-ir-after=fold", "use --print-ir-after PASS"),
        ("--no-such-option", "unrecognized arguments: --no-such-option"),
    ],
)
def test_an_option_that_is_spelled_differently_is_named(cli, option, advice):
    assert advice in cli("net.onnx", option, status=2).err


def test_the_help_fits_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert max(map(len, cli("--help").out.splitlines())) <= 80


def test_a_nested_constant_is_explained(cli):
    path = written(function("@main", "%y = nn.constant [[1.0], [2.0]] : f32[2, 1]"))
    assert "in.mlir:2:21: a constant of any rank is one flat list" in cli(path, status=1).err
