"""`inspect` accounts for the nodes of a TensorFlow graph."""

import numpy as np
from tensorflow_graph import built, tf, traced

from nnopt.reports.inspection import inspect

IMAGE = np.ones((1, 6, 6, 8), np.float32)


def test_each_node_of_a_graph_has_a_fate():
    def layer(x):
        tf.exp(x, name="unread")
        filters = tf.constant(np.ones((3, 3, 8, 4), np.float32), name="filters")
        y = tf.nn.conv2d(tf.identity(x, name="copy"), filters, 2, "SAME", name="conv")
        return tf.reshape(tf.nn.relu(y, name="act"), [-1], name="flat")

    report = inspect(built(layer, IMAGE).module(), opt_level=1)
    assert {node["name"]: node["fate"] for node in report["nodes"]} == {
        "x0": "input",
        "unread": "dead",
        "filters": "constant",
        "copy": "identity",
        "conv": "computed",
        "act": "computed",
        "flat/shape": "constant",
        "flat": "view",
    }
    (conv,) = (op for kernel in report["kernels"] for op in kernel["ops"] if op["op"] == "conv")
    assert (conv["strides"], conv["pads"], conv["layout"]) == ([2, 2], [0, 0, 1, 1], "NHWC")


def test_convolutions_that_tensorflow_spells_otherwise_keep_their_nodes():
    def layers(x):
        filters = np.ones((3, 3, 8, 8), np.float32)
        y = tf.nn.atrous_conv2d(x, filters, 2, "SAME")
        return tf.nn.conv2d_transpose(y, filters, [1, 12, 12, 8], 2, name="up")

    report = inspect(built(layers, IMAGE).module(), opt_level=1)
    computed = {node["op"] for node in report["nodes"] if node["fate"] == "computed"}
    assert computed == {"SpaceToBatchND", "Conv2D", "BatchToSpaceND", "Conv2DBackpropInput"}
    ops = [op for kernel in report["kernels"] for op in kernel["ops"] if "strides" in op]
    assert (ops[0]["op"], ops[0]["dilations"]) == ("conv", [2, 2])
    assert (ops[1]["op"], ops[1]["strides"], ops[1]["sources"]) == (
        "conv_transpose",
        [2, 2],
        ["up"],
    )


def test_of_a_dataflow_loop_only_the_unread_counter_is_dead():
    def doubling(x):
        return tf.while_loop(lambda y: tf.reduce_sum(y) < 999, lambda y: [y + y], [x])[0]

    nodes = inspect(traced(doubling, IMAGE, lower_control_flow=True).module(), opt_level=1)["nodes"]
    fates = {(node["op"], node["fate"]) for node in nodes}
    assert {("AddV2", "computed"), ("Merge", "control"), ("Sum", "computed")} <= fates
    enters = {node["reads"][0]: node["fate"] for node in nodes if node["op"] == "Enter"}
    assert enters == {"x0": "control", "while/loop_counter": "dead"}
