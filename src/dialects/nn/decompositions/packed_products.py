"""Products of floats and weights that take only a few bits each."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from nnopt.dialects import nn
from nnopt.dialects.dots import I8
from nnopt.dialects.dtypes import U8
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.quantization import (
    dequantize,
    nan_if_infinite,
    quantize,
)
from nnopt.dialects.nn.known_values import scalar_constant

_STEPS = 127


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


def unrounded_input(op: nn.PackedMatmulOp) -> SSAValue | None:
    """Return the blocks that `rounds_input` rounded for this product, if it was built so."""
    view = op.input.owner
    decoded = view.input.owner if isinstance(view, nn.ReshapeOp) else None
    if not isinstance(decoded, nn.DequantizeOp) or decoded.zero_point is not None:
        return None
    encoded, scales = decoded.input.owner, decoded.scale.owner
    if not isinstance(encoded, nn.QuantizeOp) or encoded.scale is not decoded.scale:
        return None
    if encoded.type.dtype != I8 or scalar_constant(encoded.zero_point) != 0:
        return None
    if not isinstance(scales, nn.DivOp) or scalar_constant(scales.rhs) != _STEPS:
        return None
    if (largest := _unguarded(scales.lhs)) is None:
        return None
    peaks, shape = largest.owner, nn.type_of(encoded.input).shape
    if not isinstance(peaks, nn.ReduceOp) or not isinstance(sizes := peaks.input.owner, nn.AbsOp):
        return None
    is_by_block = (peaks.kind.data, peaks.axes.data) == ("max", (len(shape) - 1,))
    length = nn.type_of(op.codes).shape[2] * (8 // op.bits.data)
    fits = is_by_block and sizes.input is encoded.input and shape[-1] == length
    return encoded.input if fits else None


def _unguarded(value: SSAValue) -> SSAValue | None:
    """Return the argument of `nan_if_infinite`, if that gave `value`."""
    if not isinstance(value.owner, nn.SelectOp):
        return None
    condition, peaks, otherwise = value.owner.operands
    test, fallback = condition.owner, scalar_constant(otherwise)
    if not isinstance(test, nn.LessOp) or fallback is None or not math.isnan(fallback):
        return None
    return peaks if test.lhs is peaks and scalar_constant(test.rhs) == math.inf else None


def _rounded_to_bytes(rows: Tensor) -> Tensor:
    scales = nan_if_infinite(abs(rows).reduce("max", [-1])) / _STEPS
    return dequantize(quantize(rows, scales, None, I8), scales, None)
