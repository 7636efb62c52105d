"""Assert, CheckNumerics and their relatives stop a run exactly when they stop TensorFlow's."""

from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from engines import ENGINES, every_engine
from gpu_host import lowered, on_host
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from oracles import assert_same, run_onnxruntime
from tensorflow_graph import built, tf, traced

import nnopt
from nnopt.dialects import nn

v1 = tf.compat.v1
GOOD, BAD = np.float32([1, 2, 4]), np.float32([1, -2, 4])
SPEC = [tf.TensorSpec([None], name="x")]


def guard(x):
    return tf.control_dependencies([tf.debugging.assert_non_negative(x, "too low")])


def before_the_result(x):
    with guard(x):
        return x * 2


def in_a_branch(x):
    """Only the branch that is taken counts."""

    def never():
        with tf.control_dependencies([tf.Assert(False, ["not taken"])]):
            return x + 1

    return tf.cond(x[0] > 0, lambda: before_the_result(x), never)


def before_a_branch(x):
    with guard(x):
        return tf.cond(x[0] > 0, lambda: x * 2, lambda: x + 1)


def through_a_condition(x):
    with guard(x):
        holds = x[0] > 0
    return tf.cond(holds, lambda: x * 2, lambda: x + 1)


def in_a_loop(x):
    def body(i, total):
        with guard(x[i]):
            return i + 1, total + x

    return tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]


def in_a_loops_condition(x):
    def goes_on(i, _):
        with guard(x[i]):
            return i < 2

    return tf.while_loop(goes_on, lambda i, total: (i + 1, total + x), (0, x))[1]


def in_a_loop_that_gives_nothing(x):
    with tf.control_dependencies([in_a_loop(x)]):
        return x * 2


def in_a_function(x):
    @tf.function(autograph=False)
    def inner(y):
        tf.debugging.check_numerics(tf.sqrt(y), "too low")
        return y

    return inner(x) * 2


def on_the_way(x):
    return tf.debugging.check_numerics(tf.sqrt(x), "too low")


PLACES = [
    before_the_result,
    in_a_branch,
    before_a_branch,
    through_a_condition,
    in_a_loop,
    in_a_loops_condition,
    in_a_loop_that_gives_nothing,
    in_a_function,
    on_the_way,
]


@contextmanager
def tensorflow_1():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def assert_stops(run, graph, good=GOOD, bad=BAD, message="too low"):
    with pytest.raises(tf.errors.InvalidArgumentError):
        graph.expected({"x0": bad})
    with pytest.raises(nnopt.InputError, match=message):
        run({"x0": bad})
    assert_same(run({"x0": good}), graph.expected({"x0": good}))


@every_engine
@pytest.mark.parametrize("make", [built, traced, tensorflow_1()(built)], ids=["v2", "traced", "v1"])
@pytest.mark.parametrize("function", PLACES)
def test_a_check_is_found(function, make, engine):
    graph = make(function, GOOD, shapes=[[None]])
    assert_stops(engine(graph.module()), graph)


@pytest.mark.parametrize("function", [before_the_result, in_a_loop_that_gives_nothing])
def test_on_a_gpu(function):
    graph = built(function, GOOD)
    assert_stops(on_host(lowered(graph.module(), 3)).run, graph)


def test_in_every_kind_of_file(cli, tmp_path):
    def function(x):
        tf.debugging.assert_non_negative(x, 'too "low"')
        return in_a_loop_that_gives_nothing(x)

    module = tf.Module()
    module.serve = tf.function(function, SPEC)
    tf.saved_model.save(module, "saved", module.serve)
    cli("saved", "-O3", "-o", "model.mlir")
    cli("build", "saved", "-o", "model.nnx")
    for source in ("saved", "model.mlir", "model.nnx"):
        model = nnopt.compile(source)
        with pytest.raises(nnopt.InputError, match='too "low"'):
            model(BAD)
        np.testing.assert_array_equal(model(GOOD), 2 * GOOD)
    assert nnopt.verify("saved", {"x": GOOD}, against="tensorflow")["ok"]
    quantized = nnopt.compile(nnopt.quantize("saved", [{"x": GOOD}]))
    with pytest.raises(nnopt.InputError, match='too "low"'):
        quantized(BAD)


@pytest.mark.parametrize(
    "function", [in_a_branch, in_a_loops_condition, in_a_loop_that_gives_nothing]
)
def test_in_an_exported_model(function, cli):
    graph = built(function, GOOD)
    nnopt.save(graph.module(), "model.mlir")
    cli("model.mlir", "--emit", "onnx", "-o", "model.onnx")
    onnx.checker.check_model("model.onnx")
    assert_same(run_onnxruntime("model.onnx", {"x0": GOOD}), graph.expected({"x0": GOOD}))
    with pytest.raises((Fail, InvalidArgument), match="out of data bounds"):
        run_onnxruntime("model.onnx", {"x0": BAD})


@every_engine
@pytest.mark.parametrize("is_read", [False, True])
def test_ensure_shape(engine, is_read):
    def function(x):
        with tf.control_dependencies([ensured := tf.ensure_shape(x, [3])]):
            return tf.reshape(ensured if is_read else x, [-1, 1])

    graph = built(function, GOOD, shapes=[[None]])
    assert_stops(engine(graph.module()), graph, bad=GOOD[:2], message=r"shape \[3\]")


@every_engine
@pytest.mark.parametrize(
    "function", [lambda x: 7 // x, lambda x: tf.raw_ops.Div(x=7, y=x), lambda x: 7 % tf.size(x)]
)
def test_integer_division_by_zero(engine, function):
    graph = built(function, np.int32([1]), shapes=[[None]])
    bad = np.int32([] if graph.expected({"x0": np.int32([1])})["y0"].ndim == 0 else [3, 0])
    assert_stops(engine(graph.module()), graph, np.int32([3, -2]), bad, "division by zero")


def test_what_is_proved_costs_nothing():
    def function(x):
        weights = tf.debugging.check_numerics(tf.ones([3]), "weights")
        size = tf.shape(x)[0]
        with guard(size), tf.control_dependencies([tf.debugging.assert_equal(size, size)]):
            return tf.ensure_shape(x, [None, 3]) * weights, size // 2

    module = built(function, np.ones((2, 3), np.float32), shapes=[[None, 3]]).module()
    assert not nn.has_checks(module)


def test_a_check_that_no_output_waits_for_does_not_run():
    graph = built(lambda x: (before_the_result(x), -x)[1], GOOD)
    assert_same(ENGINES["O3"](graph.module())({"x0": BAD}), graph.expected({"x0": BAD}))


def test_a_check_that_cannot_be_computed_gives_a_warning():
    def function(x):
        names = tf.strings.as_string(x)
        with tf.control_dependencies([tf.Assert(tf.equal(names[0], "a"), ["named"])]):
            return -x

    with pytest.warns(UserWarning, match="is not checked: .*AsString"):
        module = built(function, GOOD).module()
    np.testing.assert_array_equal(nnopt.compile(module)(GOOD), -GOOD)
