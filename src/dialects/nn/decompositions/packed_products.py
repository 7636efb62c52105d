"""Products of floats and weights that take only a few bits each."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.dots import I8
from nnopt.dialects.dtypes import U8
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.quantization import dequantize, quantize


def packed_matmul(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | int,
    bits: int,
    bias: Tensor | None = None,
    rounds_input: bool = False,
) -> Tensor:
    """Builds `nn.packed_matmul`, padding the rows of `x` if they end inside the last block.

    With `rounds_input`, each block of `x` is quantized to bytes and dequantized again. The pass
    `dot-operands` then multiplies those bytes, where the processor can.
    """
    blocks = packed.shape[1], packed.shape[2] * (8 // bits)
    missing = blocks[0] * blocks[1] - x.shape[-1]
    nn.Requirements().at_most(0, missing, f"the weights are too few for rows of {x.shape[-1]}")
    x = pad_axis(x, x.rank - 1, 0, missing)
    if rounds_input:
        x = _rounded_to_bytes(x.reshape([*x.shape[:-1], *blocks])).reshape(x.shape)
    zeros = zero_points if isinstance(zero_points, Tensor) else constant(zero_points, U8)
    product = build(nn.PackedMatmulOp, x, packed, scales, zeros, bits=bits)
    return product if bias is None else product + bias


def _rounded_to_bytes(rows: Tensor) -> Tensor:
    scales = abs(rows).reduce("max", [-1]) / 127
    return dequantize(quantize(rows, scales, None, I8), scales, None)
