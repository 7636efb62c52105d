"""Layers of awkward sizes, scheduled for each kind of processor and run on this one."""

from dataclasses import replace

import numpy as np
import pytest
from ir_text import (
    assert_close,
    average_pool,
    conv,
    max_pool,
    normal,
    numpy_conv,
    numpy_layer_norm,
    numpy_max_pool,
    numpy_softmax,
    numpy_windows,
    on_machine,
    relu,
    tensor,
    traced,
)

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant
from nnopt.targets.cpu import AVX2, AVX512, NEON, SSE

MACHINES = {
    "sse": SSE,
    "avx2": replace(AVX2, threads=2),
    "avx512": replace(AVX512, threads=2),
    "neon": NEON,
    # Caches this small make small layers take the paths of large ones: blocks and chunks.
    "tiny caches": replace(AVX2, l1_bytes=256, l2_bytes=2048, threads=3),
}


@pytest.fixture(params=MACHINES)
def compiled(request):
    def compile_for_machine(function, *inputs):
        machine = MACHINES[request.param]
        module = on_machine(traced(function, *inputs), machine)
        return nnopt.compile(module, 2, threads=machine.threads)

    return compile_for_machine


@pytest.mark.parametrize(
    ("shape", "filters", "settings"),
    [
        ((1, 3, 13, 11), (7, 3, 3, 3), {"pad": 1}),
        ((2, 9, 7, 5), (19, 9, 3, 3), {"pad": 1}),
        ((1, 17, 9, 9), (33, 17, 1, 1), {"stride": 2}),
        ((1, 8, 10, 7), (5, 8, 3, 2), {"pad": (2, 0, 1, 3), "stride": 2, "dilation": 2}),
        ((1, 8, 1, 2), (1, 8, 3, 3), {"pad": 3}),
        ((2, 19, 9, 11), (19, 1, 3, 3), {"pad": 1, "groups": 19}),
        ((1, 5, 8, 9), (10, 1, 5, 5), {"pad": 2, "stride": 2, "groups": 5}),
        ((1, 6, 5, 5), (15, 2, 3, 3), {"pad": 1, "groups": 3}),
        ((2, 11, 23), (6, 11, 4), {"pad": 2, "stride": 3}),
        ((1, 8, 3, 4, 5), (9, 8, 2, 2, 2), {"pad": 1}),
    ],
    ids=str,
)
def test_convolution(compiled, shape, filters, settings):
    x, w, b = normal(*shape), normal(*filters), normal(filters[0])
    model = compiled(lambda x: relu(conv(x, w, b, **settings)), x)
    assert_close(model(x), np.maximum(numpy_conv(x, w, b, **settings), 0))


def test_convolution_of_any_size_with_given_weights(compiled):
    w = normal(10, 9, 3, 3)
    model = compiled(lambda x, w: conv(x, w, pad=1, stride=2), tensor("n", 9, "h", "w"), w)
    for x in (normal(1, 9, 1, 1), normal(3, 9, 8, 13), normal(0, 9, 4, 4)):
        assert_close(model(x, w), numpy_conv(x, w, pad=1, stride=2))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 67, 131), (37, 5, 1), (13, 301, 35), (239, 6, 17), (3, 0, 5)]
)
def test_matmul_with_constant_weights(compiled, m, k, n):
    x, w, skip = normal(m, k), normal(k, n, seed=1), normal(m, n, seed=2)
    model = compiled(lambda x, skip: x @ constant(w) - skip, x, skip)
    assert_close(model(x, skip), x.astype(float) @ w - skip)


def test_batched_matmul_that_broadcasts(compiled):
    a, b = normal(2, 1, 9, 21), normal(3, 21, 19)
    assert_close(compiled(lambda a, b: a @ b, a, b)(a, b), a.astype(float) @ b)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["plain", "transposed"])
def test_matmul_of_any_size(compiled, order):
    b_type = tensor(*("kn"[axis] for axis in order))
    model = compiled(lambda a, b: a @ b.transpose(order), tensor("m", "k"), b_type)
    for m, k, n in [(1, 1, 1), (8, 64, 64), (23, 70, 81), (2, 0, 3)]:
        a, b = normal(m, k), normal(k, n, seed=1)
        assert_close(model(a, b.transpose(order)), a.astype(float) @ b)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int8])
def test_matmul_of_other_types(compiled, dtype):
    x, w = (9 * normal(5, 14)).astype(dtype), (9 * normal(14, 11)).astype(dtype)
    assert_close(compiled(lambda x: x @ constant(w), x)(x), x @ w, 1e-14)


@pytest.mark.parametrize(
    ("shape", "size", "pad", "stride"), [((2, 19, 9, 11), 3, 1, 2), ((1, 3, 17), 4, 2, 1)]
)
def test_pools(compiled, shape, size, pad, stride):
    def function(x):
        means = [average_pool(x, size, pad, stride, counted) for counted in (0, pad)]
        return max_pool(x, size, pad, stride), *means

    # All below zero, so that padding with zeros would show in the maximum.
    x = -np.abs(normal(*shape))
    highest, inner_mean, padded_mean = compiled(function, x)(x)
    windows = numpy_windows(x, (size,) * (x.ndim - 2), pad, stride, fill=np.nan)
    cells = tuple(range(x.ndim, windows.ndim))
    np.testing.assert_array_equal(highest, numpy_max_pool(x, size, pad, stride))
    assert_close(inner_mean, np.nanmean(windows, cells))
    assert_close(padded_mean, np.nan_to_num(windows).mean(cells))


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_reductions_pass_nan_on_and_ignore_idle_lanes(compiled, axes):
    kinds = {"sum": np.sum, "mean": np.mean, "product": np.prod, "max": np.max, "min": np.min}
    x = -1 - normal(3, 5, 37) / 100
    model = compiled(lambda x: [x.reduce(kind, axes) for kind in kinds], x)
    spoilt = x.copy()
    spoilt[1, 2, 36] = np.nan
    for data in (x, -x, spoilt):
        for y, reference in zip(model(data), kinds.values(), strict=True):
            assert_close(y, reference(data.astype(float), axes, keepdims=True))


def test_softmax_and_layer_norm_of_any_size(compiled):
    def function(x):
        softmaxes = [build(nn.SoftmaxOp, x, axis=axis) for axis in (0, 1)]
        return *softmaxes, build(nn.LayerNormOp, x, epsilon=1e-5)

    model = compiled(function, tensor("rows", "width"))
    for shape in [(1, 1), (3, 7), (5, 64), (40, 131)]:
        x = 30 * normal(*shape) - 200
        expected = numpy_softmax(x, 0), numpy_softmax(x, 1), numpy_layer_norm(x)
        for y, wanted in zip(model(x), expected, strict=True):
            assert_close(y, wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.bool_])
@pytest.mark.parametrize("shape", [(32, 16), (2, 37, 21), (5, 50), (1, 19, 8)], ids=str)
def test_transpose(compiled, shape, dtype):
    x = (40 * normal(*shape)).clip(0, 100).astype(dtype)
    assert np.array_equal(compiled(lambda x: x.move_axis(-1, -2), x)(x), x.swapaxes(-1, -2))
