"""Loops that grow tensors and tensor arrays are compiled once, for any number of iterations."""

import numpy as np
import pytest
import tensorflow as tf
from engines import ENGINES
from tensorflow_graph import built, check, traced

from nnopt.dialects import nn

X = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)


def ragged_array(size=0, **options):
    return tf.TensorArray(tf.float32, size, infer_shape=False, element_shape=[None, 3], **options)


def repeated(n, step, state):
    return tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, step(i, x)), [0, state])[1]


def selected_rows(x, n):
    def step(i, pieces):
        return pieces.write(i, tf.boolean_mask(x, x[:, i % 3] > 0))

    pieces = repeated(n, step, ragged_array(n, clear_after_read=False))
    return pieces.concat(), pieces.read(n - 1)


def written_backwards(x, n):
    return repeated(n, lambda i, a: a.write(n - 1 - i, x[: i % 4]), ragged_array(n)).concat()


def written_under_a_condition(x, n):
    def step(i, a):
        return tf.cond(i % 2 < 1, lambda: a.write(a.size(), x[: i % 5]), lambda: a)

    return repeated(n, step, ragged_array(dynamic_size=True)).concat()


def dynamic_array_that_is_read(x, n):
    start = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False).write(0, x)
    return repeated(n, lambda i, a: a.write(i + 1, tf.cos(a.read(i))), start).stack()


def growing_tensor(x, n):
    def step(i, rows):
        return i + 1, tf.concat([rows, tf.cos(rows[:, -1:])], 1)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, None])]
    return tf.while_loop(lambda i, _: i < n, step, [0, x], shapes)[1]


def until_long_enough(x, n):
    def step(rows):
        return [tf.concat([rows, tf.sin(rows[-2:])], 0)]

    shapes = [tf.TensorShape([None, 3])]
    return tf.while_loop(lambda rows: tf.shape(rows)[0] < n, step, [x], shapes)


def unequal_without_a_loop(x, n):
    written = ragged_array(3).write(2, x[:2]).write(0, x).write(1, x[:n])
    parts = ragged_array(2).split(x, [1, tf.shape(x)[0] - 1])
    return written.concat(), parts.read(1), parts.concat()


@pytest.mark.parametrize("engine", ["O0", "O3"])
@pytest.mark.parametrize(
    "function",
    [
        selected_rows,
        written_backwards,
        written_under_a_condition,
        dynamic_array_that_is_read,
        growing_tensor,
        until_long_enough,
        unequal_without_a_loop,
    ],
)
def test_any_length(function, engine):
    graph = built(function, X, np.int32(1), shapes=[[None, 3], []])
    check(ENGINES[engine], graph, [X, np.int32(1)], [X[:4], np.int32(70)])


@pytest.mark.parametrize("function", [selected_rows, dynamic_array_that_is_read])
def test_the_tensor_arrays_of_version_1(function):
    tf.compat.v1.disable_control_flow_v2()
    try:
        graph = built(function, X, np.int32(1))
    finally:
        tf.compat.v1.enable_control_flow_v2()
    check(ENGINES["evaluate"], graph, [X, np.int32(5)])


def test_a_constant_count_is_not_unrolled_and_gives_a_static_shape():
    graph = nn.Graph.of(traced(lambda x: growing_tensor(x, 5000), X).module())
    assert len(graph.ops(nn.ForOp)) == 1
    assert nn.type_of(graph.outputs["y0"]).shape == (6, 5003)
