"""Calls whose shapes are looser than the declared ones, or than the specification allows."""

import numpy as np
from onnx import TensorProto, helper
from onnx_graph import INT64_MAX, Graph, f32, i64

from wild_cases.registry import branch, case


@case()
def one_name_for_batch_and_image(g: Graph):
    """An exporter may give every dynamic axis the same name although their sizes differ."""
    x = g.input("x", g.normal(1, 3, 5, 7), ["dynamic", 3, "dynamic", "dynamic"])
    g.output("y", "Conv", x, g.normal(2, 3, 3, 3), pads=[1, 1, 1, 1])
    return [{"x": g.normal(2, 3, 4, 4)}]


@case()
def merged_decoder_dummy_cache(g: Graph):
    """In the first step a merged decoder never reads its cache, a dummy with a batch of one."""
    new = g.input("new", g.normal(2, 3, 4), ["batch", "length", 4])
    past = g.input("past", g.normal(1, 1, 4), ["batch", "past_length", 4])
    arms = branch(g, "Concat", past, new, axis=1), branch(g, "Identity", new)
    cached = g.input("use_cache", np.array([False]))
    g.output("present", "If", cached, then_branch=arms[0], else_branch=arms[1])
    return [{"past": g.normal(2, 5, 4), "use_cache": np.array([True])}]


@case(programs=2)
def concat_empty_cache(g: Graph):
    """In the first step a caller passes an empty cache whose other dynamic sizes are 0 too."""
    past = g.input("past", g.normal(0, 0, 4), ["past_batch", "past_length", 4])
    new = g.input("new", g.normal(2, 3, 4), ["batch", "length", 4])
    g.output("y", "Concat", past, new, axis=1)
    return [{"past": g.normal(2, 1, 4)}, {"new": g.normal(5, 2, 4)}]


@case(programs=2)
def scalar_input_given_vector(g: Graph):
    """A caller passes a scalar input, such as a speed, as a vector of one element."""
    g.output("y", "Mul", g.input("x", g.normal(2, 3)), g.input("speed", f32([1.5]), []))
    return [{"speed": f32(2)}]


@case(opset=11, programs=2)
def avgpool_taller_than_image(g: Graph):
    """A text recogniser pools three rows, but a short image has only two left."""
    x = g.input("x", g.normal(1, 2, 2, 8), [1, 2, "height", "width"])
    g.output("y", "AveragePool", x, kernel_shape=[3, 2], strides=[3, 2])
    return [{"x": g.normal(1, 2, 1, 5)}, {"x": g.normal(1, 2, 7, 4)}]


@case()
def reshape_open_zero_copies_size(g: Graph):
    """A 0 in Reshape's shape copies the input's size also when it came from a Shape node."""
    x = g.input("x", g.normal(0, 4), ["count", 4])
    g.output(
        "y", "Reshape", x, g.op("Concat", i64([1]), g.op("Shape", x, end=1), i64([-1]), axis=0)
    )
    return [{"x": g.normal(3, 4)}]


@case(opset=11)
def nms_unlimited_open_count(g: Graph):
    """The largest int64 as the limit on boxes means no limit, also when their number is dynamic."""
    corners = g.uniform(0, 8, 1, 12, 2)
    boxes = np.concatenate([corners, corners + g.uniform(3, 6, 1, 12, 2)], 2)
    scores = g.input("scores", g.uniform(0, 1, 1, 2, 12), [1, 2, "count"])
    boxes = g.input("boxes", boxes, [1, "count", 4])
    g.output("kept", "NonMaxSuppression", boxes, scores, i64([INT64_MAX]), f32([0.3]))


@case()
def unused_string_input(g: Graph):
    """A string input that no node reads is left over from the model's serving signature."""
    g.inputs.append(helper.make_tensor_value_info("key", TensorProto.STRING, [1]))
    g.feeds["key"] = np.array(["first"])
    g.output("y", "Neg", g.input("x", g.normal(2, 3)))


@case(opset=9, ir_version=3)
def weight_listed_twice_as_input(g: Graph):
    """A shared weight is listed among the inputs once for each of its uses."""
    x, weight = g.input("x", g.normal(2, 3)), g.constant(g.normal(3, 3), "w")
    g.inputs += [helper.make_tensor_value_info(weight, TensorProto.FLOAT, [3, 3])] * 2
    g.output("y", "MatMul", g.op("MatMul", x, weight), weight)
