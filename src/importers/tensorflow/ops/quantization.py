"""Ops that round floats to the values that a quantised type could hold."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, build, constant, equal, maximum, minimum, where
from nnopt.dialects.nn.recipes.arithmetic import round_half_away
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
    codes = build(nn.FloorOp, steps - (zero_point - first) + 0.5)
    return where(equal(low, 0) & equal(high, 0), 0, codes * scale)
