"""Weight-only quantization: keeping a float matmul's weights as narrow as they are stored."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, I32, U8, Array, widened
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.decompositions.packed_products import packed_matmul
from nnopt.dialects.nn.known_values import viewed_constant
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import rewrite


@rewrite
def keep_weights_packed(op: nn.MatmulOp) -> Tensor | None:
    """x @ dequantize(w)  ->  packed_matmul(x, w), for few bits, or scales that come by blocks.

    Otherwise the weights would fold to floats. `fold` itself keeps other bytes as they are.
    """
    turn = producer(op.weights, nn.TransposeOp)
    weights = producer(turn.input if turn else op.weights, nn.DequantizeOp)
    stored = producer(weights.input, nn.ConstantOp) if weights else None
    if weights is None or stored is None or op.type.dtype != F32 or stored.type.size == 0:
        return None
    quantized = stored.value.data.array
    info = ml_dtypes.iinfo(quantized.dtype)
    most_bits = 8 if nn.type_of(weights.scale).shape == quantized.shape else 4
    if info.bits > most_bits or quantized.ndim != 2 or weights.type.shape != quantized.shape:
        return None
    scale = viewed_constant(weights.scale)
    zero = np.zeros((), I32) if weights.zero_point is None else viewed_constant(weights.zero_point)
    if scale is None or zero is None:
        return None
    turned = turn is not None and turn.order.data == (1, 0)
    unsigned = [(x.astype(widened(x.dtype)) - info.min).astype(U8) for x in (quantized, zero)]
    quantized, zero, scale = (
        np.broadcast_to(x, quantized.shape) if turned else np.broadcast_to(x, quantized.shape).T
        for x in (*unsigned, scale)
    )
    block, fields = _block_length(scale, zero), 8 // info.bits
    if block % fields and block < quantized.shape[1]:
        return None
    block += -block % fields
    blocks = np.pad(quantized, [(0, 0), (0, -quantized.shape[1] % block)])
    blocks = blocks.reshape(len(quantized), -1, block // fields, fields)
    packed = sum(blocks[..., n] << (n * info.bits) for n in range(fields))
    name, zeros = stored.value.data.name, zero[:, ::block]
    return packed_matmul(
        Tensor(op.input),
        constant(packed, U8, name),
        constant(scale[:, ::block].copy(), name=f"{name}.scales"),
        int(zeros.flat[0]) if np.ptp(zeros) == 0 else constant(zeros.copy(), name=f"{name}.zeros"),
        info.bits,
        None if op.bias is None else Tensor(op.bias),
    )


def _block_length(*parameters: Array) -> int:
    """Return the length of the runs along the sum in which no parameter changes."""
    changes = sum((x[:, 1:] != x[:, :-1]).any(axis=0) for x in parameters)
    return math.gcd(*(np.flatnonzero(changes) + 1).tolist()) or parameters[0].shape[1]
