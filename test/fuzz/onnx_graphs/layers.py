"""Steps that reduce: sums, norms, matrix products, convolutions and pools."""

import math

import numpy as np
from draft import F32, dimension_of, is_fixed, least, sizes_of
from onnx import TensorProto

from onnx_graphs.elementwise import FLOATS, NUMBERS, binary, unary
from onnx_graphs.views import WITH_AXES

_EPSILON = 1e-5


def reduce(g):
    x = g.pick(WITH_AXES, NUMBERS)
    axes = g.choose.some_of(range(x.rank), least=1) if g.choose.one_in(2) else [g.axis(x)]
    kinds = ["ReduceSum"]
    if not x.is_ever_empty:
        kinds += ["ReduceMax", "ReduceMin"]
        if x.dtype.kind == "f":
            kinds += ["ReduceMean", "ReduceMean", "ReduceL2", "ReduceSumSquare"]
    # Whether a long product underflows on the way depends on the order of its factors.
    if x.dtype.kind == "f" and math.prod(max(sizes_of(x.shape[axis])) for axis in axes) <= 17:
        kinds += ["ReduceProd"]
    return g.op(g.choose.one_of(kinds), x, g.ints(axes), keepdims=g.choose.integer(0, 1))


def reduce_twice(g):
    """A reduction is spread back over its own input, and the result is reduced again."""
    x = g.pick(WITH_AXES, FLOATS, filled=True)
    kinds = ("ReduceSum", "ReduceMax", "ReduceMean")
    first = g.offer(g.op(g.choose.one_of(kinds), x, g.ints([g.axis(x)])))
    joined = g.offer(g.op(g.choose.one_of(("Sub", "Mul", "Div")), x, first))
    return g.op(g.choose.one_of(kinds), joined, g.ints([g.axis(x)]))


def arg_extreme(g):
    x = g.pick(WITH_AXES, NUMBERS, filled=True)
    flags = {name: g.choose.integer(0, 1) for name in ("keepdims", "select_last_index")}
    return g.op(g.choose.one_of(("ArgMax", "ArgMin")), x, axis=g.axis(x), **flags)


def running_sum(g):
    x = g.pick(WITH_AXES, FLOATS, filled=True)
    return g.op("CumSum", x, g.ints(g.axis(x)), reverse=g.choose.integer(0, 1))


def softmax(g, x=None):
    x = x or g.pick(WITH_AXES, FLOATS)
    return g.op(g.choose.one_of(("Softmax", "Softmax", "LogSoftmax")), x, axis=g.axis(x))


def layer_norm(g):
    x = g.pick(WITH_AXES, [F32], filled=True)
    axis = -g.choose.integer(1, min(x.rank, 2))
    if not g.choose.one_in(3):
        parameters = [g.operand(x.shape[axis:]) for _ in range(g.choose.integer(1, 2))]
        return g.op("LayerNormalization", x, *parameters, axis=axis)
    axes = g.ints(range(axis, 0))
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes))
    variance = g.op("ReduceMean", g.op("Mul", centred, centred), axes)
    return g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, g.constant(_EPSILON, F32))))


def batch_norm(g, x=None):
    x = x or g.pick(range(2, 6), FLOATS)
    scale, bias, mean = (g.weights(x.shape[1:2], 1, x.dtype) for _ in range(3))
    if is_fixed(x.shape[1]):
        variance = g.constant(g.rng.uniform(0.2, 2, x.shape[1]), x.dtype)
    else:
        variance = g.op("Abs", g.operand(x.shape[1:2], x.dtype))
    return g.op("BatchNormalization", x, scale, bias, mean, variance)


def _with_epilogue(g, x):
    """What follows a layer in real models, and is folded or fused into it."""
    while g.choose.one_in(2):
        x = g.choose.one_of((unary, binary, batch_norm) if x.rank > 1 else (unary, binary))(g, x)
    return x


def matmul(g):
    x = g.pick(range(1, 5), FLOATS)
    depth, columns = x.shape[-1], g.dimension(129 if max(sizes_of(x.shape[-1])) > 3 else 17)
    batch = g.broadcastable(x.shape[:-2]) if g.choose.one_in(2) else ()
    shape = (depth,) if g.choose.one_in(8) else (*batch, depth, columns)
    return _with_epilogue(g, g.op("MatMul", x, g.weights(shape, depth, x.dtype)))


def long_matmul(g):
    """Deep enough to be blocked for the cache."""
    depth = g.choose.one_of((257, 512, 700, 1031, 2050))
    x = g.new_input((g.dimension(65), depth))
    return _with_epilogue(g, g.op("MatMul", x, g.weights((depth, g.dimension(129)), depth)))


def _narrow_weights(g, shape, axis):
    """Stored as float16, or as bytes with a scale for each position along `axis`."""
    values = g.rng.standard_normal(shape) / math.sqrt(math.prod(shape) / shape[axis])
    if g.choose.one_in(2):
        return g.op("Cast", g.constant(values, np.float16), to=TensorProto.FLOAT)
    dtype, count = g.choose.one_of((np.int8, np.uint8)), g.choose.one_of(((), shape[axis]))
    codes, zeros = (g.rng.integers(0, 256, size).astype(dtype) for size in (shape, count))
    scales = g.constant(values.std() * g.rng.uniform(0.01, 0.02, count), F32)
    return g.op("DequantizeLinear", g.constant(codes), scales, g.constant(zeros), axis=axis)


def narrow_layer(g):
    """Enough narrow weights to be decoded in the kernel, some of them tied to a lookup table."""
    depth, columns = g.choose.integer(16, 80), g.choose.integer(64, 140)
    if g.choose.one_in(3):
        x = g.new_input((1, depth, *g.at_least([g.dimension(9), g.dimension(9)], 1)))
        w = _narrow_weights(g, (columns, depth, 3, 3), 0)
        window = {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4}
        return _with_epilogue(g, g.op("Conv", x, w, group=1, **window))
    table, rows = _narrow_weights(g, (columns, depth), 0), g.dimension(33)
    if g.choose.one_in(2):
        x = g.new_input((rows, depth))
    else:
        picks = [g.rng.integers(-columns, columns, size) for size in g.shapes_by_run((rows,))]
        x = g.op("Gather", table, g.input(picks), axis=0)
    return _with_epilogue(g, g.op("MatMul", x, g.op("Transpose", table, perm=[1, 0])))


def gemm(g):
    x = g.pick([2], FLOATS)
    flip_a, flip_b = g.choose.integer(0, 1), g.choose.integer(0, 1)
    rows, depth = x.shape[::-1] if flip_a else x.shape
    columns = g.dimension(65)
    w = g.weights((columns, depth) if flip_b else (depth, columns), depth, x.dtype)
    bias = [g.operand(g.broadcastable((rows, columns)), x.dtype)] if g.choose.one_in(2) else []
    alpha, beta = (g.choose.one_of((1.0, 1.0, 0.5, -2.0)) for _ in range(2))
    return g.op("Gemm", x, w, *bias, transA=flip_a, transB=flip_b, alpha=alpha, beta=beta)


def attention(g):
    query = g.pick(range(2, 5), [F32], filled=True)
    *batch, length, width = query.shape
    (keys,) = g.at_least([g.dimension(33)], 1)
    key, value = (g.operand((*batch, keys, width)) for _ in range(2))
    flipped = g.op("Transpose", key, perm=[*range(len(batch)), len(batch) + 1, len(batch)])
    scores = g.op("Mul", g.op("MatMul", query, flipped), g.constant(0.25, F32))
    if g.choose.one_in(2):
        scores = g.op("Add", scores, g.operand(g.broadcastable((*batch, length, keys))))
    return g.op("MatMul", g.op("Softmax", scores, axis=-1), value)


def _image(g):
    """A batch, a fixed number of channels and one to three axes that are never empty."""

    def fits(x):
        if x.dtype != F32 or x.rank not in (3, 4, 5) or not is_fixed(x.shape[1]):
            return False
        return min(map(least, x.shape[1:])) > 0

    if found := g.existing(fits):
        return found
    space = g.at_least(g.shape(g.choose.one_of((2, 2, 2, 1, 3)), elements=120), 1)
    return g.new_input((g.dimension(3), g.choose.size(33), *space))


def _window(g, x, is_pool):
    """A kernel's shape and the attributes that go with it. No window lies wholly in padding."""
    axes = []
    for size in map(least, x.shape[2:]):
        kernel = g.choose.one_of((1, 3, 2, 3, 5) if x.rank < 5 else (1, 3, 2))
        dilation = g.choose.one_of((1, 1, 1, 2)) if size > 1 else 1
        most = kernel - 1 if is_pool else kernel
        before, after = (g.choose.integer(0, most) for _ in range(2))
        if (kernel - 1) * dilation >= size + before + after:
            dilation, before, after = 1, kernel // 2, kernel // 2
        axes.append((kernel, g.choose.one_of((1, 1, 2, 3)), dilation, before, after))
    kernel, strides, dilations, before, after = zip(*axes, strict=True)
    return kernel, {"strides": strides, "dilations": dilations, "pads": before + after}


def _convolve(g, x, filters, kernel, group, window):
    channels = x.shape[1] // group
    w = g.weights((filters, channels, *kernel), channels * kernel[0] ** len(kernel))
    bias = [g.weights((filters,), 1)] if g.choose.one_in(2) else []
    return _with_epilogue(g, g.op("Conv", x, w, *bias, group=group, **window))


def conv(g):
    x = _image(g)
    channels = x.shape[1]
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    group = g.choose.one_of((1, 1, channels, g.choose.one_of(divisors)))
    filters = group * g.choose.size(65 if group == 1 else 2 if group == channels else 9)
    if g.choose.one_in(8):
        pads = [g.choose.integer(0, 2) if n % x.rank > 1 else 0 for n in range(2 * x.rank)]
        x = g.op("Pad", x, g.ints(pads), mode="constant")
    kernel, window = _window(g, x, is_pool=False)
    return _convolve(g, x, filters, kernel, group, window)


def wide_conv(g):
    """3x3 with stride 1 on many channels: the bulk of a ResNet, and what Winograd applies to."""
    space = [dimension_of([n + 2 for n in sizes_of(g.dimension(17))]) for _ in range(2)]
    x = g.new_input((g.dimension(2), g.choose.integer(16, 70), *g.at_least(space, 3)))
    window = {"strides": [1, 1], "dilations": [1, 1], "pads": [1 - g.choose.one_in(4)] * 4}
    return _convolve(g, x, g.choose.integer(16, 70), (3, 3), 1, window)


def long_conv(g):
    """As in audio models: the window is longer than the size that schedules assume for a symbol."""
    taps = g.choose.one_of((66, 100, 257))
    length = dimension_of([taps + n for n in sizes_of(g.dimension(129))])
    x = g.new_input((g.dimension(2), g.choose.size(3), length))
    window = {"strides": [g.choose.one_of((1, 5, 32))], "dilations": [1], "pads": [0, 0]}
    return _convolve(g, x, g.choose.size(33), (taps,), 1, window)


def pool(g):
    x = _image(g)
    if g.choose.one_in(4) and not x.is_ever_empty:
        return g.op(g.choose.one_of(("GlobalAveragePool", "GlobalMaxPool")), x)
    kernel, window = _window(g, x, is_pool=True)
    window |= {"kernel_shape": kernel, "ceil_mode": int(g.choose.one_in(3))}
    if g.choose.one_in(2):
        return g.op("AveragePool", x, count_include_pad=g.choose.integer(0, 1), **window)
    return g.op("MaxPool", x, **window)


STEPS = {
    reduce: 7,
    reduce_twice: 2,
    arg_extreme: 1,
    running_sum: 1,
    softmax: 3,
    layer_norm: 2,
    batch_norm: 1,
    matmul: 5,
    long_matmul: 1,
    narrow_layer: 1,
    gemm: 2,
    attention: 1,
    conv: 6,
    wide_conv: 1,
    long_conv: 1,
    pool: 4,
}
