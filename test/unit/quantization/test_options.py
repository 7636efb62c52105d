"""What each choice of `nnopt.quantize` does. The float results come from onnxruntime."""

import numpy as np
import pytest
from onnx_graph import Graph, f32, i64
from oracles import run_onnxruntime
from photographs import snr
from quantized import assert_compiles_exactly, dense, float_ops, products, residual_cnn, snr_of

import nnopt
from nnopt.dialects import nn, storage

RANDOM = np.random.default_rng(0)
HEAVY_TAILS = f32(RANDOM.laplace(size=(50_000, 4)))
WEIGHTS = f32(RANDOM.standard_normal((4, 3)))


def quantized(g, **options):
    return nnopt.quantize(g.model(), g.feeds, **options)


def tensors(module):
    return {x.name: x for x in nnopt.quantization_report(module).tensors}


def reasons(module):
    return {x.name: x.reason for x in nnopt.quantization_report(module).float_layers}


def test_every_kind_of_layer_is_in_integers_at_any_batch_size():
    g = residual_cnn()
    module = nnopt.load(g.model())
    before = storage.to_text(module)
    small = nnopt.quantize(module, [g.feeds])
    assert storage.to_text(module) == before
    assert not float_ops(small)
    assert snr_of(small, g, {"x": g.normal(50, 3, 8, 8)}) > 33
    assert_compiles_exactly(small, {"x": 3 * g.normal(3, 3, 8, 8)}, levels=range(4))


def test_minmax_spans_the_data():
    x = tensors(quantized(dense(WEIGHTS, HEAVY_TAILS)))["x"]
    low, high = HEAVY_TAILS.min(), HEAVY_TAILS.max()
    assert (x.low, x.high) == (low, high)
    assert x.scale == pytest.approx((high - low) / 255)
    assert x.zero_point == round(-low / x.scale) - 128


@pytest.mark.parametrize("growing", [False, True])
def test_percentiles_agree_with_numpy_in_any_order(growing):
    data = HEAVY_TAILS[np.abs(HEAVY_TAILS).max(1).argsort()] if growing else HEAVY_TAILS
    x = tensors(quantized(dense(WEIGHTS, data), method="percentile", percentile=99))["x"]
    low, high = np.percentile(data, [1, 99])
    assert x.scale == pytest.approx((high - low) / 255, rel=0.01)


def test_mse_has_the_least_error_of_any_range():
    def error(scale, zero_point):
        codes = np.clip(np.rint(HEAVY_TAILS / scale) + zero_point, -128, 127)
        return np.mean((HEAVY_TAILS - (codes - zero_point) * scale) ** 2)

    x = tensors(quantized(dense(WEIGHTS, HEAVY_TAILS), method="mse"))["x"]
    searched = min(error(reach / 127, 0) for reach in np.linspace(4, 14, 41))
    assert error(x.scale, x.zero_point) < 1.01 * searched
    assert x.scale < 0.95 * np.ptp(HEAVY_TAILS) / 255


def test_weights_have_a_scale_for_each_channel_unless_told():
    g = dense(WEIGHTS * [1, 10, 100], HEAVY_TAILS[:20])
    largest = np.abs(WEIGHTS * [1, 10, 100]).max(0)
    assert tensors(quantized(g))["c0"].scale == pytest.approx(largest / 127)
    assert tensors(quantized(g, per_channel=False))["c0"].scale == pytest.approx(largest[2] / 127)


def test_equalisation_rescues_channels_of_unequal_range():
    g = Graph("uneven")
    spread = f32(np.geomspace(0.03, 30, 8))
    x = g.input("x", g.normal(8, 3, 6, 6))
    hidden = g.op("Relu", g.op("Conv", x, g.normal(8, 3, 3, 3) * spread[:, None, None, None]))
    g.output("y", "Conv", hidden, g.normal(4, 8, 1, 1) / spread[:, None, None])
    plain, even = (snr_of(quantized(g, per_channel=False, equalize=x), g) for x in (False, True))
    assert plain < 15 < 30 < even


def test_bias_correction_removes_the_mean_error_of_the_weights():
    g = Graph("drift")
    x = g.input("x", g.uniform(0.9, 1, 64, 16, 5, 5))
    g.output("y", "Conv", x, g.normal(6, 8, 3, 3), pads=[1] * 4, group=2)
    exact = run_onnxruntime(g.model(), g.feeds)["y"]

    def drift(module):
        return np.abs((nnopt.evaluate(module, g.feeds)["y"] - exact).mean((0, 2, 3))).max()

    assert drift(quantized(g)) < drift(quantized(g, correct_bias=False)) / 10


@pytest.mark.parametrize("reader", ["Gelu", "Sigmoid", "residual"])
def test_no_codes_are_spent_on_values_that_the_reader_cannot_tell_apart(reader):
    g = Graph("flat", opset=20)
    x = g.input("x", g.uniform(-1, 1, 200, 4))
    wide = g.op("Gemm", x, WEIGHTS @ g.normal(3, 4) / 2, f32([0, 0, 0, -80]), name="wide")
    read = g.op("Relu", g.op("Add", wide, x)) if reader == "residual" else g.op(reader, wide)
    g.output("y", "MatMul", read, g.normal(4, 4))
    narrow = quantized(g)
    narrow_snr = snr_of(narrow, g)
    g.output("z", "MatMul", wide, g.normal(4, 4))  # This reader needs the whole range.
    whole = quantized(g)
    assert 255 * tensors(narrow)["wide"].scale < 20 < 80 < 255 * tensors(whole)["wide"].scale
    assert narrow_snr > snr_of(whole, g) + 10
    assert nnopt.quantization_report(narrow).layers[0].snr_alone > 35


@pytest.mark.parametrize(
    ("names", "integer"),
    [
        ("norm", [False, True, True, True]),
        (["block.*", "y"], [True, False, False, False]),
        (["sum"], [True] * 4),
    ],
)
def test_layers_kept_in_float_by_name(names, integer):
    g = residual_cnn()
    small = quantized(g, keep_float=names)
    assert products(small) == integer
    assert list(reasons(small).values()).count("it was named") == max(integer.count(False), 1)
    assert snr_of(small, g) > 33


def test_an_error_budget_keeps_only_the_noisy_layer_in_float():
    g = Graph("outlier")
    spread = f32([1, 1, 1, 1, 1, 1, 1, 300])
    x = g.input("x", g.normal(64, 8) * spread)
    x = g.op("Relu", g.op("MatMul", x, g.normal(8, 8) / spread[:, None], name="first"))
    g.output("y", "MatMul", g.op("Relu", g.op("MatMul", x, g.normal(8, 8))), g.normal(8, 8))
    assert snr_of(quantized(g), g) < 10
    small = quantized(g, min_snr=30)
    assert snr_of(small, g) >= 30
    assert products(small) == [False, True, True]
    assert "too noisy for 30 dB" in reasons(small)["first"]
    with pytest.raises(nnopt.UsageError, match="90 dB is out of reach"):
        quantized(g, min_snr=90, io="int8")


def test_the_reported_ratios_are_those_of_the_results():
    g = Graph("two")
    x = g.input("x", g.normal(30, 16))
    first, second = g.normal(16, 12), g.normal(12, 5)
    g.output("y", "MatMul", g.op("Relu", g.op("MatMul", x, first, name="hidden")), second)
    small = quantized(g, correct_bias=False)
    report, known = nnopt.quantization_report(small), tensors(small)

    def rounded(values, name):
        scale, zero_point = f32(known[name].scale), known[name].zero_point
        return (np.clip(np.rint(values / scale) + zero_point, -128, 127) - zero_point) * scale

    hidden = np.maximum(g.feeds["x"] @ first, 0)
    noisy = rounded(np.maximum(rounded(g.feeds["x"], "x") @ rounded(first, "c0"), 0), "t1")
    alone, accumulated = (rounded(x, "t1") @ rounded(second, "c1") for x in (hidden, noisy))
    expected = [*[snr(hidden, noisy)] * 2, *(snr(hidden @ second, y) for y in (alone, accumulated))]
    got = [ratio for x in report.layers for ratio in (x.snr_alone, x.snr_accumulated)]
    assert got == pytest.approx(expected, abs=0.05)
    assert report.outputs[0].snr == pytest.approx(snr_of(small, g), abs=0.05)


def test_integer_only_has_no_float_in_it():
    g = residual_cnn()
    g.output("shares", "Softmax", "y")
    small = quantized(g, integer_only=True, io="int8")
    assert all(op.type.dtype.kind in "iu" for op in small.walk() if isinstance(op, nn.TensorOp))
    assert_compiles_exactly(small, {"x": g.integers(-128, 127, np.int8, 5, 3, 8, 8)}, (0, 3))
    assert snr_of(quantized(g, integer_only=True), g) > 30


def test_integer_only_prelu_and_argmax():
    g = Graph("classifier")
    x = g.op("Conv", g.input("x", g.normal(50, 3, 4, 4)), g.normal(6, 3, 3, 3))
    scores = g.op("Conv", g.op("PRelu", x, g.normal(6, 1, 1)), g.normal(5, 6, 2, 2))
    g.output("label", "ArgMax", g.output("y", "Flatten", scores), axis=1, keepdims=0)
    small = quantized(g, integer_only=True, io="int8")
    assert all(op.type.dtype.kind != "f" for op in small.walk() if isinstance(op, nn.TensorOp))
    model = nnopt.compile(small, 0)
    codes, labels = model(model.inputs[0].quantize(g.feeds["x"]))
    assert snr(run_onnxruntime(g.model(), g.feeds)["y"], model.outputs[0].dequantize(codes)) > 30
    np.testing.assert_array_equal(labels, codes.argmax(1))


def test_integer_only_takes_pixels_as_bytes_and_the_larger_of_two_tensors():
    g = Graph("maxout")
    pixels = g.op("Cast", g.input("x", g.integers(0, 255, np.uint8, 40, 4)), to=1)
    x = g.op("Sub", g.op("Div", pixels, f32(255)), f32(0.5))
    g.output("y", "Max", g.op("MatMul", x, WEIGHTS), g.op("MatMul", x, g.normal(4, 3) / 2))
    small = quantized(g, integer_only=True)
    assert not float_ops(small)
    assert snr_of(small, g) > 35
    assert_compiles_exactly(small, g.feeds, (1,))


def test_integer_only_rms_norm():
    g = Graph("normed")
    x = g.op("MatMul", g.input("x", g.normal(40, 8)), g.normal(8, 16))
    mean_square = g.op("ReduceMean", g.op("Mul", x, x), axes=[-1])
    g.output("y", "Div", x, g.op("Sqrt", g.op("Add", mean_square, f32(1e-5))))
    small = quantized(g, integer_only=True)
    assert not float_ops(small)
    assert snr_of(small, g) > 25


def test_integer_only_names_a_layer_that_needs_floats():
    g = dense(WEIGHTS, HEAVY_TAILS[:8])
    g.output("normed", "LayerNormalization", g.op("Tanh", "y"), g.normal(3))
    with pytest.raises(nnopt.UnsupportedError, match=r"'normed'.*without floating point"):
        quantized(g, integer_only=True)


def test_codes_at_the_interface():
    g = residual_cnn()
    model = nnopt.compile(quantized(g, io="int8"))
    (x,), (y,), image = model.inputs, model.outputs, g.feeds["x"]
    assert (x.dtype, y.dtype, x.encoding.layout) == (np.int8, np.int8, "NCHW")
    scale, zero_point = np.float32(x.encoding.scale), x.encoding.zero_point
    assert np.abs(x.dequantize(x.quantize(image)) - image).max() <= scale * 0.501
    exact = run_onnxruntime(g.model(), g.feeds)["y"]
    assert snr(exact, y.dequantize(model(x.quantize(image)))) > 33
    for floats in (image, np.rint(image)):
        with pytest.raises(nnopt.InputError, match=f"scale {scale!s}, zero point {zero_point}"):
            model(floats)


def test_every_input_and_output_states_its_grid(tmp_path):
    g = Graph("moved")
    x = g.input("x", g.normal(8, 2, 2))
    g.output("y", "MatMul", g.op("Flatten", x), WEIGHTS)
    g.output("same", "Identity", x)
    g.output("turned", "Transpose", g.input("z", g.normal(8, 3)))
    g.input("unused", g.normal(8, 1))
    small = quantized(g, io="int8")
    assert min(x.snr for x in nnopt.quantization_report(small).outputs) > 35
    model, exact = nnopt.compile(small, 0), run_onnxruntime(g.model(), g.feeds)
    codes = model.run({x.name: x.quantize(g.feeds[x.name]) for x in model.inputs})
    assert min(snr(exact[y.name], y.dequantize(codes[y.name])) for y in model.outputs) > 35
    nnopt.save(small, tmp_path / "small.onnx")
    again = nnopt.compile(tmp_path / "small.onnx", 0)
    assert again.inputs[0].encoding == model.inputs[0].encoding


def test_a_transformer_block_with_an_embedding():
    g = Graph("block", opset=20)
    ids = g.input("ids", g.integers(0, 199, np.int64, 4, 9), ["n", "length"])
    table = g.normal(200, 16) * g.uniform(0.1, 1, 200, 1)
    x = g.op("LayerNormalization", g.op("Gather", table, ids), g.normal(16), name="norm")
    q, k, v = (g.op("MatMul", x, g.normal(16, 16) / 6) for _ in range(3))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 2, 1]), name="scores")
    x = g.op("Add", x, g.op("MatMul", g.op("Softmax", scores, name="shares"), v))
    hidden = g.op("Gelu", g.op("Add", g.op("MatMul", x, g.normal(16, 32) / 4), g.normal(32)))
    g.output("y", "MatMul", hidden, g.normal(32, 16))
    small, feeds = quantized(g, activations="static"), {"ids": i64([[5, 0, 199, 7, -3]])}
    report = nnopt.quantization_report(small)
    assert sum(products(small)) == 5
    assert {"norm", "scores", "shares"} <= reasons(small).keys()
    assert report.weight_bytes_after < report.weight_bytes_before / 3
    assert snr_of(small, g, feeds) > 27
    assert snr(nnopt.evaluate(small, feeds)["y"], nnopt.compile(small).run(feeds)["y"]) > 45


DEGENERATE = {
    "inputs of zero": (WEIGHTS, np.zeros((4, 4)), [1, -2, 3]),
    "constant inputs": (WEIGHTS, np.full((4, 4), 2.5), [1, -2, 3]),
    "a dead channel": (WEIGHTS * [1, 0, 1], HEAVY_TAILS[:9], [0, 2, 0]),
    "a nearly dead channel": (WEIGHTS * [1, 1e-30, 1], HEAVY_TAILS[:9], [0, 2, 0]),
    "weights of zero": (WEIGHTS * 0, HEAVY_TAILS[:9], [1, -2, 3]),
    "tiny inputs": (WEIGHTS, HEAVY_TAILS[:9] * 1e-38, [1, -2, 3]),
    "huge inputs": (WEIGHTS, HEAVY_TAILS[:9] * 1e30, [1, -2, 3]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "mse", "integer_only": True}, {"method": "percentile", "per_channel": False}],
    ids=["minmax", "mse", "percentile"],
)
@pytest.mark.parametrize("case", DEGENERATE.values(), ids=DEGENERATE.keys())
def test_degenerate_tensors(case, options):
    g = dense(*case)
    assert snr_of(quantized(g, **options), g) > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "entropy"}, "minmax, percentile, mse"),
        ({"percentile": 0.999}, "above 50"),
        ({"keep_float": ["stme"]}, "did you mean 'stem'"),
        ({"keep_float": "stem", "integer_only": True}, "choose one"),
        ({"io": "uint8"}, "float or int8"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(nnopt.UsageError, match=message):
        quantized(residual_cnn(), **options)


def test_a_model_is_quantized_only_once():
    g = dense(WEIGHTS, HEAVY_TAILS[:8])
    with pytest.raises(nnopt.ModelError, match="quantized already"):
        nnopt.quantize(quantized(g), g.feeds)
