"""Five kernels written directly in the `loop` dialect, compiled and checked against NumPy."""

import numpy as np
import pytest
from ir_text import FILECHECK, assert_close, normal, numpy_conv, numpy_layer_norm, numpy_softmax

import nnopt

pytestmark = pytest.mark.parametrize("level", [0, 2])


def compiled(name, level):
    return nnopt.compile(FILECHECK / f"dialects/loop/kernels/{name}.mlir", level, threads=2)


def test_padded_convolution_with_residual_and_relu(level):
    model = compiled("conv_residual_relu", level)
    w, bias = normal(3, 3, 5, 20), normal(20)
    for batch in (1, 3):
        x, skip = normal(batch, 7, 9, 5), normal(batch, 7, 9, 20)
        y = numpy_conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), bias, pad=1)
        assert_close(model(x, w, bias, skip), np.maximum(y.transpose(0, 2, 3, 1) + skip, 0))


def test_layer_norm(level):
    model = compiled("layer_norm", level)
    for rows, width in [(1, 1), (3, 37), (20, 256)]:
        x, gain, bias = normal(rows, width), normal(width), normal(width, seed=1)
        assert_close(model(x, gain, bias), numpy_layer_norm(x) * gain + bias)


def test_attention_with_a_running_softmax(level):
    model = compiled("attention", level)
    # Scores in the hundreds would overflow exp without the running maximum.
    for queries, keys, size in [(1, 1, 1), (50, 33, 1), (4, 9, 100)]:
        q, k, v = normal(queries, 16) * size, normal(keys, 16, seed=1), normal(keys, 24)
        assert_close(model(q, k, v), numpy_softmax(q.astype(float) @ k.T / 4) @ v)


def test_scatter_adds_at_repeated_and_negative_positions(level):
    model = compiled("scatter", level)
    for positions in (np.array([3, 0, 3, -1, 9, 3, -10]), np.zeros(0, np.int64)):
        data, updates = normal(10, 6), normal(len(positions), 6)
        expected = data.copy()
        np.add.at(expected, positions, updates)
        np.testing.assert_array_equal(model(data, positions, updates), expected)


def test_scatter_reports_a_position_out_of_range(level):
    model = compiled("scatter", level)
    for position in (10, -11):
        with pytest.raises(nnopt.Error, match=str(position)):
            model(normal(10, 6), np.array([1, position]), normal(2, 6))


def test_shared_memory_matmul(level):
    model = compiled("shared_memory_matmul", level)
    for m, k, n in [(8, 8, 8), (1, 1, 1), (19, 13, 22)]:
        a, b = normal(m, k), normal(k, n, seed=1)
        assert_close(model(a, b), a.astype(float) @ b)
