"""Products of floats and weights that take only a few bits each."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.dtypes import U8
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions.padding import pad_axis


def packed_matmul(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | int,
    bits: int,
    bias: Tensor | None = None,
) -> Tensor:
    """Builds `nn.packed_matmul`, padding the rows of `x` if they end inside the last block."""
    missing = packed.shape[1] * packed.shape[2] * (8 // bits) - x.shape[-1]
    nn.Requirements().at_most(0, missing, f"the weights are too few for rows of {x.shape[-1]}")
    x = pad_axis(x, x.rank - 1, 0, missing)
    zeros = zero_points if isinstance(zero_points, Tensor) else constant(zero_points, U8)
    product = build(nn.PackedMatmulOp, x, packed, scales, zeros, bits=bits)
    return product if bias is None else product + bias
