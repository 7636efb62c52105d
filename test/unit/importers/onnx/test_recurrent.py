"""RNN, GRU and LSTM with random weights, which ONNX's cases lack, against onnxruntime."""

import numpy as np
import pytest
from engines import ENGINES, check
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime

import nnopt

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, HIDDEN = 3, 5


def sequences(g, kind, directions, steps, lengths):
    feeds = {"x": g.normal(steps, len(lengths), FEATURES), "lengths": np.array(lengths, np.int32)}
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    return feeds | {name: g.normal(directions, len(lengths), HIDDEN) for name in states}


def layer(kind, ragged=True, **attributes):
    """With every optional input, and with symbolic length and batch."""
    g, directions = Graph(), 1 + (attributes.get("direction") == "bidirectional")
    feeds = sequences(g, kind, directions, 4, [4, 1, 0, 3])
    columns = GATES[kind] * HIDDEN
    x = g.input("x", feeds["x"], ["steps", "batch", FEATURES])
    weights = [g.normal(directions, columns, size) / 2 for size in (FEATURES, HIDDEN)]
    lengths = g.input("lengths", feeds["lengths"], ["batch"])
    states = [g.input(s, feeds[s], [directions, "batch", HIDDEN]) for s in "hc" if s in feeds]
    inputs = [x, *weights, g.normal(directions, 2 * columns), lengths if ragged else "", *states]
    if kind == "LSTM":
        inputs.append(g.normal(directions, 3 * HIDDEN))
    results = "y y_h y_c" if kind == "LSTM" else "y y_h"
    g.outputs += g.ops(results, kind, *inputs, hidden_size=HIDDEN, **attributes)
    return g


@pytest.mark.parametrize("kind", GATES)
def test_one_compilation_serves_every_length_and_batch(kind):
    g = layer(kind, direction="bidirectional")
    check(ENGINES["O3"], g, sequences(g, kind, 2, 1, [1]), sequences(g, kind, 2, 9, [2, 7]))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"activations": ["Relu"], "clip": 0.7, "direction": "reverse"}),
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5, "ragged": False, "direction": "reverse"}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "clip": 1.5}),
        ("LSTM", {"input_forget": 1, "ragged": False}),
        ("LSTM", {"clip": 0.4, "direction": "reverse"}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": [
                    "Softplus",
                    "ScaledTanh",
                    "LeakyRelu",
                    "Affine",
                    "ThresholdedRelu",
                    "Elu",
                ],
                "activation_alpha": [0.9, 0.2, 0.1, 0.3, 0.8],
                "activation_beta": [0.6, 0.4],
                "clip": 2.0,  # Unbounded gates would overflow.
            },
        ),
    ],
)
def test_attributes(kind, attributes):
    check(ENGINES["evaluate"], layer(kind, **attributes))


def test_batch_first_layout():
    # onnxruntime has only the other layout.
    g = layer("LSTM", direction="bidirectional")
    y, y_h, y_c = run_onnxruntime(g.model(), g.feeds).values()
    model = layer("LSTM", direction="bidirectional", layout=1).model()
    feeds = {name: x if x.ndim == 1 else x.swapaxes(0, 1) for name, x in g.feeds.items()}
    for declared in model.graph.input:
        declared.type.tensor_type.shape.Clear()
        for size in feeds[declared.name].shape:
            declared.type.tensor_type.shape.dim.add(dim_value=size)
    expected = {"y": y.transpose(2, 0, 1, 3), "y_h": y_h.swapaxes(0, 1), "y_c": y_c.swapaxes(0, 1)}
    assert_same(nnopt.evaluate(model, feeds), expected)


def test_no_steps_leave_the_state_and_a_bad_length_names_the_node():
    g = layer("RNN", ragged=False, direction="reverse")
    got = nnopt.compile(g.model()).run(g.feeds | {"x": g.normal(0, 4, FEATURES)})
    assert_same(got, {"y": g.normal(0, 1, 4, HIDDEN), "y_h": g.feeds["h"]})
    g = layer("RNN")
    run = nnopt.compile(g.model()).run
    for length in (5, -1):
        with pytest.raises(nnopt.InputError, match="'y'"):
            run(g.feeds | {"lengths": np.array([1, length, 1, 1], np.int32)})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "no direction 'sideways'"),
        ({"activations": ["Tanh"]}, "must be 2 activations"),
        ({"activations": ["Tanh", "Swish"]}, "no activation 'Swish'"),
        ({"clip": -1.0}, "clip must be positive"),
        ({"layout": 2}, "layout must be 0 or 1"),
    ],
)
def test_malformed_layers(attributes, message):
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.compile(layer("GRU", **attributes).model())
