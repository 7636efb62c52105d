"""Operators that PyTorch's ONNX exporter would get wrong, by both ways in."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import nnopt


@pytest.fixture(params=["module", "backend"])
def compiled(request):
    def compile_module(module, *inputs):
        if request.param == "backend":
            return torch.compile(module, backend="nnopt", fullgraph=True)
        return nnopt.compile(module, example_inputs=inputs)

    with torch.no_grad():
        yield compile_module


class Attention(nn.Module):
    def forward(self, q, k, mask):
        heads = q.transpose(1, 2)
        return (
            attention(heads, heads, heads, mask).transpose(1, 2).view(2, 5, -1),
            attention(heads, k, k, is_causal=True, scale=0.3, enable_gqa=True),
            attention(k[0], k[1], k[1], torch.zeros(3).masked_fill(~mask[:3, :3], -torch.inf)),
        )


def test_attention(compiled):
    inputs = torch.randn(2, 5, 4, 8), torch.randn(2, 2, 3, 8), torch.rand(5, 5) > 0.3
    inputs[2][1] = False
    assert_close(compiled(Attention(), *inputs)(*inputs), Attention()(*inputs))


class Dropping(nn.Module):
    def forward(self, q):
        return attention(q, q, torch.ones_like(q), dropout_p=0.5)


def test_attention_drops_probabilities(compiled):
    q = torch.zeros(1, 1, 400, 1)
    y = compiled(Dropping(), q)(q)
    assert 0.95 < y.mean() < 1.05
    assert 0.03 < y.std() < 0.07


def test_norms_in_training_mode(compiled):
    ours = nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True))
    theirs, x = copy.deepcopy(ours), torch.randn(2, 3, 5) * 3 + 1
    fast = compiled(ours, x)
    for _ in range(2):
        assert_close(fast(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


class Strided(nn.Module):
    def forward(self, x):
        y, filled = x.t() * 2, torch.empty_like(x).copy_(x[0])
        return y.as_strided((2, 3), (1, 2), 1) + 1, y[1:].as_strided((3,), (2,)) + 1, filled.sum(0)


def test_strides_and_broadcast_copies(compiled):
    x = torch.randn(3, 4)
    assert_close(compiled(Strided(), x)(x), Strided()(x))


def test_transformer_layers(compiled):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    assert_close(compiled(layer, x, None, padding)(x, None, padding), layer(x, None, padding))


def test_multi_head_attention(compiled):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    inputs = x, x, x, None, True, torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert_close(compiled(layer, *inputs)(*inputs), layer(*inputs))


class Settings(nn.Module):
    def forward(self, x, index):
        table, ones = x[0, 0], torch.ones(2, 5)
        ones[:1].scatter_reduce_(1, index[:1], table, "mean")
        return (
            nn.functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
            nn.functional.avg_pool3d(x, 2, divisor_override=1),
            ones.scatter_reduce(1, index, table, "mean", include_self=False),
            nn.functional.cross_entropy(table[:3], index[0], label_smoothing=0.2),
        )


def test_settings_that_the_exporter_ignores(compiled):
    inputs = torch.randn(1, 2, 6, 7), torch.tensor([[1, 1, 4], [0, 3, 0]])
    assert_close(compiled(Settings(), *inputs)(*inputs), Settings()(*inputs))


class Sampling(nn.Module):
    def forward(self, x):
        return x.multinomial(3)


def test_a_setting_without_a_correction_is_refused(compiled):
    with pytest.raises(nnopt.UnsupportedError, match="without replacement"):
        compiled(Sampling(), torch.ones(2, 4))(torch.ones(2, 4))
