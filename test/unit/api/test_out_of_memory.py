"""Running out of memory raises an `nnopt.Error` that is a `MemoryError` too."""

import numpy as np
import pytest
from onnx_graph import Graph, f32

import nnopt


@pytest.fixture(scope="module")
def relu():
    g = Graph()
    g.output("y", "Relu", g.input("x", f32([1]), ["n"]))
    return g.model()


def test_an_input_that_is_too_large_to_convert(relu):
    model, huge = nnopt.compile(relu, 0), np.broadcast_to(1.0, 1 << 58)
    for run in (model.run, lambda inputs: nnopt.evaluate(relu, inputs)):
        with pytest.raises(nnopt.OutOfMemoryError, match="input 'x'"):
            run({"x": huge})
    assert model([-1, 2]).tolist() == [0, 2]


@pytest.mark.parametrize(
    "call",
    [
        nnopt.load,
        nnopt.compile,
        nnopt.inspect,
        nnopt.profile,
        nnopt.verify,
        lambda model: nnopt.InferenceSession(model.SerializeToString()),
        lambda model: nnopt.quantize(model, [f32([1])]),
        lambda model: nnopt.build_c(model, "never-written"),
    ],
)
def test_any_step_of_the_compiler(relu, call, monkeypatch):
    monkeypatch.setattr("nnopt.compilation.readers._onnx_file", lambda *_, **__: np.empty(1 << 58))
    with pytest.raises(nnopt.Error, match="out of memory") as raised:
        call(relu)
    assert isinstance(raised.value, MemoryError)
