"""Compiled models on their way to other processes and machines."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_graph import Graph, describe, i64, small_cnn
from oracles import assert_same, run_onnxruntime
from processes import run_python

import nnopt
from nnopt.artifacts.artifact import read_artifact
from nnopt.compilation import steps
from nnopt.support.system import usable_cores
from nnopt.targets import cpu


@pytest.fixture(scope="module")
def net():
    g = small_cnn("batch")
    g.expected, g.pickled = (
        run_onnxruntime(g.model(), g.feeds),
        pickle.dumps(nnopt.compile(g.model())),
    )
    return g


@pytest.fixture
def compilations():
    with mock.patch("nnopt.compilation.steps.make_program", wraps=steps.make_program) as counter:
        yield counter


def test_the_same_processor_compiles_nothing(net, compilations):
    model = pickle.loads(net.pickled)
    assert_same(model.run(net.feeds), net.expected)
    assert_same(copy.deepcopy(model).run(net.feeds), net.expected)
    assert not compilations.called


@pytest.mark.parametrize("could_run_the_code", [False, True])
def test_another_processor_compiles_from_the_ir(net, compilations, monkeypatch, could_run_the_code):
    machine = replace(cpu.SSE, l2_bytes=1 << 17)
    features = cpu.host().features if could_run_the_code else ""
    plain = replace(cpu.host(), llvm_cpu="generic", features=features, machine=machine)
    for home in ("targets.cpu", "compilation", "artifacts.processor"):
        monkeypatch.setattr(f"nnopt.{home}.host", lambda: plain)
    model = pickle.loads(net.pickled)
    assert compilations.call_args.args[1].machine.vector_bytes == 16
    assert_same(model.run(net.feeds), net.expected)
    assert_same(pickle.loads(pickle.dumps(model)).run(net.feeds), net.expected)
    assert compilations.call_count == 1


def test_code_from_an_older_machine_goes_to_a_like_worker_as_it_is(net, compilations, tmp_path):
    pickle.loads(net.pickled).save(path := tmp_path / "net.nnx")
    artifact = read_artifact(path)
    older = replace(artifact.build.processor, features=artifact.build.processor.features[1:])
    replace(artifact, build=replace(artifact.build, processor=older)).save(path)
    model = pickle.loads(pickle.dumps(nnopt.load_compiled(path)))
    assert_same(model.run(net.feeds), net.expected)
    assert not compilations.called


def test_a_session_pickles(net):
    session = pickle.loads(pickle.dumps(nnopt.InferenceSession(net.model().SerializeToString())))
    names = [output.name for output in session.get_outputs()]
    assert_same(dict(zip(names, session.run(None, net.feeds), strict=True)), net.expected)


def test_a_worker_with_fewer_cores_uses_fewer_threads(net, monkeypatch):
    pickled = pickle.dumps(nnopt.compile(net.model(), threads=8))
    monkeypatch.setattr("nnopt.compilation.usable_cores", lambda: 1)
    model = pickle.loads(pickled)
    assert model.threads == 1
    assert_same(model.run(net.feeds), net.expected)


def test_a_model_that_compiles_for_each_case_outlives_its_file(tmp_path):
    g = Graph()
    g.output("y", "ReduceSum", g.input("x", g.normal(3, 4)), g.input("axes", i64([1])), keepdims=0)
    model = nnopt.compile(g.save(tmp_path / "sum.onnx"))
    (tmp_path / "sum.onnx").unlink()
    assert_same(pickle.loads(pickle.dumps(model)).run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    with pytest.raises(nnopt.UnsupportedError, match="depends on the value of 'axes'"):
        model.save(tmp_path / "sum.nnx")


def test_an_initializer_can_still_be_overridden(tmp_path):
    g, shift = Graph(), np.arange(4, dtype=np.float32)
    g.constants.append(numpy_helper.from_array(shift, "shift"))
    g.output("y", "Add", g.input("x", g.normal(4)), "shift")
    g.inputs.append(describe("shift", shift))
    model, x = pickle.loads(pickle.dumps(nnopt.compile(g.model()))), g.feeds["x"]
    np.testing.assert_array_equal(model.run({"x": x, "shift": -shift})["y"], x - shift)
    model.save(tmp_path / "add.nnx")
    np.testing.assert_array_equal(nnopt.load_compiled(tmp_path / "add.nnx")(x), x + shift)


def test_the_cluster_example():
    pytest.importorskip("distributed", reason="pip install 'dask[distributed]'")
    example = Path(__file__).parents[3] / "examples" / "cluster.py"
    lines = run_python(example, "--workers", "2", timeout=300).stdout.splitlines()
    assert lines[0] == f"2 workers, each with one model on {max(usable_cores() // 2, 1)} thread(s)"
    assert float(lines[1].split()[1].rstrip("%")) > 97
