"""A 0 in Reshape's shape copies the input's size, wherever the 0 comes from."""

import numpy as np
import pytest
from engines import check, every_engine, one_program
from onnx_graph import Graph, f32, i64

import nnopt
from nnopt.dialects import nn


def reshape(g, x, *sizes):
    """A size is a number, or a tensor's name and one of its axes."""
    parts = [
        i64([n]) if isinstance(n, int) else g.op("Shape", n[0], start=n[1], end=n[1] + 1)
        for n in sizes
    ]
    return g.op("Reshape", x, g.op("Concat", *parts, axis=0))


@every_engine
@pytest.mark.parametrize("sizes", [(1, ("x", 0), -1), (-1, ("x", 0))], ids=str)
def test_from_the_input_itself(engine, sizes):
    g = Graph()
    g.output("y", "Neg", reshape(g, g.input("x", g.normal(3, 4), ["n", 4]), *sizes))
    check(one_program(engine), g, {"x": g.normal(0, 4)})


@every_engine
@pytest.mark.parametrize("rest", [-1, 4])
def test_from_another_input(engine, rest):
    g = Graph()
    x, other = g.input("x", g.normal(3, 4), ["n", 4]), g.input("other", g.normal(3), ["m"])
    g.output("y", "MatMul", reshape(g, x, (other, 0), rest), g.normal(4, 2))
    check(one_program(engine), g, {"other": g.normal(0)})


@every_engine
def test_from_a_count_of_data(engine):
    g = Graph()
    found = g.op("NonZero", g.input("x", f32([[1, 0, 2], [0, 3, 0]])))
    g.output("y", "Identity", reshape(g, found, (found, 1), -1))
    check(one_program(engine), g, {"x": np.zeros((2, 3), np.float32)})


@every_engine
def test_from_data(engine):
    g = Graph()
    g.output("y", "Reshape", g.input("x", g.normal(3, 4)), g.input("shape", i64([2, 6])))
    check(one_program(engine), g, {"shape": i64([0, -1])}, {"shape": i64([-1, 0])})


def tokens_as_rows():
    g = Graph()
    x = g.input("x", g.normal(2, 3, 4), ["batch", "length", 4])
    g.output("y", "MatMul", reshape(g, x, (x, 1), (x, 0), -1), g.normal(4, 5))
    return g


def test_a_layer_after_it_keeps_its_plain_sizes():
    graph = nn.Graph.of(nnopt.load(tokens_as_rows().model()))
    assert str(nn.type_of(graph.outputs["y"]).data) == "f32[@length, @batch, 5]"


@every_engine
def test_an_empty_tensor_before_a_layer_is_compiled_for(engine):
    g = Graph()
    x = g.input("x", g.normal(2, 3, 4), ["batch", "length", 4])
    rows = reshape(g, x, (x, 1), -1)
    g.output("y", "MatMul", rows, g.op("Transpose", rows))
    check(engine, g, {"x": g.normal(2, 0, 4)}, {})


@every_engine
def test_a_size_that_is_also_an_images(engine):
    g = Graph()
    x = g.input("x", g.normal(1, 2, 3, 3), [1, 2, "height", "width"])
    g.output("image", "MaxPool", x, kernel_shape=[2, 2])
    corner = g.op("Slice", x, i64([3]), i64([99]), i64([2]))
    g.output("y", "Neg", reshape(g, g.input("rows", g.normal(4, 3)), (corner, 2), -1))
    check(engine, g, {"x": g.normal(1, 2, 5, 5)})


def test_one_program_refuses_what_it_would_misshape():
    g = tokens_as_rows()
    with pytest.raises(nnopt.InputError, match="assumes that size 0 of the shape copies nothing"):
        nnopt.evaluate(nnopt.load(g.model()), {"x": g.normal(2, 0, 4)})
