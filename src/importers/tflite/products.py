"""Layers that multiply by weights, in each of the three ways that a file can ask for.

A float layer multiplies floats. A quantized one ends with a fixed-point multiplier. Floats with
quantized weights are first quantized by their own range, which converters call "dynamic range".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import F32, F64, I32, I64, U8, Array, DType, highest, lowest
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
from nnopt.dialects.nn.known_values import constant_value
from nnopt.importers.tflite.fixed_point import limits, requantized, requantized_once, shortened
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

    def summed_axes(self, w: Tensor) -> Sequence[int]:
        """Return the axes of the weights that one sum may run over."""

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

    def summed_axes(self, w: Tensor) -> Sequence[int]:
        return [w.rank - 2]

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

    def summed_axes(self, w: Tensor) -> Sequence[int]:
        return range(1, w.rank)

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
    is_integer = x.is_bytes and node.result.qparams is not None
    if is_integer and x.qparams and weights and (bias is None or bias.tensor.dtype == I32):
        offsets = _vector(bias.tensor, filters) if bias else None
        sums = product.of_quantized(
            x.tensor, x.qparams.zero_point, w.tensor, _zero(weights), offsets
        )
        unit = x.qparams.scale * weights.scale.astype(F64)
        if w.tensor.dtype != I8:  # The older kernels have this product in float32.
            unit = unit.astype(F32).astype(F64)
        return requantized(node, sums, _multiplier(node, unit, rounding), rounding)
    if (result := _int16_layer(node, product, x, w, bias, rounding)) is not None:
        return result
    shift = _vector(bias.real(), filters) if bias else None
    if x.quantization is not None:
        return product.of_reals(x.real(), w.real(), shift)
    return times_weights(product, x.real(), w, shift, asymmetric)


def _multiplier(node: TFLiteNode, unit: Array, rounding: Rounding) -> Array:
    multiplier = unit / node.qparams.scale
    if rounding == Rounding.FIXED_POINT:
        # Only a short multiplier gives exact halves. One more bit sends them away from zero.
        multiplier *= np.where(multiplier == multiplier.astype(F32), 1 + 2.0**-30, 1)
    return _per_channel(multiplier)


def _int16_layer(
    node: TFLiteNode,
    product: Product,
    x: Operand,
    w: Operand,
    bias: Operand | None,
    rounding: Rounding,
) -> Tensor | None:
    """The type of the bias is that of the reference's sums, which decides how they are rounded."""
    weights, qparams = w.quantization, node.result.qparams
    if not (x.qparams and x.is_symmetric_int16 and weights and qparams and qparams.dtype == I16):
        return None
    axis = product.filter_axis(w.tensor)
    is_regular = w.tensor.dtype in (I8, I16) and (weights.scale.size == 1 or weights.axis == axis)
    if not is_regular or weights.zero_point.any() or (bias and bias.tensor.dtype.kind != "i"):
        return None
    offsets = _vector(bias.tensor, w.tensor.shape[axis]) if bias else None
    rounding = rounding if w.tensor.dtype == I8 else Rounding.LITERT
    multiplier = _multiplier(node, x.qparams.scale * weights.scale.astype(F64), rounding)
    if offsets and offsets.dtype == I32:
        sums = product.of_quantized(x.tensor, 0, w.tensor, 0, offsets)
        return requantized(node, sums, multiplier, rounding)
    sums = exact_sums(product, x.tensor, w.tensor, offsets)
    multiplier = multiplier if rounding == Rounding.FIXED_POINT else shortened(multiplier)
    return requantized_once(sums, multiplier, qparams, limits(qparams, node.activation))


def exact_sums(product: Product, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """Sum integers of 8 or 16 bits with no overflow: in i32 if that is proved enough, else in i64.

    The products stay those that dot instructions have, as an i16 is split into bytes if it must be.
    """
    offsets = constant_value(bias.value) if bias else np.zeros(())
    room = highest(I32) - _largest_sum(product, x.dtype, w)
    if offsets is not None and np.abs(offsets.astype(F64)).max(initial=0) <= room:
        return product.of_quantized(x, 0, w, 0, bias and constant(offsets, I32, "bias"))
    if room >= 0:
        sums = product.of_quantized(x, 0, w, 0, None).cast(I64)
    elif _largest_sum(product, U8, w, U8) > highest(I32):
        sums = product.of_reals(x.cast(I64), w.cast(I64), None)
    else:
        pairs = [(part, w) for part in _bytes(x)] if x.dtype == I16 else [(x, n) for n in _bytes(w)]
        high, low = (exact_sums(product, *pair, None).cast(I64) for pair in pairs)
        sums = (high << 8) + low
    return sums + bias.cast(I64) if bias else sums


def _bytes(x: Tensor) -> tuple[Tensor, Tensor]:
    return (x >> 8).cast(I8), x.cast(U8)


def _largest_sum(product: Product, dtype: DType, w: Tensor, split: DType | None = None) -> float:
    """Bound the size of a sum over inputs of a type. With `split`, i16 weights have that type."""

    def peak(dtype: DType) -> float:
        return max(-lowest(dtype), highest(dtype))

    summed, known = product.summed_axes(w), constant_value(w.value)
    is_split = split is not None and w.dtype == I16
    if known is not None and not is_split:
        return peak(dtype) * float(np.abs(known.astype(I32)).sum(tuple(summed), I64).max(initial=0))
    depth = index.bounds(index.product(w.shape[axis] for axis in summed)).high
    return peak(dtype) * peak(split if split is not None and is_split else w.dtype) * depth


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
