"""A plugin's converters: the inputs that they get, and who is blamed when converting fails."""

from typing import Optional

import numpy as np
import pytest
from onnx import helper
from onnx_graph import Graph, f32

import nnopt
from nnopt.extend import Tensor, converts_onnx, minimum
from nnopt.importers.onnx.registry import converts

X = f32([-3, 0.5, 4])


def clip_without_low():
    g = Graph()
    g.output("y", "Clip", g.input("x", X), "", f32(1))
    model = g.model()
    model.graph.node[0].domain = "com.example"
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    return model


def plain(x, low, high):
    return minimum(x, high) if low is None else x


def with_union(x: Tensor, low: Tensor | None, high: Tensor):
    return plain(x, low, high)


def with_optional(x: Tensor, low: Optional[Tensor], high: Tensor):  # noqa: UP045
    return plain(x, low, high)


def with_text(x: "Tensor", low: "Optional[Tensor]", high: "Tensor"):  # noqa: UP045
    return plain(x, low, high)


def with_default(x: Tensor, low: Tensor = 0, high: Tensor = None):
    return minimum(x + low, high)


Bound = Tensor | None


def with_alias(x: "Tensor", low: "Bound", high: "Tensor"):
    return plain(x, low, high)


def with_unknown_name(x: "Tensor", low: "Checked | None", high: "Tensor"):  # noqa: F821
    return plain(x, low, high)


@pytest.mark.parametrize(
    "function",
    [plain, with_union, with_optional, with_text, with_default, with_alias, with_unknown_name],
)
def test_a_middle_input_may_be_omitted(function):
    converts_onnx("com.example.Clip")(function)
    np.testing.assert_array_equal(nnopt.compile(clip_without_low(), 0)(X), np.minimum(X, 1))


def test_a_required_input_may_not():
    @converts_onnx("com.example.Clip")
    def clip(x: Tensor, low: Tensor, high: Tensor):
        return x

    with pytest.raises(nnopt.ModelError, match="the input 'low' is missing"):
        nnopt.load(clip_without_low())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, low, high: len(low), r"failed: TypeError: .*\(test_converters.py:\d+\)"),
        (lambda x, low, high: None, "must return tensors"),
    ],
)
def test_a_bug_in_a_plugin_is_the_plugins(function, cause):
    converts_onnx("com.example.Clip")(function)
    with pytest.raises(nnopt.ModelError, match=f"node 'y' .*the plugin's converter {cause}"):
        nnopt.load(clip_without_low())


def softmax_with_a_bug(axis):
    converts("Softmax", since=14)(lambda x, *, axis: x.shape["first"])
    g = Graph()
    g.output("y", "Softmax", g.input("x", X), axis=axis)
    return g


def test_a_bug_in_nnopt_is_not_the_models(cli, tmp_path):
    g = softmax_with_a_bug(axis=0)
    with pytest.raises(TypeError, match=r"a bug in nnopt, met while converting node 'y'"):
        nnopt.load(g.model())
    error = cli(g.save(tmp_path / "m.onnx"), status=1).err
    assert "internal error, TypeError" in error and "node 'y' (Softmax)" in error


def test_a_node_that_onnx_rejects_is_the_models_fault():
    with pytest.raises(nnopt.ModelError, match=r"node 'y' .*breaks the specification: .*axis"):
        nnopt.load(softmax_with_a_bug(axis=5).model())
