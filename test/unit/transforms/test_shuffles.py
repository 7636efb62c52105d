"""Shuffles between convolutions, which stay channels-last."""

import pytest
from ir_text import assert_close, conv, normal, numpy_conv, tensor, traced

import nnopt
from nnopt.dialects import nn


def pixel_shuffle(x):
    n, c, h, w = x.shape
    parts = x.reshape([n, c // 4, 2, 2, h, w]).transpose([0, 1, 4, 2, 5, 3])
    return parts.reshape([n, c // 4, 2 * h, 2 * w])


def channel_shuffle(x):
    n, c, h, w = x.shape
    return x.reshape([n, 2, c // 2, h, w]).transpose([0, 2, 1, 3, 4]).reshape(x.shape)


@pytest.mark.parametrize("sizes", [(1, 5, 6), ("n", "h", "w")], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(("shuffle", "channels"), [(pixel_shuffle, 16), (channel_shuffle, 64)])
def test_a_shuffle_needs_only_its_own_transpose(shuffle, channels, sizes):
    first, second = normal(64, 32, 3, 3) / 16, normal(32, channels, 3, 3) / 16

    def layers(x, conv=conv):
        image = x.transpose([0, 3, 1, 2])
        return conv(shuffle(conv(image, first, pad=1)), second, pad=1).transpose([0, 2, 3, 1])

    module = traced(layers, tensor(*sizes, 32))
    nnopt.optimize(module, "layout")
    assert sum(isinstance(op, nn.TransposeOp) for op in module.walk()) == 1
    x = normal(1, 5, 6, 32)
    assert_close(nnopt.compile(module, 2)(x), layers(x, numpy_conv), terms=1)


def test_tokens_that_become_an_image_are_not_transposed():
    weights = normal(32, 32, 3, 3) / 16

    def layers(tokens, conv=conv):
        image = tokens.transpose([0, 2, 1]).reshape([2, 32, 5, 6])
        return conv(image * 0.5, weights, pad=1).transpose([0, 2, 3, 1])

    x = normal(2, 30, 32)
    module = traced(layers, x)
    nnopt.optimize(module, "layout")
    assert not any(isinstance(op, nn.TransposeOp) for op in module.walk())
    assert_close(nnopt.compile(module, 2)(x), layers(x, numpy_conv), terms=1)
