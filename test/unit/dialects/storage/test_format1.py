"""Files saved in format 1 keep opening and running."""

import shutil
from pathlib import Path

import gpu_host
import pytest
import upstream
from oracles import assert_same, read_npz

import nnopt
from nnopt.dialects.storage import FORMAT_VERSION

FIXTURES = Path(__file__).parents[3] / "fixtures" / "format1"
STAGES = ["nn", "loop", "llvm", "winograd", "choices"]


def data(stage):
    return (read_npz(FIXTURES / f"{stage}_{part}.npz") for part in ("inputs", "expected"))


@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
@pytest.mark.parametrize("stage", STAGES)
def test_opens_and_runs_at_two_batch_sizes(stage, level):
    model = nnopt.compile(FIXTURES / f"{stage}.mlir", opt_level=level)
    inputs, expected = data(stage)
    assert_same(model.run(inputs), expected)
    first = model.run({name: x[:1] if x.ndim else x for name, x in inputs.items()})
    assert_same(first, {name: array[:1] for name, array in expected.items()})


def test_the_files_hold_control_flow_a_late_symbol_and_narrow_weights():
    for stage, loops in {"nn": "nn.for nn.while", "loop": "loop.repeat loop.while"}.items():
        text = (FIXTURES / f"{stage}.mlir").read_text()
        for word in (*loops.split(), f"{stage}.if", f"{stage}.bind", '"halves" : f16[70]'):
            assert word in text


def test_the_files_hold_winograds_transforms():
    assert "nn.winograd_input" in (FIXTURES / "winograd.mlir").read_text()
    assert "loop.choose" in (FIXTURES / "choices.mlir").read_text()


def test_fused_groups_evaluate_and_keep_their_sources():
    module, (inputs, expected) = nnopt.load(FIXTURES / "nn.mlir"), data("nn")
    assert "nn.fused" in {op.name for op in module.walk()}
    assert_same(nnopt.evaluate(module, inputs), expected)
    assert any("scores" in kernel.sources for kernel in nnopt.compile(module, opt_level=0).kernels)


@pytest.mark.parametrize("stage", STAGES)
def test_can_be_saved_again_and_moved(cli, stage):
    Path("first").mkdir()
    cli(FIXTURES / f"{stage}.mlir", "-o", "first/copy.mlir")
    Path("first").rename("second")
    Path("second/copy.mlir").rename("second/renamed")
    inputs, expected = data(stage)
    assert_same(nnopt.compile("second/renamed", opt_level=0).run(inputs), expected)


@pytest.mark.parametrize("name", ["llvm", "llvmx", "nvvmx"])
def test_the_llvm_stage_migrates_to_upstreams_ops(cli, name):
    cli(FIXTURES / f"{name}.mlir", "-o", "new.mlir")
    text = Path("new.mlir").read_text()
    assert "nn.format = 2" in text
    inputs, expected = data(name)
    for module in map(nnopt.load, (FIXTURES / f"{name}.mlir", "new.mlir")):
        model = gpu_host.on_host(module) if name == "nvvmx" else nnopt.compile(module)
        assert_same(model.run(inputs), expected)
    assert "define" in upstream.call("mlir-translate", "--mlir-to-llvmir", text=text)


def edited(folder, *edits):
    shutil.copy(FIXTURES / "nn.safetensors", folder)
    text = (FIXTURES / "nn.mlir").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "nn.mlir").write_bytes(text.encode())
    return folder / "nn.mlir"


def test_windows_line_ends(tmp_path):
    inputs, expected = data("nn")
    assert_same(nnopt.evaluate(nnopt.load(edited(tmp_path, ("\n", "\r\n"))), inputs), expected)


@pytest.mark.parametrize("more", [[], [("nn.conv", "nn.op_of_the_future")]], ids=["same", "new_op"])
def test_a_newer_format_is_refused(tmp_path, more):
    newer = FORMAT_VERSION + 1
    with pytest.raises(nnopt.ModelError, match=f"format {newer}.*upgrade"):
        nnopt.load(edited(tmp_path, ("nn.format = 1", f"nn.format = {newer}"), *more))


def test_another_models_weights_are_refused(tmp_path):
    path = edited(tmp_path)
    shutil.copy(FIXTURES / "loop.safetensors", tmp_path / "nn.safetensors")
    with pytest.raises(nnopt.ModelError, match="not written together"):
        nnopt.load(path)


def test_weights_outside_the_folder_are_refused(tmp_path):
    with pytest.raises(nnopt.ModelError, match="outside"):
        nnopt.load(edited(tmp_path, ('"nn.safetensors"', '"../nn.safetensors"')))
