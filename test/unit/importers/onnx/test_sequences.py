"""Sequences and optionals, as values inside a model and as its inputs and outputs."""

import numpy as np
import pytest
from engines import check, every_engine, one_program
from onnx import TensorProto, helper
from onnx_graph import Graph, f32, i64
from oracles import assert_same, ort

import nnopt

ROWS = helper.make_tensor_type_proto(TensorProto.FLOAT, [None, 3])
SEQUENCE = helper.make_sequence_type_proto(ROWS)


def declare(g, name, kind):
    g.inputs.append(helper.make_value_info(name, kind))
    return name


def tensors(outputs):
    """Each tensor of a sequence under a name of its own, and the sequence's length."""
    flat = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            flat |= {name: i64(len(value)), **{(name, n): item for n, item in enumerate(value)}}
        else:
            flat[name] = value
    return flat


def check_sequences(engine, g, *feeds):
    run, session = engine(g.model()), ort.InferenceSession(g.model().SerializeToString())
    for given in feeds:
        expected = dict(zip(g.outputs, session.run(None, given), strict=True))
        assert_same(tensors(run(given)), tensors(expected))


@every_engine
def test_building_and_taking_apart(engine):
    g = Graph()
    x = g.input("x", g.normal(2, 3), ["n", 3])
    items = g.op("SequenceConstruct", x, g.op("Neg", x), g.normal(1, 3))
    items = g.op("SequenceInsert", items, g.op("Exp", x), i64(-1))
    items = g.op("SequenceErase", g.op("SequenceInsert", items, x), i64(0))
    g.output("joined", "ConcatFromSequence", items, axis=0)
    g.output("second", "SequenceAt", items, i64(-3))
    g.output("length", "SequenceLength", g.op("SequenceErase", items))
    check(one_program(engine), g, {"x": g.normal(5, 3)})


@every_engine
@pytest.mark.parametrize(
    ("split", "keepdims"), [([], 0), ([], 1), ([i64(1)], 0), ([i64(2)], 1), ([i64([1, 0, 4])], 1)]
)
def test_splitting(engine, split, keepdims):
    g = Graph()
    x = g.input("x", g.normal(2, 5), ["n", 5])
    g.output("parts", "SplitToSequence", x, *split, axis=-1, keepdims=keepdims)
    check_sequences(engine, g, g.feeds, {"x": g.normal(3, 5)})


@every_engine
def test_a_position_from_data_is_not_compiled_in(engine):
    g = Graph()
    parts = g.op("SplitToSequence", g.input("x", g.normal(4, 3)))
    g.output("y", "SequenceAt", parts, g.input("at", i64(1)))
    run = check(one_program(engine), g, {"at": i64(-1)})
    with pytest.raises(nnopt.InputError, match=r"'y'.*4"):
        run(g.feeds | {"at": i64(4)})


@every_engine
def test_a_loop_fills_a_sequence(engine):
    g = Graph()
    x = g.input("x", g.normal(5, 3))
    body = g.inner("body", i=(np.int64, []), go=(bool, []))
    prefix = body.op("Slice", x, i64([0]), body.op("Reshape", "i", i64([1])))
    graph = body.giving("go", body.op("SequenceInsert", declare(body, "items", SEQUENCE), prefix))
    g.output("y", "Loop", g.input("count", i64(3)), "", g.op("SequenceEmpty"), body=graph)
    check_sequences(engine, g, *(g.feeds | {"count": i64(count)} for count in (3, 0, 5)))


@every_engine
def test_sequences_in_and_out(engine):
    g = Graph()
    body = g.inner("body", item=(np.float32, None))
    graph = body.giving(body.op("MatMul", "item", g.normal(3, 2)))
    g.output("y", "SequenceMap", declare(g, "items", SEQUENCE), body=graph)
    lengths = [(2, 1, 4), (3,), (5, 0, 1)]
    check_sequences(engine, g, *({"items": [g.normal(n, 3) for n in ns]} for ns in lengths))


def test_a_sequence_is_compiled_for_its_length_and_not_for_its_open_sizes():
    g = Graph()
    g.output("y", "ConcatFromSequence", declare(g, "items", SEQUENCE), axis=0)
    model, kernels = nnopt.compile(g.model()), []
    for lengths in ((2, 3), (7, 1), (1, 1, 1)):
        items = [g.normal(n, 3) for n in lengths]
        assert np.array_equal(model(items), np.concatenate(items))
        kernels.append(model.kernels)
    assert kernels[0] is kernels[1] is not kernels[2]
    with pytest.raises(nnopt.InputError, match="'items' takes a list"):
        model(g.normal(2, 3))


@every_engine
def test_an_optional_input(engine):
    g = Graph(opset=18)
    x, bias = (
        g.input("x", g.normal(2, 3)),
        declare(g, "bias", helper.make_optional_type_proto(ROWS)),
    )
    yes, no = g.inner("yes"), g.inner("no")
    added = yes.giving(yes.op("Add", x, yes.op("OptionalGetElement", bias)))
    g.output(
        "y", "If", g.op("OptionalHasElement", bias), then_branch=added, else_branch=no.giving(x)
    )
    g.output("same", "Identity", bias)
    run, x = engine(g.model()), g.feeds["x"]
    for bias in (g.normal(1, 3), g.normal(2, 3)):
        assert_same(run({"x": x, "bias": bias}), {"y": x + bias, "same": bias})
    for absent in ({}, {"bias": None}):
        got = run({"x": x, **absent})
        assert got["same"] is None
        assert np.array_equal(got["y"], x)


@every_engine
def test_a_loop_starts_a_sequence_where_an_optional_is_empty(engine):
    g, maybe = Graph(opset=16), helper.make_optional_type_proto(SEQUENCE)
    body = g.inner("body", i=(np.int64, []), go=(bool, []))
    carried, yes, no = declare(body, "carried", maybe), body.inner("yes"), body.inner("no")
    so_far = body.op(
        "If",
        body.op("OptionalHasElement", carried),
        then_branch=yes.giving(yes.op("OptionalGetElement", carried)),
        else_branch=no.giving(no.op("SequenceConstruct", f32(9))),
    )
    graph = body.giving("go", body.op("SequenceInsert", so_far, body.op("Cast", "i", to=1)))
    g.output("y", "Loop", i64(2), "", declare(g, "start", maybe), body=graph)
    run = engine(g.model())
    for start, first in ((None, f32(9)), ([f32([[1, 2, 3]])], f32([[1, 2, 3]]))):
        assert_same(tensors(run({"start": start})), tensors({"y": [first, f32(0), f32(1)]}))


@pytest.mark.parametrize(
    ("kind", "others", "attributes", "cause"),
    [
        ("SequenceAt", [i64(2)], {}, "position 2 is out of range"),
        ("SequenceErase", [i64(-3)], {}, "position -3 is out of range"),
        ("SequenceAt", [f32(0)], {}, "integers"),
        ("ConcatFromSequence", [], {"axis": 4}, "axis 4"),
        ("Relu", [], {}, "must be tensors"),
    ],
)
def test_a_wrong_use_is_named(kind, others, attributes, cause):
    g = Graph()
    items = g.op("SplitToSequence", g.input("x", g.normal(2, 3)))
    g.output("y", kind, items, *others, **attributes)
    with pytest.raises(nnopt.ModelError, match=rf"'y' \({kind}\).*{cause}"):
        nnopt.compile(g.model())


def test_parts_must_cover_the_axis():
    g = Graph()
    g.output("y", "SplitToSequence", g.input("x", g.normal(5)), i64([1, 2]))
    with pytest.raises(nnopt.ModelError, match="do not add up"):
        nnopt.compile(g.model())
