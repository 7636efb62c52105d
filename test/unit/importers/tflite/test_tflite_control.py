"""Subgraphs: branches, loops, composites and variables."""

from dataclasses import replace

import numpy as np
import pytest
from tflite_models import (
    Graph,
    Op,
    compiled,
    evaluated,
    fixed,
    given,
    litert,
    model_of,
    options,
    packed,
    result,
)

import nnopt
from nnopt.dialects import nn
from nnopt.sources import Serialized

X = np.float32([1, -2, 3])
RESOURCE = 13


def vector(size=3, **fields):
    return result(shape=(size,), **fields)


def function(op):
    x = vector()
    return Graph([Op(op, [x], [vector()])], inputs=[x])


def check(data, inputs):
    expected = litert(data, inputs)
    for run in (evaluated, compiled):
        for got, wanted in zip(run(data, inputs), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("flag", [False, True])
def test_a_condition_of_shape_one_picks_a_branch(flag):
    settings = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    main = Graph([Op("IF", [given([flag]), given(X)], [vector()], settings)])
    check(packed(model_of(main, function("NEG"), function("ABS"))), main.feeds)


def counting_loop(step):
    """Takes a vector through `step` as often as an input says."""

    def variables():
        return [
            result(np.int32, shape=(1,)),
            result(np.int32, shape=(1,)),
            vector(shapeSignature=[-1]),
        ]

    settings = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    loop = Op("WHILE", [fixed([0]), given(np.int32([0])), given(X)], variables(), settings)
    tested, (count, limit, x), following = variables(), variables(), variables()
    cond = Graph([Op("LESS", tested[:2], [result(bool, shape=(1,))])], inputs=tested)
    ops = [Op("ADD", [count, fixed([1])], following[:1], options("Add")), step(x, following[2])]
    body = Graph(ops, [following[0], limit, following[2]], [count, limit, x])
    return packed(model_of(Graph([loop], loop.outputs[::2]), cond, body))


@pytest.mark.parametrize("trips", [0, 3])
def test_a_loop_runs_as_often_as_its_input_says(trips):
    data = counting_loop(lambda x, y: Op("ADD", [x, x], [y], options("Add")))
    check(data, [np.int32([trips]), X])


def test_a_loop_may_grow_a_tensor():
    data = counting_loop(lambda x, y: Op("CONCATENATION", [x, x], [y], options("Concatenation")))
    check(data, [np.int32([3]), X])


def writing_rows(skipped, reads_back):
    """rows = concat(rows[:i], item, rows[i + skipped:]) for i up to 3, as the converter has it."""
    ops = []

    def made(op, *inputs, like, settings=None):
        ops.append(Op(op, list(inputs), [replace(like, data=None, fixed=False)], settings))
        return ops[-1].outputs[0]

    def variables():
        return [
            result(np.int32),
            result(shape=(9, 3), shapeSignature=[-1, 3]),
            result(shape=(1, 3)),
        ]

    def led_by(scalar, other):
        vector = made("RESHAPE", scalar, fixed([1]), like=fixed([0]))
        return made("CONCATENATION", vector, fixed([other]), like=fixed([0, 0]), settings=joining)

    joining, adding = options("Concatenation"), options("Add")
    i, rows, x = inputs = variables()
    term = made("MEAN", rows, fixed(0), like=x, settings=options("Reducer")) if reads_back else x
    item = made("ADD", x, term, like=x, settings=adding)
    head = made("SLICE", rows, fixed([0, 0]), led_by(i, -1), like=rows)
    rest = made("ADD", i, fixed(skipped), like=i, settings=adding)
    tail = made("SLICE", rows, led_by(rest, 0), fixed([-1, -1]), like=rows)
    joined = made("CONCATENATION", head, item, tail, like=rows, settings=joining)
    body = Graph(ops, [made("ADD", i, fixed(1), like=i, settings=adding), joined, item], inputs)
    tested = variables()
    cond = Graph([Op("LESS", [tested[0], fixed(3)], [result(bool)])], inputs=tested)
    start = [fixed(0), given(np.arange(27, dtype=np.float32).reshape(9, 3)), given(X[None])]
    loop = Op(
        "WHILE", start, variables(), options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    )
    main = Graph([loop], loop.outputs[1:2])
    return packed(model_of(main, cond, body)), main.feeds


@pytest.mark.parametrize(("skipped", "reads_back"), [(1, False), (1, True), (2, False)])
def test_a_loop_that_writes_rows_stays_rolled(skipped, reads_back):
    data, inputs = writing_rows(skipped, reads_back)
    check(data, inputs)
    (loop,) = nn.Graph.of(nnopt.load(Serialized(data))).ops(nn.ForOp)
    assert bool(loop.carried_sizes) == (skipped != 1)


def test_a_composite_is_its_decomposition():
    settings = options("StableHLOComposite", name="a.b", decompositionSubgraphIndex=1)
    main = Graph([Op("STABLEHLO_COMPOSITE", [given(X)], [vector()], settings)])
    (got,) = evaluated(packed(model_of(main, function("SQUARE"))), [X])
    assert got.tolist() == [1, 4, 9]


def test_a_subgraph_that_calls_itself_is_refused():
    settings = options("StableHLOComposite", decompositionSubgraphIndex=0)
    main = Graph([Op("STABLEHLO_COMPOSITE", [given(X)], [vector()], settings)])
    with pytest.raises(nnopt.Error, match="calls itself"):
        evaluated(packed(model_of(main)), [X])


def with_variable():
    def handle():
        return Op("VAR_HANDLE", [], [result(type=RESOURCE)], options("VarHandle", sharedName="v"))

    first, own, value, total = handle(), handle(), vector(), vector()
    start = Graph([first, Op("ASSIGN_VARIABLE", [*first.outputs, fixed(X * 10)], [])])
    ops = [
        Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1)),
        own,
        Op("READ_VARIABLE", own.outputs, [value]),
        Op("ADD", [value, given(X)], [total], options("Add")),
    ]
    return packed(model_of(Graph(ops, [total]), start))


def test_a_variable_that_is_only_read_is_a_constant():
    check(with_variable(), [X])
    assert nnopt.compile(Serialized(with_variable())).manifest.states == ()
