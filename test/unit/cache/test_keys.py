"""What is a hit in the compile cache and what is a miss."""

import os
import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_graph import Graph, describe, i64, lookup
from oracles import assert_same, run_onnxruntime

import nnopt
import nnopt.backend
import nnopt.compilation.steps
from nnopt.cache import compiler_version, entries
from nnopt.support.chunks import CHUNK_BYTES
from nnopt.targets.cpu import host


def check(model, graph):
    assert_same(model.run(graph.feeds), run_onnxruntime(graph.model(), graph.feeds))


def save_apart(graph, folder):
    """With the weights in a file of their own."""
    folder.mkdir(exist_ok=True)
    (folder / "w.bin").unlink(missing_ok=True)
    onnx.save(graph.model(), folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx"


def rewrite_keeping_the_date(path, data):
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_hit_is_the_same_model(path, layer, compilations):
    cold, warm = nnopt.compile(path, threads=2), nnopt.compile(path, threads=2)
    assert compilations.call_count == 1
    for attribute in ("inputs", "outputs", "kernels", "threads"):
        assert getattr(warm, attribute) == getattr(cold, attribute)
    check(warm, layer())


def test_a_hit_reports_faults_as_a_miss_does(compilations):
    g, messages = lookup(), []
    feeds = {name: x + 1000 if x.dtype == np.int64 else x for name, x in g.feeds.items()}
    for _ in range(2):
        with pytest.raises(nnopt.InputError, match="out of range") as caught:
            nnopt.compile(g.model(), threads=1).run(feeds)
        messages.append(str(caught.value))
    assert (compilations.call_count, messages[0]) == (1, messages[1])


def test_a_copy_elsewhere_is_a_hit(path, compilations):
    nnopt.compile(path)
    nnopt.compile(shutil.copy(path, path.with_name("other.onnx")))
    assert compilations.call_count == 1


def test_protos_and_bytes_are_cached(layer, compilations):
    g = layer()
    nnopt.backend.prepare(g.model())
    check(nnopt.compile(g.model()), g)
    nnopt.InferenceSession(g.model().SerializeToString())
    assert compilations.call_count == 1
    check(nnopt.compile(layer(2.0).model()), layer(2.0))


def test_of_a_module_only_the_kernels_are_cached(path, layer, folder):
    check(nnopt.compile(nnopt.load(path)), layer())
    assert {entry.suffix for entry in folder.iterdir()} == {".object"}


def test_every_option_is_in_the_key(path, compilations):
    choices = [
        {},
        {"opt_level": 0},
        {"passes": "fuse"},
        {"passes": []},
        {"threads": 2},
        {"shapes": {"x": (2, 32)}},
        {"shapes": {"x": (3, 32)}},
        {"dims": {"batch": 4}},
        {"outputs": ["product"]},
        {"outputs": ["y", "product"]},
    ]
    if "+avx2" in host().features:
        choices.append({"target": "x86-64-v3"})
    for _ in range(2):
        for options in choices:
            nnopt.compile(path, **{"threads": 1, **options})
        assert compilations.call_count == len(choices)


@pytest.mark.parametrize(
    "other",
    [
        replace(host(), llvm_cpu="another"),
        replace(host(), features="+another"),
        replace(host(), machine=replace(host().machine, l2_bytes=12345)),
    ],
    ids=["name", "features", "caches"],
)
def test_the_processor_is_in_the_key(path, compilations, monkeypatch, other):
    nnopt.compile(path)
    monkeypatch.setattr(entries, "host", lambda: other)
    nnopt.compile(path)
    assert compilations.call_count == 2


@pytest.mark.parametrize("package", ["nnopt", "llvmlite", "xdsl", "onnx", "numpy"])
def test_versions_are_in_the_key(path, compilations, monkeypatch, tmp_path, package):
    assert metadata.version(package) in compiler_version._package_versions()
    nnopt.compile(path)
    (tmp_path / "site" / f"{package}-99.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(entries, "compiler_version", compiler_version.compiler_version.__wrapped__)
    nnopt.compile(path)
    assert compilations.call_count == 2


@pytest.mark.parametrize("width", [48, CHUNK_BYTES // 50], ids=["small", "several chunks"])
def test_one_changed_weight_is_a_miss_whatever_the_date(tmp_path, layer, width):
    g = layer(width=width)
    path = g.save(tmp_path / "m.onnx")
    nnopt.compile(path, threads=2)
    g.constants[0].raw_data = g.constants[0].raw_data[:-4] + np.float32(50).tobytes()
    rewrite_keeping_the_date(path, g.model().SerializeToString())
    check(nnopt.compile(path, threads=2), g)


def test_external_data_is_in_the_key(tmp_path, layer, compilations):
    one, two = (save_apart(layer(scale), tmp_path / str(scale)) for scale in (1, 2))
    assert one.read_bytes() == two.read_bytes()
    for _ in range(2):
        check(nnopt.compile(one), layer(1))
        check(nnopt.compile(two), layer(2))
    assert compilations.call_count == 2
    rewrite_keeping_the_date(one.with_name("w.bin"), layer(3).constants[0].raw_data)
    check(nnopt.compile(one), layer(3))


def test_a_hit_does_not_excuse_missing_or_distant_weights(tmp_path, layer):
    path = save_apart(layer(), tmp_path / "model")
    nnopt.compile(path)
    path.with_name("w.bin").rename(tmp_path / "w.bin")
    with pytest.raises(nnopt.ModelError, match="missing"):
        nnopt.compile(path)
    path.with_name("w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(nnopt.ModelError, match="outside"):
        nnopt.compile(path)


def test_the_weights_of_an_mlir_file_are_in_the_key(cli, path, layer, compilations):
    cli(path, "-o", "m.mlir")
    nnopt.compile("m.mlir")
    check(nnopt.compile("m.mlir"), layer())
    assert compilations.call_count == 1
    weights = Path("m.safetensors")
    rewrite_keeping_the_date(weights, weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(nnopt.ModelError, match="damaged"):
        nnopt.compile("m.mlir")


@pytest.mark.parametrize("step", ["read", "make_program"])
def test_files_replaced_while_compiling_leave_no_wrong_entry(tmp_path, layer, monkeypatch, step):
    """The model's own file changes before it is read, or its weights after they are."""

    def save(graph):
        if step == "read":
            return graph.save(tmp_path / "draft").replace(tmp_path / "m.onnx")
        return save_apart(graph, tmp_path)

    def replace_first(*arguments, original=getattr(nnopt.compilation.steps, step)):  # noqa: B008
        save(layer(2))
        return original(*arguments)

    path = save(layer(1))
    with monkeypatch.context() as patch:
        patch.setattr(nnopt.compilation.steps, step, replace_first)
        nnopt.compile(path)
    for scale in (2, 1):
        check(nnopt.compile(save(layer(scale))), layer(scale))


def test_each_case_of_a_varying_model_is_cached(compilations):
    g = Graph()
    g.output("y", "ReduceSum", g.input("x", g.normal(2, 3)), g.input("axes", i64([0])), keepdims=0)
    for _ in range(2):
        model = nnopt.compile(g.model())
        for axis in (0, 1):
            g.feeds["axes"] = i64([axis])
            check(model, g)
    assert compilations.call_count == 2


class TestInitializersThatAreInputs:
    @pytest.fixture
    def graph(self, layer):
        g = layer()
        g.inputs.append(describe("w", g.normal(32, 48)))
        return g

    def test_the_usual_case_and_the_override_are_cached(self, graph, tmp_path, compilations):
        path, x, w = graph.save(tmp_path / "m.onnx"), graph.feeds["x"], graph.normal(32, 48)
        for _ in range(2):
            model = nnopt.compile(path)
            check(model, graph)
            np.testing.assert_allclose(model(x=x, w=w)[0], x @ w, atol=1e-5)
        assert compilations.call_count == 2

    def test_an_override_works_after_the_file_is_deleted(self, graph, tmp_path):
        path, x, w = graph.save(tmp_path / "m.onnx"), graph.feeds["x"], graph.normal(32, 48)
        model = nnopt.compile(path)
        path.unlink()
        np.testing.assert_allclose(model(x=x, w=w)[0], x @ w, atol=1e-5)

    def test_an_override_works_after_the_file_is_rewritten(self, graph, tmp_path, layer):
        model = nnopt.compile(graph.save(tmp_path / "m.onnx"))
        layer(2).save(tmp_path / "m.onnx")
        check(model, graph)
        x, w = graph.feeds["x"], graph.normal(32, 48)
        np.testing.assert_allclose(model(x=x, w=w)[0], x @ w, atol=1e-5)
