"""Each graph rewrite fires, and the compiled result has the values that NumPy gives."""

import itertools
import math

import numpy as np
import pytest
from ir_text import (
    assert_close,
    conv,
    max_pool,
    normal,
    numpy_conv,
    numpy_layer_norm,
    numpy_max_pool,
    numpy_softmax,
    op_names,
    optimized,
    relu,
    tensor,
    tensor_ops,
    traced,
)

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.nn.builder import build, constant, exp, sizes, sqrt

IMAGE, FILTERS = normal(2, 4, 5, 6), normal(6, 4, 3, 3)
MATRIX, WEIGHTS = normal(5, 4), normal(4, 6)
SCALE, BIAS, MEAN = (normal(6, seed=seed) for seed in range(3))
VARIANCE = np.abs(normal(6, seed=3))
EDGES = np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], np.float32)


def run(module, *inputs):
    return nnopt.compile(module, 0, threads=1)(*inputs)


def rewritten(passes, function, *inputs):
    """The ops that are left after the passes, and the result."""
    module = optimized(traced(function, *inputs), passes)
    return op_names(module), run(module, *inputs)


def batch_norm(x):
    vectors = map(constant, (SCALE, BIAS, MEAN, VARIANCE))
    return build(nn.BatchNormOp, x, *vectors, axis=1, epsilon=1e-3)


def numpy_batch_norm(x):
    return ((x.swapaxes(1, -1) - MEAN) / np.sqrt(VARIANCE + 1e-3) * SCALE + BIAS).swapaxes(1, -1)


def pad(x, pads, fill=0):
    return build(nn.PadOp, x, pads=pads, fill=fill)


class TestFold:
    def test_constants(self):
        ops, y = rewritten("fold", lambda x: x @ (-exp(constant(WEIGHTS)) + 1.0), MATRIX)
        assert ops == ["matmul"]
        assert_close(y, MATRIX @ (1 - np.exp(WEIGHTS)))

    def test_a_scale_moves_to_the_smaller_factor(self):
        ops, y = rewritten("fold", lambda a, b: a @ (-0.25 * b), MATRIX[:1], WEIGHTS)
        assert ops == ["mul", "matmul"]
        assert_close(y, -0.25 * MATRIX[:1] @ WEIGHTS)

    def test_scales_still_keep_a_product_from_overflowing(self):
        a, b = np.float32([[3e20, -1e20]]), np.float32([[2e20], [1e20]])
        _, y = rewritten("fold", lambda a, b: (a * 2**-7) @ (b * 2**-7), a, b)
        np.testing.assert_allclose(y, [[5e40 / 2**14]], rtol=1e-6)

    def test_a_scale_passes_views_into_the_weights(self):
        def function(x):
            return (x @ constant(WEIGHTS)).transpose([1, 0]).unsqueeze([0]) * -3.0

        ops, y = rewritten("fold", function, MATRIX)
        assert ops == ["matmul", "transpose", "reshape"]
        assert_close(y, -3 * (MATRIX @ WEIGHTS).T[None])

    def test_a_product_is_divided_by_multiplying(self):
        ops, y = rewritten("fold", lambda a, b: (a @ b) / -3.0, MATRIX, WEIGHTS)
        assert ops == ["matmul", "mul"]
        assert_close(y, MATRIX @ WEIGHTS / -3)

    def test_sizes(self):
        def function(x):
            shape = sizes(x.shape)
            return (shape * 3 + 1) / 2 - shape.reduce("product", [0])

        module = optimized(traced(function, tensor("n", 4)), "fold")
        assert op_names(module) == ["sizes"]
        assert run(module, MATRIX).tolist() == [16 // 2 - 20, 13 // 2 - 20]

    def test_a_negative_size_divides_towards_zero(self):
        module = optimized(traced(lambda x: (sizes(x.shape) - 8) / 2, tensor("n", 4)), "fold")
        assert run(module, MATRIX).tolist() == [-1, -2]

    @pytest.mark.parametrize("bias", [None, MEAN], ids=["no bias", "bias"])
    @pytest.mark.parametrize("groups", [1, 2])
    def test_batch_norm_into_conv(self, bias, groups):
        w, settings = FILTERS[:, : 4 // groups], {"pad": 1, "groups": groups}
        ops, y = rewritten("fold", lambda x: batch_norm(conv(x, w, bias, **settings)), IMAGE)
        assert ops == ["conv"]
        assert_close(y, numpy_batch_norm(numpy_conv(IMAGE, w, bias, **settings)))

    def test_batch_norm_alone(self):
        ops, y = rewritten("fold", batch_norm, WEIGHTS)
        assert "batch_norm" not in ops
        assert_close(y, numpy_batch_norm(WEIGHTS))

    @pytest.mark.parametrize("shape", [(), (6,), (1, 6), (5, 1), (1, 1, 6)], ids=str)
    def test_scale_and_shift_into_matmul(self, shape):
        def function(x, w, s):
            return (s + s * ((x @ w) - s)) / s

        s = normal(*shape)
        ops, y = rewritten("fold", lambda x: function(x, constant(WEIGHTS), constant(s)), MATRIX)
        assert (ops == ["matmul"]) == (shape in [(), (6,), (1, 6)])
        assert_close(y, function(MATRIX, WEIGHTS, s))

    def test_scale_into_a_conv_that_is_channels_last(self):
        s = SCALE.reshape(6, 1, 1)
        ops, y = rewritten("layout{lanes=1},fold", lambda x: conv(x, FILTERS) * constant(s), IMAGE)
        assert ops == ["transpose", "conv", "transpose"]
        assert_close(y, numpy_conv(IMAGE, FILTERS) * s)

    def test_division_by_zero_gives_infinities(self):
        _, y = rewritten("fold", lambda x: (x @ constant(WEIGHTS)) / 0.0, MATRIX)
        np.testing.assert_array_equal(y, np.copysign(np.inf, MATRIX @ WEIGHTS))

    def test_integer_division_stays_after_the_sum(self):
        x, w = (10 * MATRIX).astype(np.int32), (10 * WEIGHTS).astype(np.int32)
        _, y = rewritten("fold", lambda x: (x @ constant(w)) / 7, x)
        np.testing.assert_array_equal(y, np.trunc(x @ w / 7))


class TestCanonicalize:
    def test_identities(self):
        def function(x):
            return pad(build(nn.ConcatOp, x.narrow(0, 0, 5), axis=0), (0, 0, 0, 0))

        ops, y = rewritten("canonicalize", function, MATRIX)
        assert ops == []
        np.testing.assert_array_equal(y, MATRIX)

    def test_reshapes(self):
        ops, y = rewritten("canonicalize", lambda x: x.reshape([20]).reshape([2, 10]), MATRIX)
        assert ops == ["reshape"]
        np.testing.assert_array_equal(y, MATRIX.reshape(2, 10))

    @pytest.mark.parametrize("shape", [(2, 3, 4), (3, 1, 4), (3, 3, 3)], ids=str)
    def test_every_pair_of_transposes(self, shape):
        def function(x):
            pairs = itertools.product(itertools.permutations(range(3)), repeat=2)
            return [x.transpose(first).transpose(second) for first, second in pairs]

        x = normal(*shape)
        module = optimized(traced(function, x), "canonicalize")
        transposes = [op for op in module.walk() if isinstance(op, nn.TransposeOp)]
        assert not any(op.input.owner in transposes for op in transposes)
        for y, expected in zip(run(module, x), function(x), strict=True):
            np.testing.assert_array_equal(y, expected)

    @pytest.mark.parametrize(
        ("function", "dropped"),
        [
            (lambda x: 1.0 * x / 1.0 - 0.0, True),
            (lambda x: x + 0.0, False),
            (lambda x: x - -0.0, False),
            (lambda x: 0.0 - x, False),
            (lambda x: 1.0 / x, False),
            (lambda x: x * 0.0, False),
            (lambda x: x - x, False),
        ],
    )
    def test_neutral_operands_keep_nan_and_the_sign_of_zero(self, function, dropped):
        ops, y = rewritten("canonicalize", function, EDGES)
        with np.errstate(all="ignore"):
            expected = function(EDGES)
        assert (ops == []) == dropped
        assert list(map(str, y)) == list(map(str, expected))

    @pytest.mark.parametrize("power", [1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5])
    def test_powers(self, power):
        ops, y = rewritten("canonicalize", lambda x: build(nn.PowOp, x, power), EDGES)
        assert ("pow" not in ops) == (power not in (5, 1.5))
        with np.errstate(all="ignore"):
            expected = np.array([x**power for x in EDGES.astype(float).flat]).reshape(y.shape)
            assert_close(y, expected)
            assert (np.signbit(y) == np.signbit(expected))[~np.isnan(y)].all()

    @pytest.mark.parametrize("fill", [0, -1])
    def test_padding(self, fill):
        def function(x):
            return conv(pad(x, (0, 0, 1, 0, 0, 0, 2, 3), fill), FILTERS, pad=1, stride=2)

        ops, y = rewritten("canonicalize", function, IMAGE)
        padded = np.pad(IMAGE, [(0, 0), (0, 0), (1, 2), (0, 3)], constant_values=fill)
        assert ("pad" in ops) == (fill != 0)
        assert_close(y, numpy_conv(padded, FILTERS, pad=1, stride=2))

    def test_equal_ops_are_shared_but_not_swapped_ones(self):
        ops, y = rewritten("canonicalize", lambda x: (x - 2.0) * (x - 2.0) + (2.0 - x), MATRIX)
        assert ops == ["sub", "mul", "sub", "add"]
        assert_close(y, (MATRIX - 2) ** 2 + 2 - MATRIX)


class TestRecognize:
    @pytest.mark.parametrize("by_reciprocal", [False, True])
    @pytest.mark.parametrize("axes", [(3,), (2, 3), (1,), (1, 3)], ids=str)
    def test_layer_norm(self, axes, by_reciprocal):
        def function(x):
            d = x - x.reduce("mean", axes)
            root = sqrt(build(nn.PowOp, d, 2).reduce("mean", axes) + 0.25)
            return d * (1 / root) if by_reciprocal else d / root

        ops, y = rewritten("recognize", function, IMAGE)
        assert ("layer_norm" in ops) == (axes in [(3,), (2, 3)])
        assert_close(y, numpy_layer_norm(IMAGE, 0.25, axes))

    @pytest.mark.parametrize("passes", ["recognize", "canonicalize,recognize"])
    @pytest.mark.parametrize("approximate", [False, True])
    @pytest.mark.parametrize(
        "combine",
        [lambda x, g: 0.5 * x * g, lambda x, g: x * g / 2, lambda x, g: g * 0.5 * x],
    )
    def test_gelu(self, passes, approximate, combine):
        def function(x):
            x = x * 3.0  # The argument is itself a product, which must not be taken apart.
            if approximate:
                cubic = x + 0.044715 * build(nn.PowOp, x, 3)
                return combine(x, 1 + build(nn.TanhOp, math.sqrt(2 / math.pi) * cubic))
            return combine(x, build(nn.ErfOp, x / math.sqrt(2)) + 1)

        ops, y = rewritten(passes, function, IMAGE)
        x = 3 * IMAGE.astype(float)
        if approximate:
            curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        else:
            curve = np.vectorize(math.erf)(x / math.sqrt(2))
        assert ops == ["mul", "gelu"]
        assert_close(y, x * (1 + curve) / 2, 1e-6, terms=1)


FOLLOWERS = {
    "per channel": (
        lambda y: y * constant(SCALE[:, None, None]),
        lambda y: y * SCALE[:, None, None],
    ),
    "per column": (lambda y: y * constant(SCALE), lambda y: y * SCALE),
    "scalar": (lambda y: relu(y - 0.5), lambda y: np.maximum(y - 0.5, 0)),
    "batch norm": (batch_norm, numpy_batch_norm),
    "concat": (lambda y: build(nn.ConcatOp, y, -y, axis=1), lambda y: np.concatenate([y, -y], 1)),
    "pad": (
        lambda y: pad(y, (0, 1, 2, 0, 1, 0, 0, 3)),
        lambda y: np.pad(y, [(0, 1), (1, 0), (2, 0), (0, 3)]),
    ),
    "slice": (
        lambda y: build(
            nn.SliceOp, y, starts=(0, 5, 1, 0), sizes=(2, 3, 4, 2), steps=(1, -2, 1, 3)
        ),
        lambda y: y[:, ::-2, 1:, ::3],
    ),
    "reduce": (lambda y: y.reduce("mean", [1]), lambda y: y.mean(1, keepdims=True)),
    "softmax": (lambda y: build(nn.SoftmaxOp, y, axis=1), lambda y: numpy_softmax(y, 1)),
}


class TestLayout:
    @pytest.mark.parametrize("name", FOLLOWERS)
    def test_op_between_two_windows(self, name):
        function, reference = FOLLOWERS[name]
        ops, y = rewritten(
            "layout{lanes=1}", lambda x: max_pool(function(conv(x, FILTERS, pad=1)), 2), IMAGE
        )
        assert "transpose" not in ops[ops.index("conv") : ops.index("max_pool")]
        assert_close(y, numpy_max_pool(reference(numpy_conv(IMAGE, FILTERS, pad=1)), 2))

    @pytest.mark.parametrize("space", [(7,), (5, 6), (3, 4, 5)], ids=str)
    def test_uneven_padding_in_memory(self, space):
        x, w = normal(2, 3, *space), normal(3, 3, *[2] * len(space))
        pads = (1, 0, 2, 3, 0, 1)[: 2 * len(space)]
        ops, y = rewritten("layout{lanes=1}", lambda x: conv(conv(x, w, pad=pads), w, pad=pads), x)
        assert ops.count("pad") == 2
        assert_close(y, numpy_conv(numpy_conv(x, w, pad=pads), w, pad=pads))

    def test_images_of_different_ranks_meet(self):
        line = normal(4, 5, 6)
        _, y = rewritten(
            "layout{lanes=1}", lambda x, z: max_pool(x, 1) - max_pool(z, 1), IMAGE, line
        )
        np.testing.assert_array_equal(y, IMAGE - line)


def test_pass_order_does_not_change_the_values_or_lose_a_source():
    module = traced(lambda x: max_pool(relu(batch_norm(conv(x, FILTERS, pad=1))), 2), IMAGE)
    names = op_names(module)
    for op in tensor_ops(module):
        if not isinstance(op, nn.ConstantOp):
            op.location = provenance.location_of([op.name.removeprefix("nn.")])
    expected = numpy_max_pool(np.maximum(numpy_batch_norm(numpy_conv(IMAGE, FILTERS, pad=1)), 0), 2)
    for passes in itertools.permutations(["fold", "canonicalize", "layout{lanes=1}", "fuse"]):
        result = optimized(module, passes)
        assert {*provenance.sources(*tensor_ops(result))} == {*names}, passes
        assert {"batch_norm", "mul", "add", "sub"}.isdisjoint(op_names(result)), passes
        assert_close(run(result, IMAGE), expected)


def test_a_spelled_out_log_softmax_keeps_a_small_result():
    def function(x):
        shifted = x - x.reduce("max", [1])
        return shifted - build(nn.LogOp, exp(shifted).reduce("sum", [1]))

    x = np.array([[-3, -22, -25], [1, -2, 0.5]], np.float32)
    ops, y = rewritten("recognize", function, x)
    assert "log1p" in ops
    np.testing.assert_allclose(y, np.log(numpy_softmax(x)), rtol=1e-5)


def test_layout_follows_a_models_own_transpose():
    def function(x):
        return max_pool(relu(x.transpose([0, 3, 1, 2]) * constant(SCALE.reshape(6, 1, 1))), 2)

    ops, y = rewritten("layout{lanes=1}", function, IMAGE)
    assert ops == ["mul", "relu", "max_pool", "transpose"]
    assert_close(y, numpy_max_pool(np.maximum(IMAGE * SCALE, 0).transpose(0, 3, 1, 2), 2))


@pytest.mark.parametrize("level", [1, 3])
def test_an_exact_count_is_scaled_after_its_sum_if_it_is_then_compared(level):
    mask, ones = np.float32(normal(1, 7, 9, 9) > -2.5), np.ones((2, 7, 3, 3), np.float32)
    module = traced(lambda x: conv(x, ones) / 63 >= 1, mask)
    assert op_names(optimized(module, "fold")) == ["conv", "div", "less_equal"]
    np.testing.assert_array_equal(nnopt.compile(module, level)(mask), numpy_conv(mask, ones) == 63)
    assert op_names(optimized(traced(lambda x: conv(x, ones) / 63, mask), "fold")) == ["conv"]
