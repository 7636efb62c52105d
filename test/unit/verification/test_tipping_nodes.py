"""`verify` names the nodes at which rounding noise turns into a large difference."""

import numpy as np
from onnx_graph import Graph, f32, i64

import nnopt


def spectrum(g, length):
    x = g.input("x", g.normal(1, 200, 1))
    return g.op("STFT", x, i64(5), f32(np.hanning(length + 1)[:-1]), i64(length))


def test_the_phase_of_a_real_bin_is_named():
    """onnxruntime leaves noise of either sign in the imaginary part of the first bin."""
    g = Graph("phase")
    bins = spectrum(g, 20)
    real, imaginary = (g.op("Gather", bins, i64(part), axis=3) for part in (0, 1))
    angle = g.op("Atan", g.op("Div", imaginary, real))
    turns = (g.op(kind, angle, f32(np.pi)) for kind in ("Add", "Sub"))
    turned = g.op("Where", g.op("Greater", imaginary, f32(0), name="is_upper"), *turns)
    g.output("y", "Where", g.op("Less", real, f32(0)), turned, angle)
    result = nnopt.verify(g.model(), g.feeds, against="onnxruntime")
    assert result["ok"] and result["outputs"][0]["unchecked"]
    assert "node 'is_upper'" in result["notes"][0]


def test_a_wrong_spectrum_is_not_put_down_to_rounding():
    g = Graph("spectrum")
    g.outputs = [spectrum(g, 20)]
    ((name, right),) = nnopt.evaluate(g.model(), g.feeds).items()
    assert nnopt.verify(g.model(), g.feeds, against={name: right + f32(1e-6)})["notes"] == []
    assert not nnopt.verify(g.model(), g.feeds, against={name: right + f32(0.01)})["ok"]
