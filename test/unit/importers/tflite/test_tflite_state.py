"""Variable tensors and resource variables last from one run to the next, as they do in LiteRT."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnxruntime
import pytest
from tflite_models import (
    Graph,
    Op,
    fixed,
    given,
    litert_frames,
    model_of,
    options,
    packed,
    result,
)

import nnopt
from nnopt.abi import State
from nnopt.compilation.modules import reference_model
from nnopt.dialects import nn
from nnopt.dialects.nn.state import states_of
from nnopt.importers.tflite import frontend
from nnopt.importers.tflite.variables import LOAD_VARIABLE, without_variables
from nnopt.options import Fixed
from nnopt.sources import Serialized
from nnopt.sources.resolved import resolve

RESOURCE = 13
TANH, RELU = 4, 1
X = np.float32([1, -2, 3])

random = np.random.default_rng()


@pytest.fixture(autouse=True)
def seeded():
    random.bit_generator.state = np.random.PCG64(0).state


def reals(*shape):
    return random.normal(0, 0.5, shape).astype(np.float32)


def codes(*shape, dtype=np.int8, peak=127):
    return random.integers(-peak, peak + 1, shape).astype(dtype)


def floats(*shape):
    return fixed(reals(*shape))


def weights(*shape):
    return fixed(codes(*shape), random.uniform(0.003, 0.01))


def variable(*shape, dtype=np.float32, scale=None, zero_point=0):
    return result(dtype, scale, zero_point, shape, isVariable=True)


def rnn(op, kind, *shape, **settings):
    inputs = [given(reals(*shape, 3)), floats(5, 3), floats(5, 5), floats(5), variable(2, 5)]
    return Op(op, inputs, [result()], options(kind, fusedActivationFunction=TANH, **settings))


def float_lstm(op, kind, *shape, **settings):
    gates = [floats(*size) for size in ((5, 3), (5, 5)) for _ in range(4)]
    biases, states = [floats(5) for _ in range(4)], [variable(2, 5), variable(2, 5)]
    inputs = [given(reals(*shape, 3)), *gates, *[None] * 3, *biases, None, None, *states]
    return Op(op, inputs, [result()], options(kind, fusedActivationFunction=TANH, **settings))


def integer_lstm(steps=1, bits=11, coupled=False, peepholes=False, projected=False, op=None):
    cells, units, grid = 16, 9 if projected else 16, (1 / 140, -4)
    x = given(codes(2, *[steps] * (op is None), 12), 0.05, 9)

    def gates(make, *shape):
        return [None if coupled else make(*shape), *(make(*shape) for _ in range(3))]

    def bias(size):
        return fixed(codes(size, dtype=np.int32, peak=3000), 3e-4)

    def peephole(size):
        return fixed(codes(size, dtype=np.int16, peak=30000), 2e-5) if peepholes else None

    inputs = [x, *gates(weights, cells, 12), *gates(weights, cells, units)]
    inputs += [*gates(peephole, cells)[:3], *gates(bias, cells)]
    inputs += [weights(units, cells), bias(units)] if projected else [None, None]
    inputs += [
        variable(2, units, dtype=np.int8, scale=grid[0], zero_point=grid[1]),
        variable(2, cells, dtype=np.int16, scale=2.0**-bits),
        *[None] * 4,
    ]
    inner = [result(shape=(0,)) for _ in range(4)]
    inner.append(result(np.int8, *((1 / 128, 3) if projected else grid), shape=(0,)))
    kind = op or "UnidirectionalSequenceLSTM"
    settings = options(kind, fusedActivationFunction=TANH, cellClip=3.0)
    op = op or "UNIDIRECTIONAL_SEQUENCE_LSTM"
    return Op(op, inputs, [result(np.int8, *grid)], settings, inner)


def float_svdf(matrix):
    inputs = [given(reals(2, 8)), matrix(12, 8), matrix(12, 3), floats(6), variable(2, 36)]
    return Op("SVDF", inputs, [result()], options("SVDF", rank=2, fusedActivationFunction=RELU))


def integer_svdf(dtype=np.int16, scale=0.001, zero_point=0):
    taps = fixed(codes(12, 3, dtype=dtype), 0.004)
    bias = fixed(codes(6, dtype=np.int32), 0.004 * scale)
    state = variable(2, 36, dtype=dtype, scale=scale, zero_point=zero_point)
    inputs = [given(codes(2, 8), 0.02, 5), weights(12, 8), taps, bias, state]
    settings = options("SVDF", rank=2, fusedActivationFunction=RELU)
    return Op("SVDF", inputs, [result(np.int8, 0.05, -3)], settings)


SEQUENCE_LSTM = partial(float_lstm, "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
LAYERS = {
    "RNN": partial(rnn, "RNN", "RNN", 2),
    "sequence RNN": partial(rnn, "UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", 2, 4),
    "LSTM": partial(float_lstm, "LSTM", "LSTM", 2),
    "sequence LSTM": partial(SEQUENCE_LSTM, 4, 2, timeMajor=True),
    "SVDF": partial(float_svdf, floats),
    "SVDF with int8 weights": partial(float_svdf, weights),
    "int8 SVDF": integer_svdf,
    "int8 LSTM": integer_lstm,
}
INTEGER_LSTMS = {
    "a sequence": {"steps": 3, "bits": 12},
    "coupled gates": {"coupled": True, "bits": 9},
    "peepholes": {"peepholes": True, "bits": 14},
    "a projection": {"projected": True},
    "one step": {"op": "LSTM"},
}


def file_and_frames(layer, count=6):
    x = layer.inputs[0].data
    frames = [[(codes if x.dtype == np.int8 else reals)(*x.shape)] for _ in range(count)]
    return packed(model_of(Graph([layer]))), frames


def check(data, frames, **settings):
    """Twice over, with a reset between. Integers must be equal."""
    model, expected = nnopt.compile(Serialized(data), **settings), litert_frames(data, frames)
    for _ in range(2):
        for frame, (wanted,) in zip(frames, expected, strict=True):
            np.testing.assert_allclose(model(*frame), wanted, rtol=1e-5, atol=1e-5, strict=True)
        model.reset()
    return model


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_goes_on_from_its_last_frame(name):
    data, frames = file_and_frames(LAYERS[name]())
    model = check(data, frames)
    assert len(model.inputs) == len(model.outputs) == 1
    assert not np.array_equal(model(*frames[0]), model(*frames[0]))


@pytest.mark.parametrize("name", INTEGER_LSTMS)
def test_an_integer_lstm_has_the_codes_of_litert(name):
    data, frames = file_and_frames(integer_lstm(**INTEGER_LSTMS[name]), 12)
    model = reference_model(resolve(Serialized(data)), Fixed.checked())
    for frame, (wanted,) in zip(frames, litert_frames(data, frames), strict=True):
        np.testing.assert_array_equal(model(*frame), wanted, strict=True)
    ops = (op for op in nnopt.load(Serialized(data)).walk() if isinstance(op, nn.TensorOp))
    assert all(op.type.dtype.kind != "f" for op in ops)


def test_an_svdf_with_a_memory_of_bytes_starts_at_its_zero_point():
    """Only TFLite Micro has this form, so the expected values are those of real arithmetic."""
    layer = integer_svdf(np.int8, 0.06, -20)
    data, frames = file_and_frames(layer)
    _, features, taps, bias = (x.data * np.float64(x.scale) for x in layer.inputs[:4])
    model, memory = nnopt.compile(Serialized(data)), np.zeros((2, 12, 3))
    for (x,) in frames:
        newest = np.clip(np.rint((x - 5.0) * 0.02 @ features.T / 0.06), -108, 147) * 0.06
        memory = np.concatenate([memory[..., 1:], newest[..., None]], -1)
        wanted = ((memory * taps).reshape(2, 6, 6).sum(-1) + bias) / 0.05 - 3
        np.testing.assert_allclose(model(x), np.clip(wanted, -128, 127), atol=1)


def test_the_state_follows_a_dynamic_batch():
    layer = SEQUENCE_LSTM(2, 4)
    layer.inputs[0].fields["shapeSignature"] = [-1, -1, 3]
    data, frames = file_and_frames(layer)
    model = check(data, frames)
    for (x,), (wanted,) in zip(frames, litert_frames(data, frames), strict=True):
        np.testing.assert_allclose(model(x[1:]), wanted[1:], atol=1e-5)
    with pytest.raises(nnopt.InputError, match=r"is 2 in this call, but 1 in the state.*reset\(\)"):
        model(*frames[0])


def test_a_variable_tensor_that_an_operator_fills_keeps_nothing():
    layer = LAYERS["RNN"]()
    fill = Op("FILL", [fixed([2, 5]), fixed(np.float32(0.5))], layer.inputs[4:])
    model = nnopt.compile(Serialized(packed(model_of(Graph([fill, layer])))))
    x, w, u, b = (x.data for x in layer.inputs[:4])
    for _ in range(2):
        np.testing.assert_allclose(model(x), np.tanh(x @ w.T + u.sum(1) / 2 + b), atol=1e-5)


class Builder:
    """The operators of one subgraph."""

    def __init__(self):
        self.ops = []

    def __call__(self, op, *inputs, settings=None, like=X):
        self.ops.append(Op(op, list(inputs), [result(like.dtype, shape=like.shape)], settings))
        return self.ops[-1].outputs[0]

    def handle(self, name):
        settings = options("VarHandle", sharedName=name, container="")
        self.ops.append(Op("VAR_HANDLE", [], [result(type=RESOURCE)], settings))
        return self.ops[-1].outputs[0]

    def read(self, name):
        return self("READ_VARIABLE", self.handle(name) if isinstance(name, str) else name)

    def assign(self, name, value):
        handle = self.handle(name) if isinstance(name, str) else name
        self.ops.append(Op("ASSIGN_VARIABLE", [handle, value], []))
        return value

    def add(self, a, b, like=X):
        return self("ADD", a, b, settings=options("Add"), like=like)


def initialized(**values):
    """A main subgraph that begins by calling the other, which must be subgraph 1."""
    main, start = Builder(), Builder()
    main.ops.append(Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1)))
    for name, value in values.items():
        start.assign(name, fixed(value))
    return main, Graph(start.ops)


def accumulator(first=X * 10):
    main, start = initialized(total=first)
    total = main.assign("total", main.add(main.read("total"), given(X)))
    return packed(model_of(Graph(main.ops, [total]), start))


@pytest.mark.parametrize(("first", "states"), [(np.zeros_like(X), 1), (X * 10, 2)])
def test_a_variable_starts_from_its_initializer(first, states):
    model = check(accumulator(first), [[X], [X * 2], [-X]])
    assert len(model.manifest.states) == states


def test_a_variable_may_reach_the_outputs_only_through_another():
    main, start = initialized(old=X, older=-X, unread=X)
    delayed, x = main.read("older"), given(X)
    main.assign("older", main.read("old"))
    main.assign("old", x)
    main.assign("unread", main.add(main.read("unread"), x))
    data = packed(model_of(Graph(main.ops, [delayed]), start))
    model = check(data, [[X * n] for n in range(2, 7)])
    assert {x.input for x in model.manifest.states} == {"old", "older", "started"}


def test_a_variable_that_starts_empty_may_grow():
    main, start = initialized(seen=X[:0])
    joined = main("CONCATENATION", main.read("seen"), given(X), settings=options("Concatenation"))
    data = packed(model_of(Graph(main.ops, [main.assign("seen", joined)]), start))
    model = nnopt.compile(Serialized(data))
    assert [model(X * n).tolist() for n in (1, 2)] == [[1, -2, 3], [1, -2, 3, 2, -4, 6]]


@pytest.mark.parametrize("passes_the_handle", [False, True])
def test_a_branch_may_assign(passes_the_handle):
    (main, start), graphs = initialized(total=X, step=X * 2), []
    for assigns in (True, False):
        arm, x, handle = Builder(), result(shape=(3,)), result(type=RESOURCE)
        total = handle if passes_the_handle else "total"
        y = arm.add(arm.add(arm.read(total), arm.read("step")), x)
        graphs.append(Graph(arm.ops, [arm.assign(total, y) if assigns else y], [x, handle]))
    settings = options("If", thenSubgraphIndex=2, elseSubgraphIndex=3)
    y = main("IF", given([True]), given(X), main.handle("total"), settings=settings)
    z = main.add(y, main.read("total"))
    data = packed(model_of(Graph(main.ops, [z]), start, *graphs))
    check(data, [[np.array([flag]), X] for flag in (False, True, True, False, True)])


def test_a_loop_may_assign_what_only_a_later_run_reads():
    (main, start), cond, body, one = initialized(total=X), Builder(), Builder(), np.int32([1])
    before = main.read("total")
    tested, counted, final = ([result(np.int32, shape=(1,)) for _ in range(2)] for _ in range(3))
    settings = options("While", condSubgraphIndex=2, bodySubgraphIndex=3)
    main.ops.append(Op("WHILE", [fixed([0]), given(one)], final, settings))
    goes_on = cond("LESS", *tested, like=one.astype(bool))
    body.assign("total", body.add(body.read("total"), fixed(X)))
    following = [body.add(counted[0], fixed(one), like=one), counted[1]]
    graphs = Graph(cond.ops, [goes_on], tested), Graph(body.ops, following, counted)
    data = packed(model_of(Graph(main.ops, [before]), start, *graphs))
    check(data, [[one * n] for n in (2, 0, 3, 1)])


def test_a_variable_that_changes_its_shape_is_refused():
    main, start = initialized(v=X)
    joined = main("CONCATENATION", main.read("v"), given(X), settings=options("Concatenation"))
    data = packed(model_of(Graph(main.ops, [main.assign("v", joined)]), start))
    with pytest.raises(nnopt.UnsupportedError, match="only a variable that starts empty may grow"):
        nnopt.load(Serialized(data))


def test_an_export_starts_from_zeros_whatever_the_zero_point(tmp_path):
    data, frames = file_and_frames(integer_svdf(np.int8, 0.06, -20))
    module = nnopt.load(Serialized(data))
    assert states_of(module) == (State("t4", "t4.next", -20),)
    nnopt.save(module, path := tmp_path / "svdf.onnx")
    model, again = nnopt.compile(module), nnopt.compile(path, state="auto")
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 36), np.int8)
    for (x,) in frames:
        wanted, state = session.run(None, {"t0": x, "t4": state})
        np.testing.assert_allclose(model(x), wanted, atol=1)
        np.testing.assert_allclose(again(x), wanted, atol=1)


def test_verify_compares_several_frames_with_litert():
    verdict = nnopt.verify(Serialized(file_and_frames(SEQUENCE_LSTM(2, 1))[0]), against="litert")
    assert verdict["ok"]
    assert verdict["outputs"][-1]["name"].endswith("in frame 5")


def test_verify_finds_state_that_the_importer_dropped(monkeypatch, tmp_path):
    def forgetful(*args):
        pure = without_variables(*args)
        for operator in (x for x in pure.entry.operators if x.op == LOAD_VARIABLE):
            operator.options["is_assigned"] = False
        return replace(pure, updates={})

    monkeypatch.setattr(frontend, "without_variables", forgetful)
    verdict = nnopt.verify(
        Serialized(accumulator(np.zeros_like(X))), against="litert", reproducer=tmp_path
    )
    assert [x["ok"] for x in verdict["outputs"]] == [True, False, False, False, False]
    assert verdict["stage"] == "importer"
