"""Winograd convolutions give the values of direct ones, also on inputs that are hard for them."""

import itertools

import numpy as np
import pytest
from ir_text import conv, normal, numpy_conv, op_names, optimized, relu, tensor, traced
from oracles import assert_near_in_norm

import nnopt
from nnopt.dialects import loop, nn
from nnopt.dialects.nn.builder import exp, sqrt, where
from nnopt.dialects.nn.control_builder import choose


def tiles_of(module):
    return [op.tile.data for op in module.walk() if isinstance(op, nn.WinogradInputOp)]


def assert_near(got, expected):
    assert_near_in_norm({"y": got}, {"y": expected.astype(np.float32)}, relative_l2=2e-6)


@pytest.mark.parametrize(
    ("shape", "filters", "pad", "tile"),
    [
        ((1, 48, 20, 20), 64, 1, 4),
        ((2, 67, 15, 18), 45, 0, 4),
        ((1, 64, 17, 30), 50, (1, 0, 0, 1), 4),
        ((3, 80, 3, 61), 80, 1, 4),
        ((1, 200, 5, 7), 150, 1, 2),
        ((2, 130, 203), 140, 1, 4),
    ],
    ids=str,
)
def test_values(shape, filters, pad, tile):
    x, b = normal(*shape), normal(filters)
    w = normal(filters, shape[1], *[3] * (len(shape) - 2))
    direct = numpy_conv(x, w, b, pad=pad)
    residual = normal(*direct.shape)
    module = traced(lambda x, r: relu(conv(x, w, b, pad=pad) + r), x, residual)
    expected = np.maximum(direct + residual, 0)

    rewritten = optimized(module, "winograd")
    assert tiles_of(rewritten) == [tile]
    assert_near(nnopt.evaluate(rewritten, {"x0": x, "x1": residual})["y0"], expected)
    assert_near(nnopt.compile(rewritten, 0)(x, residual), expected)
    assert_near(nnopt.compile(module, 3, threads=2)(x, residual), expected)


def test_one_compilation_serves_every_image_size():
    w = normal(40, 40, 3, 3)
    model = nnopt.compile(traced(lambda x: conv(x, w, pad=1), tensor("n", 40, "h", "w")))
    assert any("winograd" in kernel.name for kernel in model.kernels)
    for shape in [(1, 40, 1, 1), (2, 40, 9, 14), (1, 40, 16, 3)]:
        assert_near(model(normal(*shape)), numpy_conv(normal(*shape), w, pad=1))


@pytest.mark.parametrize("passes", [None, "layout,winograd,fuse,schedule"])
def test_short_tiles_of_dynamic_size_read_and_write_only_their_own_pixels(passes):
    w, image = normal(40, 40, 3, 3), tensor("n", 40, "h", "w")
    module = traced(lambda x, r: conv(x, w, pad=1) + r, image, image)
    model = nnopt.compile(module, passes=passes, threads=2)
    assert any("winograd" in kernel.name for kernel in model.kernels)
    for size in itertools.product((1, 6, 7, 8), (2, 5, 11, 12)):
        x, r = normal(2, 40, *size), normal(2, 40, *size, seed=1)
        assert_near(model(x, r), numpy_conv(x, w, pad=1) + r)


def assert_within_own_field(got, x, w, pad=1):
    """Each element is judged by the size of its own terms, and NaN and infinity must match."""
    with np.errstate(all="ignore"):
        expected = numpy_conv(x, w, pad=pad)
        tolerance = 2e-5 * numpy_conv(np.nan_to_num(abs(x), posinf=0), abs(w), pad=pad)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(got[~finite], expected[~finite])
        assert (abs(got - expected) <= tolerance)[finite].all()


def runs_directly(model, x):
    calls = model.measure({"x0": x}).calls
    return any(n and k.ops[0].get("fallback") for k, n in zip(model.kernels, calls, strict=True))


@pytest.fixture(scope="module", params=[(2, 64, 23, 26), ("n", 64, "h", "w")], ids=str)
def layer(request):
    w = normal(64, 64, 3, 3) / 24
    return w, nnopt.compile(
        traced(lambda x: conv(x, w, pad=1), tensor(*request.param)), profile=True
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -9999, 65535, 1e6, -3.4e38])
@pytest.mark.parametrize("place", [(0, 5, 9, 9), (1, 63, 22, 25), (1, slice(None), 0, 0)], ids=str)
def test_an_outlier_changes_nothing_outside_its_receptive_field(layer, place, value):
    (w, model), x = layer, normal(2, 64, 23, 26)
    x[place] = value / 16 if isinstance(place[1], slice) else value
    assert_within_own_field(model(x), x, w)


@pytest.mark.parametrize("scale", [1, 1e-24, 1e30])
def test_a_hole_gives_exact_zeros(layer, scale):
    (w, model), x = layer, normal(2, 64, 23, 26) * np.float32(scale)
    x[1, :, 6:9, 13:16] = 0
    y = model(x)
    assert not y[1, :, 7, 14].any()
    assert_within_own_field(y, x, w)


def test_ordinary_images_take_the_fast_path(layer):
    (w, model), x = layer, normal(2, 64, 23, 26)
    dark = x * np.float32([[[[1]]], [[[0]]]])
    for image in (x, np.maximum(x, 0), dark, x * 1e9, x * 1e-20):
        assert not runs_directly(model, image)
        assert_within_own_field(model(image), image, w)
    x[0, 0, 0, 0] = 1e4
    assert runs_directly(model, x)


def test_a_large_channel_with_small_weights_hides_no_outlier():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    x[:, 7], w[:, 7] = 1e7, w[:, 7] * 1e-7
    x[0, 3, 9, 9] = 1e5
    assert_within_own_field(nnopt.compile(traced(lambda x: conv(x, w, pad=1), x))(x), x, w)


@pytest.mark.parametrize("users", [slice(4, None), slice(1)], ids=["most filters", "one filter"])
def test_a_channel_that_some_filters_ignore_hides_no_hole_or_outlier(users):
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    w[:, 0] = 0
    w[users, 0] = normal(64, 3, 3)[users]
    model = nnopt.compile(traced(lambda x: conv(x, w, pad=1), x), profile=True)
    assert any("winograd" in kernel.name for kernel in model.kernels)
    assert not runs_directly(model, x)
    hole, hot, own = x.copy(), x.copy(), x.copy()
    hole[:, 1:, 5:11, 5:11] = 0
    hot[:, 0] = hot[0, 3, 9, 9] = 1e7
    own[0, 0, 9, 9] = 2e4
    for image in (hole, hot, own):
        assert_within_own_field(model(image), image, w)


@pytest.mark.parametrize("corner", [np.s_[1:, 1:], np.s_[:2, 1:], np.s_[:2, :2]], ids=str)
def test_a_dominant_channel_may_meet_tiny_weights_in_a_padded_corner(corner):
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    x[:, 7] = 1e6 + 1e5 * x[:, 7]
    w[3, 7][corner] *= 1e-5
    module = optimized(traced(lambda x: conv(x, w, pad=1), x), "winograd")
    assert tiles_of(module) == [4]
    assert_within_own_field(nnopt.evaluate(module, {"x0": x})["y0"], x, w)


def test_a_dominant_channel_may_meet_tiny_weights_at_the_end_of_a_signal():
    x, w = normal(1, 130, 203), normal(140, 130, 3)
    w[3, 7, 1:] *= 1e-5
    w[4, 7, :2] *= 1e-5
    model = nnopt.compile(traced(lambda x: conv(x, w, pad=1), x), profile=True)
    assert not runs_directly(model, x)
    for scale in (30, 300, 1e3, 1e6):
        x[:, 7] = scale * (1 + normal(203) / 10)
        assert_within_own_field(model(x), x, w)
        assert scale > 300 or not runs_directly(model, x)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_sparse_dominant_channels_may_meet_tiny_weights(layer, count):
    (w, model), x = layer, normal(2, 64, 23, 26)
    centres = abs(w[..., 1, 1])
    weakest = np.argsort(centres[np.sort(centres)[:, :count].sum(1).argmin()])[:count]
    for scale in (100, 300, 1e3, 1e6):
        x[:, weakest, ::2, ::2] = x[:, weakest, ::2, -1:] = scale * (1 + normal(12, 1) / 10)
        assert_within_own_field(model(x), x, w)
    assert runs_directly(model, x)


@pytest.mark.parametrize("count", [3, 8])
def test_an_input_made_for_the_least_weights_is_bounded_by_typical_ones(count):
    x, w = normal(1, 130, 203), normal(140, 130, 3)
    x[:, np.argsort(abs(w[0, :, 1]))[:count], ::2] = 1e6 + 1e5 * normal(102)
    module = optimized(traced(lambda x: conv(x, w, pad=1), x), "winograd")
    error = abs(nnopt.evaluate(module, {"x0": x})["y0"] - numpy_conv(x, w, pad=1))
    assert (error <= 2e-5 * numpy_conv(abs(x), np.maximum(abs(w), abs(w).mean()), pad=1)).all()


def test_two_dominant_channels_that_one_filter_ignores_do_not_vouch_for_each_other():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    x[:, :2], w[3, :2] = 1e6 + 1e5 * x[:, :2], 0
    module = optimized(traced(lambda x: conv(x, w, pad=1), x), "winograd")
    assert tiles_of(module) == [4]
    assert_within_own_field(nnopt.evaluate(module, {"x0": x})["y0"], x, w)


@pytest.mark.parametrize(("side", "count"), [(16, 2), (256, 1)])
def test_a_layer_that_saves_next_to_nothing_of_its_model_stays_direct(side, count):
    def model(small, other):
        scale = conv(other, normal(64, 64, 3, 3)).reduce("sum", [2, 3]).reshape([1, 64, 1, 1])
        return conv(small, normal(64, 64, 3, 3), pad=1) * scale

    module = traced(model, tensor(1, 64, 16, 16), tensor(1, 64, side, side))
    assert len(tiles_of(optimized(module, "winograd"))) == count


def test_only_the_fallback_is_cold_and_stays_so_as_text(tmp_path):
    module = traced(lambda x: relu(conv(x, normal(64, 64, 3, 3))), tensor(1, 64, 24, 24))
    nnopt.save(optimized(module, "winograd,fuse,nn-to-loop"), tmp_path / "model.mlir")
    kernels = [x for x in nnopt.load(tmp_path / "model.mlir").ops if isinstance(x, loop.KernelOp)]
    assert [x.sym_name.data for x in kernels if x.cold] == ["conv3x3_relu_fallback"]


@pytest.mark.parametrize("pad", [0, 1, (1, 0), (0, 1)], ids=str)
def test_the_guard_sees_the_windows_at_both_ends(pad):
    x, w = normal(1, 130, 203), normal(140, 130, 3)
    module = optimized(traced(lambda x: conv(x, w, pad=pad), x), "winograd")
    assert tiles_of(module) == [4]
    for length in (1, 2, 3):
        for silent in (slice(length), slice(-length, None)):
            quiet = x.copy()
            quiet[..., silent] = 0
            assert_within_own_field(nnopt.evaluate(module, {"x0": quiet})["y0"], quiet, w, pad)


def with_filter(w, values):
    w[5] = values
    return w


@pytest.mark.parametrize(
    "change",
    [
        lambda w: with_filter(w, 1),
        lambda w: np.sign(w),
        lambda w: np.rint(w * 8) / 64,
        lambda w: np.rint(w * 1e5),
        lambda w: with_filter(w, -abs(w[5])),
        lambda w: w * np.float32([[1, 1, 1], [1, 1, 0], [0, 0, 0]]),
        lambda w: w * np.float32([[1, 1, 1], [1, 0, 1], [1, 1, 1]]),
        lambda w: w * np.kron(np.eye(2, dtype="f"), np.ones((32, 32), "f"))[..., None, None],
    ],
    ids=["a count", "binary", "fixed point", "whole", "one sign", "masked", "blind", "blocks"],
)
def test_weights_whose_sums_are_special_stay_direct(change):
    w = change(normal(64, 64, 3, 3))
    module = traced(lambda x: conv(x, w), tensor(1, 64, 24, 24))
    assert op_names(optimized(module, "winograd")) == ["conv"]


def test_dead_filters_and_channels_and_half_precision_weights_are_no_obstacle():
    w = normal(64, 64, 3, 3).astype(np.float16).astype(np.float32)
    w[:30], w[30], w[:, :30] = 0, 1e-44, 0
    assert tiles_of(optimized(traced(lambda x: conv(x, w), tensor(1, 64, 24, 24)), "winograd"))


@pytest.mark.parametrize(
    ("after", "is_direct"),
    [
        (lambda y: y > 0, True),
        (lambda y: y.reduce("max", [1]) > 0, True),
        (lambda y: sqrt(relu(y * 2).transpose([0, 2, 3, 1])), True),
        (lambda y: 1 / (y + 1), True),
        (lambda y: y.cast(np.dtype("int32")), True),
        (lambda y: where(y < 0, -1, y), True),
        (lambda y: where(y < 0, y * 0.1, y), False),
        (lambda y: y / (1 + exp(-y)), False),
        (lambda y: y / sqrt((y * y).reduce("mean", [1])), False),
    ],
)
def test_readers_that_magnify_rounding_keep_a_layer_direct(after, is_direct):
    module = traced(lambda x: after(conv(x, normal(64, 64, 3, 3))), tensor(1, 64, 24, 24))
    assert tiles_of(optimized(module, "winograd")) == ([] if is_direct else [4])


def test_a_reader_outside_a_branch_keeps_a_layer_direct():
    def model(x, flag):
        (y,) = choose(flag, lambda: [conv(x, normal(64, 64, 3, 3), pad=1)], lambda: [x])
        return y > 0

    module = traced(model, tensor(1, 64, 24, 24), np.array(True))
    assert tiles_of(optimized(module, "winograd")) == []


@pytest.mark.parametrize("pad", [3, 2, (2, 0, 0, 0)], ids=str)
def test_a_window_of_one_cell_or_none_stays_direct(pad):
    module = traced(lambda x: conv(x, normal(64, 64, 3, 3), pad=pad), tensor(1, 64, 24, 24))
    assert op_names(optimized(module, "winograd")) == ["conv"]


def test_the_fallback_is_left_alone_by_a_second_run():
    module = traced(lambda x: relu(conv(x, normal(64, 64, 3, 3))), tensor(1, 64, 24, 24))
    assert tiles_of(optimized(module, "winograd,fuse,winograd,winograd")) == [4]


def test_infinite_weights_stay_direct():
    x, w = normal(1, 64, 24, 24), normal(64, 64, 3, 3)
    w[3, 2, 1, 0] = np.inf
    assert op_names(optimized(traced(lambda x: conv(x, w), x), "winograd")) == ["conv"]
