"""Running ONNX graphs with `onnx.reference`, one node at a time and in float64.

Some operators are written out in NumPy here, each for the reason given with it.
"""

import math
from functools import lru_cache

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 20

_EXACT = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Concat", "Split", "Slice", "Pad", "Gather", "GatherElements", "Where", "Trilu", "Cast"),
    *("Neg", "Abs", "Relu", "Clip", "Max", "Min", "Floor", "Ceil", "Round", "Sign", "Shape"),
    *("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal", "IsNaN", "IsInf"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"),
}
_CANCELLING = {"Gelu", "Elu", "Softplus", "LogSoftmax", "HardSigmoid", "HardSwish"}


def run_graph(graph, values, rounding):
    """The graph's outputs. `values` holds its inputs, and what it can see of outer graphs."""
    values = values | {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    for node in graph.node:
        values.update(zip(node.output, run_node(node, values, rounding), strict=True))
    return [values[output.name] for output in graph.output]


@np.errstate(all="ignore")
def run_node(node, values, rounding):
    inputs = [values[name] if name else None for name in node.input]
    attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    if node.op_type == "If":
        return run_graph(
            attributes["then_branch" if inputs[0] else "else_branch"], values, rounding
        )
    if node.op_type == "Loop":
        return _loop(attributes["body"], values, rounding, *inputs)
    if node.op_type == "Cast":
        return [_cast(inputs[0], helper.tensor_dtype_to_np_dtype(attributes["to"]))]

    def disturbed(x):
        return np.asarray(x if node.op_type in _EXACT else rounding.relative(x))

    float_type = next((x.dtype for x in inputs if _is_float(x)), None)
    inputs = [disturbed(x.astype(np.float64)) if _is_float(x) else x for x in inputs]
    if node.op_type == "Pow":
        inputs[1] = values[node.input[1]].astype(np.float64)  # Whole exponents must stay whole.
    results = _compute(node, inputs, attributes)
    if node.op_type in _CANCELLING:
        results = map(rounding.absolute, results)
    return [
        rounding.zero_sign(disturbed(x)).astype(float_type) if _is_float(x) else x for x in results
    ]


def _is_float(x):
    return x is not None and x.dtype.kind == "f"


def _compute(node, inputs, attributes):
    if node.op_type in _WRITTEN_OUT:
        return [np.asarray(_WRITTEN_OUT[node.op_type](*inputs, **attributes))]
    feeds = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    return [np.asarray(x) for x in _evaluator(node.SerializeToString()).run(None, feeds)]


@lru_cache(256)
def _evaluator(serialized):
    node = onnx.NodeProto.FromString(serialized)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    return ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), {"": OPSET})


def _loop(body, values, rounding, count, going, state):
    """With one carried value. The generator stacks outputs only in loops that run."""
    going, rows = np.asarray(True) if going is None else going, []
    while len(rows) < count and going:
        args = [np.asarray(len(rows), np.int64), going, state]
        bound = {x.name: arg for x, arg in zip(body.input, args, strict=True)}
        going, state, *row = run_graph(body, values | bound, rounding)
        rows.append(row)
    return [state, *map(np.stack, zip(*rows, strict=True))]


def _cast(x, dtype):
    """ONNX leaves a float that does not fit undefined. nnopt saturates, and NaN gives zero."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = (dtype.type(limit) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    inside = np.nan_to_num(x).astype(dtype)
    return np.where(x <= float(low), low, np.where(x >= float(high), high, inside))


def _divide(a, b):
    """ONNX leaves integer division by zero undefined. nnopt gives zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(x, exponent):
    """NumPy takes a scalar exponent of 0.5 for a square root, which differs at minus infinity."""
    return np.power(np.append(x, 0), np.full(x.size + 1, exponent))[:-1].reshape(x.shape)


def _matmul(a, b):
    """onnx.reference calls BLAS, which may skip a zero and so miss that 0 * inf is NaN."""
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    return np.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


def _gemm(a, b, c=0, *, alpha, beta, **flips):
    product = _matmul(a.T if flips["transA"] else a, b.T if flips["transB"] else b)
    return alpha * product + beta * c


def _windows(x, fill, kernel_shape, strides, dilations, pads, ceil_mode=0, beyond=None):
    """Shaped [batch, channel, *positions, *kernel]. Cells past the padding hold `beyond`."""
    rank = len(kernel_shape)
    padded = np.pad(x, [(0, 0)] * 2 + [pads[n::rank] for n in range(rank)], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel_shape, dilations, strict=True)]
    extra = [(0, 0)] * 2
    for size, span, stride, after in zip(
        padded.shape[2:], spans, strides, pads[rank:], strict=True
    ):
        missing = (span - size) % stride if ceil_mode else 0
        starts_in_padding = size + missing - span >= size - after
        extra.append((0, 0 if starts_in_padding else missing))
    padded = np.pad(padded, extra, constant_values=fill if beyond is None else beyond)
    windows = sliding_window_view(padded, spans, range(2, 2 + rank))
    return windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def _conv(x, w, bias=0, *, group, **window):
    """onnx.reference dilates by putting zeros in the kernel, which turns infinities into NaN."""
    windows = np.moveaxis(_windows(x, 0, w.shape[2:], **window), 1, x.ndim - 1)
    positions, depth = windows.shape[: x.ndim - 1], w[0].size
    patches = windows.reshape(*positions, group, 1, depth)
    sums = _matmul(patches, w.reshape(group, -1, depth).mT).reshape(*positions, len(w))
    return np.moveaxis(sums + bias, -1, 1)


def _max_pool(x, **window):
    """The pools of onnx.reference skip NaN, and take seconds."""
    windows = _windows(x, -np.inf, **window)
    return windows.max(tuple(range(x.ndim, windows.ndim)))


def _average_pool(x, count_include_pad, **window):
    cells = _windows(np.ones_like(x), count_include_pad, **window, beyond=0)
    axes = tuple(range(x.ndim, cells.ndim))
    return _windows(x, 0, **window).sum(axes) / cells.sum(axes)


def _pad(x, pads, fill=0, *, mode):
    """onnx.reference has no negative pads."""
    pairs = pads.reshape(2, -1).T
    kept = [slice(max(-a, 0), n - max(-b, 0)) for (a, b), n in zip(pairs, x.shape, strict=True)]
    options = {"constant_values": fill} if mode == b"constant" else {}
    return np.pad(x[tuple(kept)], np.maximum(pairs, 0), mode.decode(), **options)


def _log_softmax(x, axis):
    """onnx.reference takes the logarithm of a softmax that may have underflowed."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


_erf = np.vectorize(math.erf, otypes=[np.float64])


def _gelu(x, approximate):
    """onnx.reference has only function bodies for this and for HardSwish, made for float32."""
    if approximate == b"tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


_WRITTEN_OUT = {
    "Div": _divide,
    "Pow": _power,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "Pad": _pad,
    "LogSoftmax": _log_softmax,
    "Gelu": _gelu,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    # For these, onnx.reference rounds to float32, overflows or fails on empty tensors.
    "Erf": _erf,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Gather": lambda x, indices, axis: np.take(x, indices, axis),
    "GatherElements": lambda x, indices, axis: np.take_along_axis(x, indices, axis),
}
