"""Steps that add If and Loop nodes, whose graphs read values from around them and may nest."""

import numpy as np
from draft import BOOL, I64

from onnx_graphs.elementwise import FLOATS, binary, cast_to, select, unary, with_scalar
from onnx_graphs.layers import softmax

MAX_DEPTH = 2


def _same_type(g, x):
    """A few steps that end in a value of the type of `x`."""
    steps = [unary, binary, binary, with_scalar, select]
    if x.rank:
        steps += [softmax, _square_product]
    if g.depth < MAX_DEPTH:
        steps += [branch, loop]
    for _ in range(g.choose.integer(0, 2)):
        x = g.offer(g.choose.one_of(steps)(g, x))
    return x


def _square_product(g, x):
    width = x.shape[-1]
    if max(array.shape[-1] for array in x.arrays) > 129:
        return x
    return g.op("MatMul", x, g.weights((width, width), width, x.dtype))


def _condition(g, x):
    if g.choose.one_in(2):
        return g.operand((), BOOL)
    return g.op("Less", g.op("ReduceSum", x, keepdims=0), g.constant(0.3, x.dtype))


def branch(g, x=None):
    x = x or g.pick(dtypes=FLOATS)
    first, second = (arm.as_attribute([], [_same_type(arm, x)]) for arm in (g.inner(), g.inner()))
    return g.op("If", _condition(g, x), then_branch=first, else_branch=second)


def loop(g, x=None):
    x = x or g.pick(dtypes=FLOATS)
    stacks = x.rank < 5 and g.choose.one_in(3)
    counts = [np.asarray(g.choose.integer(int(stacks), 3), I64) for _ in range(g.run_count)]
    count = g.input(counts) if g.choose.one_in(2) else g.constant(counts[0])

    body = g.inner()
    number = body.define("i", [np.asarray(0, I64)] * g.run_count)
    going = body.define("going", [np.asarray(True)] * g.run_count)
    carried = state = body.offer(body.define("state", x.arrays))
    if g.choose.one_in(2):
        state = body.op("Add", state, cast_to(body, number, x.dtype))
    state = _same_type(body, state)
    stops_early = g.choose.one_in(3)
    goes_on = body.op("Less", number, g.ints(g.choose.integer(0, 2))) if stops_early else going
    outputs = [goes_on, state, *[g.choose.one_of((state, carried))] * stacks]

    graph = body.as_attribute([number, going, carried], outputs)
    starts = g.constant(True) if stops_early or g.choose.one_in(2) else None
    last, *stacked = g.ops(1 + stacks, "Loop", count, starts, x, body=graph)
    for rows in stacked:
        g.offer(rows)
    return last


STEPS = {branch: 2, loop: 2}
