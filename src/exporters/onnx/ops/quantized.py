"""The ops on quantized values. Where ONNX has no operator, the op's formula is exported."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I32, I64, U32
from nnopt.dialects.nn.known_values import constant_value
from nnopt.exporters.onnx.ops.elementwise import by_formula
from nnopt.exporters.onnx.writer import GraphWriter, exports


@exports(nn.QuantizeOp, nn.DequantizeOp)
def convert(op: nn.QuantizeOp | nn.DequantizeOp, g: GraphWriter) -> str:
    x, *parameters = op.operands
    shape, codes = (
        op.type.shape,
        nn.type_of(op.result if isinstance(op, nn.QuantizeOp) else x).dtype,
    )
    shapes = [nn.type_of(parameter).shape for parameter in parameters]
    axes = {len(shape) - len(s) + n for s in shapes for n, size in enumerate(s) if size != 1}
    known = [constant_value(parameter) for parameter in parameters]
    is_shifted_sum = codes == I32 and len(parameters) > 1
    if len(axes) > 1 or nn.type_of(x).shape != shape or is_shifted_sum or codes == U32:
        return _spelled_out(op, g)
    axis = next(iter(axes), None)
    wanted = () if axis is None else (shape[axis],)
    if any(array is None for array in known) or not all(isinstance(n, int) for n in wanted):
        names = [g.reshape(g[parameter], [-1] * len(wanted)) for parameter in parameters]
        names = [g.node("Expand", name, g.sizes(wanted)) if wanted else name for name in names]
    else:
        arrays = [array.reshape([-1] * len(wanted)) for array in known if array is not None]
        if len(arrays) == 1 and codes != I32:  # Runtimes match only pairs with a zero point.
            arrays.append(np.zeros((), codes))
        # onnxruntime's exact mode rewrites each weight's zero point, and fails on a shared one.
        keep = g.store if isinstance(x.owner, nn.ConstantOp) else g.constant
        names = [keep(np.broadcast_to(array, wanted)) for array in arrays]  # type: ignore[arg-type]
    kind = "QuantizeLinear" if isinstance(op, nn.QuantizeOp) else "DequantizeLinear"
    return g.node(kind, g[x], *names, axis=axis)


def _spelled_out(op: nn.QuantizeOp | nn.DequantizeOp, g: GraphWriter) -> str:
    if isinstance(op, nn.DequantizeOp):
        return by_formula(op, g)
    dtype, real = op.type.dtype, nn.type_of(op.input).dtype
    steps = g.node("Round", g.node("Div", g[op.input], g[op.scale]))
    shifted = g.node("Add", steps, g.cast(g[op.zero_point], dtype, real))
    return g.node("QuantizeLinear", shifted, g.constant(1, real), g.constant(0, dtype))


@exports(nn.LookupOp)
def lookup(op: nn.LookupOp, g: GraphWriter) -> str:
    # A negative position counts from the end, which is where the bits of a negative value point.
    return g.node("Gather", g[op.table], g.cast(g[op.input], nn.type_of(op.input).dtype, I64))
