"""Ops that round floats to the values that a quantised type could hold."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, build, constant, equal, maximum, minimum, where
from nnopt.dialects.nn.decompositions.arithmetic import round_half_away
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.registry import converts


@converts("FakeQuantWithMinMaxArgs")
def fake_quantize_by_attributes(
    x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Tensor:
    if not min < max:
        raise ModelError(f"min must be below max, but they are {min} and {max}")
    low, high = constant(min, x.dtype), constant(max, x.dtype)
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool
) -> Tensor:
    """The range is nudged so that zero is one of the values. Halves round up."""
    if not 2 <= num_bits <= 16:
        raise ModelError(f"num_bits must be between 2 and 16, not {num_bits}")
    first, last = int(narrow_range), 2**num_bits - 1
    scale, inverse = (high - low) / (last - first), (last - first) / (high - low)
    zero_point = round_half_away(minimum(maximum(first - low / scale, first), last))
    bottom, top = (first - zero_point) * scale, (last - zero_point) * scale
    steps = (maximum(minimum(x, top), bottom) - bottom) * inverse
    quantized = build(nn.FloorOp, steps - (zero_point - first) + 0.5)
    return where(equal(low, 0) & equal(high, 0), 0, quantized * scale)


@converts("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str,
    narrow_range: bool,
    axis: int,
) -> Tensor:
    """Symmetric quantisation, with the largest scale at which both ends of the range fit."""
    if not 1 <= num_bits <= 61:
        raise ModelError(f"num_bits must be between 1 and 61, not {num_bits}")
    if not range_given:
        others = [other for other in range(x.rank) if axis == -1 or other != x.axis(axis)]
        low, high = x.reduce("min", others), x.reduce("max", others)
    elif axis != -1:
        low, high = (end.along(x.axis(axis), x.rank) for end in (low, high))
    half = 2.0 ** (num_bits - 1)
    first, last = (narrow_range - half, half - 1) if signed_input else (0.0, 2 * half - 1)
    largest = float(np.finfo(x.dtype).max)
    from_low = where(first * low > 0, first / low, largest)
    from_high = where(last * high > 0, last / high, largest)
    scale, step = (
        minimum(from_low, from_high),
        where(from_low < from_high, low / first, high / last),
    )
    steps = (maximum(minimum(x, last * step), first * step) if range_given else x) * scale
    is_even = round_mode == "HALF_TO_EVEN"
    return (build(nn.RoundOp, steps) if is_even else build(nn.FloorOp, steps + 0.5)) * step
