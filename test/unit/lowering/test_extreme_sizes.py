"""Sizes and offsets that would overflow at run time are refused."""

import pytest
from onnx_graph import INT64_MAX, Graph, i64
from oracles import assert_same

import nnopt


def convolution(taps, length, **attributes):
    g = Graph()
    x = g.input("x", g.normal(1, 2, length), [1, 2, "length"])
    g.output("y", "Conv", x, g.normal(16, 2, taps) / 20, **attributes)
    return g


@pytest.mark.parametrize(
    "attributes",
    [{"dilations": [INT64_MAX]}, {"dilations": [2**62]}, {"strides": [2**62], "pads": [2**62] * 2}],
)
def test_a_window_that_would_wrap_is_refused(attributes):
    with pytest.raises(nnopt.ModelError, match=r"node 'y'.*too large"):
        nnopt.load(convolution(5, 3, **attributes).model())


def test_pads_that_would_wrap_are_refused():
    g = Graph()
    g.output("y", "Pad", g.input("x", g.normal(5), ["n"]), i64([INT64_MAX, INT64_MAX]))
    with pytest.raises(nnopt.ModelError, match=r"node 'y'.*too large"):
        nnopt.load(g.model())


def test_a_slice_may_take_the_largest_step():
    g = Graph()
    x = g.input("x", g.normal(5), ["n"])
    g.output("y", "Slice", x, i64([1]), i64([INT64_MAX]), i64([0]), i64([INT64_MAX]))
    assert_same(nnopt.compile(g.model()).run(g.feeds), {"y": g.feeds["x"][1:2]})
