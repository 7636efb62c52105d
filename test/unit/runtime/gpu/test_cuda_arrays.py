"""Arrays that are already on the GPU, and results that stay there."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from gpu_target import gpu_target, only_cuda
from onnx_graph import Graph

import nnopt

pytestmark = only_cuda

X = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)


def difference():
    g = Graph()
    g.output("y", "Sub", g.input("a", X, ["n", "m"]), g.input("b", X[0, :1]))
    return g.model()


@pytest.fixture(scope="module")
def model():
    return nnopt.compile(difference(), target=gpu_target())


@pytest.fixture
def on_gpu(model):
    """Describes a view of `whole` as another library would, after pycuda has uploaded it."""
    import pycuda.driver as cuda

    def upload(whole, view=lambda x: x, **fields):
        with model.device.active():
            memory = cuda.mem_alloc(whole.nbytes)
            cuda.memcpy_htod(memory, whole)
            cuda.Context.synchronize()
        part = view(whole)
        address = int(memory) + part.ctypes.data - whole.ctypes.data
        interface = {
            "version": 2,
            "data": (address if part.size else 0, False),
            "shape": part.shape,
            "strides": None if part.flags.c_contiguous else part.strides,
            "typestr": part.dtype.str,
        }
        return SimpleNamespace(__cuda_array_interface__=interface | fields, memory=memory)

    return upload


VIEWS = {
    "dense": lambda x: x,
    "unaligned": lambda x: x.ravel()[1:7].reshape(2, 3),
    "transposed": lambda x: x.T,
    "backwards": lambda x: x[::-2, 1::3],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_any_view_of_any_fitting_type_is_taken(model, on_gpu, view, dtype):
    result = model(on_gpu(X.astype(dtype), view), [1])
    assert result.__cuda_array_interface__["shape"] == view(X).shape
    np.testing.assert_array_equal(np.asarray(result), view(X) - 1, strict=True)


@pytest.mark.parametrize("stream", [None, 1, 2])
def test_the_producers_stream_may_be_named(model, on_gpu, stream):
    np.testing.assert_array_equal(model(on_gpu(X, version=3, stream=stream), [2]), X - 2)


def test_bfloat16_is_taken_as_pytorch_describes_it(on_gpu):
    g, x = Graph(), X.astype(ml_dtypes.bfloat16)
    g.output("y", "Cast", g.input("x", x), to=1)
    widen = nnopt.compile(g.model(), target=gpu_target())
    np.testing.assert_array_equal(widen(on_gpu(x.view(np.uint16), typestr="<V2")), X)


def test_results_feed_later_runs_and_keep_their_values(model, on_gpu):
    results = [on_gpu(X)]
    for _ in range(4):
        model(results[-1], [5])  # Dropped, so that its memory is used again.
        results.append(model(results[-1], [1]))
    for steps, result in enumerate(results[1:], start=1):
        np.testing.assert_array_equal(result, X - steps)


def test_a_wrong_shape_or_a_mask_is_an_error(model, on_gpu):
    with pytest.raises(nnopt.InputError, match=r"'a' takes the shape \[n, m\]"):
        model(on_gpu(X, np.ravel), [1])
    with pytest.raises(nnopt.InputError, match="'a' has a mask"):
        model(on_gpu(X, mask=X), [1])


def test_a_session_and_the_backend_reach_the_gpu(on_gpu):
    from nnopt import backend

    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session = nnopt.InferenceSession(difference().SerializeToString(), providers=providers)
    assert session.get_providers() == nnopt.get_available_providers()
    assert (session.get_providers()[0], nnopt.get_device()) == ("CUDAExecutionProvider", "GPU")
    (result,) = session.run(None, {"a": on_gpu(X), "b": [1]})
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, X - 1)
    session.set_providers(["CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]

    assert backend.supports_device("CUDA:0")
    assert not backend.supports_device("CUDA:99")
    prepared = backend.prepare(difference(), "CUDA")
    assert prepared.model.device.clock == "CUDA events"
    np.testing.assert_array_equal(prepared.run([X, [1]])[0], X - 1)


@pytest.mark.needs_hardware
def test_beside_pytorch(model):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            x = torch.randn(2048, 2048, device="cuda")
            product = x @ x  # Still being computed when the model is called.
            result = torch.as_tensor(model(product, [1]), device="cuda")
            assert torch.equal(result, product - 1)
