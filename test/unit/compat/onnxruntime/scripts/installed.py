"""The patch reaches code that was imported before it, and spares what must stay on onnxruntime."""

import gc
import pickle
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession, IOBinding, OrtValue
from onnxruntime.capi import onnxruntime_pybind11_state as native

import nnopt
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.support.real_onnxruntime import real_session

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Picklable(InferenceSession):
    """A library's subclass, whose attribute happens to be named like one of nnopt's."""

    def __init__(self, path, **options):
        super().__init__(path, **options)
        self._model = path

    def run(self, *arguments):
        return InferenceSession.run(self, *arguments)

    def __getstate__(self):
        return {"path": self._model, "providers": self._providers}

    def __setstate__(self, state):
        self.__init__(**state)


def runs_on_nnopt(session):
    """Check the result, and tell who computed it."""
    with mock.patch.object(
        CompiledModel, "run_reusing", autospec=True, side_effect=CompiledModel.run_reusing
    ) as spy:
        np.testing.assert_array_equal(session.run(None, {"x": X}), [X + 1])
    assert isinstance(session, InferenceSession)
    assert isinstance(session, nnopt.InferenceSession) == spy.called
    return spy.called


def sessions():
    assert not runs_on_nnopt(earlier)
    assert not runs_on_nnopt(real_session("add.onnx"))
    assert runs_on_nnopt(session)
    assert runs_on_nnopt(pickle.loads(pickle.dumps(Picklable("add.onnx"))))
    assert (session._model_path, session._providers) == ("add.onnx", ort.get_available_providers())
    assert isinstance(session.get_session_options(), ort.SessionOptions)
    with pytest.raises(nnopt.UnsupportedError, match="get_tuning_results"):
        session.get_tuning_results()


def verification():
    with mock.patch.object(nnopt.InferenceSession, "__init__", side_effect=AssertionError):
        assert nnopt.verify("add.onnx", against="onnxruntime")["ok"]


def errors():
    for kind in (ValueError, nnopt.InputError, native.InvalidArgument):
        with pytest.raises(kind, match="'x' is missing") as caught:
            session.run(None, {})
    assert type(pickle.loads(pickle.dumps(caught.value))) is nnopt.InputError
    with pytest.raises(native.NoSuchFile):
        InferenceSession("missing.onnx")
    with pytest.raises(nnopt.UnsupportedError):
        InferenceSession("refused.onnx")


def values():
    (value,) = session.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(X)})
    assert isinstance(value, OrtValue)
    for each in (session, earlier):
        np.testing.assert_array_equal(each.run(None, {"x": value}), [X + 2])
        binding, result = IOBinding(each), np.empty_like(X)
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", "cpu", 0, np.float32, X.shape, result.ctypes.data)
        each.run_with_iobinding(binding)
        np.testing.assert_array_equal(result, X + 2)
        assert binding.get_outputs()[0].data_ptr() == result.ctypes.data
        assert isinstance(each.io_binding(), IOBinding)
    large = OrtValue.ortvalue_from_numpy(np.zeros((1 << 22, 3), np.float32))
    outliving = session.run_with_ort_values(None, {"x": large})[0].numpy()
    gc.collect()
    assert outliving.min() == 1


def options():
    given, weights = ort.SessionOptions(), OrtValue.ortvalue_from_numpy(X[1].copy())
    given.add_free_dimension_override_by_name("n", 2)
    given.add_initializer("w", weights)
    given.optimized_model_filepath = "optimized.onnx"
    fixed = InferenceSession("add.onnx", sess_options=given)
    assert isinstance(fixed, nnopt.InferenceSession)
    assert fixed.get_outputs()[0].shape == [2, 3]
    np.testing.assert_array_equal(fixed.run(None, {"x": X}), [X + X[1]])
    assert Path("optimized.onnx").exists()


def fallback():
    nnopt.patch_onnxruntime(fallback=True)
    with pytest.warns(UserWarning, match="refused.onnx runs on onnxruntime, because nnopt refuses"):
        refused = Picklable("refused.onnx")
    assert not isinstance(refused, nnopt.InferenceSession)
    assert refused.run(None, {"text": np.array(["aa"])})[0].tolist() == [True]
    late = InferenceSession("add.onnx")
    assert runs_on_nnopt(late)
    with pytest.raises(ValueError, match="missing"):
        late.run(None, {})
    refusing = mock.patch.object(CompiledModel, "run", side_effect=nnopt.UnsupportedError("no"))
    with refusing, pytest.warns(UserWarning, match="add.onnx runs on onnxruntime"):
        late.run(None, {"x": X})
    assert not runs_on_nnopt(late)


warnings.simplefilter("error", UserWarning)
earlier = InferenceSession("add.onnx")
nnopt.patch_onnxruntime()
nnopt.patch_onnxruntime()
session = InferenceSession(path_or_bytes="add.onnx", providers=["CPUExecutionProvider"])
for check in (sessions, verification, errors, values, options, fallback):
    check()
print("done")
