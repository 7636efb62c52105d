"""Code written for onnxruntime gives the same results when `nnopt` is imported in its place."""

import contextlib
import importlib.metadata
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph, describe, i64, small_cnn
from oracles import assert_same, ort

import nnopt
from nnopt.support import progress


def classifier():
    g = small_cnn("batch")
    g.inputs.append(describe("bias", g.feeds.setdefault("bias", g.normal(4))))
    g.constant(g.feeds.pop("bias"), "bias")
    g.output("label", "ArgMax", g.op("Add", "y", "bias"), axis=1, keepdims=0)
    g.output("ids", "Neg", g.input("given", i64([[1, 2]]), [None, 2]))
    model = g.model()
    del model.graph.output[:]
    model.graph.output.extend(
        [
            helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 4]),
            helper.make_tensor_value_info("label", TensorProto.INT64, ["batch"]),
            helper.make_tensor_value_info("ids", TensorProto.INT64, [None, 2]),
        ]
    )
    model.producer_name, model.model_version = "a trainer", 3
    helper.set_model_props(model, {"classes": "a,b,c,d"})
    return model, g.feeds


MODEL, FEEDS = classifier()


def described(args):
    return [(arg.name, arg.shape, arg.type) for arg in args]


def assert_same_lists(got, expected):
    assert isinstance(got, list)
    assert_same(dict(enumerate(got)), dict(enumerate(expected)))


@pytest.fixture(scope="module")
def sessions():
    return [runtime.InferenceSession(MODEL.SerializeToString()) for runtime in (nnopt, ort)]


@pytest.mark.parametrize("spelling", [str, Path, Path.read_bytes], ids=["str", "Path", "bytes"])
def test_an_ordinary_script(spelling, tmp_path):
    def script(runtime):
        onnx.save(MODEL, path := tmp_path / "net.onnx")
        runtime.set_default_logger_severity(3)
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        assert runtime.get_device() in ("CPU", "GPU")
        assert "CPUExecutionProvider" in runtime.get_available_providers()
        session = runtime.InferenceSession(
            spelling(path), sess_options=options, providers=[("CPUExecutionProvider", {})]
        )
        path.unlink()  # As when it was a temporary file.
        assert session.get_providers() == ["CPUExecutionProvider"]
        feeds = {arg.name: FEEDS[arg.name] for arg in session.get_inputs()}
        names = [arg.name for arg in session.get_outputs()]
        return session.run(names, feeds, runtime.RunOptions())

    assert_same_lists(script(nnopt), script(ort))


@pytest.mark.parametrize("names", [None, [], ["label"], ["ids", "y"]], ids=str)
def test_choosing_outputs(sessions, names):
    assert_same_lists(*(s.run(output_names=names, input_feed=FEEDS) for s in sessions))


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_signature(sessions, method):
    ours, theirs = (described(getattr(session, method)()) for session in sessions)
    assert ours == theirs


def test_metadata(sessions):
    ours, theirs = (session.get_modelmeta() for session in sessions)
    for field in ("producer_name", "graph_name", "version", "custom_metadata_map"):
        assert getattr(ours, field) == getattr(theirs, field)


def test_fixing_a_dimension():
    def inputs(runtime):
        options = runtime.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 2)
        options.add_free_dimension_override_by_name("not_in_the_model", 7)
        return described(runtime.InferenceSession(MODEL.SerializeToString(), options).get_inputs())

    assert inputs(nnopt) == inputs(ort)


def test_a_provider_that_is_not_there_falls_back_to_the_cpu():
    wanted = ["AzureExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99})]
    with pytest.warns(UserWarning, match="runs on the CPU: .*(CUDA|NVIDIA)"):
        session = nnopt.InferenceSession(MODEL.SerializeToString(), providers=wanted)
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_outputs_without_a_declared_type_or_listed_twice():
    g = Graph()
    g.output("y", "Neg", g.input("x", g.normal(2, 3), ["n", 3]))
    g.outputs.append("y")
    session = nnopt.InferenceSession(g.model().SerializeToString())
    assert described(session.get_outputs()) == [("y", ["n", 3], "tensor(float)")] * 2
    assert_same_lists(session.run(None, g.feeds), [-g.feeds["x"]] * 2)


@pytest.mark.parametrize("declared", [None, [None, None], ["a", "b"], ["n", 4], [-1, -1]], ids=str)
def test_output_shapes_are_inferred(declared):
    g = Graph()
    x = g.input("x", g.normal(2, 3), ["n", 3])
    g.output("same", "Neg", x)
    g.output("longer", "Concat", x, x, axis=0)
    model = g.model()
    for output in model.graph.output:
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, declared))
    ours, theirs = (x.InferenceSession(model.SerializeToString()) for x in (nnopt, ort))
    assert described(ours.get_outputs()) == described(theirs.get_outputs())
    assert ours.get_modelmeta().version == theirs.get_modelmeta().version


def test_no_shape_is_inferred_for_a_rank_that_depends_on_data():
    g = Graph()
    g.output("y", "Squeeze", g.op("NonZero", g.input("x", g.normal(5))))
    model = g.model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.INT64, None))
    ours, theirs = (x.InferenceSession(model.SerializeToString()) for x in (nnopt, ort))
    assert described(ours.get_outputs()) == described(theirs.get_outputs())


def test_progress_shows_on_a_terminal(monkeypatch, tmp_path):
    onnx.save(MODEL, tmp_path / "net.onnx")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    screen, terminal = os.openpty()
    with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        nnopt.InferenceSession(tmp_path / "net.onnx")
    with open(screen, "rb", buffering=0) as shown:
        assert b"nnopt is compiling net.onnx" in shown.read(4096)


def test_the_version_is_that_of_the_package():
    assert nnopt.__version__ == importlib.metadata.version("nnopt")


def test_a_saved_module(cli, sessions):
    onnx.save(MODEL, "net.onnx")
    cli("net.onnx", "-o", "net.mlir")
    session = nnopt.InferenceSession("net.mlir")
    assert described(session.get_inputs())[0] == described(sessions[1].get_inputs())[0]
    assert_same_lists(session.run(None, FEEDS), sessions[1].run(None, FEEDS))


@pytest.mark.parametrize(
    ("names", "feeds", "cause"),
    [
        (["score"], FEEDS, "no output 'score'"),
        (None, {"x": FEEDS["x"]}, "'given' is missing"),
        (None, FEEDS | {"x": np.zeros(3)}, "takes the shape"),
    ],
)
def test_wrong_calls(sessions, names, feeds, cause):
    with pytest.raises(nnopt.InputError, match=cause):
        sessions[0].run(names, feeds)


@pytest.mark.parametrize("source", [b"", b"not a model", "missing.onnx", 3], ids=repr)
def test_wrong_sources(source):
    with pytest.raises(nnopt.Error, match=r"not an ONNX model|no such file|path or bytes"):
        nnopt.InferenceSession(source)


@pytest.mark.parametrize("library", [nnopt, ort], ids=["our options", "onnxruntime's"])
def test_the_optimization_level_decides_whether_winograd_may_run(library):
    g = Graph()
    g.output("y", "Conv", g.input("x", g.normal(1, 48, 20, 20)), g.normal(64, 48, 3, 3))
    direct, fastest = (nnopt.compile(g.model(), level).run(g.feeds)["y"] for level in (2, 3))
    assert not np.array_equal(direct, fastest)
    for name, expected in [
        ("DISABLE_ALL", direct),
        ("ENABLE_BASIC", direct),
        ("ENABLE_ALL", fastest),
    ]:
        options = library.SessionOptions()
        options.graph_optimization_level = getattr(library.GraphOptimizationLevel, f"ORT_{name}")
        session = nnopt.InferenceSession(g.model().SerializeToString(), options)
        np.testing.assert_array_equal(session.run(None, g.feeds)[0], expected)
