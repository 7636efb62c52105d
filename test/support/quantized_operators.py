"""Quantized TFLite operators with random data and scales. Each function takes a `Maker`."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_models import Op, fixed, given, options, result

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
    zero = m.low * (m.dtype.itemsize == 1)
    codes = np.arange(zero + 1, m.high + 1, dtype=m.dtype)
    return Op("RSQRT", [given(codes, m.grid(8)[0], zero)], [result(m.dtype, m.grid(5)[0], zero)])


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


def lstm(m, steps=9, bits=11, cells=16, clip=10.0, op="UNIDIRECTIONAL_SEQUENCE_LSTM", **form):
    """Its cell is int16, and the last of its intermediate tensors is the hidden state.

    `form` may ask for `coupled` gates, `peepholes`, a `projection`, `norms` or `time_major`.
    """
    units, hidden = 9 if form.get("projection") else cells, m.grid(2)
    outer = (2,) if op == "LSTM" else (steps, 2) if form.get("time_major") else (2, steps)
    x = m.x(*outer, 12, span=12)

    def gates(make):
        return [None if form.get("coupled") else make(), make(), make(), make()]

    def vectors(wanted):
        def make():
            return fixed(m.random.integers(-30000, 30000, cells, np.int16), 3e-5)

        return gates(make) if form.get(wanted) else [None] * 4

    def matrix(*shape):
        return fixed(m.random.integers(-127, 128, shape, np.int8), m.random.uniform(0.003, 0.01))

    inputs = [x, *gates(lambda: matrix(cells, 12)), *gates(lambda: matrix(cells, units))]
    inputs += [*vectors("peepholes")[:3], *gates(lambda: m.weights(x, (cells, 1), None)[1])]
    projection = [matrix(units, cells), m.weights(x, (units, 1), None)[1]]
    inputs += projection if form.get("projection") else [None, None]
    inputs += [
        result(m.dtype, *hidden, shape=(2, units), isVariable=True),
        result(np.int16, 2.0**-bits, shape=(2, cells), isVariable=True),
        *vectors("norms"),
    ]
    inner = [result(np.int16, m.random.uniform(3e-4, 6e-4), shape=(0,)) for _ in range(4)]
    inner.append(result(np.int8, *(m.grid(2) if form.get("projection") else hidden), shape=(0,)))
    inner[-1].zero_point *= m.dtype.itemsize == 1
    kind, order = "LSTM", {}
    if op != "LSTM":
        kind, order = "UnidirectionalSequenceLSTM", {"timeMajor": form.get("time_major", False)}
    settings = options(kind, fusedActivationFunction=4, cellClip=clip, **order)
    return Op(op, inputs, [result(m.dtype, *hidden, (*outer, units))], settings, inner)


def svdf(m, state=np.int8, rank=2, memory=5, span=30):
    x, wide = m.x(2, 20), Maker(state, m.random.integers(1000))
    features, (scale, zero_point) = m.weights(x, (12, 20), None)[0], wide.grid(span / 5)
    taps = fixed(wide.x(12, memory).data, 1 / wide.high)
    bias = fixed(m.random.integers(-3000, 3000, 12 // rank, np.int32), scale * taps.scale)
    history = result(state, scale, zero_point, (2, 12 * memory), isVariable=True)
    output = result(m.dtype, *m.grid(20), (2, 12 // rank))
    settings = options("SVDF", rank=rank, fusedActivationFunction=1)
    return Op("SVDF", [x, features, taps, bias, history], [output], settings)


def deep_dense(m):
    """On int16, its sums need more than 32 bits."""
    x = m.x(20, 2000)
    w, bias = m.weights(x, (40, 2000), 0)
    x.data[0] = np.where(w.data[0] > 0, m.high, m.low)
    return Op("FULLY_CONNECTED", [x, w, bias], [m.out(900)], options("FullyConnected"))


def dense_of_sixteen_bits(m):
    op = dense_with_one_scale(m)
    weights, bias = op.inputs[1:]
    op.inputs[1] = fixed(weights.data.astype(np.int16) * 250, weights.scale / 250)
    bias.scale = bias.scale / 250
    return op


def with_bias(make, dtype):
    def changed(m):
        op = make(m)
        op.inputs[-1] = dtype and fixed(op.inputs[-1].data.astype(dtype), op.inputs[-1].scale)
        return op

    return named(changed, f"{make.__name__}_with_bias_{dtype and dtype.__name__}")


def prelu(m):
    return Op("PRELU", [m.x(50, 60), Maker(np.int8, 1).x(60, span=2)], [m.out()])


def sharp(make):
    """Some of its inputs are too far below the largest to count."""

    def changed(m):
        op = make(m)
        op.inputs[0] = m.x(300, 7, span=90)
        return op

    return named(changed, f"sharp_{make.__name__}")


def widening_softmax(m):
    output = result(np.int16, 2.0**-16, -32768)
    return Op("SOFTMAX", [m.x(300, 10)], [output], options("Softmax", beta=1.0))


def add_n(m):
    x = m.x(40, 50)
    others = (given(m.x(40, 50).data, x.scale, x.zero_point) for _ in range(2))
    return Op("ADD_N", [x, *others], [m.out(30)])


def cumulative_sum(m):
    settings = options("Cumsum", exclusive=True, reverse=True)
    return Op("CUMSUM", [m.x(40, 9), fixed(np.int32(1))], [m.out(50)], settings)


SUMS = [binary("ADD", "Add", fusedActivationFunction=1), binary("SUB", "Sub"), binary("MUL", "Mul")]
SOFTMAX = unary("SOFTMAX", "Softmax", Maker.fraction, beta=1.3)
L2 = unary("L2_NORMALIZATION", "L2Norm", lambda m: m.fraction(128))
CURVES = [
    unary("LOGISTIC", out=Maker.fraction),
    unary("TANH", out=lambda m: m.fraction(128)),
]
MOVES = [
    pool("MAX_POOL_2D"),
    keeping_the_grid("PAD", [[0, 0], [1, 2], [0, 1], [0, 0]]),
    keeping_the_grid("REDUCE_MAX", [1], kind="Reducer"),
]
