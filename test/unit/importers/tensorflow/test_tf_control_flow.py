"""Calls, branches, loops and lists, each as TensorFlow 2 and as TensorFlow 1 write them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from engines import ENGINES
from tensorflow_graph import built, check, feeds_of, traced

import nnopt
from nnopt.dialects import nn

v1 = tf.compat.v1
evaluate, compiled = ENGINES["evaluate"], ENGINES["O3"]


def data(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def as_version_1(function, *arrays, shapes=None):
    v1.disable_control_flow_v2()
    try:
        return built(function, *arrays, shapes=shapes)
    finally:
        v1.enable_control_flow_v2()


def as_lowered(function, *arrays, shapes=None):
    return traced(function, *arrays, shapes=shapes, lower_control_flow=True)


every_form = pytest.mark.parametrize("form", [built, as_version_1, as_lowered])


def count_of(kind, graph):
    return sum(isinstance(op, kind) for op in graph.module().walk())


def test_nested_calls_with_several_results():
    inner = tf.function(lambda a, b: (a * b, a - b, tf.strings.as_string(a)), autograph=False)
    outer = tf.function(lambda a: inner(*inner(a, a + 1)[:2])[1], autograph=False)
    check(evaluate, built(outer, data(2, 3)), [data(2, 3)])


def test_a_function_called_by_its_name():
    graph = built(tf.function(lambda a: a * 2 + 1, autograph=False), data(3))
    (call,) = (node for node in graph.definition.node if node.op == "PartitionedCall")
    call.op = call.attr["f"].func.name
    call.ClearField("attr")
    check(evaluate, graph, [data(3)])


@every_form
def test_nested_conditionals(form):
    def function(x, p, q):
        def first():
            shared = tf.tanh(x)
            return tf.cond(q, lambda: shared + 1, lambda: tf.cond(p, lambda: -x, lambda: x)), shared

        a, b = tf.cond(p, first, lambda: (x * 2, tf.constant([1.0, 2.0, 3.0])))
        return tf.cond(p, lambda: a * b, lambda: a - b), tf.cond(q, lambda: 1, lambda: 2)

    cases = [[data(3), p, q] for p in (True, False) for q in (True, False)]
    check(compiled, form(function, *cases[0]), *cases)


@every_form
def test_the_results_of_one_conditional_share_their_work(form):
    def function(x, p):
        return tf.cond(p, lambda: ((y := tf.exp(x)) + 1, y * 2), lambda: (x, -x))

    graph = form(function, data(3), True)
    assert (count_of(nn.IfOp, graph), count_of(nn.ExpOp, graph)) == (1, 1)


@pytest.mark.parametrize("form", [built, as_version_1])
def test_a_dead_branch_may_hold_unsupported_ops(form):
    def function(x):
        is_training = v1.placeholder_with_default(False, ())
        return tf.cond(is_training, lambda: tf.linalg.sqrtm(x), lambda: x + 1)

    graph = form(function, data(2, 2))
    check(evaluate, graph, [data(2, 2)])
    assert count_of(nn.IfOp, graph) == 0


def test_a_placeholder_chooses_between_two_batch_norms():
    def function(x, is_training):
        scale, offset = data(3), data(3) + 1
        statistics = {"mean": data(3) * 2, "variance": abs(data(3))}
        return tf.cond(
            is_training,
            lambda: v1.nn.fused_batch_norm(x, scale, offset)[0],
            lambda: v1.nn.fused_batch_norm(x, scale, offset, **statistics, is_training=False)[0],
        )

    graph = as_version_1(function, data(2, 4, 4, 3), True, shapes=[(None, 4, 4, 3), ()])
    check(compiled, graph, [data(2, 4, 4, 3), True], [data(3, 4, 4, 3), False])


@every_form
def test_branches_of_different_sizes(form):
    graph = form(lambda x, p: tf.cond(p, lambda: x[1:], lambda: x) * 2, data(4), True)
    check(evaluate, graph, [data(4), True], [data(4), False])


@pytest.mark.parametrize("form", [built, as_lowered])
def test_a_case_out_of_range_takes_the_last_branch(form):
    def function(x, which):
        return tf.switch_case(which, [lambda n=n: x + n for n in range(5)])

    cases = [[data(2), np.int32(which)] for which in range(-1, 7)]
    check(evaluate, form(function, *cases[0]), *cases)


def test_switch_and_merge_written_by_hand():
    def function(x, p, q):
        off, on = tf.raw_ops.Switch(data=x, pred=p)
        low, high = tf.raw_ops.Switch(data=on, pred=q)
        return tuple(tf.raw_ops.Merge(inputs=[high * 2, off - 1, tf.exp(low)]))

    cases = [[data(3), p, q] for p in (True, False) for q in (True, False)]
    check(evaluate, built(function, *cases[0]), *cases)


def running_sum(x):
    return tf.scan(lambda total, row: tf.tanh(total + row), x, tf.zeros_like(x[0]))


def backwards(x):
    return tf.scan(lambda total, row: total * 0.5 + row, x, tf.ones_like(x[0]), reverse=True)


def nested_maps(x):
    return tf.map_fn(lambda row: tf.map_fn(lambda item: item * tf.reduce_sum(row), row), x)


def strided_counter(x):
    n = tf.shape(x)[0]
    return tf.while_loop(lambda i, _: i <= n - 1, lambda i, y: (i + 2, y + x[i]), (1, x[0]))


def until_large(x):
    def step(i, y, rows):
        return i + 1, y * 2 + 1, rows.write(i, y)

    start = (0, abs(x), tf.TensorArray(x.dtype, 0, dynamic_size=True))
    i, y, rows = tf.while_loop(lambda _i, y, _rows: tf.reduce_sum(y) < 500, step, start)
    return i, y, rows.stack()


def reads_what_it_wrote(x):
    rows = tf.TensorArray(x.dtype, tf.shape(x)[0], clear_after_read=False).write(0, x[0])

    def step(i, rows):
        return i + 1, rows.write(i, rows.read(i - 1) * x[i])

    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (1, rows))[1].stack()


def two_writes(x):
    def step(i, rows):
        return i + 1, rows.write(2 * i + 1, x[i]).write(2 * i, -x[i])

    rows = tf.TensorArray(x.dtype, 2 * tf.shape(x)[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, rows))[1].concat()


def writes_in_a_branch(x):
    def step(i, rows):
        return i + 1, tf.cond(x[i, 0] > 0, lambda: rows.write(i, x[i]), lambda: rows.write(i, x[0]))

    rows = tf.TensorArray(x.dtype, tf.shape(x)[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, rows))[1].stack()


def loop_in_a_branch(x):
    return tf.cond(tf.shape(x)[0] > 3, lambda: running_sum(x), lambda: -x)


def growing(x):
    def step(i, y):
        return i + 1, tf.concat([y, x[i : i + 1] + y[-1:]], 0)

    shapes = (tf.TensorShape(()), tf.TensorShape([None, None]))
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, x[:1]), shapes)[1]


def doubling(x):
    shapes = (tf.TensorShape(()), tf.TensorShape([None, None]))
    return tf.while_loop(
        lambda i, _: i < 3, lambda i, y: (i + 1, tf.tile(y, [2, 1])), (0, x), shapes
    )


LOOPS = [running_sum, backwards, nested_maps, strided_counter, until_large, reads_what_it_wrote]
LOOPS += [two_writes, writes_in_a_branch, loop_in_a_branch, growing, doubling]


@pytest.mark.parametrize("function", LOOPS)
@pytest.mark.parametrize(
    ("form", "engine"),
    [
        (built, evaluate),
        (as_version_1, evaluate),
        pytest.param(as_lowered, compiled, marks=pytest.mark.slow),
    ],
)
def test_loops_of_any_length(form, engine, function):
    graph = form(function, data(5, 3), shapes=[(None, None)])
    check(engine, graph, [data(5, 3)], [data(1, 2)], [data(2, 4)])


@every_form
def test_a_list_written_at_the_counter_is_stacked(form):
    graph = form(running_sum, data(5, 3), shapes=[(None, 3)])
    assert [count_of(kind, graph) for kind in (nn.ForOp, nn.WhileOp, nn.ScatterOp)] == [1, 0, 0]


@every_form
def test_a_trip_count_from_an_input(form):
    def function(x, n):
        return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y * x), (2, x))

    cases = [[data(3), np.int32(n)] for n in (6, 2, -5)]
    check(compiled, form(function, *cases[0]), *cases)


def test_a_state_from_an_input_with_its_own_open_batch():
    def function(x, state):
        return tf.scan(lambda total, row: tf.tanh(total + row), x, state)

    graph = built(function, data(5, 2, 3), data(2, 3), shapes=[(None, None, 3), (None, 3)])
    check(compiled, graph, [data(5, 2, 3), data(2, 3)], [data(2, 4, 3), data(4, 3)])
    assert count_of(nn.WhileOp, graph) == 0


def test_an_old_recurrent_network_with_sequence_lengths():
    class Cell:
        state_size = output_size = 4
        zero_state = None  # The first state is given.

        def __call__(self, row, state):
            state = tf.tanh(tf.concat([row, state], 1) @ data(7, 4))
            return state, state

    def function(x, lengths):
        return v1.nn.dynamic_rnn(Cell(), x, lengths, tf.zeros([tf.shape(x)[0], 4]))

    cases = [[data(3, 5, 3), np.int32([2, 4, 0])], [data(1, 2, 3), np.int32([2])]]
    check(compiled, as_version_1(function, *cases[0], shapes=[(None, None, 3), (None,)]), *cases)


def test_loops_nested_too_deeply_are_refused():
    def nested(x, depth=20):
        def step(i, y):
            return i + 1, nested(y, depth - 1)

        return tf.while_loop(lambda i, _: i < 2, step, (0, x))[1] if depth else x + 1

    with pytest.raises(nnopt.UnsupportedError, match="too many copies"):
        as_version_1(nested, data(3)).module()


def test_lists_outside_loops():
    ops = tf.raw_ops

    def function(x, at):
        typed = {"element_shape": [3], "element_dtype": x.dtype}
        items = ops.TensorListScatterV2(
            tensor=x, indices=[5, 0, at, 2], element_shape=[3], num_elements=-1
        )
        items = ops.TensorListPushBack(input_handle=items, tensor=x[1] * 2)
        fewer, last = ops.TensorListPopBack(input_handle=items, **typed)
        return [
            last,
            ops.TensorListLength(input_handle=fewer),
            ops.TensorListGather(input_handle=items, indices=[6, 1, 0], **typed),
            ops.TensorListStack(
                input_handle=ops.TensorListResize(input_handle=items, size=9), **typed
            ),
            tf.TensorArray(x.dtype, 2).split(x, [2, 2]).read(1),
        ]

    check(
        evaluate,
        built(function, data(4, 3), np.int32(1)),
        *([data(4, 3), np.int32(n)] for n in (1, 7)),
    )


@pytest.mark.parametrize("position", [-1, 4])
def test_a_list_index_out_of_range_is_an_error(position):
    case = [data(4, 3), np.int32(position)]
    graph = built(lambda x, at: tf.TensorArray(x.dtype, 4).unstack(x).read(at), *case)
    with pytest.raises(nnopt.InputError, match="TensorListGetItem"):
        compiled(graph.module())(feeds_of(case))


def slow(make):
    return pytest.param(make, marks=pytest.mark.slow)


layers = keras.layers


@pytest.mark.parametrize(
    "make",
    [
        lambda: [layers.LSTM(5, return_sequences=True), layers.GRU(4)],
        lambda: [layers.Masking(), layers.Bidirectional(layers.GRU(4, return_sequences=True))],
        slow(lambda: [layers.Masking(), layers.LSTM(4, go_backwards=True)]),
        slow(
            lambda: [layers.GRU(4, reset_after=False, return_sequences=True), layers.SimpleRNN(3)]
        ),
        slow(lambda: [layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)])]),
        slow(lambda: [layers.Reshape((-1, 3, 2, 1)), layers.ConvLSTM2D(2, 2, padding="same")]),
    ],
)
def test_keras_recurrent_layers(make):
    model = keras.Sequential([keras.Input((None, 6)), *make()])
    padded = data(3, 7, 6)
    padded[0, 4:] = padded[1, :2] = 0
    graph = traced(model, padded, shapes=[(None, None, 6)])
    check(compiled, graph, [padded], [data(1, 2, 6)])
    assert count_of(nn.WhileOp, graph) == count_of(nn.ScatterOp, graph) == 0
