"""What has been loaded keeps its results, whatever then happens to its files."""

import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from scaling_models import ONES, contents, factor_of, save_with_external_data, scaling

import nnopt
from nnopt.cache import entries, model_copy


def write(name, factor, kind, folder):
    folder.mkdir()
    g, path = scaling(factor, kind), folder / name
    if name == "m.nnx":
        nnopt.compile(g.model(), 2).save(path)
    elif name == "m.mlir":
        nnopt.save(nnopt.load(g.model()), path)
    elif name == "external.onnx":
        save_with_external_data(g, path)
    else:
        g.save(path)
    return path


@pytest.fixture(params=["copied over", "emptied", "deleted"])
def spoil(request, tmp_path):
    def change(path, kind="plain"):
        other = write(path.name, 2, kind, tmp_path / "other").parent
        for name, data in contents(other).items():
            if request.param == "deleted":
                (path.parent / name).unlink()
            else:
                (path.parent / name).write_bytes(b"" if request.param == "emptied" else data)

    return change


def test_a_compiled_file(tmp_path, spoil):
    model = nnopt.load_compiled(path := write("m.nnx", 1, "plain", tmp_path / "live"))
    spoil(path)
    model.save(path)
    again = [model.with_timers(), pickle.loads(pickle.dumps(model)), nnopt.load_compiled(path)]
    assert list(map(factor_of, [model, *again])) == [1, 1, 1, 1]


@pytest.mark.parametrize("name", ["m.nnx", "m.mlir", "external.onnx"])
def test_a_module(tmp_path, spoil, name):
    module = nnopt.load(path := write(name, 1, "plain", tmp_path / "live"))
    spoil(path)
    assert (nnopt.evaluate(module, {"x": ONES})["y"] == 1).all()


@pytest.mark.parametrize("name", ["m.onnx", "external.onnx"])
@pytest.mark.parametrize("kind", ["case", "overridable"])
def test_a_model_that_is_imported_again(tmp_path, spoil, name, kind):
    model = nnopt.compile(path := write(name, 1, kind, tmp_path / "live"), 0)
    spoil(path, kind)
    again = [model.with_timers(), pickle.loads(pickle.dumps(model))]
    assert [factor_of(x, kind) for x in (model, *again)] == [1, 1, 1]


@pytest.mark.parametrize("name", ["m.onnx", "external.onnx"])
def test_a_large_source_is_copied_once_into_the_cache(tmp_path, monkeypatch, spoil, name):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.delenv("NNOPT_CACHE_SIZE", raising=False)
    monkeypatch.setattr(entries, "_WORTH_SHARING", 0)
    path = write(name, 1, "overridable", tmp_path / "live")
    with monkeypatch.context() as patch:
        patch.delattr(model_copy, "_private_copy")
        nnopt.compile(path, 0)
        stored = {x: x.stat().st_ino for x in cache.rglob("*.entry")}
        warm = nnopt.compile(path, 0)
        assert {x: x.stat().st_ino for x in cache.rglob("*.entry")} == stored
        (entry,) = (x for x in stored if path.read_bytes() in x.read_bytes())
        damaged = entry.read_bytes()[:-8] + b"damaged!"
        entry.unlink()
        entry.write_bytes(damaged)
        repaired = nnopt.compile(path, 0)
    spoil(path, "overridable")
    shutil.rmtree(cache)
    assert [factor_of(x, "overridable") for x in (warm, repaired)] == [1, 1]


def test_the_copy_needs_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    model = nnopt.compile(path := write("m.onnx", 1, "overridable", tmp_path / "live"), 0)
    Path(path).write_bytes(b"")
    assert factor_of(model, "overridable") == 1


def test_a_mapped_file_may_be_replaced_by_a_rename(tmp_path):
    path = write("m.nnx", 1, "plain", tmp_path / "live")
    model = nnopt.load_compiled(path, mmap=True)
    nnopt.compile(scaling(2).model(), 0).save(path)
    assert (factor_of(model), factor_of(nnopt.load_compiled(path, mmap=True))) == (1, 2)
