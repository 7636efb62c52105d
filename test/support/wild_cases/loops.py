"""Loops that append to a list, and loops whose headers bend the specification."""

import numpy as np
from onnx import TensorProto, helper
from onnx_graph import Graph, f32, i64

from wild_cases.registry import case


def body_of(g: Graph, *carried: str, header: tuple[int, ...] = (), appends: bool = False) -> Graph:
    """Start a body that takes `i`, `go`, some floats and, if it `appends`, a `list`."""
    floats = dict.fromkeys(carried, (np.float32, None))
    body = g.inner("body", i=(np.int64, header), go=(bool, header), **floats)
    if appends:
        body.inputs.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, None))
    return body


@case()
def loop_appends_until_done(g: Graph):
    """A decoder appends one frame to a list in each step, until its state has died away."""
    state, body = g.input("state", g.normal(1, 300)), body_of(g, "h", appends=True)
    h = body.op("Tanh", body.op("Mul", "h", g.uniform(0.4, 0.7, 300)))
    again = body.op("Greater", body.op("ReduceMax", h, keepdims=0), f32(0.1))
    step = body.giving(again, h, body.op("SequenceInsert", "list", h))
    g.ops("last all", "Loop", i64(50), np.True_, state, g.op("SequenceEmpty"), body=step)
    g.output("y", "ConcatFromSequence", "all", axis=0)
    return [{"state": g.normal(1, 300) / 10}]


@case()
def loop_appends_5000_steps(g: Graph):
    """A scripted filter appends one value to a list for each of 5,000 samples."""
    x, body = g.input("x", g.normal(5000), ["samples"]), body_of(g, appends=True)
    longer = body.op("SequenceInsert", "list", body.op("Tanh", body.op("Gather", x, "i")))
    count = g.op("Gather", g.op("Shape", x), i64(0))
    values = g.op("Loop", count, np.True_, g.op("SequenceEmpty"), body=body.giving("go", longer))
    g.output("y", "ConcatFromSequence", values, axis=0, new_axis=1)
    return [{"x": g.normal(3)}]


@case(opset=11)
def loop_counter_vector_gathers(g: Graph):
    """The body declares the iteration number with shape [1], so a Gather by it keeps its axis."""
    x, body = g.input("x", g.normal(4, 3)), body_of(g, header=(1,))
    step = body.giving("go", body.op("Gather", x, "i"))
    g.output("y", "Loop", i64([4]), np.array([True]), body=step)


@case(opset=12)
def loop_stopped_only_by_body(g: Graph):
    """With both header inputs left out, onnxruntime stops when the body's condition is false."""
    x, body = g.input("x", f32([1, 2, 3])), body_of(g, "value")
    doubled = body.op("Add", "value", "value")
    again = body.op("Less", body.op("ReduceMax", doubled, keepdims=0), f32(20))
    g.output("y", "Loop", "", "", x, body=body.giving(again, doubled))
