"""Each builtin operator on floats and plain integers, against LiteRT's reference kernels."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from tflite_models import (
    OPTIMIZED,
    Graph,
    Op,
    evaluated,
    fixed,
    given,
    litert,
    model_of,
    options,
    packed,
    result,
)

from nnopt.importers.tflite.list_writes import LIST_WRITE
from nnopt.importers.tflite.registry import CONVERTERS
from nnopt.importers.tflite.variables import LOAD_VARIABLE

RNG = np.random.default_rng(0)
I32, I64 = np.int32, np.int64


def reals(*shape):
    return RNG.normal(0, 2, shape).astype(np.float32)


def x(*shape):
    return given(reals(*shape))


def w(*shape):
    return fixed(reals(*shape) / 4)


def positive(*shape):
    return given(np.abs(reals(*shape)) + 0.1)


def ints(*shape, low=-9, high=9):
    return given(RNG.integers(low, high, shape, I32))


def flags(*shape):
    return given(RNG.random(shape) < 0.5)


def number(value):
    return fixed(np.float32(value))


def state(*shape):
    return result(shape=shape, isVariable=True)


def op(name, inputs, kind=None, gives=(np.float32,), **values):
    return Op(name, inputs, [result(dtype) for dtype in gives], kind and options(kind, **values))


def bytes_of(*shape, axis=None):
    """Weights for a dynamic range."""
    scale = RNG.uniform(0.002, 0.01, 1 if axis is None else shape[axis])
    return fixed(RNG.integers(-127, 128, shape, np.int8), scale, axis=axis or 0)


def lstm(matrix=w, coupled=False, peepholes=False, projected=False, normed=False, **values):
    cells, units = 6, 4 if projected else 6

    def gates(make, *shape, count=4):
        return [None if coupled and n == 0 else make(*shape) for n in range(count)]

    inputs = [x(3, 3, 5), *gates(matrix, cells, 5), *gates(matrix, cells, units)]
    inputs += gates(w, cells, count=3) if peepholes else [None] * 3
    inputs += gates(w, cells) + ([matrix(units, cells), w(units)] if projected else [None] * 2)
    inputs += [state(3, units), state(3, cells), *(gates(w, cells) if normed else [])]
    kind = "UnidirectionalSequenceLSTM"
    return op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, kind, fusedActivationFunction=4, **values)


def boxes(count):
    corners = RNG.integers(0, 4, (count, 2))
    return given(np.hstack([corners, corners + RNG.integers(1, 4, (count, 2))]).astype(np.float32))


def ssd(**changes):
    settings = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    settings |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = fixed(RNG.uniform(0.2, 0.5, (30, 4)).astype(np.float32))
    inputs, outputs = [x(1, 30, 4), x(1, 30, 4), anchors], [result() for _ in range(4)]
    name = "TFLite_Detection_PostProcess"
    return Op(name, inputs, outputs, bytes(flexbuffers.Dumps(settings | changes)))


STEPS = {"strideH": 2, "strideW": 1}
POOL = {**STEPS, "filterHeight": 3, "filterWidth": 2}
BOOLS = {"gives": [bool]}
CASES = [
    *(
        op(name, [x(2, 7)])
        for name in (
            *("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOG_SOFTMAX"),
            *("LOGISTIC", "NEG", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND"),
            *("SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE", "MATRIX_DIAG"),
        )
    ),
    *(op(name, [positive(2, 7)]) for name in ("LOG", "SQRT", "RSQRT")),
    *(
        op(name, [x(2, 3, 4), x(3, 1)])
        for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "PRELU")
    ),
    *(
        op(name.upper(), [x(2, 3, 4), x(3, 1)], name, fusedActivationFunction=activation)
        for activation, name in enumerate(("Div", "Add", "Sub", "Mul"))
    ),
    *(
        op(name, [ints(4, 9), ints(9)], **BOOLS)
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    *(op(name, [flags(3, 5), flags(5)], **BOOLS) for name in ("LOGICAL_AND", "LOGICAL_OR")),
    *(
        op(name, [ints(20), ints(20, low=1)], gives=[I32])
        for name in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT")
    ),
    op("DIV", [ints(20), ints(20, low=1)], "Div", [I32]),
    op("ADD", [ints(20), ints(20)], "Add", [I32], fusedActivationFunction=3),
    op("LOGICAL_NOT", [flags(5)], **BOOLS),
    op("ATAN2", [x(9), x(9)]),
    op("POW", [positive(9), x(9)]),
    op("ADD_N", [x(4), x(4), x(4)]),
    op("LEAKY_RELU", [x(9)], "LeakyRelu", alpha=0.3),
    *(op("GELU", [x(9)], "Gelu", approximate=flag) for flag in (False, True)),
    op("SOFTMAX", [x(2, 3, 5)], "Softmax", beta=0.7),
    op("L2_NORMALIZATION", [x(2, 5)], "L2Norm"),
    op(
        "LOCAL_RESPONSE_NORMALIZATION",
        [x(1, 2, 2, 7)],
        "LocalResponseNormalization",
        radius=2,
        bias=1.5,
        alpha=0.2,
        beta=0.6,
    ),
    op("CAST", [x(9)], gives=[I32]),
    op("BITCAST", [x(3)], gives=[np.uint8]),
    op("DEQUANTIZE", [fixed(reals(9).astype(np.float16))]),
    op("FAKE_QUANT", [x(9)], "FakeQuant", min=-2.0, max=3.0, numBits=8),
    op("BUCKETIZE", [x(9)], "Bucketize", [I32], boundaries=[-1.0, 0.0, 2.0]),
    *(
        op(name, [x(2, 3, 4), fixed([0, -1])], "Reducer", keepDims=keep)
        for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for keep in (False, True)
    ),
    *(op(f"REDUCE_{n}", [flags(9, 2), fixed(1)], "Reducer", **BOOLS) for n in ("ANY", "ALL")),
    op("ARG_MAX", [x(3, 5), fixed([1])], "ArgMax", [I64], outputType=4),
    op("ARG_MIN", [x(3, 5), fixed(0)], "ArgMin", [I32], outputType=2),
    op("CUMSUM", [x(3, 4), fixed(1)], "Cumsum", exclusive=True, reverse=True),
    op("TOPK_V2", [x(3, 9), fixed(4)], gives=[np.float32, I32]),
    op("UNIQUE", [ints(20)], "Unique", [I32, I32]),
    op("WHERE", [flags(3, 4)], gives=[I64]),
    op("SEGMENT_SUM", [x(4, 2), fixed([0, 0, 1, 2])]),
    *(
        op(f"UNSORTED_SEGMENT_{name}", [x(4, 2), fixed([2, 0, -1, 2]), fixed(3)])
        for name in ("SUM", "PROD", "MAX", "MIN")
    ),
    op("RESHAPE", [x(2, 6), fixed([3, -1])]),
    op("RESHAPE", [x(2, 6)], "Reshape", newShape=[4, 3]),
    op("SQUEEZE", [x(1, 3, 1)], "Squeeze"),
    op("SQUEEZE", [x(1, 3, 1)], "Squeeze", squeezeDims=[-1]),
    op("EXPAND_DIMS", [x(2, 3), fixed(-1)]),
    op("TRANSPOSE", [x(2, 3, 4), fixed([2, 0, 1])]),
    op("SHAPE", [x(2, 3)], "Shape", [I32], outType=2),
    op("RANK", [x(2, 3)], gives=[I32]),
    op("FILL", [fixed([2, 3]), x()]),
    op("RANGE", [fixed(7), fixed(-2), fixed(-3)], gives=[I32]),
    op("BROADCAST_TO", [x(3, 1), fixed([2, 3, 4])]),
    op("BROADCAST_ARGS", [fixed([3, 1]), fixed([2, 1, 4])], gives=[I32]),
    op("TILE", [x(2, 3), fixed([2, 3])]),
    op("CONCATENATION", [x(2, 3), x(2, 1)], "Concatenation", axis=-1),
    op("PACK", [x(2, 3), x(2, 3)], "Pack", valuesCount=2, axis=1),
    op("UNPACK", [x(3, 2)], "Unpack", [np.float32] * 2, num=2, axis=-1),
    op("SPLIT", [fixed(1), x(2, 6)], "Split", [np.float32] * 3, numSplits=3),
    op("SPLIT_V", [x(2, 6), fixed([-1, 2]), fixed(1)], "SplitV", [np.float32] * 2, numSplits=2),
    op("SLICE", [x(4, 5), fixed([1, 2]), fixed([2, -1])]),
    *(
        op("STRIDED_SLICE", [x(4, 5, 6), *map(fixed, bounds)], "StridedSlice", **masks)
        for bounds, masks in [
            (([1, 0, -1], [3, 4, 0], [1, 2, -2]), {"shrinkAxisMask": 1, "endMask": 4}),
            (([0, 0, 1], [0, 0, 4], [1, 1, 1]), {"ellipsisMask": 2, "newAxisMask": 1}),
            (([1, 2, 1], [2, 2, 3], [1, 1, 1]), {"offset": True}),
        ]
    ),
    op("REVERSE_V2", [x(3, 4), fixed([1])]),
    op("REVERSE_SEQUENCE", [x(2, 4, 2), fixed([3, 2])], "ReverseSequence", seqDim=1),
    op("PAD", [x(2, 3), fixed([[1, 0], [2, 1]])]),
    op("PADV2", [x(2, 3), fixed([[1, 0], [2, 1]]), number(7)]),
    *(op("MIRROR_PAD", [x(3, 3), fixed([[1, 0], [2, 1]])], "MirrorPad", mode=n) for n in (0, 1)),
    op("GATHER", [x(3, 5, 2), ints(2, 2, low=0, high=5)], "Gather", axis=1),
    op("GATHER", [x(3, 5, 2), ints(3, 2, low=0, high=5)], "Gather", axis=1, batchDims=1),
    op("GATHER_ND", [x(4, 4, 2), ints(3, 2, low=0, high=4)]),
    op("SCATTER_ND", [fixed([[1], [3], [1]]), x(3, 2), fixed([4, 2])]),
    *(
        op("EMBEDDING_LOOKUP", [ints(4, low=0), table])
        for table in (w(9, 3), bytes_of(9, 3), bytes_of(9, 3, axis=0))
    ),
    op("ONE_HOT", [ints(6, low=-1, high=5), fixed(4), number(2), number(-1)], "OneHot", axis=-1),
    op("SPARSE_TO_DENSE", [fixed([1, 3]), fixed([5]), x(2), number(9)], "SparseToDense"),
    op("MATRIX_SET_DIAG", [x(2, 3, 3), x(2, 3)]),
    op("SELECT", [flags(3), x(3, 3), x(3, 3)]),
    op("SELECT_V2", [flags(3), x(3, 3), x(3, 1)]),
    op("DYNAMIC_UPDATE_SLICE", [x(4, 3, 5), x(2, 3, 2), given(I32([1, 0, 9]))]),
    op("DEPTH_TO_SPACE", [x(1, 2, 3, 8)], "DepthToSpace", blockSize=2),
    op("SPACE_TO_DEPTH", [x(1, 4, 6, 3)], "SpaceToDepth", blockSize=2),
    op("SPACE_TO_BATCH_ND", [x(1, 3, 5, 2), fixed([2, 3]), fixed([[1, 0], [0, 1]])]),
    op("BATCH_TO_SPACE_ND", [x(6, 2, 2, 2), fixed([2, 3]), fixed([[1, 0], [0, 1]])]),
    *(
        op(name, [x(2, 4, 5, 2), fixed([7, 3])], kind, **flag)
        for name, kind in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for flag in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
    *(
        op(
            f"{name}_POOL_2D",
            [x(2, 6, 5, 3)],
            "Pool2D",
            padding=n,
            fusedActivationFunction=n,
            **POOL,
        )
        for name in ("AVERAGE", "MAX", "L2")
        for n in (0, 1)
    ),
    *(
        op("CONV_2D", [x(2, 6, 7, 4), filters, w(6)], "Conv2D", dilationWFactor=2, **STEPS)
        for filters in (
            w(6, 3, 2, 4),
            w(6, 3, 2, 2),
            *(bytes_of(6, 3, 2, 4, axis=n) for n in (0, None)),
        )
    ),
    *(
        op(
            "DEPTHWISE_CONV_2D",
            [x(2, 6, 7, 3), filters, w(6)],
            "DepthwiseConv2D",
            depthMultiplier=2,
            fusedActivationFunction=3,
            **STEPS,
        )
        for filters in (w(1, 3, 2, 6), bytes_of(1, 3, 2, 6, axis=3))
    ),
    *(
        op(
            "TRANSPOSE_CONV",
            [fixed(shape), filters, x(2, 3, 4, 2), w(5)],
            "TransposeConv",
            padding=n,
            **STEPS,
        )
        for n, shape in enumerate(([2, 6, 4, 5], [2, 7, 5, 5]))
        for filters in (w(5, 3, 2, 2), bytes_of(5, 3, 2, 2, axis=0))
    ),
    op("CONV_3D", [x(1, 4, 5, 4, 2), w(2, 3, 2, 2, 3), w(3)], "Conv3D", strideD=2, **STEPS),
    op(
        "CONV_3D_TRANSPOSE",
        [fixed([1, 4, 6, 4, 3]), w(2, 3, 2, 3, 2), x(1, 2, 3, 4, 2), w(3)],
        "Conv3D",
        strideD=2,
        **STEPS,
    ),
    op("FULLY_CONNECTED", [x(2, 3, 4), w(5, 6), None], "FullyConnected"),
    op("FULLY_CONNECTED", [x(2, 3, 4), x(5, 4), w(5)], "FullyConnected", keepNumDims=True),
    *(
        op(
            "FULLY_CONNECTED",
            [x(3, 16), bytes_of(5, 16, axis=axis), w(5)],
            "FullyConnected",
            asymmetricQuantizeInputs=flag,
        )
        for axis in (None, 0)
        for flag in (False, True)
    ),
    op("BATCH_MATMUL", [x(2, 1, 4, 3), x(3, 5, 4)], "BatchMatMul", adjX=True, adjY=True),
    op("BATCH_MATMUL", [x(2, 3, 4), bytes_of(4, 5)], "BatchMatMul", asymmetricQuantizeInputs=True),
    lstm(),
    lstm(timeMajor=True, cellClip=0.5, peepholes=True),
    lstm(coupled=True, projected=True, projClip=0.5),
    lstm(normed=True),
    lstm(bytes_of, projected=True),
    lstm(bytes_of, asymmetricQuantizeInputs=True),
    op(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        [x(2, 4, 3), w(5, 3), w(5, 5), w(5), state(2, 5)],
        "SequenceRNN",
        fusedActivationFunction=4,
    ),
    op(
        "NON_MAX_SUPPRESSION_V4",
        [boxes(30), x(30), fixed(25), number(0.5), number(-1)],
        gives=[I32, I32],
    ),
    op(
        "NON_MAX_SUPPRESSION_V5",
        [boxes(30), x(30), fixed(25), number(0.25), number(-1), number(0)],
        gives=[I32, np.float32, I32],
    ),
    ssd(),
    ssd(max_classes_per_detection=2, nms_score_threshold=-9.0),
    ssd(use_regular_nms=True, detections_per_class=2, max_detections=8),
]

TESTED_ELSEWHERE = {
    *("IF", "WHILE", "STABLEHLO_COMPOSITE", "VAR_HANDLE", "READ_VARIABLE", "DENSIFY", "QUANTIZE"),
    *("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", LIST_WRITE),
    *("LSTM", "RNN", "SVDF", LOAD_VARIABLE, "AudioSpectrogram", "Mfcc"),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_operator(case):
    graph = Graph([case])
    data = packed(model_of(graph))
    # This reference kernel leaves out the last channel of its window, unlike every other.
    kernels = [OPTIMIZED] if case.op == "LOCAL_RESPONSE_NORMALIZATION" else []
    expected = litert(data, graph.feeds, *kernels)
    for got, wanted in zip(evaluated(data, graph.feeds), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_every_converter_has_a_case():
    tested = {case.op for case in CASES} | TESTED_ELSEWHERE
    assert {name.removeprefix("custom ") for name in CONVERTERS.versions} == tested


def test_random_numbers_have_their_distributions():
    logits = fixed(np.log(np.float32([[0.25, 0.75]])))
    ops = [
        op("RANDOM_UNIFORM", [fixed([4000])], "Random", seed=1),
        op("RANDOM_STANDARD_NORMAL", [fixed([4000])], "Random", seed=2),
        op("MULTINOMIAL", [logits, fixed(4000)], "Random", [I64], seed=3),
    ]
    data = packed(model_of(Graph(ops, [x.outputs[0] for x in ops])))
    moments = [(x.mean(), x.var()) for x in evaluated(data, [])]
    np.testing.assert_allclose(moments, [(0.5, 1 / 12), (0, 1), (0.75, 3 / 16)], atol=0.08)


def test_only_random_numbers_with_a_seed_repeat():
    ops = [op("RANDOM_UNIFORM", [fixed([8])], "Random", seed=seed) for seed in (0, 7)]
    data = packed(model_of(Graph(ops, [x.outputs[0] for x in ops])))
    pairs = zip(evaluated(data, []), evaluated(data, []), strict=True)
    assert [np.array_equal(*pair) for pair in pairs] == [False, True]
