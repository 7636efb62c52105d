"""`torch.compile(backend="nnopt")` against eager PyTorch."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nnopt


def compiled(function, **keywords):
    return torch.compile(function, backend="nnopt", **keywords)


def convnet():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    net = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(128, 5))
    nn.init.uniform_(net[1].running_var, 0.5, 2)
    return net.eval()


@torch.no_grad()
def test_batch_sizes_share_a_dynamic_program(compilations):
    net = convnet()
    fast = compiled(net)
    for batch in (2, 3, 7, 4):
        x = torch.randn(batch, 3, 8, 8)
        assert_close(fast(x), net(x))
    assert len(compilations) == 2
    assert len(compilations[0].weights) == 8


@torch.no_grad()
def test_attention_with_masks_and_dynamic_lengths(compilations):
    def attend(q, mask):
        attention = nn.functional.scaled_dot_product_attention
        return attention(q, q, q, mask), attention(q, q, q, is_causal=True)

    fast = compiled(attend, dynamic=True)
    for length in (5, 9):
        q, mask = torch.randn(2, 3, length, 8), torch.rand(length, length) > 0.3
        mask[1] = False
        assert_close(fast(q, mask), attend(q, mask))
    assert len(compilations) == 1


def test_numbers_as_arguments_and_results():
    def f(x, n, scale):
        return (x[:n] * scale + n).relu(), x.shape[0] * 2, None

    fast = compiled(f, dynamic=True)
    for size, n, scale in [(6, 3, 0.5), (9, 4, 2.5), (9, -2, 2.5), (4, 20, 1.0)]:
        x = torch.randn(size, 3)
        assert_close(fast(x, n, scale), f(x, n, scale))


def test_views_keep_their_strides_and_memory_across_a_graph_break(compilations):
    def f(x):
        row, y = x[1], x.t() * 2
        z = x + 1
        column = z[:, 1]
        torch._dynamo.graph_break()
        row.add_(1)
        column.mul_(3)
        return y, y.t().view(-1), x, z + 1

    ours, theirs = (torch.arange(6.0).reshape(2, 3) - 2 for _ in range(2))
    got, wanted = compiled(f)(ours), f(theirs)
    assert_close(got, wanted, check_stride=True)
    assert got[2] is ours
    assert got[0].data_ptr() == got[1].data_ptr()
    assert len(compilations) == 2


def test_an_updated_input_that_overlaps_another():
    def f(a, b):
        a.add_(1)
        return a.sum() + b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close(compiled(f)(ours[:4], ours[2:]), f(theirs[:4], theirs[2:]))
    assert_close(ours, theirs)


@torch.no_grad()
def test_batch_norm_in_training_mode_updates_its_statistics(compilations):
    ours = nn.BatchNorm2d(3)
    theirs, fast = copy.deepcopy(ours), compiled(nn.Sequential(ours).forward)
    for _ in range(3):
        x = torch.randn(2, 3, 2, 2) * 3 + 1
        assert_close(fast(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert len(compilations) == 1


def test_dropout_in_training_mode_drops_anew(compilations):
    fast = compiled(lambda x: nn.functional.dropout(x, 0.25, training=True))
    first, second = fast(torch.ones(4000)), fast(torch.ones(4000))
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert 0.2 < (first == 0).float().mean() < 0.3
    assert not first.equal(second)
    assert compilations


def test_odd_tensors():
    def f(strided, narrow, number, empty):
        return strided + 1, narrow * 2, number * number, empty + 1, strided > 0

    number = torch.randn(3, dtype=torch.complex64).conj()
    inputs = torch.randn(4, 6)[1:, ::2], torch.randn(3, 2).bfloat16().t(), number, torch.ones(0, 2)
    assert_close(compiled(f)(*inputs), f(*inputs))


def test_autocast_and_inference_mode():
    with torch.inference_mode():
        net, x = nn.Sequential(nn.Linear(8, 4), nn.ReLU()), torch.randn(3, 8)
        fast = compiled(net)
        assert_close(fast(x), net(x))
        net[0].weight.mul_(2)
        assert_close(fast(x), net(x))
        with torch.autocast("cpu"):
            assert_close(fast(x), net(x), rtol=2**-7, atol=2**-7)


@torch.no_grad()
def test_instances_keep_their_own_weights(compilations):
    nets, x = [nn.Sequential(nn.Linear(4, 4)) for _ in range(2)], torch.randn(2, 4)
    fast = list(map(compiled, nets))
    for n in (0, 1, 0, 1):
        assert_close(fast[n](x), nets[n](x))
    assert len(compilations) == 2


@torch.no_grad()
def test_new_instances_at_every_call_stop_being_compiled(compilations):
    x, fast = torch.randn(2, 4), compiled(lambda net, x: net(x))
    for _ in range(8):
        net = nn.Linear(4, 4)
        assert_close(fast(net, x), net(x))
        for graph in compilations:
            graph.weights.clear()
        del net
        gc.collect()
    assert len(compilations) == 4


@torch.no_grad()
def test_changed_weights_are_noticed(compilations):
    net, x = nn.Sequential(nn.Embedding(9, 70), nn.Linear(70, 70)), torch.tensor([1, 5])
    fast, layer = compiled(net), net[1]
    changes = [
        lambda: None,
        lambda: layer.weight.data[3, 5].add_(1),
        lambda: net[0].weight.data[5].zero_(),
        lambda: setattr(layer, "bias", nn.Parameter(torch.randn(70))),
        lambda: setattr(layer.weight, "data", torch.randn(70, 70) / 8),
        lambda: layer.load_state_dict(nn.Linear(70, 70).state_dict()),
        *[lambda: layer.weight.mul_(-1)] * 5,
    ]
    for change in changes:
        change()
        assert_close(fast(x), net(x))
    assert len(compilations) <= 6


def test_gradients_are_refused_and_never_dropped():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    y = compiled(net)(x)
    assert_close(y, net(x))
    with pytest.raises(nnopt.UnsupportedError, match="only does inference"):
        (y.sum() + net(x).sum()).backward()


def test_gradients_through_an_updated_input_are_refused():
    def scale(y):
        y.mul_(2)

    y = torch.ones(3, requires_grad=True) + 1
    compiled(scale)(y)
    assert y.tolist() == [4, 4, 4]
    with pytest.raises(nnopt.UnsupportedError, match="only does inference"):
        y.sum().backward()
    with pytest.raises(Exception, match="only does inference"):
        compiled(torch.func.grad(lambda x: x.sin().sum()))(torch.ones(3))


def test_results_that_need_no_gradients_have_none():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def f(x):
        with torch.no_grad():
            frozen = layer(x)
        return frozen, layer(x).detach(), layer(x), x + 1

    assert [y.requires_grad for y in compiled(f)(x)] == [False, False, True, False]
    assert torch.is_grad_enabled()


def test_every_operator_that_the_exporter_lacks_is_named():
    with pytest.raises(nnopt.UnsupportedError, match=r"aten\.linalg_qr.*\.digamma"):
        compiled(lambda x: torch.linalg.qr(x)[0].digamma())(torch.rand(3, 3))


def test_other_devices_and_unknown_options_are_refused():
    with pytest.raises(Exception, match="one is on 'meta'"):
        compiled(lambda x: x + 1)(torch.ones(2, device="meta"))
    with pytest.raises(Exception, match="no option 'fast'"):
        compiled(lambda x: x + 1, options={"fast": True})(torch.ones(2))


def test_precision_is_an_option():
    layer, x = torch.nn.Linear(256, 256), torch.randn(64, 256)
    with torch.no_grad():
        got = compiled(layer, options={"precision": "high"})(x)
        torch.testing.assert_close(got, layer(x), atol=2e-3, rtol=0)


def test_branches_and_sizes_that_depend_on_data():
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x[x > 0] * 2

    fast = compiled(f, fullgraph=True)
    for x in (torch.tensor([1.0, -0.5, 2]), torch.tensor([-1.0, -2, 0.5])):
        assert_close(fast(x), f(x))
