"""A graph's inputs, outputs and constants, and the errors for graphs that cannot be imported."""

import numpy as np
import pytest
import tensorflow as tf
from engines import ENGINES, every_engine
from google.protobuf import text_format
from tensorflow_graph import built, check, check_function, import_graph

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError

v1 = tf.compat.v1
X = np.float32([[1, -2, 3], [-4, 5, 6]])
FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"
INPUT = """node { name: 'x' op: 'Placeholder' attr { key: 'dtype' value { type: DT_FLOAT } }
    attr { key: 'shape' value { shape { dim { size: 2 } dim { size: 3 } } } } }"""


def graph_of(build):
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


def parsed(text):
    return text_format.Parse(INPUT + text, v1.GraphDef())


def node(name, op, *inputs, attributes=FLOAT):
    return f"node {{ name: '{name}' op: '{op}' input: {list(inputs)} {attributes} }}"


def constant(tensor):
    return node(
        "c", "Const", attributes=f"attr {{ key: 'value' value {{ tensor {{ {tensor} }} }} }}"
    )


def function(name, *nodes, result="y:output:0"):
    signature = "input_arg { name: 'a' type: DT_FLOAT } output_arg { name: 'b' type: DT_FLOAT }"
    body = " ".join(text.replace("node", "node_def", 1) for text in nodes)
    returned = f"ret {{ key: 'b' value: '{result}' }}"
    return f"function {{ signature {{ name: '{name}' {signature} }} {body} {returned} }}"


def names(module):
    graph = nn.Graph.of(module)
    return list(graph.inputs), list(graph.outputs)


def classifier():
    x, labels = (v1.placeholder(tf.float32, [None, 3], name) for name in ("x", "labels"))
    scale = v1.placeholder_with_default(2.0, (), "scale")
    with tf.control_dependencies([tf.debugging.assert_less(x, 100.0)]):
        hidden = tf.stop_gradient(tf.debugging.check_numerics(x * scale, "x"), "hidden")
    tf.split(hidden, 3, 1, name="parts")
    tf.subtract(hidden, labels, "loss")


def test_inputs_and_outputs_are_found():
    outputs = ["parts", "parts:1", "parts:2", "loss"]
    assert names(import_graph(graph_of(classifier))) == (["x", "labels"], outputs)


def test_chosen_outputs_need_only_their_own_inputs():
    module = import_graph(
        graph_of(classifier), fixed=Specialization(outputs=["hidden:0", "parts:2"])
    )
    results = nnopt.evaluate(module, {"x": X})
    np.testing.assert_array_equal(results["hidden:0"], 2 * X)
    np.testing.assert_array_equal(results["parts:2"], 2 * X[:, 2:])


def test_a_default_becomes_an_input_when_it_is_given_a_shape():
    fixed = Specialization({"scale:0": ()}, outputs=["hidden"])
    results = nnopt.evaluate(
        import_graph(graph_of(classifier), fixed=fixed), {"x": X, "scale": 5.0}
    )
    np.testing.assert_array_equal(results["hidden"], 5 * X)


def test_a_default_can_be_overridden_in_any_call(tmp_path):
    (path := tmp_path / "model.pb").write_bytes(graph_of(classifier).SerializeToString())
    for _ in ("compiled", "from the cache"):
        model = nnopt.compile(path, outputs=["hidden"])
        np.testing.assert_array_equal(model.run({"x": X, "scale:0": 5.0})["hidden"], 5 * X)
        np.testing.assert_array_equal(model.run({"x": X})["hidden"], 2 * X)


def test_the_scraps_of_control_flow_are_not_outputs():
    def build():
        x = v1.placeholder(tf.float32, [3], "x")
        y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * y), (0, x))[1]
        tf.identity(tf.cond(y[0] > 0, lambda: y, lambda: -y), "out")

    assert names(import_graph(graph_of(build))) == (["x"], ["out"])
    v1.disable_control_flow_v2()
    try:
        graph = graph_of(build)
    finally:
        v1.enable_control_flow_v2()
    assert names(import_graph(graph)) == (["x"], ["out"])
    with pytest.raises(ModelError, match="no value outside its loop"):
        import_graph(graph, fixed=Specialization(outputs=["while/mul"]))


@every_engine
def test_open_sizes_of_two_inputs_may_agree_or_differ(engine):
    shapes = [(None, 3)] * 2
    together = built(lambda a, b: tf.concat([a, a * b], 1), X, X, shapes=shapes)
    check(engine, together, [X, -X], [X[:1], X[1:]], [X, X[:1]])
    apart = built(lambda a, b: tf.matmul(a, b, transpose_b=True), X, X, shapes=shapes)
    check(engine, apart, [X, X[:1]])


def test_an_open_rank_needs_a_shape():
    graph = built(lambda x: x + 1, X, shapes=[None])
    with pytest.raises(UndeterminedError, match="'x0' has no declared rank"):
        graph.module()
    results = nnopt.evaluate(graph.module(shapes={"x0": (2, 3)}), {"x0": X})
    np.testing.assert_array_equal(results["y0"], X + 1)


@pytest.mark.parametrize("dtype", [tf.half, tf.bfloat16, tf.int8, tf.uint16, tf.uint64, tf.bool])
def test_a_constant_repeats_its_last_element(dtype):
    def compact():
        return [v1.constant(values, dtype, (2, 3)) for values in rows]

    rows = [[True, False], [True]] if dtype == tf.bool else [[1, 7], [3]]
    check_function(ENGINES["evaluate"], compact, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [tf.half, tf.bfloat16])
def test_narrow_types_keep_float32_between_ops(dtype):
    def norm(x):
        squares = tf.while_loop(lambda n, _: n < 2, lambda n, v: (n + 1, v * x), (0, x / x))[1]
        return x * tf.math.rsqrt(tf.reduce_mean(tf.transpose(squares), 0)[:, None])

    x = (X * 100).astype(dtype.as_numpy_dtype)
    function = tf.function(norm).get_concrete_function(tf.TensorSpec(x.shape, dtype))
    (got,) = ENGINES["O0"](function)({"x": x}).values()
    np.testing.assert_array_equal(got, tf.cast(norm(tf.cast(x, tf.float32)), dtype), strict=True)


def test_verify_allows_for_tensorflow_rounding_each_op():
    x = np.random.default_rng(0).standard_normal(500).astype(np.float16)
    function = tf.function(lambda x: (x + 8) * x - 8 * x).get_concrete_function(tf.constant(x))
    assert nnopt.verify(function, {"x": x}, "tensorflow")["ok"]


def test_a_long_chain_needs_no_recursion():
    chain = [node(f"n{n + 1}", "Identity", f"n{n}") for n in reversed(range(5000))]
    graph = parsed(node("n0", "Neg", "x") + "".join(chain))
    np.testing.assert_array_equal(nnopt.evaluate(import_graph(graph), {"x": X})["n5000"], -X)


def test_unsupported_ops_are_listed_together():
    def build():
        x = v1.placeholder(tf.float32, [2, 2])
        inner = tf.function(lambda a: tf.linalg.svd(a, name="split")[0], autograph=False)
        tf.linalg.sqrtm(tf.linalg.sqrtm(x, "first"), "second") + inner(x)

    with pytest.raises(UnsupportedError) as caught:
        import_graph(graph_of(build))
    assert "MatrixSquareRoot (nodes 'first', 'second')" in str(caught.value)
    assert "Svd (node 'split')" in str(caught.value)


@pytest.mark.parametrize("use_resource", [True, False])
def test_variables_must_be_frozen(use_resource):
    def build():
        weights = v1.Variable(X, name="weights", use_resource=use_resource)
        v1.placeholder(tf.float32, X.shape) * weights
        v1.global_variables_initializer()
        v1.train.Saver()

    with pytest.raises(UnsupportedError, match=r"not frozen.*'weights'.*convert_variables"):
        import_graph(graph_of(build))


def doubling_calls(depth):
    def level(n):
        calls = [node("z", f"f{n + 1}", "a"), node("y", f"f{n + 1}", "z:b:0")]
        return function(f"f{n}", *calls, result="y:b:0")

    last = function(f"f{depth}", node("y", "Identity", "a"))
    return node("y", "f0", "x") + f"library {{ {' '.join(map(level, range(depth)))} {last} }}"


def calling(*functions):
    return node("y", "f", "x") + f"library {{ {' '.join(functions)} }}"


SHAPE = "dtype: DT_FLOAT tensor_shape { dim { size: %d } dim { size: %d } }"
MALFORMED = {
    "a cycle through node": node("a", "Neg", "b") + node("b", "Neg", "a") + node("c", "Neg", "b"),
    "has no outputs": node("a", "AddV2", "x", "b") + node("b", "Neg", "a"),
    "'y' reads 'z', but": node("y", "Neg", "z"),
    "output 3 is read": node("a", "Neg", "x") + node("y", "Neg", "a:3"),
    "two nodes are called 'x'": node("x", "Neg", "x"),
    "takes 2 inputs, not 1": node("y", "AddV2", "x"),
    "'T' is missing": node("y", "Neg", "x", attributes=""),
    "'T' must be of the type type": node(
        "y", "Neg", "x", attributes="attr { key: 'T' value { i: 1 } }"
    ),
    "no attribute 'U'": node("y", "Neg", "x", attributes=FLOAT + FLOAT.replace("'T'", "'U'")),
    "declared as int32": node("y", "Neg", "x", attributes=FLOAT.replace("FLOAT", "INT32")),
    "inputs or outputs": node(
        "y", "AddN", "x", attributes=FLOAT + "attr { key: 'N' value { i: 99999999999 } }"
    ),
    "has 3 bytes": constant(SHAPE % (2, 3) + "tensor_content: 'abc'"),
    "shape is incomplete": constant(SHAPE % (2, -1)),
    "may have up to": constant(SHAPE % (1 << 40, 1 << 40)),
    "may leave out": constant(SHAPE % (1 << 15, 1 << 15) + "float_val: [1, 2]"),
    "must hold a tensor": node("c", "Const"),
    "calls itself": calling(function("f", node("y", "f", "a"), result="y:b:0")),
    "none of that name": calling(function("f", node("y", "Neg", "a"))),
    "over 1,000,000 nodes": doubling_calls(25),
    "nest over 32 deep": doubling_calls(2000),
    "different outputs of a Switch": node("y", "Merge", "x", "x"),
    "whole loop": node("y", "Exit", "x"),
    "cannot have 0 inputs": node("a", "Enter") + node("y", "Neg", "a"),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_graphs(message):
    with pytest.raises(ModelError, match=message):
        import_graph(parsed(MALFORMED[message]))
