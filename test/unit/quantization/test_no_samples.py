"""Dynamic quantization: int8 and int4 with no samples, and the dense layers of a transformer."""

import json

import numpy as np
import onnx
import pytest
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime
from photographs import snr
from quantized import dense, products, residual_cnn, snr_of

import nnopt
from nnopt.dialects import nn

RNG = np.random.default_rng(0)


def transformer(width=128):
    """One block, whose norm gives two channels 30 times the others' range."""
    g = Graph("block", opset=20)
    ids = g.input("ids", g.integers(0, 1999, np.int64, 2, 9), ["n", "length"])
    types = g.input("types", g.integers(0, 1, np.int64, 2, 9), ["n", "length"])
    words = g.op("Gather", g.normal(2000, width), ids, name="words")
    x = g.op("Add", words, g.op("Gather", g.normal(2, width), types, name="kinds"))
    gains = f32(np.where(np.isin(np.arange(width), (5, 77)), 30, 1))
    x = g.op("LayerNormalization", x, gains, name="norm")
    q, k, v = (
        g.op("MatMul", x, g.normal(width, width) / gains[:, None] ** 0.5 / 40, name=name)
        for name in "qkv"
    )
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 2, 1]), name="scores")
    mixed = g.op("MatMul", g.op("Softmax", scores), v, name="mixed")
    hidden = g.op("Gelu", g.op("Add", g.op("MatMul", mixed, g.normal(width, 64)), g.normal(64)))
    g.output("y", "MatMul", hidden, g.normal(64, 24))
    return g


def packed(module):
    return nn.Graph.of(module).ops(nn.PackedMatmulOp)


def reasons(module):
    return {x.name: x.reason for x in nnopt.quantization_report(module).float_layers}


def test_a_transformer_needs_no_samples():
    g = transformer()
    small = nnopt.quantize(g.model())
    report = nnopt.quantization_report(small)
    assert (report.products, report.integer_products, report.dynamic_layers) == (7, 5, 6)
    assert list(reasons(small)) == ["kinds", "scores", "mixed"]
    assert report.weight_bytes_after < 0.27 * report.weight_bytes_before
    assert "no samples: ratios measured on 1 synthetic input" in report.text()
    assert report.outputs[0].snr == pytest.approx(snr_of(small, g), abs=4)
    assert len(nn.Graph.of(small).ops(nn.QuantizeOp)) == 3  # q, k and v share one.
    exact = run_onnxruntime(g.model(), g.feeds)["y"]
    assert snr(exact, nnopt.compile(small).run(g.feeds)["y"]) > 24  # The outliers are severe.


def test_a_calibrated_transformer_gets_the_same_remedy():
    g = transformer()
    small, static = (nnopt.quantize(g.model(), g.feeds, activations=x) for x in ("auto", "static"))
    assert len(packed(small)) == 5
    assert not packed(static)
    assert snr_of(small, g) > snr_of(static, g) + 5
    assert nnopt.quantization_report(small).outputs[0].snr == pytest.approx(snr_of(small, g), 0.02)


def test_the_rotation_confines_an_outlier():
    x, weights = RNG.standard_normal((50, 256)), RNG.standard_normal((256, 40))
    x[:, [3, 200]], weights[[3, 200]] = 60, 0
    g = dense(weights, x)
    # Plain blocks of 128 have steps of 60/127, whose noise is 17.3 dB under a deviation of 1.
    assert snr_of(nnopt.quantize(g.model()), g) > 17.3 + 6


@pytest.mark.parametrize(
    ("depth", "weights", "block", "least"),
    [
        (128, "int8", 128, 40),
        (250, "int8", 128, 40),
        (192, "int8", 64, 40),
        (17, "int8", 16, 40),
        (128, "int4", 32, 21),
        (40, "int4", 16, 21),
    ],
)
def test_the_export_is_matmul_n_bits_and_reads_back(tmp_path, depth, weights, block, least):
    x, bias = RNG.integers(-200, 200, (30, depth)) / 64, RNG.standard_normal(33)
    g, path = dense(RNG.standard_normal((depth, 33)), x, bias), tmp_path / "small.onnx"
    nnopt.save(small := nnopt.quantize(g.model(), weights=weights), path)
    (node,) = (x for x in onnx.load(path).graph.node if x.op_type == "MatMulNBits")
    stated = {x.name: x.i for x in node.attribute}
    assert (stated["block_size"], stated["accuracy_level"]) == (block, 4)
    assert stated["bits"] == int(weights[3:])
    assert (
        snr(run_onnxruntime(g.model(), g.feeds)["y"], run_onnxruntime(path, g.feeds)["y"]) > least
    )
    assert snr_of(small, g) > least
    assert_same(nnopt.evaluate(path, g.feeds), nnopt.evaluate(small, g.feeds), atol=1e-4)
    assert nnopt.quantization_report(path) == nnopt.quantization_report(small)


def test_the_rotation_is_not_charged_with_the_products():
    g = dense(RNG.standard_normal((256, 40)), RNG.standard_normal((5, 256)))
    kernels = nnopt.inspect(nnopt.quantize(g.model()), shapes={"x": (5, 256)})["kernels"]
    assert max(kernels, key=lambda kernel: kernel["operations"])["name"] == "block_matmul"


def test_a_large_layer_is_evaluated_in_slices(monkeypatch):
    g = dense(RNG.standard_normal((128, 37)), RNG.standard_normal((5, 128)))
    small = nnopt.quantize(g.model())
    monkeypatch.setattr("nnopt.dialects.nn.interpreter.evaluation._MOST_CODES", 128 * 9)
    assert snr_of(small, g) > 40


def test_a_float16_model_is_quantized_whole():
    g = Graph("halves")
    rows = g.op("Gather", np.float16(g.normal(300, 32)), g.input("ids", i64([3, 299, 0])))
    g.output("y", "MatMul", rows, np.float16(g.normal(32, 20)))
    small = nnopt.quantize(g.model())
    assert nnopt.quantization_report(small).dynamic_layers == 2
    assert snr_of(small, g) > 38


def convolution():
    g = Graph("convolution")
    x = g.input("x", g.normal(6, 8, 5, 5), ["n", 8, 5, 5])
    g.output("y", "Conv", x, g.normal(7, 8, 3, 3), g.normal(7), pads=[1] * 4)
    return g


@pytest.mark.parametrize("kind", ["dense", "convolution"])
def test_rows_keep_their_meaning_and_do_not_disturb_each_other(kind):
    is_dense = kind == "dense"
    g = dense(RNG.standard_normal((256, 20)), RNG.random((6, 256))) if is_dense else convolution()
    model, x = nnopt.compile(nnopt.quantize(g.model())), g.feeds["x"].copy()
    before = model(x)
    x[0].flat[9], x[1].flat[9], x[2], x[3], x[4] = np.nan, -np.inf, 0, 1e30 * x[3], 1e-30 * x[4]
    y, exact = model(x), run_onnxruntime(g.model(), {"x": x})["y"]
    assert np.isnan(y[:2]).all()  # An infinity could have the wrong sign, which a ReLU would hide.
    np.testing.assert_array_equal(y[2], exact[2])
    assert min(snr(exact[row], y[row]) for row in (3, 4)) > 35
    np.testing.assert_array_equal(y[5], before[5])
    assert model(x[:0]).shape == (0, *y.shape[1:])


def test_convolutions_get_a_scale_for_each_image(tmp_path):
    g, path = residual_cnn(), tmp_path / "small.onnx"
    nnopt.save(small := nnopt.quantize(g.model()), path)
    assert products(small) == [True, False, False]
    assert "depthwise" in reasons(small)["block.deep"]
    assert "8 terms" in reasons(small)["block.point"]
    exact = run_onnxruntime(g.model(), g.feeds)["y"]
    assert snr(exact, nnopt.compile(small)(g.feeds["x"])) > 38
    assert snr(exact, run_onnxruntime(path, g.feeds)["y"]) > 38


@pytest.mark.parametrize(("floor", "zero_point"), [(0, -128), (-0.5, 0)])
def test_only_an_input_that_cannot_be_negative_is_unsigned(floor, zero_point):
    g = Graph("clamped")
    x = g.op("Clip", g.input("x", g.normal(2, 8, 6, 6)), f32(floor), f32(6))
    x = g.op("MaxPool", x, kernel_shape=[1, 2])
    g.output("y", "Conv", x, g.normal(7, 8, 3, 3), pads=[1] * 4)
    small = nnopt.quantize(g.model())
    assert [op.fill.data for op in nn.Graph.of(small).ops(nn.ConvOp)] == [zero_point]
    assert snr_of(small, g) > 38


def test_a_budget_keeps_layers_in_float_with_or_without_samples():
    g = transformer()
    for samples in (None, g.feeds):
        small = nnopt.quantize(g.model(), samples, weights="int4", min_snr=16)
        assert nnopt.quantization_report(small).outputs[0].snr >= 16
        assert 0 < len(packed(small)) < 5
        assert snr_of(small, g) > 14


def test_layers_in_branches_are_quantized_and_can_be_kept():
    g = Graph("branches")
    x, weights = g.input("x", g.normal(9, 32)), g.constant(g.normal(32, 32))
    first, second = g.inner("first"), g.inner("second")
    branches = {
        "then_branch": first.giving(first.op("MatMul", x, weights, name="taken")),
        "else_branch": second.giving(second.op("MatMul", second.op("Neg", x), weights, name="b")),
    }
    g.output("y", "If", g.input("flag", np.array(False)), **branches)
    small = nnopt.quantize(g.model())
    assert len({nn.constant_blob(op.codes) for op in packed(small)}) == 1 < len(packed(small))
    assert [x.name for x in nnopt.quantization_report(small).layers] == ["taken"]
    assert snr_of(small, g) > 40
    assert len(packed(nnopt.quantize(g.model(), keep_float="b"))) == 1


def test_a_model_that_refuses_synthetic_inputs_is_not_measured():
    g = Graph("picky")
    positions = g.op("Add", g.input("at", i64([-99, -98])), i64(100))
    g.output("y", "MatMul", g.op("Gather", g.normal(3, 32), positions), g.normal(32, 9))
    small = nnopt.quantize(g.model())
    report = nnopt.quantization_report(small)
    assert not report.outputs
    assert "no ratios, since the model fails on synthetic inputs" in report.text()
    assert snr_of(small, g) > 35
    with pytest.raises(nnopt.UsageError, match="an error budget needs samples here"):
        nnopt.quantize(g.model(), min_snr=30)
    measured = nnopt.quantize(g.model(), [g.feeds], activations="dynamic", min_snr=30)
    assert "not calibrated; ratios measured on 1 of 1" in nnopt.quantization_report(measured).text()


def test_nan_is_no_measure_even_if_the_outputs_hide_it():
    g = Graph("hidden")
    scores = g.op("MatMul", g.op("Log", g.input("x", 1 + g.normal(3, 32) ** 2)), g.normal(32, 9))
    g.output("y", "ArgMax", scores, axis=1)
    with pytest.raises(nnopt.UsageError, match=r"needs samples here.*NaN"):
        nnopt.quantize(g.model(), min_snr=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mse"}, "the method mse needs samples"),
        ({"integer_only": True}, "an integer-only model needs samples"),
        ({"io": "int8"}, "an int8 interface needs samples"),
        ({"per_channel": False}, "weights needs samples"),
        ({"activations": "static"}, "static quantization needs samples"),
        ({"activations": "dynamic", "io": "int8"}, "needs static activations"),
        ({"activations": "both"}, "activations are one of"),
        ({"weights": "int2"}, "weights are int8 or int4"),
        ({"weights": "int4", "integer_only": True}, "int4 weights come in blocks"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(nnopt.UsageError, match=message):
        nnopt.quantize(convolution().model(), **options)


def test_the_command_needs_no_calibration(cli, tmp_path):
    transformer().save(tmp_path / "model.onnx")
    outcome = cli("quantize", "model.onnx", "--weights", "int4", "-o", "small.onnx", "--json")
    report = json.loads(outcome.out)
    assert (report["method"], report["samples"], report["int4_layers"]) == ("dynamic", 0, 5)
    assert "5 of them with int4 weights" in cli("inspect", "small.onnx").out
