"""`nnopt.compile` of modules and exported programs, against eager PyTorch."""

import copy
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import nnopt
from nnopt.importers.pytorch.tensors import to_array, to_tensor


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, extra, double=False):
        y = self.layer(x) + extra["shift"][0]
        return {"scores": y * 2 if double else y, "rest": (x, None, [y, y], x.shape[0], 7)}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total += x
        x.neg_()
        return self.total * 2


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def test_nested_arguments_and_results():
    net, extra = Nested(), {"shift": [torch.randn(3)]}
    model = nnopt.compile(
        net,
        example_inputs={"double": True, "extra": extra, "x": torch.randn(1, 4)},
        dynamic_shapes={"x": {0: Dim("batch")}, "extra": {"shift": [None]}, "double": None},
    )
    x = torch.randn(4, 5).t()
    assert_close(model(x, extra, double=True), net(x, extra, True))
    assert {spec.name: spec.shape for spec in model.inputs}["x"] == ("batch", 4)
    arrays = model.run({"x": x.numpy(), "extra_shift_0": extra["shift"][0].numpy()})
    assert_close(arrays["scores"], net(x, extra, True)["scores"].numpy())
    with pytest.raises(nnopt.InputError, match="double fixed at True"):
        model(x, extra, False)
    with pytest.raises(nnopt.InputError, match="exported with the arguments"):
        model(x, extra)
    with pytest.raises(nnopt.InputError, match="'extra' is not nested"):
        model(x, [x], True)
    with pytest.raises(nnopt.UnsupportedError, match="on 'meta'"):
        model(x.to("meta"), extra, True)


def test_one_example_given_twice_is_two_inputs():
    x, y = torch.randn(3), torch.randn(3)
    model = nnopt.compile(Function(lambda a, b: a - b), example_inputs=(x, x))
    assert_close(model(x, y), x - y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.bool])
def test_tensors_and_arrays_share_memory(dtype):
    tensor = torch.tensor([[1.5, 0, -2]]).to(dtype)
    array = to_array(tensor)
    assert array.astype(float).tolist() == tensor.double().tolist()
    assert array.ctypes.data == tensor.data_ptr() == to_tensor(array).data_ptr()
    assert to_tensor(array).dtype == dtype


def test_sizes_outside_what_was_traced_are_refused():
    def f(x, y):
        return x + y.view(-1, 2)[:, 0] if x.size(0) <= 8 else -x

    n = Dim("n", min=3, max=8)
    examples = torch.ones(4), torch.ones(8)
    model = nnopt.compile(Function(f), example_inputs=examples, dynamic_shapes=({0: n}, {0: 2 * n}))
    x, y = torch.randn(5), torch.randn(10)
    assert_close(model(x, y), f(x, y))
    for sizes, condition in [((9, 18), "<= 8"), ((2, 4), ">= 3"), ((5, 12), "==")]:
        with pytest.raises(
            nnopt.InputError, match=f"exported only for inputs where .* {condition}"
        ):
            model(*map(torch.ones, sizes))


@pytest.mark.parametrize("form", ["module", "functional program"])
def test_buffers_and_inputs_are_updated(form, compilations):
    ours, theirs = Counter(), Counter()
    if form == "module":
        model = nnopt.compile(ours, example_inputs=(torch.zeros(3),))
    else:
        ours = torch.export.export(ours, (torch.zeros(3),)).run_decompositions()
        model = nnopt.compile(ours)
    for _ in range(3):
        y = (x := torch.randn(3)).clone()
        assert_close(model(x), theirs(y))
        assert_close(x, y)
    assert_close(dict(ours.named_buffers())["total"], theirs.total)
    assert len(compilations) == 1
    with pytest.raises(nnopt.InputError, match="overlaps another"):
        model(dict(ours.named_buffers())["total"])


def test_changes_to_the_module_are_noticed(tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU()).eval()
    x = torch.randn(6, 4)
    model = nnopt.compile(net, example_inputs=x)
    changes = [
        lambda: setattr(net[0], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(net[0].weight, "data", net[0].weight.data.t()),
        lambda: setattr(net[2], "negative_slope", 0.5),
        net.train,
        net.eval,
        lambda: net.append(nn.Tanh()),
        *[lambda: net[0].bias.data[1].add_(1)] * 4,
    ]
    for change in changes:
        change()
        expected = copy.deepcopy(net)(x)
        assert_close(model(x), expected)
    model.save(tmp_path / "net.nnx")
    for frozen in (nnopt.load_compiled(tmp_path / "net.nnx"), pickle.loads(pickle.dumps(model))):
        assert_close(frozen(x.numpy()), net(x).numpy())


def test_a_weight_that_is_only_read_compiles_nothing(compilations):
    net, x = nn.Linear(4, 4), torch.randn(2, 4)
    first, second = (nnopt.compile(net, example_inputs=(x,)) for _ in range(2))
    for _ in range(3):
        net.weight.data_ptr()
        first(x)
    assert len(compilations) == 2
    net.weight.data[0, 0] += 1
    assert_close(first(x), net(x))
    assert_close(second(x), net(x))


def test_weights_in_foreign_memory_are_watched():
    net, x = nn.Linear(100, 100), torch.randn(2, 100)
    weight, bias = net.weight.detach().numpy(), net.bias.detach().numpy()
    model = nnopt.compile(net, example_inputs=(x,))
    for change in (
        lambda: weight.put(5051, 3),
        lambda: net.weight.data[7, 9].add_(1),
        lambda: bias.put(37, 5),
    ):
        change()
        assert_close(model(x), net(x))


@pytest.mark.parametrize("writer", ["tensor", "file"])
def test_weights_that_map_a_file_are_watched(writer, tmp_path, compilations):
    net, x, path = nn.Linear(100, 100, bias=False), torch.randn(2, 100), tmp_path / "weights"
    net.weight.detach().numpy().tofile(path)
    net.weight.data = torch.from_numpy(np.memmap(path, np.float32, "c", shape=(100, 100)))
    fast = torch.compile(net, backend="nnopt")
    before = fast(x)
    assert_close(fast(x), net(x))
    assert len(compilations) == 1
    for position in (5051, 5052):
        if writer == "tensor":
            net.weight.data.view(-1)[position] = 3
        else:
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), np.float32(3).tobytes(), 4 * position)
        assert not torch.equal(net(x), before)
        assert_close(before := fast(x), net(x))


def test_gradients_are_refused_and_never_dropped():
    net, x = nn.Linear(4, 4), torch.randn(2, 4)
    model = nnopt.compile(net, example_inputs=(x,))
    with torch.enable_grad():
        with pytest.raises(nnopt.UnsupportedError, match="only does inference"):
            model(x).sum().backward()
        net.requires_grad_(False)
        assert not model(x).requires_grad
        assert model(x.requires_grad_()).requires_grad


def test_an_exported_program_is_a_model_for_the_whole_api():
    net, x = nn.Linear(4, 2).bfloat16(), torch.randn(3, 4).bfloat16()
    program = torch.export.export(net, (x,))
    assert_close(to_tensor(nnopt.evaluate(program, {"input": to_array(x)})["output"]), net(x))
    model = nnopt.compile(program, threads=1)
    assert_close(model(x), net(x))
    assert nnopt.inspect(model)["kernels"]
    assert nnopt.profile(model)["kernels"]


def test_threads_follow_pytorch():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert nnopt.compile(nn.ReLU(), example_inputs=(torch.ones(2),)).threads == 3
    finally:
        torch.set_num_threads(before)


def test_mistakes_are_explained():
    with pytest.raises(nnopt.UsageError, match="needs examples of its inputs"):
        nnopt.compile(nn.ReLU())
    with pytest.raises(nnopt.UsageError, match="give a module's examples by name"):
        nnopt.compile(nn.ReLU(), (torch.ones(2),))
    with pytest.raises(nnopt.UsageError, match="a tuple of the module's arguments"):
        nnopt.compile(nn.ReLU(), example_inputs=3)
    with pytest.raises(nnopt.UnsupportedError, match="cannot trace the module"):
        nnopt.compile(Function(lambda x: x if x.sum() > 0 else -x), example_inputs=(torch.ones(2),))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it counts Linux's tasks")
def test_kernels_run_on_pytorchs_threads_except_in_a_forked_child():
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        net, x = nn.Linear(256, 512), torch.randn(256, 256)
        model, expected = nnopt.compile(net, example_inputs=(x,)), net(x).relu_().numpy()
        tasks = set(os.listdir("/proc/self/task"))
        assert_close(model(x).relu_().numpy(), expected)
        assert set(os.listdir("/proc/self/task")) <= tasks
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(not np.allclose(np.maximum(model(x.numpy()), 0), expected, atol=1e-5))
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(before)
