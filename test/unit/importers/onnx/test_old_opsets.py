"""Opsets below 7, and the experimental operators that ONNX has dropped.

onnxruntime has no kernels for most old forms, so it runs their modern spelling instead.
"""

import numpy as np
import pytest
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime

import nnopt

RNG = np.random.default_rng(6)


def normal(*shape):
    return f32(RNG.standard_normal(shape))


IMAGES, ROWS, CHANNELS = normal(2, 3, 4, 5), normal(3, 4), normal(3)
STATISTICS = [normal(3), normal(3), normal(3), normal(3) ** 2 + 1]
SEQUENCE, CELL = normal(4, 2, 3), [normal(1, 8, 3), normal(1, 8, 2)]


def node(opset, kind, x, *constants, **attributes):
    g = Graph(opset=opset)
    g.output("y", kind, g.input("x", x), *constants, **attributes)
    return g


def old_and_new(opset, kind, *inputs, modern=None, new=None, **attributes):
    """`modern` lists the inputs in opset 7 and `new` the attributes, if they are not the same."""
    new = attributes if new is None else new
    pair = node(opset, kind, *inputs, **attributes), node(7, kind, *(modern or inputs), **new)
    return pytest.param(*pair, id=f"{kind}-{opset}-{'-'.join(attributes)}")


SPELLINGS = [
    *(
        old_and_new(
            6, kind, IMAGES, ROWS, broadcast=1, axis=1, modern=[IMAGES, ROWS[..., None]], new={}
        )
        for kind in ("Add", "Sub", "Mul", "Div", "Greater", "Less")
    ),
    old_and_new(6, "Add", IMAGES, normal(4, 5), broadcast=1, new={}),
    old_and_new(6, "Pow", abs(IMAGES), f32([1.5]), broadcast=1, axis=1, new={}),
    old_and_new(1, "Mul", IMAGES, IMAGES + 1, consumed_inputs=[0, 0], new={}),
    old_and_new(1, "Relu", IMAGES, consumed_inputs=[0], new={}),
    old_and_new(1, "Selu", IMAGES, new={"alpha": 1.6732, "gamma": 1.0507}),
    old_and_new(6, "PRelu", IMAGES, CHANNELS, modern=[IMAGES, CHANNELS[:, None, None]]),
    old_and_new(6, "Gemm", ROWS, normal(4, 3), CHANNELS, broadcast=1, beta=2.0, new={"beta": 2.0}),
    old_and_new(6, "BatchNormalization", IMAGES, *STATISTICS),
    old_and_new(6, "BatchNormalization", IMAGES, *STATISTICS, is_test=1, spatial=0, new={}),
    old_and_new(6, "Dropout", IMAGES, is_test=1, ratio=0.4, new={}),
    old_and_new(1, "Cast", IMAGES * 9, to="INT32", new={"to": 6}),
    old_and_new(1, "Concat", ROWS, ROWS * 2, new={"axis": 1}),
    old_and_new(1, "Reshape", IMAGES, shape=[0, -1], modern=[IMAGES, i64([0, -1])], new={}),
    old_and_new(1, "Tile", ROWS, f32(3), f32(1), modern=[ROWS, i64([1, 3])]),
    old_and_new(1, "Split", ROWS, f32([3]), modern=[ROWS]),
    old_and_new(1, "Pad", ROWS, paddings=[0, 1, 2, 3], new={"pads": [0, 1, 2, 3]}),
    old_and_new(1, "GlobalLpPool", IMAGES, p=3.0, new={"p": 3}),
    old_and_new(1, "LpPool", IMAGES, kernel_shape=[2, 2]),
    old_and_new(
        1, "Upsample", IMAGES, height_scale=2.0, width_scale=3.0, new={"scales": [1.0, 1, 2, 3]}
    ),
    old_and_new(
        1, "LSTM", SEQUENCE, *CELL, hidden_size=2, output_sequence=1, new={"hidden_size": 2}
    ),
]


@pytest.mark.parametrize(("old", "new"), SPELLINGS)
def test_an_old_form_gives_what_its_successor_does(old, new):
    assert_same(nnopt.evaluate(old.model(), old.feeds), run_onnxruntime(new.model(), new.feeds))


def test_batch_norm_that_is_no_test_uses_the_statistics_of_the_batch():
    g = node(6, "BatchNormalization", IMAGES, *STATISTICS, is_test=0)
    axes, (scale, bias) = (0, 2, 3), (x[:, None, None] for x in STATISTICS[:2])
    centred = IMAGES - IMAGES.mean(axes, keepdims=True)
    expected = centred / np.sqrt(IMAGES.var(axes, keepdims=True) + f32(1e-5)) * scale + bias
    assert_same(nnopt.evaluate(g.model(), g.feeds), {"y": expected})


def test_an_operand_must_fit_from_its_axis_on():
    with pytest.raises(nnopt.ModelError, match=r"\[3, 4\] does not fit \[2, 3, 4, 5\] from axis 3"):
        nnopt.load(node(6, "Add", IMAGES, ROWS, broadcast=1, axis=3).model())


def test_a_file_from_before_there_were_opsets_uses_the_first():
    g = node(1, "Reshape", ROWS, shape=[2, 6])
    model = g.model()
    model.ir_version = 2
    del model.opset_import[:]
    assert_same(nnopt.evaluate(model, g.feeds), {"y": ROWS.reshape(2, 6)})


EXPERIMENTAL = [
    node(7, "Affine", IMAGES, alpha=2.0, beta=-0.5),
    node(7, "Scale", IMAGES, scale=-3.0),
    node(7, "ImageScaler", IMAGES, scale=0.5, bias=[1.0, 2.0, -3.0]),
    node(7, "ScaledTanh", IMAGES, alpha=1.7, beta=0.6),
    node(7, "ParametricSoftplus", IMAGES * 60, alpha=0.3, beta=2.0),
    node(8, "ThresholdedRelu", IMAGES, alpha=0.2),
    node(7, "Crop", IMAGES, border=[2, 1, 1, 0]),
    node(7, "Crop", IMAGES, border=[1, 2, 0, 0], scale=[1, 3]),
    node(9, "DynamicSlice", IMAGES, i64([1, -3]), i64([9, -1]), i64([1, 3])),
    node(8, "MeanVarianceNormalization", IMAGES),
    node(8, "MeanVarianceNormalization", IMAGES, across_channels=1),
    node(8, "MeanVarianceNormalization", IMAGES, normalize_variance=0),
]


@pytest.mark.parametrize("g", EXPERIMENTAL, ids=lambda g: g.nodes[0].op_type)
def test_experimental_operators_match_onnxruntime(g):
    assert_same(nnopt.evaluate(g.model(), g.feeds), run_onnxruntime(g.model(), g.feeds))
