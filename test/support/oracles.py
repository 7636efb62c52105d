"""Expected values from outside nnopt, and comparisons against them."""

import os

# onnxruntime reports usage over the network unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator
from tolerances import small_magnitude


def onnxruntime_session(model):
    """A session for a model or a path, with graph optimisations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def run_onnxruntime(model, feeds):
    """The outputs by name."""
    session = onnxruntime_session(model)
    return _by_name([x.name for x in session.get_outputs()], session.run(None, feeds))


def run_reference(model, feeds):
    evaluator = ReferenceEvaluator(model)
    with np.errstate(all="ignore"):
        return _by_name(evaluator.output_names, evaluator.run(None, feeds))


def _by_name(names, values):
    return {name: np.asarray(value) for name, value in zip(names, values, strict=True)}


def assert_same(got, expected, rtol=1e-4, atol=1e-5):
    """Names, their order, shapes, dtypes and integers match exactly, and NaN equals NaN."""
    assert list(got) == list(expected)
    for name, want in expected.items():
        assert isinstance(got[name], np.ndarray), name
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got[name], want, rtol, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got[name], want, err_msg=name, strict=True)


def assert_near_in_norm(got, expected, relative_l2=1e-4, noise=0.0):
    """The whole is near in norm, and no element is far off for its own size, plus `noise`."""
    assert list(got) == list(expected)
    for name, want in expected.items():
        assert (got[name].shape, got[name].dtype) == (want.shape, want.dtype), name
        error = np.linalg.norm(got[name].astype(np.float64) - want) / np.linalg.norm(want)
        assert error <= relative_l2, f"{name}: relative L2 error {error:.1e}"
        worst = 30 * relative_l2
        floor = worst * small_magnitude(want) + noise
        np.testing.assert_allclose(got[name], want, worst, floor, err_msg=name)


def read_npz(path):
    with np.load(path) as arrays:
        return dict(arrays)
