"""Small TensorFlow graphs that importers and optimisers often get wrong, at every level."""

import zlib

import numpy as np
import pytest
from oracles import assert_same
from tensorflow_graph import Graph, tf

import nnopt

CASES = []


class Draft:
    """The data, inputs and outputs of the graph under construction."""

    def __init__(self, name):
        self.rng = np.random.default_rng(zlib.crc32(f"tf_{name}".encode()))
        self.feeds, self.outputs = {}, []

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def input(self, name, value):
        placeholder = tf.compat.v1.placeholder(value.dtype, value.shape, name)
        self.feeds[placeholder.op.name] = value
        return placeholder

    def output(self, name, value):
        self.outputs.append(tf.identity(value, name).op.name)


def case(build, **tolerances):
    CASES.append(pytest.param(build, tolerances, id=build.__name__))
    return build


def exact_case(build):
    return case(build, rtol=0, atol=0)


@case
def batch_norm_training_empty_stats(g):
    """In training mode with empty mean and variance, the batch's own biased statistics apply."""
    x = g.input("x", g.normal(2, 2, 3, 4) * 2 + g.uniform(-3, 3, 4))
    empty = np.zeros(0, np.float32)
    result = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=g.uniform(0.5, 2, 4),
        offset=g.normal(4),
        mean=empty,
        variance=empty,
        epsilon=1e-3,
        is_training=True,
    )
    g.output("y", result.y)


@case
def conv_same_stride2(g):
    """With stride 2, SAME pads an even axis only at the end and an odd axis on both sides."""
    conv = tf.nn.conv2d(g.input("x", g.normal(1, 6, 7, 3)), g.normal(3, 3, 3, 3), 2, "SAME")
    g.output("y", tf.nn.relu6(tf.nn.bias_add(conv, g.normal(3))))


@case
def pools_ignore_same_padding(g):
    """SAME padding neither counts in an average nor beats negative data in a maximum."""
    x = g.input("x", g.uniform(-5, -1, 1, 5, 6, 2))
    g.output("average", tf.nn.avg_pool2d(x, 3, 2, "SAME"))
    g.output("maximum", tf.nn.max_pool2d(x, 3, 2, "SAME"))


@case
def depthwise_multiplier_bn(g):
    """Depthwise filters end in channel and multiplier axes, and a folded scale spans both."""
    x = g.input("x", g.normal(2, 5, 5, 3))
    conv = tf.nn.depthwise_conv2d(x, g.normal(3, 3, 3, 2), [1, 1, 1, 1], "SAME")
    result = tf.raw_ops.FusedBatchNormV3(
        x=conv,
        scale=g.normal(6),
        offset=g.normal(6),
        mean=g.normal(6),
        variance=g.uniform(0.1, 1, 6),
        epsilon=0.02,
        is_training=False,
    )
    g.output("y", result.y)


@exact_case
def strided_slice_masks(g):
    """Masks override the stored bounds, and shrinking at index -1 is not an empty slice."""
    x = g.input("x", g.normal(3, 4, 5))
    g.output("shrunk", x[-1, ::-1, 1:])
    g.output("grown", x[..., tf.newaxis, ::2])


@exact_case
def floor_div_and_mod(g):
    """FloorDiv and FloorMod round towards minus infinity, unlike machine integer division."""
    a = g.input("a", np.array([11, -11, 11, -11, -12, 0], np.int32))
    b = g.input("b", np.array([4, 4, -4, -4, 3, -5], np.int32))
    g.output("quotient", tf.math.floordiv(a, b))
    g.output("remainder", tf.math.floormod(a, b))


@case
def resize_bilinear_conventions(g):
    """Without half_pixel_centers, ResizeBilinear samples from cell corners and not centres."""
    x = g.input("x", g.normal(1, 3, 4, 2))
    g.output("corners", tf.raw_ops.ResizeBilinear(images=x, size=[5, 7]))
    g.output("centres", tf.raw_ops.ResizeBilinear(images=x, size=[5, 7], half_pixel_centers=True))


@case
def moments_then_reduce(g):
    """A sum is fed by a chain that holds two other reductions over channel-last axes."""
    x = g.input("x", g.normal(2, 4, 4, 4) + 3)
    mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
    unit = (x - mean) * tf.math.rsqrt(variance + 1e-3)
    g.output("y", tf.reduce_sum(tf.nn.relu(unit) * g.normal(4), [2, 3]))


@case
def compact_constants(g):
    """A constant may store fewer values than its shape holds, and the last one then repeats."""
    with tf.name_scope("block.1"):
        x = g.input("x", g.normal(2, 4))
        gain = tf.compat.v1.constant(1.5, shape=[2, 4])
        shift = tf.compat.v1.constant([1.0, -2.0], shape=[4])
        g.output("y", x * gain + shift)


@pytest.mark.parametrize(("build", "tolerances"), CASES)
def test_every_level_matches_tensorflow(build, tolerances, tmp_path):
    draft = Draft(build.__name__)
    with tf.Graph().as_default() as graph:
        build(draft)
    definition, path = graph.as_graph_def(), tmp_path / "model.pb"
    path.write_bytes(definition.SerializeToString())
    ports = ({name: f"{name}:0" for name in names} for names in (draft.feeds, draft.outputs))
    expected = Graph(definition, *ports).expected(draft.feeds)
    assert_same(nnopt.evaluate(path, draft.feeds), expected, **tolerances)
    for level in range(4):
        assert_same(nnopt.compile(path, level, threads=2).run(draft.feeds), expected, **tolerances)
