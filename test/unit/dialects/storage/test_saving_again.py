"""Saving under a name again never costs another model its weights, and leaves no litter."""

import os
import shutil
from pathlib import Path

import pytest
from oracles import run_onnxruntime
from scaling_models import ONES, contents, factor_of, save_with_external_data, scaling

import nnopt

WEIGHTS = {"out.mlir": "out.safetensors", "out.onnx": "out.onnx.data"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nnopt.exporters.onnx.model.MAX_MESSAGE", 10_000)


@pytest.fixture(params=WEIGHTS)
def out(request):
    return request.param


def save(factor, path):
    nnopt.save(nnopt.load(scaling(factor).model()), path)


def factor_in(path):
    if Path(path).read_bytes().startswith(b"\x08"):
        return run_onnxruntime(Path(path), {"x": ONES})["y"][0, 0]
    return nnopt.evaluate(path, {"x": ONES})["y"][0, 0]


def test_the_usual_names_serve_again_and_again(out):
    for factor in (1, 2, 2, 3):
        save(factor, out)
        assert factor_in(out) == factor
        assert set(os.listdir()) == {out, WEIGHTS[out]}


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("name", ["v1{}", "out{}.bak"])
def test_a_copy_keeps_its_weights(out, keep, name):
    save(1, out)
    keep(out, copy := name.format(Path(out).suffix))
    for factor in (2, 3, 3):
        save(factor, out)
        assert (factor_in(copy), factor_in(out)) == (1, factor)
        assert len(os.listdir()) == 4
    save(1, out)
    assert set(os.listdir()) == {out, copy, WEIGHTS[out]}


@pytest.mark.parametrize("first", ["#one = 1 : i64", "!word = i32"])
def test_an_edited_copy_keeps_its_weights(first):
    save(1, "out.mlir")
    Path("copy.mlir").write_text(first + "\n// A note." * 500 + "\n" + Path("out.mlir").read_text())
    save(2, "out.mlir")
    assert factor_in("copy.mlir") == 1


def test_a_model_that_was_moved_away_can_come_back(out):
    save(1, out)
    os.renames(out, f"away/{out}")
    save(2, out)
    os.renames(f"away/{out}", f"old-{out}")
    assert (factor_in(f"old-{out}"), factor_in(out)) == (1, 2)


def test_the_same_weights_are_stored_once(out):
    for number in range(3):
        save(1, out)
        os.rename(out, f"{number}-{out}")
    assert len(os.listdir()) == 4


def test_a_link_to_the_model_follows_it(out):
    save(1, out)
    os.symlink(out, link := f"latest-{out}")
    save(2, out)
    assert factor_in(link) == 2
    assert set(os.listdir()) == {out, link, WEIGHTS[out]}


def test_weights_are_not_written_through_a_link():
    os.mkdir("store")
    save(1, "store/out.mlir")
    shutil.copy("store/out.mlir", "out.mlir")
    os.symlink("store/out.safetensors", "out.safetensors")
    save(2, "out.mlir")
    assert (factor_in("store/out.mlir"), factor_in("out.mlir")) == (1, 2)


@pytest.mark.parametrize("name", ['a "quoted\\ é.mlir', "caf\udce9.mlir", "caf\udce9/\udcff.onnx"])
def test_any_name_can_be_saved_again_and_copied(name):
    Path(name).parent.mkdir(exist_ok=True)
    for factor in (1, 2):
        save(factor, name)
    assert len(contents(".")) == 2
    shutil.copy(name, f"{name}.bak")
    save(3, name)
    assert [factor_of(nnopt.compile(x, 0)) for x in (f"{name}.bak", name)] == [2, 3]


def test_files_of_other_tools_are_left_alone():
    save_with_external_data(scaling(1), "out.onnx", "out.onnx.data")
    for name in ("out.safetensors", "out.mlir.safetensors"):
        Path(name).write_bytes(b"a checkpoint")
    theirs = contents(".")
    del theirs["out.onnx"]
    for out in (*WEIGHTS, *WEIGHTS):
        save(2, out)
        assert factor_in(out) == 2
    assert theirs.items() <= contents(".").items()
    assert len(os.listdir()) == 7


def test_python_refuses_to_replace_a_part_of_a_model():
    os.mkdir("data")
    path = save_with_external_data(scaling(1), "m.onnx", "data/w")
    save(1, "out.mlir")
    os.symlink("out.safetensors", "link.mlir")
    model, before = nnopt.compile(path, 0), contents(".")
    for write in (
        lambda: model.save("data/w"),
        lambda: model.save("out.safetensors"),
        lambda: save(2, "link.mlir"),
        lambda: nnopt.inspect(model, html="data/w"),
        lambda: nnopt.inspect(path, html=path, opt_level=0),
        lambda: nnopt.profile(path, trace="data/w", opt_level=0),
    ):
        with pytest.raises(nnopt.UsageError, match="the model"):
            write()
    assert contents(".") == before
