"""The steps that LiteRT's integer kernels are made of, rounded as they are there."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from nnopt.abi.quantization import QuantParams
from nnopt.dialects.dtypes import I32
from nnopt.dialects.nn.builder import Tensor, maximum, minimum
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor, Rounding, requantize
from nnopt.errors import UnsupportedError
from nnopt.importers.tflite.registry import BOUNDS, TFLiteNode

_SUMS = QuantParams(1.0, 0, I32)


def limits(qparams: QuantParams, activation: str) -> tuple[int, int]:
    """Return the range of quantized values that an activation allows."""
    low, high = qparams.limits
    if activation == "NONE":
        return low, high
    if activation not in BOUNDS:
        raise UnsupportedError(f"the activation {activation} cannot be fused when quantized")

    def quantize(bound: float) -> int:
        steps = min(abs(single(bound / qparams.scale)), high - low)
        return min(max(qparams.zero_point + int(math.copysign(steps + 0.5, bound)), low), high)

    return quantize(BOUNDS[activation][0]), quantize(BOUNDS[activation][1])


def single(number: float) -> float:
    """Round to float32, in which some kernels work out their multipliers."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def scaled(sums: Tensor, multiplier: npt.ArrayLike) -> Tensor:
    return requantize(sums, multiplier, _SUMS, Rounding.LITERT)


def requantized(
    node: TFLiteNode, sums: Tensor, multiplier: npt.ArrayLike, rounding: Rounding = Rounding.LITERT
) -> Tensor:
    """Requantize sums to the node's result, and apply its fused activation."""
    return requantize(
        sums, multiplier, node.qparams, rounding, limits(node.qparams, node.activation)
    )


def clamped(node: TFLiteNode, x: Tensor) -> Tensor:
    """Apply the node's activation to values that are already quantized like its result."""
    (low, high), (least, most) = limits(node.qparams, node.activation), node.qparams.limits
    x = maximum(x, low) if low > least else x
    return minimum(x, high) if high < most else x


def rescaled(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    """Requantize `x` to the scale and zero point of the node's result."""
    if x.qparams == node.qparams:
        return clamped(node, x.tensor)
    return requantized(node, x.centred(), x.qparams.scale / node.qparams.scale)


def halved(doubled: Tensor) -> Tensor:
    """Divide by 2, rounding halves away from zero."""
    return (doubled + 1 + (doubled >> 31)) >> 1
