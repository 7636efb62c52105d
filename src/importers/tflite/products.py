"""Layers that multiply by weights, in each of the three ways that a file can ask for.

A float layer multiplies floats. A quantized one ends with a fixed-point multiplier. Floats with
quantized weights are first quantized by their own range, which converters call "dynamic range".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import F32, F64, I32, Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, constant, equal, maximum, minimum, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.arithmetic import round_half_away
from nnopt.dialects.nn.decompositions.integer_products import (
    ZeroPoint,
    integer_conv,
    integer_matmul,
)
from nnopt.dialects.nn.decompositions.requantization import PerAxisQuantParams, Rounding
from nnopt.importers.tflite.fixed_point import requantized
from nnopt.importers.tflite.operands import Operand
from nnopt.importers.tflite.registry import TFLiteNode


class Product(Protocol):
    """The geometry of a layer. Its result has the channels last."""

    def of_reals(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor: ...

    def of_quantized(
        self, x: Tensor, x_zero: ZeroPoint, w: Tensor, w_zero: ZeroPoint, bias: Tensor | None
    ) -> Tensor: ...

    def filter_axis(self, w: Tensor) -> int:
        """The axis of the weights that may have a scale for each position."""

    def sample_axes(self, x: Tensor) -> Sequence[int]:
        """Return the axes over which a dynamic range is measured."""


class Matmul:
    def of_reals(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return build(nn.MatmulOp, x, w, *filter(None, [bias]))

    def of_quantized(
        self, x: Tensor, x_zero: ZeroPoint, w: Tensor, w_zero: ZeroPoint, bias: Tensor | None
    ) -> Tensor:
        return integer_matmul(x, x_zero, w, w_zero, bias)

    def filter_axis(self, w: Tensor) -> int:
        return w.rank - 1

    def sample_axes(self, x: Tensor) -> Sequence[int]:
        return [x.rank - 1]


@dataclass(frozen=True)
class Convolution:
    parameters: dict[str, Any]
    """The parameters of `nn.conv`."""

    def of_reals(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return build(nn.ConvOp, x, w, *filter(None, [bias]), **self.parameters)

    def of_quantized(
        self, x: Tensor, x_zero: ZeroPoint, w: Tensor, w_zero: ZeroPoint, bias: Tensor | None
    ) -> Tensor:
        if isinstance(x_zero, Tensor):  # Each image has its own, but padding has one value.
            x, x_zero = x.cast(I16) - x_zero.cast(I16), 0
        return integer_conv(x, x_zero, w, w_zero, bias, **self.parameters)

    def filter_axis(self, w: Tensor) -> int:
        return 0

    def sample_axes(self, x: Tensor) -> Sequence[int]:
        return range(1, x.rank)


def layer(
    node: TFLiteNode,
    product: Product,
    x: Operand,
    w: Operand,
    bias: Operand | None,
    asymmetric: bool,
    rounding: Rounding = Rounding.LITERT,
) -> Tensor:
    """`asymmetric` is whether a dynamic range has a zero point."""
    filters, weights = w.tensor.shape[product.filter_axis(w.tensor)], _byte_weights(product, w)
    is_integer = x.is_bytes and node.result.is_quantized and node.result.dtype.itemsize == 1
    if is_integer and x.qparams and weights and (bias is None or bias.tensor.dtype == I32):
        offsets = _vector(bias.tensor, filters) if bias else None
        sums = product.of_quantized(
            x.tensor, x.qparams.zero_point, w.tensor, _zero(weights), offsets
        )
        unit = x.qparams.scale * weights.scale.astype(F64)
        if w.tensor.dtype != I8:  # The older kernels have this product in float32.
            unit = unit.astype(F32).astype(F64)
        multiplier = unit / node.qparams.scale
        if rounding == Rounding.FIXED_POINT:
            # Only a short multiplier gives exact halves. One more bit sends them away from zero.
            multiplier *= np.where(multiplier == multiplier.astype(F32), 1 + 2.0**-30, 1)
        return requantized(node, sums, _per_channel(multiplier), rounding)
    shift = _vector(bias.real(), filters) if bias else None
    if x.quantization is not None:
        return product.of_reals(x.real(), w.real(), shift)
    return times_weights(product, x.real(), w, shift, asymmetric)


def times_weights(
    product: Product, x: Tensor, w: Operand, bias: Tensor | None, asymmetric: bool
) -> Tensor:
    """Multiply a float input by weights, which may be quantized."""
    weights = _byte_weights(product, w)
    if weights is None or x.dtype != F32:
        return product.of_reals(x, w.real(), bias)
    values, scale, zero_point = _by_own_range(x, product.sample_axes(x), asymmetric)
    signed = w.tensor.bitcast(I8)  # Before there was an int8 type, they were stored as uint8.
    sums = product.of_quantized(values, zero_point, signed, 0, None)
    result = sums.cast(F32) * scale * constant(_per_channel(weights.scale), name="scale")
    return result if bias is None else result + bias


def _vector(bias: Tensor, filters: Index) -> Tensor:
    return with_shape(bias.reshape([bias.size]), [filters], "bias")


def _byte_weights(product: Product, w: Operand) -> PerAxisQuantParams | None:
    found = w.quantization
    if found is None or not w.is_bytes:
        return None
    return found if found.scale.size == 1 or found.axis == product.filter_axis(w.tensor) else None


def _zero(weights: PerAxisQuantParams) -> ZeroPoint:
    zero_point = weights.zero_point
    return zero_point.item(0) if np.unique(zero_point).size == 1 else constant(zero_point)


def _per_channel(vector: Array) -> Array:
    return vector.reshape(()) if vector.size == 1 else vector


def _by_own_range(
    x: Tensor, axes: Sequence[int], asymmetric: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Signed bytes that span the range over `axes`, their scales and their zero points."""

    def quantize(inverse: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Round as LiteRT does, so that `nn.quantize` has nothing left to round."""
        return build(nn.QuantizeOp, round_half_away(x * inverse) * scale, scale, zero_point)

    if asymmetric:
        low, high = minimum(x.reduce("min", axes), 0), maximum(x.reduce("max", axes), 0)
        scale = where(equal(low, high), 1, (high - low) / 255)
        zero_point = round_half_away(-128 - low / scale).cast(I8)
        return quantize(1 / scale, scale, zero_point), scale, zero_point
    peak = abs(x).reduce("max", axes)
    peak = where(equal(peak, 0), 127, peak)
    scale = peak / 127
    return quantize(127 / peak, scale, constant(0, I8)), scale, None
