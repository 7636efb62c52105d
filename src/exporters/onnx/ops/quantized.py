"""The ops on quantized values. Where ONNX has no operator, the op's formula is exported."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, I32, I64, U8, U32
from nnopt.dialects.nn.decompositions.packed_products import unrounded_input
from nnopt.dialects.nn.known_values import constant_value, scalar_constant
from nnopt.errors import UnsupportedError
from nnopt.exporters.onnx.ops.elementwise import by_formula
from nnopt.exporters.onnx.writer import GraphWriter, exports

_ONNXRUNTIME = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)


@exports(nn.QuantizeOp, nn.DequantizeOp)
def convert(op: nn.QuantizeOp | nn.DequantizeOp, g: GraphWriter) -> str:
    x, *parameters = op.operands
    shape = op.type.shape
    dtype = nn.type_of(op.result if isinstance(op, nn.QuantizeOp) else x).dtype
    shapes = [nn.type_of(parameter).shape for parameter in parameters]
    axes = {len(shape) - len(s) + n for s in shapes for n, size in enumerate(s) if size != 1}
    known = [constant_value(parameter) for parameter in parameters]
    is_shifted_sum = dtype == I32 and len(parameters) > 1
    if len(axes) > 1 or nn.type_of(x).shape != shape or is_shifted_sum or dtype == U32:
        return _spelled_out(op, g)
    axis = next(iter(axes), None)
    wanted = () if axis is None else (shape[axis],)
    if any(array is None for array in known) or not all(isinstance(n, int) for n in wanted):
        names = [g.reshape(g[parameter], [-1] * len(wanted)) for parameter in parameters]
        names = [g.node("Expand", name, g.sizes(wanted)) if wanted else name for name in names]
    else:
        arrays = [array.reshape([-1] * len(wanted)) for array in known if array is not None]
        if len(arrays) == 1 and dtype != I32:  # Runtimes match only pairs with a zero point.
            arrays.append(np.zeros((), dtype))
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
    return g.node("Gather", g[op.table], g.as_type(op.input, I64))


@exports(nn.PackedMatmulOp)
def packed_matmul(op: nn.PackedMatmulOp, g: GraphWriter) -> str:
    return _matmul_n_bits(op, g) or _unpacking_matmul(op, g)


def _matmul_n_bits(op: nn.PackedMatmulOp, g: GraphWriter) -> str | None:
    """Write onnxruntime's operator, if the product rounds its input's blocks in the same way."""
    bits, blocks = op.bits.data, unrounded_input(op)
    codes, scales = constant_value(op.codes), constant_value(op.scales)
    if blocks is None or codes is None or scales is None or scales.shape != codes.shape[:2]:
        return None
    length = codes.shape[2] * 8 // bits
    if length not in _BLOCK_SIZES or scalar_constant(op.zero_points) != 1 << bits - 1:
        return None
    g.shared.domains.add(_ONNXRUNTIME)
    return g.node(
        "MatMulNBits",
        g.reshape(g[blocks], nn.type_of(op.input).shape),
        g[op.codes],
        g[op.scales],
        domain=_ONNXRUNTIME,
        K=codes.shape[1] * length,
        N=len(codes),
        bits=bits,
        block_size=length,
        accuracy_level=4,
    )


def _unpacking_matmul(op: nn.PackedMatmulOp, g: GraphWriter) -> str:
    """Standard ONNX has to unpack the weights first."""
    bits, (columns, blocks, length) = op.bits.data, nn.type_of(op.codes).shape
    values = g[op.codes]
    if bits < 8:
        shifts = g.constant(np.arange(0, 8, bits, dtype=U8))
        fields = g.node(
            "BitShift", g.node("Unsqueeze", values, g.sizes([-1])), shifts, direction="RIGHT"
        )
        values = g.node("Mod", fields, g.constant(np.array(2**bits, U8)))
    by_block = g.node("Reshape", values, g.sizes([columns, blocks, length * (8 // bits)]))
    scales, zeros = (
        g.node("Unsqueeze", g.as_type(x, F32), g.sizes([-1])) for x in (op.scales, op.zero_points)
    )
    weights = g.node("Mul", g.node("Sub", g.cast(by_block, U8, F32), zeros), scales)
    return g.node("MatMul", g[op.input], g.node("Transpose", g.node("Flatten", weights, axis=1)))


@exports(nn.ScaleRowsOp, nn.ScaledProductOp)
def scaled_product(op: nn.TensorOp, g: GraphWriter) -> str:
    raise UnsupportedError(
        "ONNX has no products of int16; export the model from before the pass 'int16-products'"
    )
