"""PyTorch modules on a GPU target, with tensors on the host and on the device."""

import numpy as np
import pytest
from gpu_target import gpu_target, only_cuda

import nnopt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("onnxscript", reason="pip install '.[torch]'")
    # A GPU machine may have a release older than the one whose internals nnopt relies on.
    return pytest.importorskip("torch", "2.13", reason="pip install '.[torch]'")


@pytest.fixture(scope="module")
def net(torch):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.Softmax(-1)).requires_grad_(False)


@pytest.fixture(scope="module")
def model(torch, net):
    return nnopt.compile(net, example_inputs=(torch.randn(3, 8),), target=gpu_target())


def test_tensors_on_the_host(torch, net, model):
    x = torch.randn(3, 8)
    torch.testing.assert_close(model(x), net(x))
    compiled = torch.compile(net, backend="nnopt", options={"target": gpu_target()})
    torch.testing.assert_close(compiled(x), net(x))


@only_cuda
@pytest.mark.needs_hardware
def test_tensors_on_the_device(torch, net, model):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    x = torch.randn(8, 3).t()
    result = model(x.cuda().requires_grad_())
    assert result.is_cuda
    torch.testing.assert_close(result.detach().cpu(), net(x))
    with pytest.raises(nnopt.UnsupportedError, match="one is on 'cuda"):
        nnopt.compile(net, example_inputs=(x.cuda(),), target=gpu_target())


@only_cuda
def test_a_tensor_that_stands_in_for_one_on_the_device(torch, net, model, monkeypatch):
    """Without a GPU, PyTorch can neither make such a tensor nor take a result."""
    x = torch.randn(3, 8)
    uploaded = nnopt.OrtValue.ortvalue_from_numpy(x.numpy(), "cuda").contents

    class Pretending(torch.Tensor):
        is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)
        __cuda_array_interface__ = uploaded.__cuda_array_interface__

    def as_tensor(array, device):
        assert device == Pretending.device and hasattr(array, "__cuda_array_interface__")
        return torch.from_numpy(np.asarray(array))

    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    torch.testing.assert_close(model(torch.zeros(3, 8).as_subclass(Pretending)), net(x))
