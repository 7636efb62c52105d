"""No command replaces a file that it reads, or that a model needs."""

import os
from pathlib import Path

import numpy as np
import pytest
from scaling_models import ONES, contents, factor_of, save_with_external_data, scaling

import nnopt


@pytest.fixture(autouse=True)
def _files(cli):
    for folder in ("data", "samples", "saved/variables"):
        os.makedirs(folder)
    save_with_external_data(scaling(1), "m.onnx", "data/w")
    save_with_external_data(scaling(1), "other.onnx", "other.data")
    nnopt.save(nnopt.load("m.onnx"), "m.mlir")
    for name in ("x.npz", "samples/a.npz"):
        np.savez(name, x=ONES)
    for name in ("saved_model.pb", "fingerprint.pb", "variables/variables.index"):
        Path("saved", name).write_bytes(b"the command is refused before it reads this")
    os.symlink("data/w", "link.nnx")
    os.symlink("samples/a.npz", "sample.mlir")
    os.symlink("m.onnx", "alias.mlir")
    os.link("x.npz", "hard.npz")


@pytest.mark.parametrize(
    ("command", "role"),
    [
        ("build m.onnx -o data/w", "part of the model"),
        ("build m.onnx -o samples/../data/w", "part of the model"),
        ("build m.onnx -o link.nnx", "part of the model"),
        ("build m.onnx -o other.data", "part of the model"),
        ("build m.mlir -o m.safetensors", "part of the model"),
        ("m.mlir --emit asm -o m.safetensors", "part of the model"),
        ("m.mlir --emit asm -o m.mlir", "the model itself"),
        ("m.onnx -o alias.mlir", "the model itself"),
        ("build saved -o saved/saved_model.pb", "the model itself"),
        ("run saved -o saved/variables/variables.index", "part of the model"),
        ("inspect saved/saved_model.pb --html saved/fingerprint.pb", "part of the model"),
        ("run m.onnx -i x.npz -o x.npz", "the file of inputs"),
        ("run m.onnx -i x.npz -o hard.npz", "the file of inputs"),
        ("profile m.onnx -i x.npz --trace x.npz", "the file of inputs"),
        ("profile m.onnx --trace page --html ./page", "two results"),
        ("quantize m.onnx --calibration samples -o sample.mlir", "calibration data"),
    ],
)
def test_it_is_refused(cli, command, role):
    before = contents(".")
    assert role in cli(*command.split(), status=2).err
    assert contents(".") == before


def test_a_plugin_is_not_replaced(cli, monkeypatch):
    monkeypatch.setattr("nnopt.support.plugins._registry", nnopt.support.plugins.Registry())
    monkeypatch.syspath_prepend(".")
    Path("plugin.py").write_text("# It adds nothing.\n")
    assert "a plugin" in cli("m.onnx", "--plugin", "plugin.py", "-o", "plugin.py", status=2).err


def test_results_and_ir_are_replaced(cli):
    names = set(contents("."))
    for _ in range(2):
        cli("run", "m.onnx", "-O0", "-o", "result")
        cli("m.mlir", "-O2", "--emit", "loop", "-o", "./m.mlir")
    assert factor_of(nnopt.compile("m.mlir")) == 1
    assert set(contents(".")) == names | {"result"}


def test_a_reproducer_spares_the_files_that_it_came_from(cli):
    np.savez("expected.npz", y=2 * ONES)
    os.rename("x.npz", "inputs.npz")
    for model, folder in [("m.onnx", "."), ("again/reproducer.mlir", "again")]:
        before, given = contents("."), ["-i", f"{folder}/inputs.npz"]
        given += ["--against", f"{folder}/expected.npz"]
        cli("verify", model, "-O0", *given, "-o", folder, status=1)
        assert before.items() < contents(".").items()


def test_names_that_are_not_utf8(cli, monkeypatch):
    monkeypatch.setattr("nnopt.cli.commands.bench.BENCH_ROUNDS", 1)
    os.mkdir(folder := "caf\udce9")
    model, inputs, out = (f"{folder}/\udcff{name}" for name in (".onnx", ".npz", "out"))
    os.rename("m.onnx", model)
    os.rename("data", f"{folder}/data")
    os.rename("x.npz", inputs)
    np.savez("wrong.npz", y=2 * ONES)
    for command in [
        f"{model} -o {out}.mlir",
        f"build {out}.mlir -O0 -o {out}.nnx",
        f"inspect {out}.nnx --html {out}.html",
        f"run {out}.nnx -i {inputs} -o {out}.npz",
        f"verify {model} -O0 -i {inputs} --against onnxruntime",
        f"bench {model} -O0 --against onnxruntime",
        f"build {model} -O0 --format c -o {out}",
        f"quantize {model} --calibration {inputs} -o {out}.onnx",
    ]:
        cli(*command.split())
    assert (np.load(f"{out}.npz")["y"] == 1).all()
    failed = cli("verify", model, "-O0", "--against", "wrong.npz", "-o", f"{out}2", status=1)
    assert "reproducer" in failed.out
