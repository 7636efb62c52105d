"""Products in int16 are about as accurate as TF32, cannot overflow, and keep special values."""

import numpy as np
import pytest
from gpu_target import gpu_target
from ir_text import normal, op_names, optimized, tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import BY_NAME
from nnopt.dialects.nn.builder import build, constant
from nnopt.transforms.int16_weights import rounded_weights

EVERYWHERE = "int16-products{everywhere=true crossed=false}"
CROSSED = "int16-products{everywhere=true crossed=true}"
VNNI = "x86-64-v4-vnni"


def dense(weights, rows="n"):
    return traced(lambda x: x @ constant(weights), tensor(rows, len(weights)))


def convolution(weights, *image, stride=1, groups=1):
    half = weights.shape[-1] // 2
    window = {"strides": (stride,) * 2, "pads": (half,) * 4, "dilations": (1, 1), "groups": groups}
    return traced(
        lambda x: build(nn.ConvOp, x, constant(weights), channels_last=True, **window),
        tensor(*image),
    )


def attention(*shapes):
    def attend(q, k, v, mask):
        return build(nn.SoftmaxOp, q @ k.move_axis(-1, -2) + mask, axis=2) @ v

    return traced(attend, *(tensor(*shape) for shape in shapes))


def in_int16(module, step=EVERYWHERE, **options):
    model = nnopt.compile(optimized(module, step), **options)
    assert any("int16" in kernel.name for kernel in model.kernels)
    return model


def decibels(got, wanted):
    """Gives the signal-to-noise ratio of each row."""
    return 10 * np.log10((wanted**2).sum(-1) / ((got - wanted) ** 2).sum(-1))


@pytest.fixture(scope="module", params=[(77, EVERYWHERE), (128, CROSSED)], ids=["plain", "crossed"])
def layer(request):
    depth, step = request.param
    weights = normal(depth, 50)
    weights[3, :5] = 1e-9, -1e-9, 0, 1e-30, -1e-30
    return in_int16(dense(weights), step), weights.astype(np.float64)


@pytest.mark.parametrize("scale", [1, 1e-20, 1e-36, 1e20, 4e36])
def test_any_magnitude_is_as_accurate(layer, scale):
    model, w = layer
    x = normal(9, len(w)) * np.float32(scale)
    assert decibels(model(x), x @ w).min() > 72


def test_subnormal_rows_are_not_flushed(layer):
    model, w = layer
    x = normal(4, len(w)) * np.float32(1e-41)
    assert decibels(model(x), x @ w).min() > 60


def test_special_rows_keep_their_meaning_and_spoil_no_others(layer):
    model, w = layer
    ordinary = normal(7, len(w))
    x = ordinary.copy()
    x[0], x[1, 9], x[2, 3], x[3, 3], x[4] = 0, np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        wanted = (x[:, :, None] * w).sum(1)
    got = model(x)
    np.testing.assert_array_equal(got[:5], wanted[:5])
    assert not np.signbit(got[0]).any()
    np.testing.assert_array_equal(got[5:], model(ordinary)[5:])
    np.testing.assert_array_equal(got[6:], model(x[6:]))


def test_an_outlier_that_meets_tiny_weights_costs_nothing():
    x, w = normal(6, 256), normal(256, 64)
    x[:, 7], w[7], x[:, 8], w[8] = 1e5, w[7] * 1e-5, 1e30, 0
    assert decibels(in_int16(dense(w))(x), x @ w.astype(np.float64)).min() > 70


@pytest.mark.parametrize("depth", [2, 3072, 7001])
def test_rows_parallel_to_a_column_do_not_overflow(depth):
    w = np.where(normal(depth, 1) > 0, 1, -1) * (1 + abs(normal(depth, 16)) / 1000)
    w[:2] = abs(w[:2]) * [[1], [-1]]
    w = w.astype(np.float32)
    x = np.concatenate([w.T, -w.T])
    np.testing.assert_allclose(in_int16(dense(w))(x), x @ w.astype(np.float64), rtol=1e-3)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_crossed_elements_do_not_overflow(target):
    """The largest elements of rows and of columns meet in every pairing, and with either sign."""
    w = normal(64, 128) / 8 + np.concatenate([np.eye(64), -np.eye(64)], 1).astype(np.float32)
    x = np.concatenate([np.eye(64), -np.eye(64)]).astype(np.float32)
    module = optimized(dense(w), CROSSED)
    assert "crossed_matmul" in op_names(module)
    model = nnopt.compile(module, target=gpu_target() if target == "gpu" else target)
    for got in (model(x), *nnopt.evaluate(module, {"x0": x}).values()):
        np.testing.assert_allclose(got, x @ w, atol=5e-4)


@pytest.mark.parametrize("length", [1, 5, 1000, nn.LONGEST_ROW])
def test_rounding_keeps_norms_within_their_bounds(length):
    sizes = np.geomspace(1e-45, 3e38, 150)[:, None]
    rows = np.concatenate([sizes * np.ones(length), sizes * np.tanh(normal(150, length))])
    rows = rows.astype(np.float32)
    scale = nnopt.compile(traced(lambda x: build(nn.ScaleRowsOp, x), rows))
    assert (scale(rows)[:, :-2].astype(np.int64) ** 2).sum(1).max() <= nn.ROW_NORM**2
    pairs, _ = rounded_weights(rows[abs(rows).max(1) < 1e12].T[None], np.ones(length, np.float32))
    assert (pairs.astype(np.int64) ** 2).sum((1, 3)).max() <= nn.COLUMN_NORM**2


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_pixel_reaches_only_the_results_that_see_it(target):
    w, ordinary = normal(24, 19, 3, 3), normal(2, 9, 8, 19)
    model = in_int16(
        convolution(w, 2, 9, 8, 19), target=gpu_target() if target == "gpu" else target
    )
    windows = np.lib.stride_tricks.sliding_window_view
    padded = np.pad(ordinary, [(0, 0), (1, 1), (1, 1), (0, 0)]).astype(np.float64)
    wanted = np.einsum("nhwkij,ckij->nhwc", windows(padded, (3, 3), (1, 2)), w)
    assert decibels(model(ordinary), wanted).min() > 72
    x = ordinary.copy()
    x[0, 2, 2, 5], x[0, 7, 6] = np.nan, 1e30
    is_changed = np.zeros(wanted.shape, bool)
    is_changed[0, 1:4, 1:4] = is_changed[0, 6:9, 5:8] = True
    np.testing.assert_array_equal(model(x) != model(ordinary), is_changed)
    assert np.isnan(model(x)).sum() == 9 * 24


@pytest.fixture(scope="module")
def masked_attention():
    return in_int16(attention(*[(2, 401, 32)] * 3, (2, 1, 401)))


def attention_inputs(masked=-np.inf):
    q, k, v = normal(3, 2, 401, 32)
    mask = np.zeros((2, 1, 401), np.float32)
    mask[..., 300:] = masked
    return q / 6, k, v, mask


def attended(q, k, v, mask):
    scores = q.astype(np.float64) @ k.swapaxes(1, 2) + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(("masked", "key"), [(-np.inf, 1e35), (-3e38, 1e30), (-1e4, 100)])
def test_attention_is_one_kernel_and_ignores_masked_keys(masked_attention, masked, key):
    assert "attention_int16" in [kernel.name for kernel in masked_attention.kernels]
    q, k, v, mask = attention_inputs(masked)
    k[..., 3], v[..., 3] = k[..., 3] * 1e-9, v[..., 3] * 1e-9
    got = masked_attention(q, k, v, mask)
    assert decibels(got, attended(q, k, v, mask)).min() > 60
    k[:, 300:, :9], v[:, 300:, :9] = key, -3e38
    np.testing.assert_array_equal(masked_attention(q, k, v, mask), got)


@pytest.mark.parametrize("factor", [30, 1e3, 1e-3, 1e12, 1e-12])
@pytest.mark.parametrize("channels", [5, slice(16), slice(None)], ids=["one", "half", "all"])
@pytest.mark.parametrize("of", ["keys", "values"])
def test_attention_evens_out_its_channels(masked_attention, of, channels, factor):
    q, k, v, mask = attention_inputs()
    (k if of == "keys" else v)[0, :300, channels] *= factor
    q[0, :, channels] /= factor if of == "keys" else 1
    got, wanted = masked_attention(q, k, v, mask), attended(q, k, v, mask)
    assert decibels(got.swapaxes(1, 2), wanted.swapaxes(1, 2)).min() > 60


@pytest.mark.parametrize("channels", [5, slice(None)], ids=["element", "row"])
def test_outliers_of_a_key_that_gets_no_attention_cost_nothing(masked_attention, channels):
    q, k, v, mask = attention_inputs()
    k[:, 7, channels] *= 1e6
    v[:, 7, channels] *= 1e6
    q[..., 5], k[:, 7, 5] = 0.2, -1e8
    got, wanted = masked_attention(q, k, v, mask), attended(q, k, v, mask)
    assert decibels(got.swapaxes(1, 2), wanted.swapaxes(1, 2)).min() > 60


def test_a_mask_that_differs_between_queries_stays_float():
    module = optimized(attention(*[(2, 50, 16)] * 3, (50, 50)), EVERYWHERE)
    assert "scaled_matmul" not in op_names(module)


def test_a_value_that_is_not_finite_spoils_only_its_column():
    q, k, v = normal(3, 2, 50, 16)
    mask = np.zeros((1, 50), np.float32)
    mask[0, 40:45], mask[0, 45:] = np.finfo(np.float32).min, -np.inf
    v[0, 3, :4], v[0, 4, 2:5], v[0, 47, 5] = np.inf, (np.inf, -np.inf, -np.inf), np.nan
    powers = np.exp(q.astype(np.float64) / 4 @ k.swapaxes(1, 2) + mask)
    with np.errstate(invalid="ignore"):
        wanted = np.einsum("hqk,hkc->hqc", powers / powers.sum(-1, keepdims=True), v)
    got = in_int16(attention(q.shape, k.shape, v.shape, mask.shape))(q / 4, k, v, mask)
    np.testing.assert_allclose(got, wanted, atol=1e-3)


def _with(value):
    weights = normal(64, 64)
    weights[3, 4] = value
    return weights


@pytest.mark.parametrize(
    "weights",
    [
        _with(np.nan),
        _with(np.inf),
        _with(1e30),
        abs(normal(64, 64)),
        np.rint(3 * normal(64, 64)),
        normal(64, 64) * np.kron(np.eye(8), np.ones((8, 8))).astype(np.float32),
        np.zeros((64, 64), np.float32),
    ],
    ids=["nan", "infinite", "huge", "one sign", "whole numbers", "sparse", "zeros"],
)
def test_unsuitable_weights_stay_float(weights):
    assert op_names(optimized(dense(weights), EVERYWHERE)) == ["matmul"]


@pytest.mark.parametrize("channel", [6, 7, 8])
def test_a_weight_that_dwarfs_its_column_stays_float(channel):
    w = normal(256, 64)
    w[channel, 3] = 1e5
    assert op_names(optimized(dense(w), EVERYWHERE)) == ["matmul"]
    layer = convolution(w.T.reshape(64, 256, 1, 1), 1, 4, 4, 256)
    assert op_names(optimized(layer, EVERYWHERE)) == ["conv"]


def test_tiny_columns_keep_their_digits():
    x, w = normal(5, 64), normal(64, 32) * np.geomspace(1e-38, 1e2, 32, dtype=np.float32)
    errors = abs(in_int16(dense(w))(x) - x @ w.astype(np.float64))
    assert (errors < 1e-2 * abs(w).max(0)).all()


def int16_layers(module, target=VNNI, **options):
    report = nnopt.inspect(module, target=target, precision="high", **options)
    return [op["op"] for x in report["kernels"] for op in x["ops"] if "scaled" in op["op"]]


def test_the_cost_model_takes_only_layers_that_gain():
    assert int16_layers(dense(normal(256, 256), 64)) == ["scaled_matmul"]
    assert int16_layers(dense(normal(256, 256), 64), "x86-64-v3") == ["scaled_matmul"]
    assert int16_layers(convolution(normal(64, 64, 3, 3), 1, 28, 28, 64, stride=2))
    for target in ("x86-64-v4", "aarch64"):
        assert not int16_layers(dense(normal(256, 256), 64), target)
    assert not int16_layers(dense(normal(16, 16), 8))
    assert not int16_layers(dense(normal(256, 4), 64))
    assert not int16_layers(convolution(normal(64, 1, 3, 3), 1, 28, 28, 64, groups=64))


def test_only_long_attention_without_a_causal_mask_gains():
    def products(length, mask_rows):
        return int16_layers(attention(*[(2, length, 64)] * 3, (mask_rows, length)))

    assert products(1024, 1) == ["scaled_matmul"] * 2
    assert products(1024, 1024) == products(128, 1) == products("n", 1) == []


def test_float16_weights_become_int16():
    half = normal(256, 256).astype(BY_NAME["f16"])
    module = traced(lambda x: x @ constant(half).cast(x.dtype), tensor(64, 256))
    assert int16_layers(module) == ["scaled_matmul"]


def test_it_is_never_the_default():
    assert nnopt.inspect(dense(normal(256, 256), 64), target=VNNI)["int16_layers"] == []


def test_a_stored_model_says_what_runs_in_int16(tmp_path):
    module = dense(normal(256, 256), 64)
    for op in module.walk():
        op.location = provenance.location_of(["layer"])
    nnopt.compile(optimized(module, EVERYWHERE), precision="high").save(tmp_path / "model.nnx")
    report = nnopt.inspect(tmp_path / "model.nnx")
    assert (report["int16_layers"], report["build"]["precision"]) == (["layer"], "high")
    nnopt.compile(tmp_path / "model.nnx", opt_level=1).save(tmp_path / "again.nnx")
    assert nnopt.inspect(tmp_path / "again.nnx")["build"]["precision"] == "high"


def test_verify_knows_the_tolerance():
    x, w = normal(20, 128), normal(128, 96)
    x[:, 7], w[7] = 1e4, w[7] * 1e-4
    passes = [EVERYWHERE, "fuse", "schedule"]
    module = dense(w)
    for op in module.walk():
        op.location = provenance.location_of(["layer"])
    assert nnopt.verify(module, {"x0": x}, passes=passes)["problem"] is None
    assert nnopt.verify(optimized(module, EVERYWHERE), {"x0": x})["problem"] is None
    wrong = {name: y * 1.05 for name, y in nnopt.evaluate(module, {"x0": x}).items()}
    assert not nnopt.verify(module, {"x0": x}, wrong, passes=passes)["ok"]


def test_onnx_says_why_it_has_no_form(tmp_path):
    with pytest.raises(nnopt.UnsupportedError, match="int16-products"):
        nnopt.save(optimized(dense(normal(64, 32)), EVERYWHERE), tmp_path / "model.onnx")
