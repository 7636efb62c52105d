"""A failure gives a short error that names the cause, and leaves every file as it was."""

import errno
import os
import re
from pathlib import Path

import numpy as np
import pytest
from bad_files import BAD_FILES
from onnx_graph import Graph, lookup

import nnopt


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def fails(cli):
    """Checks a failure in a folder with earlier results: `out.mlir`, its weights, `out.npz`."""
    cli("net.onnx", "-o", "out.mlir")
    np.savez("out.npz", earlier=np.ones(3))

    def check(command, cause, status=1):
        before = snapshot()
        done = cli(*command.split(), status=status)
        (error,) = [line for line in done.err.splitlines() if not line.startswith("note: ")]
        assert error.startswith("error: ")
        assert re.search(cause, error, re.IGNORECASE), error
        assert "internal error" not in error
        assert len(error) < 250
        assert done.out == ""
        assert snapshot() == before

    return check


def cut_short(name):
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: len(data) // 2])


def flip_last_byte(name):
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def empty(name):
    Path(name).write_bytes(b"")


def scramble(name):
    Path(name).write_bytes(np.random.default_rng(0).bytes(500))


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(fails, name):
    path = BAD_FILES[name].write(Path("bad"))
    cause = "|".join(map(re.escape, BAD_FILES[name].mentions))
    fails(f"{path} -o out.mlir", cause)
    fails(f"run {path} -o out.npz", cause)


@pytest.mark.parametrize(
    ("command", "cause", "status"),
    [
        ("absent.onnx -o out.mlir", "absent.onnx: no such file", 1),
        ("run absent.onnx -o out.npz", "absent.onnx: no such file", 1),
        ("bench absent.onnx", "absent.onnx: no such file", 1),
        (". -o out.mlir", "folder", 1),
        ("out.safetensors -o out.mlir", "safetensors file", 1),
        ("run net.onnx -i absent.npz -o out.npz", "absent.npz: no such file", 1),
        ("run net.onnx -i out.npz -o other.npz", "'x' is missing", 1),
        ("run net.onnx -i in.npz --dim batch=3 -o out.npz", r"'x'.*\[3, 3, 6, 5\]", 1),
        ("net.onnx --shape z=1x2 -o out.mlir", "no input 'z'", 1),
        ("net.onnx --outputs z -o out.mlir", "'z'", 1),
        ("net.onnx -o nowhere/out.mlir", "cannot write.*nowhere", 1),
        ("net.onnx -p fold,fuze -o out.mlir", "unknown pass 'fuze'", 2),
        ("run net.onnx -p fuze -o out.npz", "unknown pass 'fuze'", 2),
        ("net.onnx -O-1 -o out.mlir", "level.*-1", 2),
        ("passes -O -1", "level.*-1", 2),
        ("run net.onnx --threads 0 -o out.npz", "threads", 2),
        ("net.onnx --target abacus -o out.mlir", "abacus", 2),
        ("net.onnx --emit loop -o out.onnx", "not ONNX", 2),
        ("net.onnx -o net.onnx", "the model itself", 2),
        ("build net.onnx -o ./net.onnx", "the model itself", 2),
        ("inspect net.onnx --html net.onnx", "the model itself", 2),
    ],
)
def test_wrong_commands(fails, command, cause, status):
    fails(command, cause, status)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "MODEL"),
        ("rum net.onnx", "unknown command 'rum'"),
        ("net.onnx --fast", "--fast"),
        ("net.onnx -O2 -p fold", "not allowed"),
        ("net.onnx --emit java", "java"),
        ("net.onnx --shape 1x3x6x5", "input=1x3x224x224"),
    ],
)
def test_wrong_usage(cli, command, cause):
    done = cli(*command.split(), status=2)
    assert cause in done.err.splitlines()[-1]
    assert done.out == ""


@pytest.mark.parametrize("damage", [cut_short, empty, scramble])
@pytest.mark.parametrize("name", ["net.onnx", "saved.mlir", "saved.safetensors", "in.npz"])
def test_damaged_files(cli, fails, name, damage):
    cli("net.onnx", "-o", "saved.mlir")
    damage(name)
    model = "saved.mlir" if name.startswith("saved") else "net.onnx"
    fails(f"run {model} -i in.npz -o out.npz", re.escape(name))
    if name != "in.npz":
        fails(f"{model} -p fold -o out.mlir", re.escape(name))


@pytest.mark.parametrize("damage", [flip_last_byte, os.remove])
def test_weights_altered_or_left_behind(fails, damage):
    damage("out.safetensors")
    fails("run out.mlir -i in.npz -o out.npz", r"out\.safetensors.*(damaged|missing)")


def test_ir_printed_without_its_weights_cannot_run(cli, fails):
    Path("printed.mlir").write_text(
        cli("net.onnx", "--mlir-elide-resource-strings-if-larger=0").out
    )
    fails("run printed.mlir -i in.npz -o out.npz", "weights|-o")


def test_a_lowered_file_cannot_go_back(cli, fails):
    cli("net.onnx", "--emit", "loop", "-o", "low.mlir")
    fails("low.mlir --emit nn -o out.mlir", "cannot go back", status=2)


def test_wrong_inputs(fails, net):
    np.savez("nhwc.npz", x=net.feeds["x"].transpose(0, 2, 3, 1))
    fails("run net.onnx -i nhwc.npz -o out.npz", r"'x'.*\[2, 6, 5, 3\].*NHWC")
    lookup().save(Path("lookup.onnx"))
    np.savez("floats.npz", ids=[1.0])
    fails("run lookup.onnx -i floats.npz -o out.npz", "'ids' takes int64")
    np.savez("large.npz", ids=[10])
    fails("run lookup.onnx -i large.npz -o out.npz", "'embed'.*out of range")


def test_the_weights_are_restored_when_the_text_cannot_follow_them(fails, monkeypatch):
    replace = os.replace

    def refuse_text(source, destination):
        if str(destination).endswith(".mlir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", refuse_text)
    fails("net.onnx -p fold -o out.mlir", "out.mlir: no space")
    fails("net.onnx -p fold -o new.mlir", "new.mlir: no space")


def test_debug_lets_the_exception_through(cli):
    with pytest.raises(nnopt.ModelError, match="absent"):
        cli("absent.onnx", "--debug")


def test_a_pipe_is_refused_before_it_is_read(fails):
    os.mkfifo("pipe")
    fails("run pipe", "is a pipe")


def test_outputs_cannot_go_to_standard_output(fails):
    fails("run net.onnx -o -", "needs a file's name", status=2)


def test_an_option_before_the_command_is_explained(cli):
    assert "the command comes first" in cli("-O2", "run", "net.onnx", status=2).err


def test_a_failure_at_made_up_sizes_says_so(fails):
    g = Graph()
    g.output("y", "MaxPool", g.input("x", g.normal(1, 1, 4), [1, 1, "width"]), kernel_shape=[3])
    g.save(Path("open.onnx"))
    fails("run open.onnx", "width became 1")


def test_another_extension_gets_weights_of_its_own(cli):
    cli("net.onnx", "-o", "a.mlir")
    cli("net.onnx", "-O2", "-o", "a.txt")
    assert {path.name for path in Path().glob("a.*s")} == {"a.safetensors", "a.txt.safetensors"}
