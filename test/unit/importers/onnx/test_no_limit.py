"""Exporters write the largest int64 or int32 where they mean "no limit"."""

import numpy as np
import pytest
from engines import ENGINES, check, one_program
from onnx import TensorProto
from onnx_graph import INT64_MAX, INT64_MIN, Graph, f32, i64

import nnopt

FORMS = {
    "Slice backwards": lambda g, n, top: g.op("Slice", "x", i64([-1]), top, i64([0]), i64([-1])),
    "Slice backwards to data": lambda g, n, top: g.op(
        "Slice", "x", i64([-2]), g.input("end", top), i64([0]), i64([-1])
    ),
    "Slice by a step": lambda g, n, top: g.op("Slice", "x", i64([1]), top, i64([0]), top),
    "Slice to a minimum": lambda g, n, top: g.op("Slice", "x", i64([1]), g.op("Min", n, top)),
    "Slice to a difference": lambda g, n, top: g.op("Slice", "x", i64([1]), g.op("Sub", top, n)),
    "TopK": lambda g, n, top: g.ops("best places", "TopK", "x", g.op("Min", n, top))[0],
    "Clip": lambda g, n, top: g.op("Expand", f32(1), g.op("Clip", n, ~top[0], top[0])),
    "Range": lambda g, n, top: g.op("Range", i64(0), g.op("Size", "x"), top[0]),
    "Trilu": lambda g, n, top: g.op("Trilu", "x", top[0], upper=0),
}


@pytest.mark.parametrize("top", [INT64_MAX, np.iinfo(np.int32).max], ids=["int64", "int32"])
@pytest.mark.parametrize("form", FORMS)
def test_on_dynamic_sizes(form, top):
    g = Graph()
    columns = g.op("Shape", g.input("x", g.normal(5, 4), ["rows", "columns"]), start=1)
    g.output("y", "Cast", FORMS[form](g, columns, i64([top])), to=TensorProto.FLOAT)
    check(one_program(ENGINES["O3"]), g, {"x": g.normal(3, 7)})


def test_a_size_that_is_clamped_to_no_limit_is_the_same_size():
    g = Graph()
    size = g.op("Shape", g.input("x", g.normal(5), ["n"]))
    g.output("y", "Expand", f32(1), g.op("Clip", size, i64(INT64_MIN), i64(INT64_MAX)))
    assert nnopt.compile(g.model(), 0).outputs[0].shape == ("n",)
