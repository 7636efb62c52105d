"""Splits and concats of many pieces take few launches."""

import numpy as np
import pytest
from gpu_engines import through_nvptx, through_opencl
from gpu_host import lowered
from onnx_graph import Graph, i64
from serial_kernels import loads_of

import nnopt
from nnopt.dialects.stages import Stage


def launches(g):
    return len(loads_of(lowered(nnopt.load(g.model()), 3, stage=Stage.GPU)))


def split(g, x, sizes, axis):
    return g.ops(" ".join(f"y{n}" for n in range(len(sizes))), "Split", x, i64(sizes), axis=axis)


def test_a_split_into_many_outputs():
    g = Graph("split")
    x = g.normal(600)
    g.outputs += split(g, g.input("x", x), [1] * 600, 0)
    model = through_nvptx(module := lowered(nnopt.load(g.model()), 3, stage=Stage.GPU))
    np.testing.assert_array_equal(np.concatenate(model(x)), x)
    assert len(loads_of(module)) == 6
    assert model.measure(g.feeds).calls == [1] * 600


@pytest.mark.parametrize(("engine", "rows"), [(through_opencl, 3), (through_nvptx, "rows")])
def test_uneven_pieces_are_split_and_joined_backwards(engine, rows):
    g, sizes = Graph("pieces"), [1, 4, 300, 7, 0, 64] * 7
    pieces = split(g, g.input("x", g.normal(3, sum(sizes)), [rows, sum(sizes)]), sizes, 1)
    g.outputs += pieces[:3]
    g.output("joined", "Concat", *pieces[::-1], axis=1)
    assert launches(g) <= 4
    model = engine(nnopt.load(g.model()), 3)
    for count in [3] if rows == 3 else [0, 1, 70]:
        expected = np.split(x := g.normal(count, sum(sizes)), np.cumsum(sizes)[:-1], 1)
        wanted = [*expected[:3], np.concatenate(expected[::-1], 1)]
        for found, piece in zip(model(x), wanted, strict=True):
            np.testing.assert_array_equal(found, piece)
