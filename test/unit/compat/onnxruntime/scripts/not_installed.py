"""With no onnxruntime, the patch supplies what libraries import."""

import importlib.util
import sys

import numpy as np
import pytest

import nnopt

sys.modules["onnxruntime"] = None
nnopt.patch_onnxruntime()
import onnxruntime as first  # noqa: E402

with pytest.warns(UserWarning, match="not installed"):
    nnopt.patch_onnxruntime(fallback=True)

import onnxruntime as ort  # noqa: E402
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument  # noqa: E402

assert ort is first
assert importlib.util.find_spec("onnxruntime")
assert [int(part) for part in ort.__version__.split(".")[:2]] >= [1, 19]
ort.disable_telemetry_events()
session, x = ort.InferenceSession("add.onnx", ort.SessionOptions()), np.ones((2, 3), np.float32)
assert isinstance(session, nnopt.InferenceSession)
assert [(y.shape, y.type) for y in session.get_outputs()] == [(["n", 3], "tensor(float)")]
np.testing.assert_array_equal(session.run(None, {"x": x}), [x + 1])
with pytest.raises(InvalidArgument):
    session.run(None, {})
print("compiler loaded:", loaded := "xdsl" in sys.modules or "onnx" in sys.modules)
if loaded:
    with pytest.raises(Fail):
        ort.InferenceSession("refused.onnx")
    with pytest.raises(nnopt.UsageError, match="needs it installed"):
        nnopt.verify("add.onnx", against="onnxruntime")
