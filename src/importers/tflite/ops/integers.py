"""Operators on 8-bit quantized values, with the roundings of LiteRT's reference kernels.

Most unary functions need no entry: `integer-layers` makes a table of each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I32, I64
from nnopt.dialects.nn.builder import Tensor, build, constant, maximum, minimum, where
from nnopt.dialects.nn.decompositions.requantization import (
    QuantizedTensor,
    Rounding,
    fixed_point,
    lookup,
)
from nnopt.importers.tensorflow.values import Value
from nnopt.importers.tflite.fixed_point import (
    halved,
    requantized,
    rescaled,
    scaled,
    single,
)
from nnopt.importers.tflite.registry import BOUNDS, CONVERTERS, TFLiteNode, in_integers

_SUM_BITS = 20
"""The fraction that the terms of a sum get before they are brought to one scale."""

_DIFFERENCE_BITS = 7
"""The same for a difference that is then squared."""

_COMPARISON_BITS = 8

_POWER_BITS, _TOTAL_BITS = 28, 19
"""The fractions of a softmax's exponentials, and of their sum."""

_RESIZE_BITS = 10


def _on_one_scale(
    a: QuantizedTensor, b: QuantizedTensor, bits: int
) -> tuple[Tensor, Tensor, float]:
    """Return both operands as multiples of one unit, and that unit."""
    common = 2 * max(a.qparams.scale, b.qparams.scale)

    def term(x: QuantizedTensor) -> Tensor:
        if 2 * x.qparams.scale == common:
            return x.centred(1 << (bits - 1))
        return scaled(x.centred(1 << bits), x.qparams.scale / common)

    return term(a), term(b), common / (1 << bits)


@in_integers("ADD", "SUB")
def add(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    first, second, unit = _on_one_scale(a, b, _SUM_BITS)
    total = first + second if node.op_type == "ADD" else first - second
    return requantized(node, total, unit / node.qparams.scale)


@in_integers("SQUARED_DIFFERENCE")
def squared_difference(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    first, second, unit = _on_one_scale(a, b, _DIFFERENCE_BITS)
    difference = first - second
    return requantized(node, difference * difference, unit * unit / node.qparams.scale)


@in_integers("MUL")
def multiply(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    multiplier = single(single(a.qparams.scale * b.qparams.scale) / node.qparams.scale)
    return requantized(node, a.centred() * b.centred(), multiplier)


@in_integers("MAXIMUM", "MINIMUM")
def extreme(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Tensor | None:
    pick = maximum if node.op_type == "MAXIMUM" else minimum
    return pick(a.tensor, b.tensor) if a.qparams == b.qparams == node.qparams else None


@in_integers("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def compare(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Sequence[Value]:
    x, y = (scaled(x.centred(1 << _COMPARISON_BITS), x.qparams.scale) for x in (a, b))
    return CONVERTERS[node.op_type](node, [x, y], {})


@in_integers("QUANTIZE")
def requantize(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    return rescaled(node, x)


@in_integers(*BOUNDS)
def clamp(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    multiplier = single(x.qparams.scale / node.qparams.scale)
    return requantized(replace(node, activation=node.op_type), x.centred(), multiplier)


@in_integers("LEAKY_RELU")
def leaky_relu(node: TFLiteNode, x: QuantizedTensor, *, alpha: float) -> Tensor:
    return _by_sign(node, x, x.centred(), single(x.qparams.scale * alpha))


@in_integers("PRELU")
def parametric_relu(node: TFLiteNode, x: QuantizedTensor, alpha: QuantizedTensor) -> Tensor:
    unit = single(x.qparams.scale * alpha.qparams.scale)
    return _by_sign(node, x, x.centred() * alpha.centred(), unit)


def _by_sign(node: TFLiteNode, x: QuantizedTensor, negative: Tensor, unit: float) -> Tensor:
    """`x` where it is positive, and elsewhere `negative` times `unit`."""
    below = requantized(node, negative, single(unit / node.qparams.scale))
    above = requantized(node, x.centred(), single(x.qparams.scale / node.qparams.scale))
    return where(x.tensor < x.qparams.zero_point, below, above)


@in_integers("MEAN", "SUM")
def total(node: TFLiteNode, x: QuantizedTensor, axes: Tensor, *, keep_dims: bool) -> Tensor | None:
    summed = {x.tensor.axis(axis) for axis in node.ints(axes, "axes")}
    count = index.product(x.tensor.shape[axis] for axis in summed) if node.op_type == "MEAN" else 1
    if not isinstance(count, int) or count == 0:
        return None
    sums, qparams = x.centred().reduce("sum", summed), node.qparams
    # The division goes into the multiplier, which is truncated and not normalised again.
    integer, shift = map(int, fixed_point(x.qparams.scale / qparams.scale))
    extra = min(count.bit_length() - 1, nn.MAX_SHIFT - shift)
    values = build(
        nn.RequantizeOp,
        sums,
        constant((integer << extra) // count, I32, "multiplier"),
        constant(shift + extra, I32, "shift"),
        to=qparams.dtype,
        scale=qparams.scale,
        zero_point=qparams.zero_point,
        low=qparams.limits[0],
        high=qparams.limits[1],
        double_rounding=True,
    )
    return values if keep_dims else values.squeeze(summed)


@in_integers("SOFTMAX")
def softmax(node: TFLiteNode, x: QuantizedTensor, *, beta: float) -> Tensor | None:
    """A table gives the exponential of each value's distance from the largest."""
    if not 0 <= beta < math.inf:
        return None
    distances = x.tensor.reduce("max", [-1]) - x.tensor  # It wraps to the right bits.
    table = np.rint(np.exp(-beta * x.qparams.scale * np.arange(256)) * 2.0**_POWER_BITS)
    powers = lookup(distances, table, QuantParams(2.0**-_POWER_BITS, 0, I32))
    dropped = _POWER_BITS - _TOTAL_BITS
    wide = I32 if index.at_most(x.tensor.shape[-1], (1 << 31 - _TOTAL_BITS) - 1) else I64
    divisor = ((powers + (1 << dropped - 1)) >> dropped).cast(wide).reduce("sum", [-1])
    shares = (powers.cast(wide) / divisor).cast(I32)
    return requantized(node, shares, 2.0**-dropped / node.qparams.scale, Rounding.FIXED_POINT)


@in_integers("RESIZE_BILINEAR")
def resize_bilinear(
    node: TFLiteNode,
    x: QuantizedTensor,
    size: Tensor,
    *,
    align_corners: bool,
    half_pixel_centers: bool,
) -> Tensor | None:
    """Signed inputs get coordinates in fixed point, which drift visibly in a large image."""
    sizes, one = node.sizes(size, "size"), 1 << _RESIZE_BITS
    if x.tensor.rank != 4 or len(sizes) != 2 or x.tensor.dtype.kind == "u":
        return None
    blended = x.tensor.cast(I32)
    for axis, given in enumerate(sizes, 1):
        old, new = node.static([x.tensor.shape[axis], given], "size of a quantized image")
        if min(old, new) < 1:
            return None
        span, count = (old - 1, new - 1) if align_corners and new > 1 else (old, new)
        spacing = (one * span + count // 2) // count
        at = np.arange(new) * spacing + (spacing // 2 - one // 2) * half_pixel_centers
        before = np.clip(at // one, 0, old - 1)
        after = np.clip(-(-at // one), 0, old - 1)
        share = constant(at - before * one, I32, "share").along(axis, 4)
        first, second = (blended.take(constant(cells), axis) for cells in (before, after))
        blended = first * (one - share) + second * share
    return halved(blended / (one * one // 2)).cast(x.tensor.dtype)
