"""Each setting of a session takes effect, warns once, or cannot affect results."""

import json
import pickle
import queue
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_graph import Graph
from oracles import ort

import nnopt

WEIGHTS = np.arange(-150, 150, dtype=np.float32)
FEEDS = {"x": np.ones(300, np.float32)}
either_runtime = pytest.mark.parametrize("runtime", [nnopt, ort], ids=["nnopt", "onnxruntime"])


def model():
    g = Graph()
    g.output("y", "Add", g.input("x", FEEDS["x"]), g.constant(WEIGHTS, "w"))
    return g.model()


MODEL = model().SerializeToString()


@either_runtime
def test_settings_that_cannot_affect_results_are_silent(runtime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = -1, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("absent")
    with warnings.catch_warnings(action="error"):
        session = nnopt.InferenceSession(MODEL, options, ort.get_available_providers())
    assert session.get_session_options() is options
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(session)).run(None, FEEDS), [WEIGHTS + 1]
    )


@either_runtime
def test_a_setting_that_is_not_honoured_warns_once(runtime):
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.optimized_model_filepath = "optimized.onnx"
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            nnopt.InferenceSession(MODEL, options, ["CoreMLExecutionProvider"])
    assert len(caught) == 3
    for warning, name in zip(caught, ["CoreML", "denormal", "optimized_model"], strict=True):
        assert name in str(warning.message)
        assert warning.filename == __file__


def test_without_fallback_a_missing_gpu_is_an_error():
    with pytest.raises(nnopt.DeviceError):
        nnopt.InferenceSession(
            MODEL, None, ["CUDAExecutionProvider"], [{"device_id": 99}], enable_fallback=0
        )


@either_runtime
def test_initializers_from_the_options(runtime):
    options, value = runtime.SessionOptions(), runtime.OrtValue.ortvalue_from_numpy(-WEIGHTS)
    options.add_initializer("w", value)
    session = nnopt.InferenceSession(MODEL, options)
    np.testing.assert_array_equal(session.run(None, FEEDS), [1 - WEIGHTS])


def test_what_onnxruntimes_options_do_not_show_takes_effect(tmp_path):
    g, x, steps = Graph(), np.ones((2, 3), np.int64), np.int64([4, 5, 6])
    g.output("y", "Add", g.input("x", x, ["n", "m"]), g.constant(x[0], "w"))
    data, value = g.model().SerializeToString(), ort.OrtValue.ortvalue_from_numpy(steps)
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_initializer("w", value)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    ours = nnopt.InferenceSession(data, options)
    assert options.enable_profiling
    assert not list(tmp_path.iterdir())
    for session in (ours, pickle.loads(pickle.dumps(ours)), ort.InferenceSession(data, options)):
        assert session.get_inputs()[0].shape == [2, "m"]
        np.testing.assert_array_equal(session.run(None, {"x": x}), [x + steps])


def test_external_initializers_that_cannot_be_read_are_refused():
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-WEIGHTS)
    options.add_external_initializers(["w"], [value])
    with pytest.raises(nnopt.UnsupportedError, match="make them after patch_onnxruntime"):
        nnopt.InferenceSession(MODEL, options)


def test_an_initializer_of_another_shape_is_refused():
    options = nnopt.SessionOptions()
    options.add_external_initializers(["w"], [nnopt.OrtValue.ortvalue_from_numpy(WEIGHTS[:1])])
    with pytest.raises(ValueError, match=r"'w' is float32\[300\] in the model"):
        nnopt.InferenceSession(MODEL, options)


@either_runtime
def test_bytes_with_their_weights_in_a_folder(runtime, tmp_path):
    onnx.save(model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    assert (tmp_path / "weights").exists()
    options, key = runtime.SessionOptions(), "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    session = nnopt.InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    np.testing.assert_array_equal(session.run(None, FEEDS), [WEIGHTS + 1])


@either_runtime
def test_profiling(runtime, tmp_path):
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = runtime.InferenceSession(MODEL, options)
    for _ in range(3):
        session.run(None, FEEDS)
    path = Path(session.end_profiling())
    assert path.parent == tmp_path
    assert [event["name"] for event in json.loads(path.read_text())].count("model_run") == 3


@either_runtime
def test_running_on_another_thread(runtime):
    options, stopped, calls = runtime.SessionOptions(), runtime.RunOptions(), queue.Queue()
    options.intra_op_num_threads, stopped.terminate, stopped.log_severity_level = 2, True, 4
    session = runtime.InferenceSession(MODEL, options)
    session.run_async(["y"], FEEDS, lambda *arguments: calls.put(arguments), "mine")
    results, data, error = calls.get(timeout=60)
    np.testing.assert_array_equal(results, [WEIGHTS + 1])
    assert (data, error) == ("mine", "")
    session.run_async(["y"], FEEDS, lambda *arguments: calls.put(arguments), None, stopped)
    results, _, error = calls.get(timeout=60)
    assert results == []
    assert "terminate" in error
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {}, print, None)
