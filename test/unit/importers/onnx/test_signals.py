"""Fourier transforms, windows, mel filters and n-gram counts."""

import numpy as np
import pytest
from engines import check, every_engine
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_reference

import nnopt


def as_parts(z):
    return f32(np.stack([z.real, z.imag], -1))


def as_complex(x):
    return x.astype(np.float64) @ [1, 1j]


@every_engine
@pytest.mark.parametrize("length", [1, 400, 131 * 2, 4099, 32768])
def test_short_composite_and_prime_lengths(engine, length):
    g = Graph(opset=20)
    g.output("y", "DFT", g.input("x", g.normal(2, length, 2)))
    expected = as_parts(np.fft.fft(as_complex(g.feeds["x"])))
    assert_same(engine(g.model())(g.feeds), {"y": expected})


@every_engine
def test_one_compilation_serves_every_length(engine):
    g = Graph(opset=20)
    x = g.input("x", g.normal(2, 12, 1), ["batch", "n", 1])
    half = g.output("half", "DFT", x, onesided=1)
    length = g.op("Gather", g.op("Shape", x), i64(1))
    g.output("again", "DFT", half, length, onesided=1, inverse=1)
    run = engine(g.model())
    for signal in (g.feeds["x"], g.normal(1, 1, 1), g.normal(3, 1001, 1)):
        spectrum = as_parts(np.fft.rfft(signal[..., 0].astype(np.float64)))
        assert_same(run({"x": signal}), {"half": spectrum, "again": signal})


@every_engine
def test_cut_and_padded_signals_on_the_default_axis_of_opset_17(engine):
    g = Graph(opset=17)
    x = g.input("x", g.normal(2, 6, 3, 2))
    for length in (4, 9, 15):
        g.output(f"inverse{length}", "DFT", x, i64(length), inverse=1)
        g.output(f"real{length}", "DFT", x, i64(length), inverse=1, onesided=1)
    check(engine, g, oracle=run_reference)


@every_engine
def test_mel_spectrogram_of_any_length(engine):
    g = Graph(opset=17)
    x = g.input("x", g.normal(2, 1000, 1), ["batch", "samples", 1])
    frames = g.output("frames", "STFT", x, i64(160), g.op("HannWindow", i64(400)))
    power = g.op("ReduceSumSquare", frames, axes=[-1], keepdims=0)
    filters = g.output("mel", "MelWeightMatrix", i64(40), i64(400), i64(16000), f32(20), f32(7600))
    g.output("y", "MatMul", power, filters)
    run = engine(g.model())
    for feeds in (g.feeds, {"x": g.normal(1, 400, 1)}):
        assert_same(run(feeds), run_reference(g.model(), feeds), atol=1e-4)


@pytest.mark.parametrize("length", [20, 21, 131, 150])
def test_the_real_bins_of_a_real_signal_have_no_noise_in_their_other_part(length):
    g = Graph(opset=20)
    g.output("y", "DFT", g.input("x", g.normal(3, length, 1)))
    expected = as_parts(np.fft.fft(g.feeds["x"][..., 0].astype(float)))
    got = nnopt.evaluate(g.model(), g.feeds)["y"]
    np.testing.assert_allclose(got, expected, atol=1e-4)
    assert not got[:, [0, 0 if length % 2 else length // 2], 1].any()


def test_stft_of_a_signal_without_an_axis_of_parts():
    g = Graph(opset=17)
    g.output("y", "STFT", g.input("x", g.normal(2, 30)), i64(4), "", i64(8), onesided=0)
    frames = np.lib.stride_tricks.sliding_window_view(g.feeds["x"], 8, axis=1)[:, ::4]
    assert_same(nnopt.evaluate(g.model(), g.feeds), {"y": as_parts(np.fft.fft(frames))})


@pytest.mark.parametrize(
    ("kind", "parts", "more", "message"),
    [
        ("DFT", 3, [], "must be 1 .real. or 2"),
        ("DFT", 1, [i64(0)], "must be positive"),
        ("DFT", 1, ["", i64(-1)], "last axis holds"),
        ("STFT", 1, [i64(0)], "must be positive"),
        ("STFT", 1, [i64(1), "", i64(9)], "longer than the signal"),
        ("STFT", 1, [i64(1), f32([1, 1]), i64(3)], "window must have the shape"),
    ],
)
def test_errors(kind, parts, more, message):
    g = Graph(opset=20)
    g.output("y", kind, g.input("x", g.normal(1, 8, parts)), *more)
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.evaluate(g.model(), g.feeds)


@every_engine
@pytest.mark.parametrize(("mode", "shortest"), [("TF", 1), ("IDF", 2), ("TFIDF", 1)])
def test_ngrams_with_skips_and_weights(engine, mode, shortest):
    g = Graph(opset=9)
    g.output(
        "y",
        "TfIdfVectorizer",
        g.input("x", g.integers(-1, 3, np.int32, 3, 40), ["rows", "tokens"]),
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=3,
        max_skip_count=2,
        pool_int64s=[2, -1, 0, 1, 2, 2, 1, 0, 0, 1, 2, 3, 3, -1],
        ngram_counts=[0, 2, 8],
        ngram_indexes=[6, 0, 3, 1, 2, 5, 4],
        weights=[0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    )
    check(engine, g, {"x": np.int32([[2]])}, {"x": np.zeros((2, 0), np.int32)})
