"""Affine quantization: a quantized value `q` stands for `(q - zero_point) * scale`.

Scales and zero points arrive here shaped to broadcast against the data.
"""

from __future__ import annotations

import math

import ml_dtypes

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BY_NAME, F32, F64, I32, U8, WIDER, DType, highest, lowest, widened
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, build, constant, equal, maximum, minimum, where
from nnopt.dialects.nn.decompositions.addressing import with_shape

_SATURATING = {BY_NAME[name] for name in ("f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ")}
"""The types in which overflow can give either the largest number, or infinity or NaN."""

LARGE, LONG_ROW = 1 << 17, 256
"""From these sizes on, one pass for both ends of a range saves more than its rows' results cost."""


def widen(x: Tensor) -> Tensor:
    return x.cast(widened(x.dtype))


def widen_rounded(x: Tensor) -> Tensor:
    """Widen the value that a narrow tensor would hold in memory, where it may have overflowed."""
    return widen(widen(x).cast(x.dtype))


def saturating_cast(x: Tensor, target: DType) -> Tensor:
    """A cast in which what is too large for an 8-bit float becomes its largest number."""
    if target not in _SATURATING:
        return x.cast(target)
    x = widen(x) if widened(x.dtype).kind == "f" else x.cast(F64)
    largest = float(ml_dtypes.finfo(target).max)
    return minimum(maximum(x, -largest), largest).cast(target)


def per_block(parameter: Tensor, shape: Shape, axis: int, block: int, role: str) -> Tensor:
    """Repeat each entry for `block` positions of an axis. The last block may be short."""
    length = shape[axis]
    if isinstance(length, int):
        block = max(min(block, length), 1)
    count = index.ceil_div(length, block)
    parameter = with_shape(parameter, nn.replaced(shape, axis, count), role)
    repeated = parameter.unsqueeze([axis + 1]).broadcast(nn.replaced(shape, axis, count, block))
    return repeated.reshape(nn.replaced(shape, axis, count * block)).narrow(axis, 0, length)


def encode(
    steps: Tensor, zero_point: Tensor | None, target: DType, saturate: bool = True
) -> Tensor:
    """Quantizes real numbers that have been divided by their scale."""
    is_integer = widened(target).kind != "f"
    if is_integer:  # Before the shift, or an odd zero point would send ties the other way.
        steps = build(nn.RoundOp, steps)
    if zero_point is not None:
        steps = steps + zero_point.cast(steps.dtype)
    if is_integer and target in WIDER:  # Casts to the other integer types saturate anyway.
        steps = minimum(maximum(steps, lowest(target)), highest(target))
    return saturating_cast(steps, target) if saturate else steps.cast(target)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, target: DType) -> Tensor:
    """Quantizes f32 numbers with f32 scales to 8 or 16 bits."""
    return build(nn.QuantizeOp, x, scale, zero_point or constant(0, target))


def nan_if_infinite(peaks: Tensor) -> Tensor:
    """An infinite scale would leave the signs of a sum of integers to chance, so it becomes NaN."""
    return where(peaks < math.inf, peaks, math.nan)


def is_quantized_type(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2


def centred(q: Tensor, zero_point: Tensor | None) -> Tensor:
    """Subtracts the zero point, in the type in which sums of products are formed."""
    dtype = F32 if widened(q.dtype).kind == "f" else I32
    return q.cast(dtype) if zero_point is None else q.cast(dtype) - zero_point.cast(dtype)


def dequantize(q: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    if widened(q.dtype).kind in "iu" and q.dtype.itemsize <= 4:
        return build(nn.DequantizeOp, q, scale.cast(F32), *filter(None, [zero_point]))
    return centred(q, zero_point).cast(F32) * scale.cast(F32)


def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes that span the range of `x` and hold zero exactly, their scale and their zero point."""
    # A dynamic row may be empty, and its extremes would then be infinite.
    has_long_rows = x.rank > 1 and index.at_most(LONG_ROW, x.shape[-1])
    is_large = has_long_rows and index.size_hint(x.size) >= LARGE
    ends = build(nn.ExtremesOp, x, axis=x.rank - 1) if is_large else x
    low = minimum(ends.reduce("min", range(x.rank)).reshape(()), 0)
    high = maximum(ends.reduce("max", range(x.rank)).reshape(()), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero_point = encode(-low / scale, None, U8)
    return quantize(x, scale, zero_point, U8), scale, zero_point
