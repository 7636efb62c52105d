"""The product with packed weights, which standard ONNX has to unpack first."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, U8
from nnopt.exporters.onnx.writer import GraphWriter, exports


@exports(nn.PackedMatmulOp)
def packed_matmul(op: nn.PackedMatmulOp, g: GraphWriter) -> str:
    bits, (columns, blocks, length) = op.bits.data, nn.type_of(op.codes).shape
    codes = g[op.codes]
    if bits < 8:
        shifts = g.constant(np.arange(0, 8, bits, dtype=U8))
        fields = g.node(
            "BitShift", g.node("Unsqueeze", codes, g.sizes([-1])), shifts, direction="RIGHT"
        )
        codes = g.node("Mod", fields, g.constant(np.array(2**bits, U8)))
    by_block = g.node("Reshape", codes, g.sizes([columns, blocks, length * (8 // bits)]))
    scales, zeros = (
        g.node("Unsqueeze", g.cast(g[x], nn.type_of(x).dtype, F32), g.sizes([-1]))
        for x in (op.scales, op.zero_points)
    )
    weights = g.node("Mul", g.node("Sub", g.cast(by_block, U8, F32), zeros), scales)
    return g.node("MatMul", g[op.input], g.node("Transpose", g.node("Flatten", weights, axis=1)))
