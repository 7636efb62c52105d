"""Operators on quantized values, with the roundings of TFLite's reference kernels.

Most unary functions need no entry: `integer-layers` makes a table of each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, constant, equal, maximum, minimum, where
from nnopt.dialects.nn.decompositions.requantization import (
    QuantizedTensor,
    fixed_point,
)
from nnopt.importers.tensorflow.values import Value
from nnopt.importers.tflite.fixed_point import (
    fixed_function,
    limits,
    multiplied,
    reciprocal,
    requantized,
    rescaled,
    rounded_shift,
    scaled,
)
from nnopt.importers.tflite.registry import BOUNDS, CONVERTERS, TFLiteNode, in_integers

_SUM_BITS = {1: 20, 2: 15}
"""The fraction that the terms of a sum get before they are brought to one scale, by their bytes."""

_DIFFERENCE_BITS = {1: 7, 2: 0}
"""The same for a difference that is then squared."""

_COMPARISON_BITS = 8

_RESIZE_BITS = 10


def _on_one_scale(
    a: QuantizedTensor, b: QuantizedTensor, fractions: Mapping[int, int]
) -> tuple[Tensor, Tensor, float]:
    """Return both operands as multiples of one unit, and that unit."""
    common = 2 * max(a.qparams.scale, b.qparams.scale)
    bits = fractions[max(a.tensor.dtype.itemsize, b.tensor.dtype.itemsize)]

    def term(x: QuantizedTensor) -> Tensor:
        if bits and 2 * x.qparams.scale == common:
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
    multiplier = a.qparams.scale * b.qparams.scale / node.qparams.scale
    return requantized(node, a.centred() * b.centred(), multiplier)


@in_integers("DIV")
def divide(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    """The dividend is shifted all the way left, and multiplied by the divisor's reciprocal.

    A division by zero, which stops the reference kernels, saturates.
    """
    real = a.qparams.scale / (b.qparams.scale * node.qparams.scale)
    integer, shift = map(int, fixed_point(real))
    divisor, (low, high) = b.centred(), limits(node.qparams, node.activation)
    dividend = where(divisor < 0, -a.centred(), a.centred())
    inverse, spare = reciprocal(abs(divisor))
    room = fixed_function("headroom", dividend)
    quotient = multiplied(dividend << room, inverse, constant(31, I32), least_shift=31)
    shifts = (shift + 30) + room - spare
    values = multiplied(
        where(shifts > nn.MAX_SHIFT, 0, quotient),
        constant(integer, I32, "multiplier"),
        minimum(maximum(shifts, 31), nn.MAX_SHIFT),
        node.qparams,
        (low, high),
        least_shift=31,
    )
    overflows = (shifts <= 31) | equal(divisor, 0)
    return where(overflows & (dividend > 0), high, where(overflows & (dividend < 0), low, values))


@in_integers("ABS")
def absolute(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    return requantized(node, abs(x.centred()), x.qparams.scale / node.qparams.scale)


@in_integers("ADD_N")
def add_all(node: TFLiteNode, *terms: QuantizedTensor) -> Tensor | None:
    first = terms[0]
    if any(x.qparams != first.qparams for x in terms):
        return None
    steps = sum((x.centred() for x in terms[1:]), first.centred())
    return _running_total(node, first, steps, len(terms))


@in_integers("CUMSUM")
def cumulative_sum(
    node: TFLiteNode, x: QuantizedTensor, axis: Tensor, *, exclusive: bool, reverse: bool
) -> Tensor | None:
    (steps,) = node.as_in_tensorflow(
        "Cumsum", x.centred(), axis, exclusive=exclusive, reverse=reverse
    )
    return _running_total(node, x, steps, x.tensor.shape[x.tensor.axis(*node.ints(axis, "axis"))])


def _running_total(
    node: TFLiteNode, x: QuantizedTensor, steps: Tensor, count: Index
) -> Tensor | None:
    """Only TFLite Micro has these sums in int8. It starts them from a stored 0, not a real one."""
    if not node.is_micro or x.tensor.dtype != I8 or not isinstance(count, int):
        return None
    bits = min(_SUM_BITS[1] - 1, 23 - (count + 1).bit_length())
    multiplier = x.qparams.scale / node.qparams.scale / 2.0**bits
    return (
        requantized(node, (steps - x.qparams.zero_point) << bits, multiplier) if bits >= 0 else None
    )


@in_integers("MAXIMUM", "MINIMUM")
def extreme(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Tensor | None:
    """TFLite Micro compares the stored values, whatever their scales."""
    pick = maximum if node.op_type == "MAXIMUM" else minimum
    is_alike = node.is_micro or a.qparams == b.qparams == node.qparams
    return pick(a.tensor, b.tensor) if is_alike else None


@in_integers("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def compare(node: TFLiteNode, a: QuantizedTensor, b: QuantizedTensor) -> Sequence[Value]:
    """The reference kernels rescale only bytes."""
    if I16 in (a.tensor.dtype, b.tensor.dtype):
        is_alike = a.qparams == b.qparams
        return CONVERTERS[node.op_type](node, [a.tensor, b.tensor], {}) if is_alike else []
    x, y = (scaled(x.centred(1 << _COMPARISON_BITS), x.qparams.scale) for x in (a, b))
    return CONVERTERS[node.op_type](node, [x, y], {})


@in_integers("QUANTIZE")
def requantize(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    return rescaled(node, x)


@in_integers(*BOUNDS)
def clamp(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    """TFLite Micro's RELU6 keeps the input's scale, whatever the file states for the result."""
    if node.is_micro and node.op_type == "RELU6" and x.tensor.dtype == node.qparams.dtype:
        low, high = limits(x.qparams, node.op_type)
        return minimum(maximum(x.tensor, low), high)
    multiplier = x.qparams.scale / node.qparams.scale
    return requantized(replace(node, activation=node.op_type), x.centred(), multiplier)


@in_integers("LEAKY_RELU")
def leaky_relu(node: TFLiteNode, x: QuantizedTensor, *, alpha: float) -> Tensor:
    return _by_sign(node, x, x.centred(), x.qparams.scale * alpha)


@in_integers("PRELU")
def parametric_relu(node: TFLiteNode, x: QuantizedTensor, alpha: QuantizedTensor) -> Tensor:
    unit = x.qparams.scale * alpha.qparams.scale
    return _by_sign(node, x, x.centred() * alpha.centred(), unit)


def _by_sign(node: TFLiteNode, x: QuantizedTensor, negative: Tensor, unit: float) -> Tensor:
    """`x` where it is positive, and elsewhere `negative` times `unit`."""
    below = requantized(node, negative, unit / node.qparams.scale)
    above = requantized(node, x.centred(), x.qparams.scale / node.qparams.scale)
    return where(x.tensor < x.qparams.zero_point, below, above)


@in_integers("MEAN", "SUM")
def total(node: TFLiteNode, x: QuantizedTensor, axes: Tensor, *, keep_dims: bool) -> Tensor | None:
    summed = {x.tensor.axis(axis) for axis in node.ints(axes, "axes")}
    count = index.product(x.tensor.shape[axis] for axis in summed) if node.op_type == "MEAN" else 1
    if not isinstance(count, int) or count == 0:
        return None
    terms = index.product(x.tensor.shape[axis] for axis in summed)
    if x.tensor.dtype == I16 and not index.at_most(terms, (1 << 16) - 1):
        return None
    sums, qparams = x.centred().reduce("sum", summed), node.qparams
    # The division goes into the multiplier, which is truncated and not normalised again.
    integer, shift = map(int, fixed_point(x.qparams.scale / qparams.scale))
    extra = min(count.bit_length() - 1, nn.MAX_SHIFT - shift)
    multiplier = constant((integer << extra) // count, I32, "multiplier")
    values = multiplied(sums, multiplier, constant(shift + extra, I32, "shift"), qparams)
    return values if keep_dims else values.squeeze(summed)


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
    wide = I32 if x.tensor.dtype == I8 else I64
    blended = x.tensor.cast(wide)
    for axis, given in enumerate(sizes, 1):
        old, new = node.static([x.tensor.shape[axis], given], "size of a quantized image")
        if min(old, new) < 1:
            return None
        span, count = (old - 1, new - 1) if align_corners and new > 1 else (old, new)
        spacing = (one * span + count // 2) // count
        at = np.arange(new) * spacing + (spacing // 2 - one // 2) * half_pixel_centers
        before = np.clip(at // one, 0, old - 1)
        after = np.clip(-(-at // one), 0, old - 1)
        share = constant(at - before * one, wide, "share").along(axis, 4)
        first, second = (blended.take(constant(cells), axis) for cells in (before, after))
        blended = first * (one - share) + second * share
    return rounded_shift(blended, 2 * _RESIZE_BITS).cast(x.tensor.dtype)
