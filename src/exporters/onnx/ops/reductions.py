"""Matrix products, reductions and normalisations."""

from __future__ import annotations

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, U64, DType, lowest
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.exporters.onnx.scalars import primitive, roomy
from nnopt.exporters.onnx.writer import GraphWriter, exports

_REDUCERS = {"sum": "Sum", "mean": "Mean", "product": "Prod", "max": "Max", "min": "Min"}


@exports(nn.MatmulOp)
def matmul(op: nn.MatmulOp, g: GraphWriter) -> str:
    wide = roomy(op.type.dtype)
    a, b, *bias = (g.as_type(x, wide) for x in op.operands)
    if bias and wide.kind == "f" and len(op.type.shape) == 2:
        return g.node("Gemm", a, b, *bias)
    total = g.chain("Add", [g.node("MatMul", a, b), *bias])
    return g.cast(total, wide, op.type.dtype)


def _summable(dtype: DType) -> DType:
    """Sums and products wrap alike with and without a sign."""
    return I64 if dtype == U64 else roomy(dtype)


@exports(nn.ReduceOp)
def reduce(op: nn.ReduceOp, g: GraphWriter) -> str:
    kind, axes, dtype = op.kind.data, op.axes.data, op.type.dtype
    if not axes:
        return g[op.input]
    wide = roomy(dtype) if kind in ("max", "min") else _summable(dtype)
    divides = kind == "mean" and dtype.kind != "f"
    x = g.cast(g[op.input], dtype, wide)
    if wide == U64:  # No runtime reduces these. With the top bit flipped, they order as signed.
        top = g.constant(lowest(I64), I64)
        flipped = g.node("BitwiseXor", g.cast(x, U64, I64), top)
        extreme = g.node(f"Reduce{_REDUCERS[kind]}", flipped, g.sizes(axes))
        return g.cast(g.node("BitwiseXor", extreme, top), I64, U64)
    total = g.node(f"Reduce{'Sum' if divides else _REDUCERS[kind]}", x, g.sizes(axes))
    count = index.product(nn.type_of(op.input).shape[axis] for axis in axes)
    if kind in ("max", "min") and wide != dtype and not index.at_most(1, count):
        start = g.constant(REDUCTIONS[kind](dtype), wide)  # The narrower type's identity.
        total = g.node(kind.title(), total, start)
    total = g.cast(total, wide, dtype)
    if divides:
        return primitive(g, "div", dtype, total, g.cast(g.size(count), I64, dtype))
    return total


@exports(nn.ExtremesOp)
def extremes(op: nn.ExtremesOp, g: GraphWriter) -> str:
    ends = (
        g.node(name, g[op.input], g.sizes([op.axis.data])) for name in ("ReduceMin", "ReduceMax")
    )
    return g.node("Concat", *ends, axis=op.axis.data)


@exports(nn.CumulativeOp)
def cumulative(op: nn.CumulativeOp, g: GraphWriter) -> str:
    combine, axis, dtype = op.combine.data, op.axis.data, op.type.dtype
    if combine == "add":
        wide = _summable(dtype)
        return g.cast(g.node("CumSum", g.cast(g[op.input], dtype, wide), g.size(axis)), wide, dtype)
    row = nn.TensorType.of(dtype, nn.replaced(op.type.shape, axis))
    start = g.node("Expand", g.constant(REDUCTIONS[combine](dtype), dtype), g.sizes(row.shape))
    step, so_far, this = g.inner(), g.fresh("so_far"), g.fresh("row")
    combined = primitive(step, combine, dtype, so_far, this)
    body = step.subgraph("step", [(so_far, row), (this, row)], [(combined, row)] * 2)
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    return g.node_with(2, "Scan", start, g[op.input], body=body, num_scan_inputs=1, **axes)[1]


@exports(nn.SoftmaxOp)
def softmax(op: nn.SoftmaxOp, g: GraphWriter) -> str:
    return g.node("Softmax", g[op.input], axis=op.axis.data)


@exports(nn.LogSoftmaxOp)
def log_softmax(op: nn.LogSoftmaxOp, g: GraphWriter) -> str:
    return g.node("LogSoftmax", g[op.input], axis=-1)


@exports(nn.RmsNormOp)
def rms_norm(op: nn.RmsNormOp, g: GraphWriter) -> str:
    """RMSNormalization would need opset 23, which fewer runtimes read."""
    x, dtype = g[op.input], op.type.dtype
    last = g.sizes([len(op.type.shape) - 1])
    mean_square = g.node("ReduceMean", g.node("Pow", x, g.constant(2, dtype)), last)
    root = g.node("Sqrt", g.node("Add", mean_square, g.constant(op.epsilon.data, dtype)))
    return g.node("Div", x, root)


@exports(nn.LayerNormOp)
def layer_norm(op: nn.LayerNormOp, g: GraphWriter) -> str:
    width, dtype = op.type.shape[-1], op.type.dtype
    if isinstance(width, int):
        ones = g.constant([1] * width, dtype)
    else:
        ones = g.node("Expand", g.constant(1, dtype), g.sizes([width]))
    return g.node("LayerNormalization", g[op.input], ones, epsilon=float(op.epsilon.data))


@exports(nn.BatchNormOp)
def batch_norm(op: nn.BatchNormOp, g: GraphWriter) -> str:
    axis, shape = op.axis.data, op.type.shape
    others = [other for other in range(len(shape)) if other != axis]
    order = [*others[:1], axis, *others[1:]]
    x = g.transpose(g[op.input], order) if others else g.reshape(g[op.input], (1, *shape))

    def average(values: str, keepdims: int = 0) -> str:
        return g.node("ReduceMean", values, g.sizes([0, *range(2, len(shape))]), keepdims=keepdims)

    mean = average(x) if op.mean is None else g[op.mean]
    if op.variance is None:
        deviation = g.node("Sub", x, average(x, keepdims=1))
        variance = average(g.node("Mul", deviation, deviation))
    else:
        variance = g[op.variance]
    operands = x, g[op.scale], g[op.bias], mean, variance
    y = g.node("BatchNormalization", *operands, epsilon=float(op.epsilon.data))
    if not others:
        return g.reshape(y, shape)
    return g.transpose(y, [order.index(position) for position in range(len(shape))])
