"""`IOBinding` and `OrtValue` with memory on a CUDA device."""

import numpy as np
import pytest
from gpu_target import gpu_target, only_cuda
from onnx_graph import Graph

import nnopt
from nnopt import OrtValue

pytestmark = only_cuda

X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module", params=["CUDAExecutionProvider", "CPUExecutionProvider"])
def session(request):
    gpu_target()
    g = Graph()
    x = g.input("x", X, ["n", 4])
    g.output("square", "Mul", x, x), g.output("negated", "Neg", x)
    return nnopt.InferenceSession(g.model().SerializeToString(), providers=[request.param])


def test_a_value_on_the_device():
    value = OrtValue.ortvalue_from_numpy(X.T, "cuda", 0)
    assert (value.device_name(), value.shape(), value.data_type()) == (
        "cuda",
        [4, 3],
        "tensor(float)",
    )
    assert value.is_tensor() and value.tensor_size_in_bytes() == X.nbytes
    np.testing.assert_array_equal(value.numpy(), X.T)
    address = value.data_ptr()
    for source in (X, OrtValue.ortvalue_from_numpy(X, "cuda", 0)):
        value.update_inplace(OrtValue.ortvalue_from_shape_and_type([12], np.float32, "cuda"))
        assert not value.numpy().any()
        value.update_inplace(source)
        np.testing.assert_array_equal(value.numpy().ravel(), X.ravel())
    assert value.data_ptr() == address
    with pytest.raises(nnopt.UnsupportedError, match="DLPack"):
        np.from_dlpack(value)


@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_outputs_are_allocated_where_they_are_bound(session, where, rows):
    binding, x = session.io_binding(), X[:rows]
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(x, where, 0))
    binding.bind_output("square", "cuda")
    binding.bind_output("negated", "cpu")
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cpu"]
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [x * x, -x])
    np.testing.assert_array_equal(
        session.run(["negated"], {"x": binding.get_outputs()[0]}), [-x * x]
    )


def test_an_output_is_bound_to_the_address_of_the_input(session):
    binding, value = session.io_binding(), OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, value.data_ptr())
    binding.bind_output("square", "cuda", 0, np.float32, X.shape, value.data_ptr())
    binding.bind_output("negated", "cpu", 0, np.float32, X.shape, (host := X.copy()).ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal([value.numpy(), host], [X**4, -(X**2)])

    binding.bind_output("square", "cuda", 0, np.float32, [2, 4], value.data_ptr())
    with pytest.raises(nnopt.InputError, match=r"its buffer is float32\[2, 4\]"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), X**4)
