"""Quantized operators, with random scales, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from tflite_models import (
    Graph,
    Op,
    compiled,
    evaluated,
    fixed,
    given,
    litert,
    model_of,
    options,
    packed,
    result,
)

import nnopt
from nnopt.dialects import nn
from nnopt.sources import Serialized

STEPS = {"strideH": 2, "strideW": 1}


class Maker:
    """Tensors of codes of one type."""

    def __init__(self, dtype, seed):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(seed)
        self.low, self.high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def grid(self, span):
        scale = float(np.float32(self.random.uniform(0.5, 1.5) * span / (self.high - self.low)))
        middle = (self.low + self.high + 1) // 2
        return scale, middle + int(self.random.integers(-40, 40)) * (self.dtype.itemsize == 1)

    def x(self, *shape, span=8):
        return given(
            self.random.integers(self.low, self.high + 1, shape, self.dtype), *self.grid(span)
        )

    def out(self, span=8):
        return result(self.dtype, *self.grid(span))

    def like(self, x):
        return result(self.dtype, x.scale, x.zero_point)

    def fraction(self, steps=256):
        if self.dtype.itemsize == 2:
            return result(self.dtype, 2.0**-15)
        return result(self.dtype, 1 / steps, self.low + 256 - steps)

    def weights(self, x, shape, axis):
        """With their bias. Signed ones have a scale for each filter, if they have an axis."""
        if self.dtype == np.uint8:
            w = fixed(self.random.integers(0, 256, shape, np.uint8), *self.grid(0.6))
        else:
            scale = self.random.uniform(0.001, 0.004, 1 if axis is None else shape[axis])
            w = fixed(self.random.integers(-127, 128, shape, np.int8), scale, axis=axis or 0)
        wide = np.int64 if self.dtype.itemsize == 2 else np.int32
        return w, fixed(
            self.random.integers(-3000, 3000, shape[axis or 0], wide), x.scale * w.scale
        )


def conv(m):
    x, settings = m.x(2, 9, 9, 8), options("Conv2D", fusedActivationFunction=3, **STEPS)
    return Op("CONV_2D", [x, *m.weights(x, (12, 3, 2, 8), 0)], [m.out(14)], settings)


def depthwise(m):
    x = m.x(2, 9, 9, 6)
    settings = options("DepthwiseConv2D", depthMultiplier=2, dilationWFactor=2, **STEPS)
    return Op("DEPTHWISE_CONV_2D", [x, *m.weights(x, (1, 3, 3, 12), 3)], [m.out()], settings)


def transposed(m):
    x = m.x(2, 5, 6, 8)
    w, bias = m.weights(x, (7, 3, 2, 8), 0)
    settings = options("TransposeConv", fusedActivationFunction=1, **STEPS)
    return Op("TRANSPOSE_CONV", [fixed([2, 10, 6, 7]), w, x, bias], [m.out()], settings)


def dense(m, axis=0):
    x, settings = m.x(100, 24), options("FullyConnected", fusedActivationFunction=2)
    return Op("FULLY_CONNECTED", [x, *m.weights(x, (40, 24), axis)], [m.out(3)], settings)


def dense_with_one_scale(m):
    return dense(m, None)


def dense_with_halves(m):
    op = dense(m)
    for x, scale in zip([*op.inputs, *op.outputs], [2**-4, 2**-9, 2**-13, 2**-6], strict=True):
        x.scale = scale
    return op


def dense_of_four_bits(m):
    op = dense(m)
    codes = op.inputs[1].data.ravel().view(np.uint8) >> 4
    op.inputs[1].data = codes[::2] | codes[1::2] << 4
    op.inputs[1].fields["type"] = schema.TensorType.INT4
    return op


def batch_matmul(m):
    inputs = [m.x(3, 20, 9), m.x(3, 30, 9)]
    return Op("BATCH_MATMUL", inputs, [m.out(90)], options("BatchMatMul", adjY=True))


def named(function, name):
    function.__name__ = name.lower()
    return function


def binary(name, kind=None, span=16, **values):
    def make(m):
        return Op(
            name, [m.x(50, 60), m.x(60, span=5)], [m.out(span)], kind and options(kind, **values)
        )

    return named(make, name)


def unary(name, kind=None, out=Maker.out, **values):
    return named(
        lambda m: Op(name, [m.x(40, 50)], [out(m)], kind and options(kind, **values)), name
    )


def keeping_the_grid(name, *others, kind=None, **values):
    def make(m):
        x = m.x(2, 11, 10, 4)
        return Op(name, [x, *map(fixed, others)], [m.like(x)], kind and options(kind, **values))

    return named(make, name)


def pool(name):
    window = {"filterHeight": 3, "filterWidth": 2, **STEPS}
    return keeping_the_grid(name, kind="Pool2D", fusedActivationFunction=1, **window)


def reduction(name, span):
    def make(m):
        return Op(name, [m.x(9, 7, 5, 60), fixed([1, 2])], [m.out(span)], options("Reducer"))

    return named(make, name)


def resize(**values):
    return keeping_the_grid("RESIZE_BILINEAR", [37, 7], kind="ResizeBilinear", **values)


def comparison(m):
    return Op("LESS", [m.x(50, 60), m.x(60)], [result(bool)])


def maximum(m):
    x = m.x(50, 60)
    return Op("MAXIMUM", [x, given(m.x(60).data, x.scale, x.zero_point)], [m.like(x)])


def quantize(m):
    halves = np.arange(-300, 300, dtype=np.float32) / 4
    return Op("QUANTIZE", [given(halves)], [result(m.dtype, 0.5, 3)])


def dequantize(m):
    return Op("DEQUANTIZE", [m.x(500)], [result()])


def reciprocal_root(m):
    codes = np.arange(m.low + 1, m.high + 1, dtype=m.dtype)
    return Op("RSQRT", [given(codes, m.grid(8)[0], m.low)], [result(m.dtype, m.grid(5)[0], m.low)])


def concatenation(m):
    return Op("CONCATENATION", [m.x(9, 30), m.x(5, 30)], [m.out()], options("Concatenation"))


def log_softmax(m):
    return Op("LOG_SOFTMAX", [m.x(40, 50)], [result(m.dtype, 1 / 16, m.high)])


def division(m):
    """Neither is near 0. LiteRT's shift overflows for a tiny quotient, and gives an end code."""
    inputs = [m.x(50, 60), m.x(60)]
    for x in inputs:
        x.data[np.abs(x.data.astype(int) - x.zero_point) < 9] = m.high
    return Op("DIV", inputs, [m.out()], options("Div"))


def lstm(m):
    """Its cell is int16, and the last of its intermediate tensors is the hidden state."""
    x, hidden = m.x(2, 9, 12, span=4), m.grid(2)
    states = [
        result(np.int8, *hidden, shape=(2, 16), isVariable=True),
        result(np.int16, 2.0**-11, shape=(2, 16), isVariable=True),
    ]
    weights, biases = zip(*(m.weights(x, (16, 12), None) for _ in range(4)), strict=True)
    recurrent = [m.weights(x, (16, 16), None)[0] for _ in range(4)]
    inputs = [x, *weights, *recurrent, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=10.0)
    inner = [*(result(shape=(0,)) for _ in range(4)), result(np.int8, *hidden, shape=(0,))]
    return Op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result(np.int8, *hidden)], settings, inner)


SUMS = [binary("ADD", "Add", fusedActivationFunction=1), binary("SUB", "Sub"), binary("MUL", "Mul")]
SOFTMAX = unary("SOFTMAX", "Softmax", Maker.fraction, beta=1.3)
CURVES = [
    unary("LOGISTIC", out=Maker.fraction),
    unary("TANH", out=lambda m: m.fraction(128)),
]
MOVES = [
    pool("MAX_POOL_2D"),
    keeping_the_grid("PAD", [[0, 0], [1, 2], [0, 1], [0, 0]]),
    keeping_the_grid("REDUCE_MAX", [1], kind="Reducer"),
]
FOR_BYTES = [
    *(conv, depthwise, transposed, dense_with_one_scale, comparison, maximum, quantize, dequantize),
    *(*SUMS, SOFTMAX, *CURVES, *MOVES, pool("AVERAGE_POOL_2D"), binary("PRELU")),
    *map(unary, ("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE", "HARD_SWISH")),
    unary("LEAKY_RELU", "LeakyRelu", alpha=0.2),
    keeping_the_grid("SPACE_TO_BATCH_ND", [2, 2], [[1, 0], [2, 2]]),
    reduction("MEAN", 2),
    reduction("SUM", 150),
]
FOR_SIGNED_BYTES = [
    *(
        dense,
        dense_with_halves,
        dense_of_four_bits,
        batch_matmul,
        binary("SQUARED_DIFFERENCE", span=50),
    ),
    *(resize(), resize(alignCorners=True), resize(halfPixelCenters=True)),
    *(unary("GELU", "Gelu"), unary("ELU"), unary("EXP"), reciprocal_root),
]
L2 = unary("L2_NORMALIZATION", "L2Norm", lambda m: m.fraction(128))
EXACT = [(x, np.uint8) for x in FOR_BYTES] + [(x, np.int8) for x in FOR_BYTES + FOR_SIGNED_BYTES]
EXACT += [(lstm, np.int8)]
WITHIN_A_STEP = [
    *((x, np.int8) for x in (log_softmax, L2, unary("ABS"), division)),
    *((x, np.uint8) for x in (concatenation, resize(), log_softmax, L2, division)),
    *((x, np.int16) for x in (conv, depthwise, transposed, dense, batch_matmul, *SUMS, *MOVES)),
]


def name_of(value):
    return value.__name__


def steps_apart(make, dtype, seed, run=evaluated):
    graph = Graph([make(Maker(dtype, seed))])
    data = packed(model_of(graph))
    (got,), (wanted,) = run(data, graph.feeds), litert(data, graph.feeds)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert np.unique(wanted).size > (1 if wanted.dtype == bool else 4)
    return np.abs(got.astype(np.float64) - wanted).max()


@pytest.mark.parametrize(("make", "dtype"), EXACT, ids=name_of)
def test_codes_are_those_of_litert(make, dtype):
    assert [steps_apart(make, dtype, seed) for seed in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("old", "new"),
    [(old, new) for old in ("int8", "uint8") for new in ("int8", "uint8", "int16")]
    + [
        ("int16", "int8"),
        ("int16", "int16"),
        ("int16", "int32"),
        ("int32", "int8"),
        ("int32", "int16"),
    ],
)
def test_quantize_rescales_between_any_integer_types(old, new):
    x = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, 3000).astype(old)
    zero_points = (0, 0) if old == new == "int16" else (3, 7)
    for scale in (0.01 / 256, 0.023, 0.04, 2.7):
        y = result(new, scale, zero_points[1], x.shape)
        data = packed(model_of(Graph([Op("QUANTIZE", [given(x, 0.01, zero_points[0])], [y])])))
        np.testing.assert_array_equal(evaluated(data, [x]), litert(data, [x]), strict=True)


@pytest.mark.parametrize(("make", "dtype"), WITHIN_A_STEP, ids=name_of)
def test_codes_are_within_a_step(make, dtype):
    assert max(steps_apart(make, dtype, seed) for seed in range(2)) <= 1


@pytest.mark.parametrize(
    ("make", "dtype"), [(conv, np.uint8), (transposed, np.int8), (SOFTMAX, np.int8)], ids=name_of
)
def test_compiled_codes_are_those_of_litert(make, dtype):
    assert steps_apart(make, dtype, 0, compiled) == 0


@pytest.mark.parametrize("make", [*FOR_BYTES, *FOR_SIGNED_BYTES], ids=name_of)
def test_no_float_is_left_between_codes(make):
    module = nnopt.load(Serialized(packed(model_of(Graph([make(Maker(np.int8, 0))])))))
    kinds = {op.type.dtype.kind for op in module.walk() if isinstance(op, nn.TensorOp)}
    assert ("f" in kinds) == (make in (quantize, dequantize))
