"""Resizing, padding and sampling, in the forms that ONNX's own cases leave out."""

import numpy as np
import pytest
from engines import ENGINES, check, every_engine
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_reference

import nnopt

O3 = ENGINES["O3"]


def image(g, channels=3):
    return g.input("x", g.normal(2, channels, 7, 10), ["n", channels, "h", "w"])


def another_image(g, channels=3):
    return {"x": g.normal(1, channels, 5, 4)}


@pytest.mark.parametrize(
    "attributes",
    [
        {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"},
        {"nearest_mode": "round_prefer_ceil"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
)
def test_resize_after_a_convolution_serves_every_size(attributes):
    g = Graph(opset=19)
    x = g.op("Conv", image(g), g.normal(4, 3, 1, 1))
    g.output("scaled", "Resize", x, "", f32([1, 1, 1.5, 0.7]), **attributes)
    g.output("sized", "Resize", x, "", "", i64([3, 13]), axes=[2, 3], **attributes)
    check(O3, g, another_image(g))


@every_engine
def test_resize_by_scales_that_are_data(engine):
    g = Graph(opset=13)
    scales = g.op("Concat", f32([1, 1]), g.input("zoom", f32([2, 1.3])), axis=0)
    g.output("y", "Resize", image(g), "", scales, mode="linear")
    check(engine, g, {"zoom": f32([0.4, 3])})


def test_a_whole_scale_keeps_sizes_related():
    g = Graph(opset=13)
    g.output("y", "Resize", image(g), "", f32([1, 1, 2, 0.5]))
    assert "f32[@n, 3, 2 * @h, @w floordiv 2]" in str(nnopt.load(g.model()))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_before_opset_11(mode):
    first, second, third = Graph(opset=7), Graph(opset=9), Graph(opset=10)
    first.output("y", "Upsample", image(first), scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    second.output("y", "Upsample", image(second), f32([1, 1, 1.7, 3]), mode=mode)
    third.output("y", "Resize", image(third), f32([1, 1, 0.6, 2.5]), mode=mode)
    for g in (first, second, third):
        check(O3, g)


def test_resized_integers_are_rounded_and_saturate():
    g = Graph(opset=19)
    x = g.input("x", np.uint8([[[[0, 255, 255, 0, 3, 250]]]]))
    g.output("y", "Resize", x, "", f32([1, 1, 1, 3]), mode="cubic")
    check(O3, g, oracle=run_reference)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_pads_longer_than_the_axis(mode):
    g = Graph(opset=19)
    g.output("y", "Pad", image(g), i64([-1, 23, 9, 2]), "", i64([2, -1]), mode=mode)
    run = O3(g.model())
    for x in (g.feeds["x"], g.normal(1, 3, 2, 3)):
        expected = np.pad(x[:, :, 1:], [(0, 0), (0, 0), (0, 9), (23, 2)], mode)
        assert_same(run({"x": x}), {"y": expected})


@every_engine
@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_pads_and_fill_that_are_data(engine, mode):
    g = Graph(opset=19)
    pads, fill = g.input("pads", i64([0, 1, -2, 3, 1, 0, 2, -1])), g.input("fill", f32(-7))
    g.output("y", "Pad", g.input("x", g.normal(2, 3, 4, 5)), pads, fill, mode=mode)
    check(engine, g, {"pads": i64([0] * 7 + [4]), "fill": f32(np.nan)})


def test_blocks_and_crops_serve_every_size():
    g = Graph(opset=18)
    x = g.input("x", g.normal(2, 8, 4, 6), ["n", 8, "h", "w"])
    g.output("deep", "SpaceToDepth", x, blocksize=2)
    g.output("wide", "DepthToSpace", x, blocksize=2, mode="CRD")
    g.output("centre", "CenterCropPad", x, i64([5, 3]), axes=[-2, -1])
    check(O3, g, {"x": g.normal(1, 8, 8, 2)})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample_serves_every_size(mode, padding_mode):
    g = Graph(opset=20)
    grid = g.input("grid", g.normal(2, 3, 4, 2) * 2, ["n", "rows", 4, 2])
    g.output("y", "GridSample", image(g), grid, mode=mode, padding_mode=padding_mode)
    check(O3, g, another_image(g) | {"grid": g.normal(1, 5, 4, 2)})


@every_engine
def test_a_sample_far_outside_is_zero_whatever_the_image_holds(engine):
    g = Graph(opset=20)
    x, far = f32([[[np.nan, np.inf]]]), f32([[[-np.inf], [-3e38], [9], [np.inf]]])
    g.output("y", "GridSample", g.input("x", x), g.input("grid", far))
    assert_same(engine(g.model())(g.feeds), {"y": np.zeros((1, 1, 4), np.float32)})


@every_engine
def test_any_number_of_regions(engine):
    g = Graph(opset=16)
    x, boxes = image(g), g.input("boxes", np.sort(g.uniform(-3, 14, 6, 4)), ["r", 4])
    owners = g.input("owners", i64([0, 1, 1, 0, 1, 0]), ["r"])
    g.output("mean", "RoiAlign", x, boxes, owners, output_height=2, output_width=3)
    g.output("peak", "RoiAlign", x, boxes, owners, mode="max", sampling_ratio=1, spatial_scale=0.5)
    numbers = g.op("Unsqueeze", g.op("Cast", owners, to=1), i64([1]))
    g.output("cells", "MaxRoiPool", x, g.op("Concat", numbers, boxes, axis=1), pooled_shape=[3, 2])
    run = check(engine, g, another_image(g) | {"boxes": f32([[0, 1, 4, 4]]), "owners": i64([0])})
    nothing = run(g.feeds | {"boxes": g.normal(0, 4), "owners": i64([])})
    assert nothing["mean"].shape == (0, 3, 2, 3)
    with pytest.raises(nnopt.InputError):
        run(g.feeds | {"owners": i64([0, 0, 0, 0, 0, 2])})


def test_deform_conv_with_groups_of_both_kinds():
    g = Graph(opset=19)
    x = g.input("x", g.normal(2, 6, 5, 6), ["n", 6, 5, 6])
    offset = g.input("offset", g.normal(2, 36, 3, 4), ["n", 36, 3, 4])
    operands = g.normal(4, 3, 3, 2), offset, g.normal(4), g.input("mask", g.normal(2, 18, 3, 4))
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    g.output("y", "DeformConv", x, *operands, group=2, offset_group=3, **geometry)
    check(O3, g)


def test_causal_conv_takes_chunks_of_any_length():
    g = Graph(opset=29)
    x, past = g.input("x", g.normal(2, 3, 7), [2, 3, "t"]), g.input("past", g.normal(2, 3, 4))
    operands = x, g.normal(3, 1, 3), g.normal(3), past
    g.outputs += g.ops("y state", "CausalConvWithState", *operands, dilation=2, activation="silu")
    check(O3, g, {"x": g.normal(2, 3, 1)}, {"x": g.normal(2, 3, 0)}, oracle=run_reference)


@pytest.mark.parametrize(
    ("transformation", "rounding", "repeats"),
    [
        ("asymmetric", "floor", True),
        ("half_pixel", "round_prefer_floor", True),
        ("pytorch_half_pixel", "round_prefer_ceil", True),
        ("half_pixel", "floor", False),
        ("asymmetric", "round_prefer_floor", False),
        ("align_corners", "floor", False),
    ],
)
def test_a_whole_scale_repeats_cells_only_if_all_are_nearest_equally_often(
    transformation, rounding, repeats
):
    g = Graph(opset=19)
    modes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    g.output("y", "Resize", image(g), "", f32([1, 1, 3, 4]), **modes)
    assert ("nn.repeat" in str(nnopt.load(g.model()))) == repeats
    check(O3, g, *({"x": g.normal(1, 3, 2, width)} for width in (1, 8, 21)))


@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "pytorch_half_pixel"])
def test_linear_shrinking_by_a_whole_factor(transformation):
    g = Graph(opset=19)
    modes = {"mode": "linear", "coordinate_transformation_mode": transformation}
    g.output("scaled", "Resize", image(g), "", f32([1, 1, 0.5, 0.25]), **modes)
    fixed = g.input("fixed", g.normal(1, 2, 9, 60))
    g.output("sized", "Resize", fixed, "", "", i64([1, 2, 3, 20]), **modes)
    assert ("nn.gather" in str(nnopt.load(g.model()))) == (transformation == "pytorch_half_pixel")
    check(O3, g, {"x": g.normal(1, 3, 9, 135)})


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_shrinking_by_a_power_of_two_is_a_slice(rounding):
    g = Graph(opset=19)
    g.output("y", "Resize", image(g), "", f32([1, 1, 0.5, 0.25]), nearest_mode=rounding)
    assert "nn.gather" not in str(nnopt.load(g.model()))
    check(O3, g, {"x": g.normal(1, 3, 9, 135)})


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_and_repeating_follow_a_convolutions_layout(mode):
    g = Graph(opset=19)
    x = g.op("Conv", image(g, 16), g.normal(16, 16, 1, 1))
    x = g.op("Pad", x, i64([0, 0, 1, 3, 0, 0, 2, 0]), mode=mode)
    x = g.op("Resize", x, "", f32([1, 1, 2, 3]))
    g.output("y", "Conv", x, g.normal(16, 16, 1, 1))
    check(O3, g, another_image(g, 16))
