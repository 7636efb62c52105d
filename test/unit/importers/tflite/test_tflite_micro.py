"""`rounding="tflite-micro"` against TFLite Micro's reference kernels, and the option itself."""

import pickle
from functools import partial

import numpy as np
import onnxruntime
import pytest
import quantized_operators as ops
from quantized_operators import Maker, binary, unary, with_bias
from tflite_models import (
    Graph,
    Op,
    evaluated,
    given,
    litert_frames,
    micro_frames,
    model_of,
    packed,
    result,
)
from toolchains import require_tools

import nnopt
from nnopt.cli.main import main
from nnopt.compilation.modules import reference_model
from nnopt.dialects import nn
from nnopt.options import Fixed
from nnopt.sources import Serialized
from nnopt.sources.resolved import resolve

MICRO = "tflite-micro"

LAYERS = [ops.conv, ops.depthwise, ops.transposed, ops.dense, ops.dense_with_one_scale]
FOR_BOTH = [
    *(*LAYERS, ops.deep_dense, ops.dense_with_halves, ops.batch_matmul, *ops.SUMS, *ops.CURVES),
    *(with_bias(x, dtype) for x in (ops.conv, ops.dense) for dtype in (None, np.int32)),
    *(ops.SOFTMAX, ops.sharp(ops.SOFTMAX), ops.prelu, ops.reciprocal_root, *ops.MOVES[:2]),
    *map(unary, ("RELU", "RELU6", "QUANTIZE", "ABS")),
    *(unary("LEAKY_RELU", "LeakyRelu", alpha=0.2), ops.pool("AVERAGE_POOL_2D")),
    *(binary("SQUARED_DIFFERENCE", span=50), binary("MAXIMUM")),
    *(ops.reduction("MEAN", 2), ops.reduction("SUM", 150)),
]
FOR_BYTES = [
    *(ops.comparison, ops.widening_softmax, ops.log_softmax, ops.sharp(ops.log_softmax), ops.L2),
    *(ops.division, ops.add_n, ops.cumulative_sum, unary("HARD_SWISH"), unary("ELU")),
    *(ops.resize(), ops.resize(alignCorners=True), ops.resize(halfPixelCenters=True), ops.MOVES[2]),
]
OPERATORS = [(x, np.int8) for x in FOR_BOTH + FOR_BYTES]
OPERATORS += [(x, np.int16) for x in (*FOR_BOTH, ops.concatenation)]
OPERATORS += [(with_bias(ops.transposed, np.int16), np.int16)]


def name_of(value):
    return value.__name__


def file_of(op):
    """Return the file of one operator, with the shape of its result stated, and its inputs."""
    graph = Graph([op])
    graph.outputs[0].shape = evaluated(packed(model_of(graph)), graph.feeds)[0].shape
    return packed(model_of(graph)), graph.feeds


def has_floats(module):
    return any(op.type.dtype.kind == "f" for op in module.walk() if isinstance(op, nn.TensorOp))


def check(model, frames, wanted):
    got = [model(*frame) for frame in frames]
    np.testing.assert_array_equal(got, np.array(wanted)[:, 0], strict=True)
    assert np.unique(got).size > (1 if got[0].dtype == bool else 4)


def interpreted(data, rounding=MICRO):
    assert not has_floats(nnopt.load(Serialized(data), rounding=rounding))
    return reference_model(resolve(Serialized(data)), Fixed.checked(rounding=rounding))


@pytest.mark.parametrize(("make", "dtype"), OPERATORS, ids=name_of)
def test_an_operator_gives_the_integers_of_tflite_micro(make, dtype):
    data, feeds = file_of(make(Maker(dtype, 0)))
    check(interpreted(data), [feeds], micro_frames(data, [feeds]))


@pytest.mark.slow
@pytest.mark.parametrize(("make", "dtype"), OPERATORS, ids=name_of)
def test_compiled_operators_with_many_scales(make, dtype):
    for seed in range(1, 3):
        data, feeds = file_of(make(Maker(dtype, seed)))
        check(nnopt.compile(Serialized(data), rounding=MICRO), [feeds], micro_frames(data, [feeds]))


@pytest.mark.parametrize("scale", [2.0**-12, 8 / 32767, 16 / 32767, 1e-5, 3e-3])
@pytest.mark.parametrize("name", ["LOGISTIC", "TANH"])
def test_every_int16_through_a_curve(name, scale):
    x = given(np.arange(-(1 << 15), 1 << 15, dtype=np.int16), scale)
    data, feeds = file_of(Op(name, [x], [result(np.int16, 2.0**-15)]))
    check(interpreted(data), [feeds], micro_frames(data, [feeds]))
    check(interpreted(data, "litert"), [feeds], litert_frames(data, [feeds]))


def recurrent(make, dtype=np.int8, count=4):
    maker = Maker(dtype, 1)
    graph = Graph([make(maker)])
    frames = [[maker.x(*graph.inputs[0].shape).data] for _ in range(count)]
    return packed(model_of(graph)), frames


LSTM = partial(ops.lstm, steps=2)
RECURRENT = {
    "LSTM": (LSTM, np.int8),
    "LSTM, fine cell": (partial(LSTM, bits=14, clip=0.5, time_major=True), np.int8),
    "LSTM, coarse cell": (partial(LSTM, bits=7, clip=0), np.int8),
    "int16 LSTM": (LSTM, np.int16),
    "SVDF": (ops.svdf, np.int8),
    "SVDF whose memory wraps": (partial(ops.svdf, span=8, rank=1), np.int8),
    "SVDF, int16 memory": (partial(ops.svdf, state=np.int16, span=8), np.int8),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_gives_the_integers_of_tflite_micro(name):
    data, frames = recurrent(*RECURRENT[name])
    check(interpreted(data), frames, micro_frames(data, frames))


@pytest.mark.parametrize(
    "form",
    [
        {"norms": True},
        {"norms": True, "cells": 12, "peepholes": True, "coupled": True},
        {"projection": True},
        {"projection": True, "peepholes": True, "cells": 9},  # LiteRT confuses the two sizes.
        {"projection": True, "norms": True, "op": "LSTM"},
    ],
    ids="-".join,
)
def test_an_lstm_that_only_litert_has_gives_its_integers(form):
    data, frames = recurrent(partial(LSTM, **form))
    check(interpreted(data), frames, litert_frames(data, frames))


def test_an_lstm_that_only_tflite_micro_has_gives_its_integers():
    data, frames = recurrent(LSTM, np.int16)
    check(interpreted(data, "litert"), frames, micro_frames(data, frames))


@pytest.mark.parametrize("rounding", ["litert", MICRO])
def test_a_compiled_lstm_matches_over_many_frames(rounding):
    data, frames = recurrent(partial(ops.lstm, steps=1, cells=21), count=20)
    wanted = (micro_frames if rounding == MICRO else litert_frames)(data, frames)
    check(nnopt.compile(Serialized(data), rounding=rounding), frames, wanted)


@pytest.mark.parametrize("name", ["LSTM", "SVDF whose memory wraps"])
def test_a_recurrent_layer_on_a_board(name):
    require_tools("cortex-m4")
    data, frames = recurrent(*RECURRENT[name], count=3)
    model = nnopt.compile(Serialized(data), rounding=MICRO, target="cortex-m4")
    check(model, frames, micro_frames(data, frames))


def test_an_svdf_keeps_its_weights_in_bytes():
    module = nnopt.load(Serialized(recurrent(partial(ops.svdf, memory=32))[0]))
    nnopt.optimize(module, "fold,canonicalize", target="cortex-m4")
    types = [op.type for op in module.walk() if isinstance(op, nn.ConstantOp)]
    assert {x.dtype for x in types if x.size > 100} == {np.dtype(np.int8)}
    assert not any(isinstance(op, nn.TransposeOp) for op in module.walk())


@pytest.mark.parametrize(
    ("make", "dtype"), [(ops.log_softmax, np.int8), (ops.SOFTMAX, np.int16)], ids=name_of
)
def test_an_export_keeps_the_rounding(make, dtype, tmp_path):
    data, feeds = file_of(make(Maker(dtype, 0)))
    nnopt.save(nnopt.load(Serialized(data), rounding=MICRO), path := tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(path)
    check(lambda x: session.run(None, {"t0": x})[0], [feeds], micro_frames(data, [feeds]))


def test_the_report_says_why_an_lstm_is_in_float():
    layer = ops.lstm(Maker(np.int8, 0))
    layer.inputs[19] = result(np.int8, 0.1, shape=(2, 16), isVariable=True)
    report = nnopt.quantization_report(Serialized(packed(model_of(Graph([layer])))))
    assert [x.reason for x in report.float_layers] == [
        "an integer LSTM needs a cell state in int16"
    ]


@pytest.fixture
def dense(tmp_path):
    """The path of a layer on which the runtimes differ, its input, and each one's result."""
    data, feeds = file_of(ops.dense_with_halves(Maker(np.int8, 0)))
    (path := tmp_path / "dense.tflite").write_bytes(data)
    wanted = {MICRO: micro_frames(data, [feeds]), "litert": litert_frames(data, [feeds])}
    assert not np.array_equal(*wanted.values())
    return path, feeds, wanted


def test_the_cache_and_pickles_tell_the_roundings_apart(dense):
    path, feeds, wanted = dense
    for rounding in (MICRO, None, MICRO):
        model = nnopt.compile(path, rounding=rounding)
        check(pickle.loads(pickle.dumps(model)), [feeds], wanted[rounding or "litert"])


@pytest.mark.parametrize(("command", "suffix"), [([], ".mlir"), (["build"], ".nnx")])
def test_a_stored_model_keeps_its_rounding(dense, command, suffix):
    path, feeds, wanted = dense
    stored = path.with_suffix(suffix)
    assert not main([*command, str(path), "--rounding", MICRO, "-o", str(stored)])
    for rounding in (None, MICRO):
        check(nnopt.compile(stored, rounding=rounding), [feeds], wanted[MICRO])
    with pytest.raises(nnopt.UsageError, match="not imported with the rounding litert"):
        nnopt.compile(stored, rounding="litert")


def test_verify_takes_the_rounding_of_its_peer(dense):
    path = dense[0]
    assert nnopt.verify(path, against=MICRO)["ok"]
    with pytest.raises(nnopt.UsageError, match="use --against tflite-micro"):
        nnopt.verify(path, against="litert", rounding=MICRO)


def test_verify_reports_a_model_that_tflite_micro_cannot_run():
    pytest.importorskip("tflite_micro")
    data, _ = file_of(unary("GELU", "Gelu")(Maker(np.int8, 0)))
    with pytest.raises(nnopt.UnsupportedError, match="TFLite Micro cannot run the model"):
        nnopt.verify(Serialized(data), against=MICRO)


def test_only_a_tflite_model_has_a_rounding(dense):
    path = dense[0]
    nnopt.save(nnopt.load(path), other := path.with_suffix(".onnx"))
    with pytest.raises(nnopt.UsageError, match=r"only a \.tflite model has a rounding"):
        nnopt.compile(other, rounding=MICRO)
    with pytest.raises(nnopt.UsageError, match="needs a TFLite model"):
        nnopt.verify(other, against=MICRO)
    with pytest.raises(nnopt.UsageError, match="rounding is 'litert' or 'tflite-micro'"):
        nnopt.compile(path, rounding="micro")
