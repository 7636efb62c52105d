"""A convolution that skips its padding gives what one that multiplies it would."""

import numpy as np
import pytest
from ir_text import assert_close, normal

import nnopt
from bench.layers.graph import Graph


def dilated(weights, dilation, stride, dynamic):
    g = Graph(dynamic, np.float32)
    x = g.input("batch=2", weights.shape[1], "height=19", "width=23")
    geometry = {"dilations": [dilation] * 2, "pads": [dilation] * 4, "strides": [stride] * 2}
    return nnopt.compile(g.model([g.Conv(x, weights, **geometry)], opset=21), threads=2)


def expected(x, weights, dilation, stride):
    padded = np.pad(x.astype(float), [(0, 0)] * 2 + [(dilation, dilation)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [2 * dilation + 1] * 2, (2, 3))
    cells = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    return np.einsum("nchwij,fcij->nfhw", cells, weights)


@pytest.mark.parametrize(("dilation", "stride"), [(12, 1), (30, 2)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dilated_windows(dilation, stride, dynamic):
    weights = normal(64, 32, 3, 3) / 8
    model = dilated(weights, dilation, stride, dynamic)
    for sizes in [(19, 23), *[(1, 1), (13, 4), (3, 70)] * dynamic]:
        x = normal(2, 32, *sizes)
        assert_close(model(x), expected(x, weights, dilation, stride))


def test_padding_times_an_infinite_weight_is_nan():
    weights, x = normal(64, 32, 3, 3), normal(2, 32, 19, 23)
    weights[5, 0, 0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected(x, weights, 12, 1))
    np.testing.assert_array_equal(np.isnan(dilated(weights, 12, 1, False)(x)), is_nan)


def test_a_depthwise_window_larger_than_its_image():
    g, weights = Graph(True, np.float32), normal(32, 1, 7, 7)
    x = g.Transpose(g.input("batch=1", "height=9", "width=9", 32), perm=[0, 3, 1, 2])
    y = g.Conv(x, weights, group=32, pads=[8, 3, 1, 3], strides=[2, 1])
    model = nnopt.compile(g.model([g.Transpose(y, perm=[0, 2, 3, 1])], opset=21), threads=2)
    for sizes in (1, 1), (2, 9), (21, 30):
        x = normal(2, *sizes, 32)
        padded = np.pad(x.astype(float), [(0, 0), (8, 1), (3, 3), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (7, 7), (1, 2))[:, ::2]
        assert_close(model(x), np.einsum("nhwcij,cij->nhwc", windows, weights[:, 0]))
