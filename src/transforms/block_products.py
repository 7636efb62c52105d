"""Multiplying in integers where both the input and the packed weights are quantized by blocks."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dots import I8, WORD
from nnopt.dialects.dtypes import F32, I32, U8, Array, DType
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite


def multiply_blocks(code_type: DType) -> Rewrite:
    """packed_matmul(dequantize(q), w)  ->  block_matmul(q, w), if their blocks are the same.

    The codes are too small for their sign to matter, so they take the `code_type` that the
    processor's dot instruction wants.
    """

    def multiply(op: nn.PackedMatmulOp) -> Tensor | None:
        view, codes, bits = producer(op.input, nn.ReshapeOp), constant_value(op.codes), op.bits.data
        source = producer(view.input, nn.DequantizeOp) if view else None
        if source is None or source.zero_point is not None or codes is None or bits == 8:
            return None
        q, scales = Tensor(source.input), Tensor(source.scale)
        blocks = (*op.type.shape[:-1], codes.shape[1])
        shapes = (*blocks, codes.shape[2] * 8 // bits), (*blocks, 1)
        if q.dtype != I8 or (q.shape, scales.shape) != shapes or codes.shape[2] % WORD:
            return None
        return build(
            nn.BlockMatmulOp,
            q,
            scales.reshape(blocks),
            q.cast(I32).reduce("sum", [-1]).cast(F32).reshape(blocks),
            constant(_across_words(codes, bits).view(code_type), name=constant_name(op.codes)),
            op.scales,
            op.zero_points,
            bits=bits,
        )

    return Rewrite(multiply, (nn.PackedMatmulOp,))


def _across_words(codes: Array, bits: int) -> Array:
    """Reorders the weights of each word, so that neighbours lie in one field of its four bytes."""
    fields = 8 // bits
    words = np.ascontiguousarray(codes).view("<u4")
    moved = np.zeros_like(words)
    for weight in range(WORD * fields):
        field, byte = divmod(weight, WORD)
        moved |= (words >> weight * bits & 2**bits - 1) << 8 * byte + field * bits
    return moved.view(U8)
