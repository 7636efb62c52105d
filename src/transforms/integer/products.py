"""Turning convolutions and matrix products of dequantized operands into integer ones."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F32, F64, I32, Array, highest
from nnopt.dialects.nn.builder import Tensor, build, constant, located, rebuild
from nnopt.dialects.nn.decompositions.integer_products import integer_conv, integer_matmul
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor
from nnopt.dialects.nn.known_values import constant_name, constant_value, scalar_constant
from nnopt.transforms.integer.matching import (
    Layer,
    is_bytes,
    op_qparams,
    quantized_source,
    real_constant,
)
from nnopt.transforms.matching import either_order, producer
from nnopt.transforms.rewriting import rewrite

SPAN = 255
"""A quantized value of 8 bits differs from its zero point by at most this much."""


@rewrite
def multiply_quantized(layer: nn.ConvOp | nn.MatmulOp) -> Tensor | None:
    """layer(dequantize(x), dequantize(w), b)  ->  dequantize(layer(x, w)) + b."""
    x, weights = quantized_source(layer.input), _ByteWeights.of(layer)
    if x is None or weights is None:
        return None
    if min(weights.largest_sum, _largest_weighted_mean(layer, x)) > highest(I32):
        return None
    with np.errstate(all="ignore"):
        unit = np.float32(x.qparams.scale) * weights.scale
    if not np.isfinite(unit).all() or not unit.all():
        return None
    zero = x.qparams.zero_point
    pairs = [op for x in layer.operands if (op := producer(x, nn.DequantizeOp))]
    with located(provenance.location_of(provenance.sources(layer, *pairs))):
        if isinstance(layer, nn.ConvOp):
            sums = integer_conv(x.tensor, zero, weights.tensor, weights.zero(), **layer.parameters)
        else:
            sums = integer_matmul(x.tensor, zero, weights.tensor, weights.zero())
    trailing = sums.rank - layer.channel_axis - 1
    unit = unit.reshape([-1] + [1] * trailing if unit.size > 1 else [])
    result = build(nn.DequantizeOp, sums, constant(unit, name="unit"))
    if layer.bias is None:
        return result
    if (bias := real_constant(layer.bias)) is None:
        return result + Tensor(layer.bias).along(layer.channel_axis, sums.rank)
    return result + constant(bias.reshape([-1] + [1] * trailing), name=_name(layer.bias))


@rewrite
def add_whole_bias(op: nn.AddOp) -> Tensor | None:
    """dequantize(sums) + b  ->  dequantize(sums + n), where b is a whole number n of units."""
    biased = BiasedSums.of(op.result)
    if biased is None or not np.allclose(biased.steps, np.rint(biased.steps), 3e-7, 1e-3):
        return None
    return build(nn.DequantizeOp, biased.add(), Tensor(biased.dequantize.scale))


@dataclass(frozen=True)
class BiasedSums:
    """dequantize(sums) + a constant, which is `steps` units and overflows no sum."""

    dequantize: nn.DequantizeOp
    unit: Array
    steps: Array

    @staticmethod
    def of(value: SSAValue) -> BiasedSums | None:
        total = producer(value, nn.AddOp)
        for term, other in either_order(total) if total else ():
            op, bias = producer(term, nn.DequantizeOp), real_constant(other)
            if op is None or bias is None or op.zero_point is not None or term.type != value.type:
                continue
            unit = constant_value(op.scale)
            if unit is None or not term.has_one_use() or op.type.shape != Tensor(op.input).shape:
                continue
            with np.errstate(all="ignore"):
                steps = bias.astype(F64) / unit
            if (np.abs(steps) + _largest(op.input) < highest(I32)).all():
                return BiasedSums(op, unit, steps)
        return None

    def add(self) -> Tensor:
        """Add the rounded steps to the sums, through their layer's bias if they suit it."""
        sums, steps = Tensor(self.dequantize.input), np.rint(self.steps).astype(I32)
        layer = sums.value.owner
        if isinstance(layer, Layer) and sums.value.has_one_use():
            channels = sums.shape[layer.channel_axis]
            shape = (1,) * (sums.rank - steps.ndim) + steps.shape
            own = np.zeros((), I32) if layer.bias is None else constant_value(layer.bias)
            if (
                own is not None
                and isinstance(channels, int)
                and steps.size == shape[layer.channel_axis]
            ):
                bias = np.broadcast_to(own + steps.ravel(), channels).copy()
                name = f"{_name(layer.weights)}.bias"
                with located(layer.location):
                    operands = map(Tensor, layer.operands[:2])
                    return rebuild(layer, *operands, constant(bias, name=name))
        return sums + constant(steps, name="bias")


@dataclass(frozen=True)
class _ByteWeights:
    """Quantized weights have one scale and zero point, or one of each per output channel."""

    tensor: Tensor
    scale: Array
    zero_point: Array
    largest_sum: float

    @staticmethod
    def of(layer: Layer) -> _ByteWeights | None:
        op = producer(layer.weights, nn.DequantizeOp)
        if op is None or not is_bytes(op.input) or op.type.shape != Tensor(op.input).shape:
            return None
        quantized = Tensor(op.input)
        axis = 0 if isinstance(layer, nn.ConvOp) else quantized.rank - 1
        scale = constant_value(op.scale)
        zero = np.zeros((), I32) if op.zero_point is None else constant_value(op.zero_point)
        if scale is None or zero is None:
            return None
        if not all(_varies_along(x, axis, quantized.rank) for x in (scale, zero)):
            return None
        largest = _largest_product(layer, constant_value(quantized.value), zero)
        return _ByteWeights(quantized, scale.ravel().astype(F32), zero.ravel().astype(I32), largest)

    def zero(self) -> Tensor | int:
        is_uniform = np.unique(self.zero_point).size == 1
        return int(self.zero_point[0]) if is_uniform else constant(self.zero_point)


def _varies_along(parameter: Array, axis: int, rank: int) -> bool:
    return 0 < parameter.size == ((1,) * (rank - parameter.ndim) + parameter.shape)[axis]


def _largest_product(layer: Layer, quantized: Array | None, zero: Array | int) -> float:
    """Bound the sums by their length. A dynamic length gives infinity."""
    shape = nn.type_of(layer.weights).shape
    summed = tuple(range(1, len(shape))) if isinstance(layer, nn.ConvOp) else (len(shape) - 2,)
    bound = SPAN * SPAN * index.bounds(index.product(shape[axis] for axis in summed)).high
    if quantized is None or bound < 1 << 29:
        return bound
    centred = quantized.astype(np.int16) - zero
    return SPAN * int(np.abs(centred).sum(summed, np.int64).max(initial=0))


def _largest_weighted_mean(layer: Layer, x: QuantizedTensor) -> float:
    """Bound the sums of any length, if the input is a quantized softmax, as in attention.

    The shares of a row add up to 1, and rounding at most doubles each. Another factor of 2 covers
    the softmax's own error.
    """
    quantize = producer(_same_rows(x.tensor.value), nn.QuantizeOp)
    if not isinstance(layer, nn.MatmulOp) or quantize is None or op_qparams(quantize) != x.qparams:
        return np.inf
    softmax = producer(_same_rows(quantize.input), nn.SoftmaxOp)
    is_along_sum = softmax is not None and softmax.axis.data == len(softmax.type.shape) - 1
    return SPAN * 4 / x.qparams.scale if is_along_sum else np.inf


def _same_rows(value: SSAValue) -> SSAValue:
    """Look through the ops that leave each row along the last axis whole, or put zeros in it."""
    op = value.owner
    if isinstance(op, nn.ReshapeOp) and Tensor(op.input).shape[-1:] == op.type.shape[-1:]:
        return _same_rows(op.input)
    if isinstance(op, nn.SelectOp):
        for kept, other in ((op.if_true, op.if_false), (op.if_false, op.if_true)):
            if kept.type == value.type and scalar_constant(other) == 0:
                return _same_rows(kept)
    return value


def _largest(sums: SSAValue) -> float:
    """Bound the result of `multiply_quantized`. Other integers could hold anything."""
    op = sums.owner
    if isinstance(op, nn.SubOp):  # Zero points, which the bound on products allows for.
        return _largest(op.lhs)
    if not isinstance(op, Layer) or not op.widening.data:
        return np.inf
    bias = np.zeros(0) if op.bias is None else constant_value(op.bias)
    if bias is None:
        return np.inf
    products = _largest_product(op, constant_value(op.weights), 0)
    return products + float(np.abs(bias.astype(F64)).max(initial=0))


def _name(value: SSAValue) -> str:
    source = value.owner.input if isinstance(value.owner, nn.DequantizeOp) else value
    return constant_name(source, "product")
