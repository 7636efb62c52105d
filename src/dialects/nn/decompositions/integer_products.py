"""Convolutions and matrix products of quantized values that have zero points.

Each gives the exact i32 sums of `(x - x_zero) * (w - w_zero)`, plus the bias. The operands stay
bytes, as dot-product instructions want them, and what the zero points add is taken off the sums:

    sum((x - x_zero) * (w - w_zero)) = sum(x * w) - x_zero * sum(w) - w_zero * sum(x - x_zero)

Where it is constant, the second term goes into the bias. A zero point is a tensor of any
integer type, a number, or None for 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, U8
from nnopt.dialects.nn.builder import Tensor, build, constant, full
from nnopt.dialects.nn.known_values import constant_name, constant_value, viewed_constant

ZeroPoint: TypeAlias = "Tensor | int | None"

SIGN_BIT = 128
"""How much larger an unsigned byte is than the signed one that stands for the same number."""


def integer_matmul(
    a: Tensor, a_zero: ZeroPoint, b: Tensor, b_zero: ZeroPoint, bias: Tensor | None = None
) -> Tensor:
    """`a_zero` may vary by row and `b_zero` by column; each broadcasts against its matrix.

    As in NumPy, a vector acts as a matrix and then loses that axis again.
    """
    lost = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    a = a.unsqueeze([0]) if a.rank == 1 else a
    b = b.unsqueeze([1]) if b.rank == 1 else b
    a_zero, (b, b_zero) = _simplified(a_zero), _signed(b, _simplified(b_zero))
    if isinstance(a_zero, int) and b.rank == 2:
        sums = build(nn.MatmulOp, a, b, *corrected_bias(bias, a_zero, b, [0]), widening=True)
    else:
        sums = build(nn.MatmulOp, a, b, *filter(None, [bias]), widening=True)
        sums = sums if a_zero == 0 else sums - _sum_over(b, [-2]) * a_zero
    if b_zero != 0:
        sums = sums - _centred(a, a_zero).reduce("sum", [-1]) * b_zero
    return sums.squeeze(lost)


def integer_conv(
    x: Tensor,
    x_zero: ZeroPoint,
    w: Tensor,
    w_zero: ZeroPoint,
    bias: Tensor | None = None,
    **parameters: Any,
) -> Tensor:
    """`x_zero` is one number, which the padding holds too. `w_zero` may be one for each filter.

    `parameters` are those of `nn.conv`.
    """
    x_zero, (w, w_zero) = _simplified(x_zero), _signed(w, _simplified(w_zero))
    axis = x.rank - 1 if parameters.get("channels_last") else 1
    if w_zero != 0 and parameters.get("groups", 1) > 1:
        # Summing each group's window would cost as much as a depthwise convolution itself.
        w, w_zero = _centred(w, _along(w_zero, 0, w.rank)).cast(I16), 0
    parameters = {k: v for k, v in parameters.items() if k not in ("widening", "fill")}
    if isinstance(x_zero, int):
        others = corrected_bias(bias, x_zero, w, range(1, w.rank))
        sums = build(nn.ConvOp, x, w, *others, **parameters, widening=True, fill=x_zero)
    else:
        x_zero = x_zero.reshape(())
        x, parameters = _padded_in_memory(x, x_zero, axis, parameters)
        sums = build(nn.ConvOp, x, w, *filter(None, [bias]), **parameters, widening=True)
        sums = sums - _sum_over(w, range(1, w.rank)).along(axis, x.rank) * x_zero
    if w_zero != 0:
        cells, ones = _centred(x, x_zero).reduce("sum", [axis]), full((1, 1, *w.shape[2:]), 1, I32)
        sums = sums - build(nn.ConvOp, cells, ones, **parameters) * _along(w_zero, axis, x.rank)
    return sums


def corrected_bias(
    bias: Tensor | None, zero: int, w: Tensor, summed: Sequence[int]
) -> list[Tensor]:
    """The bias less `zero * sum(w)`, as the op's optional operand."""
    if zero == 0:
        return [] if bias is None else [bias]
    q = constant_value(w.value)
    given = np.zeros((), I32) if bias is None else constant_value(bias.value)
    if q is not None and given is not None:
        name = f"{constant_name(w.value)}.bias" if bias is None else constant_name(bias.value)
        return [constant(given - q.sum(tuple(summed), I32) * np.int32(zero), name=name)]
    excess = _sum_over(w, summed).squeeze(summed) * zero
    return [-excess if bias is None else bias - excess]


def _sum_over(q: Tensor, axes: Sequence[int]) -> Tensor:
    """Sums in i32. Constants are summed at once, which spares a wide copy of them."""
    if (known := constant_value(q.value)) is None:
        return q.cast(I32).reduce("sum", axes)
    sums = known.sum(tuple(axes), I32, keepdims=True)
    return constant(sums, name=f"{constant_name(q.value)}.sums")


def other_signedness(q: Tensor) -> Tensor:
    """Unsigned bytes less 128 as signed ones, or signed bytes plus 128 as unsigned ones."""
    target = I8 if q.dtype == U8 else U8
    if (known := constant_value(q.value)) is not None:
        return constant((known.view(U8) ^ SIGN_BIT).view(target), name=constant_name(q.value))
    return (q.bitcast(U8) ^ SIGN_BIT).bitcast(target)


def _simplified(zero: ZeroPoint) -> Tensor | int:
    """A number if the zero point is the same constant everywhere, or else an i32 tensor."""
    if not isinstance(zero, Tensor):
        return zero or 0
    known = viewed_constant(zero.value)
    return int(known) if known is not None and known.ndim == 0 else zero.cast(I32)


def _signed(w: Tensor, zero: Tensor | int) -> tuple[Tensor, Tensor | int]:
    """Make weights signed, which turns the usual unsigned zero point of 128 into 0."""
    return (other_signedness(w), zero - SIGN_BIT) if w.dtype == U8 else (w, zero)


def _centred(q: Tensor, zero: Tensor | int) -> Tensor:
    return q.cast(I32) if zero == 0 else q.cast(I32) - zero


def _along(zero: Tensor | int, axis: int, rank: int) -> Tensor | int:
    return zero.along(axis, rank) if isinstance(zero, Tensor) else zero


def _padded_in_memory(
    x: Tensor, fill: Tensor, channel_axis: int, parameters: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """An op pads only with a constant, so shift the values, which wrap, until `fill` is 0."""
    pads, spatial = tuple(parameters["pads"]), x.rank - 2
    if all(pad == 0 for pad in pads):
        return x, parameters
    ends = pads[:spatial], pads[spatial:]
    around = tuple(n for end in ends for n in ((0, 0, *end) if channel_axis == 1 else (0, *end, 0)))
    shift = fill.cast(x.dtype)
    return build(nn.PadOp, x - shift, pads=around) + shift, parameters | {"pads": (0,) * len(pads)}
