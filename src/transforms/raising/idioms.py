"""Recognises the ops that linalg has to spell out."""

from __future__ import annotations

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I32
from nnopt.dialects.nn.builder import Tensor, build, rebuild
from nnopt.dialects.nn.known_values import scalar_constant, stated_value
from nnopt.transforms.matching import either_order, is_about, producer
from nnopt.transforms.patterns import capture, match
from nnopt.transforms.rewriting import rewrite

_X, _Y = capture("x"), capture("y")
_POWERS = match(nn.ExpOp, _X - _Y)
_TOTAL = match(nn.ReduceOp, _POWERS, kind="sum", name="total")
_SOFTMAXES = (_POWERS / _TOTAL, _POWERS * (1 / _TOTAL))
_WITHOUT_NAN = match(nn.SelectOp, match(nn.EqualOp, _X, _X), _X, _Y)


@rewrite
def recognize_softmax(op: nn.MulOp | nn.DivOp) -> Tensor | None:
    """exp(x - max(x)) / sum(exp(x - max(x))), along one axis."""
    found = next(filter(None, (pattern.find(op.result) for pattern in _SOFTMAXES)), None)
    peak = _maximum(found["y"].value) if found else None
    if found is None or peak is None or peak.axes != found["total"].axes:
        return None
    x, compared, axes = found["x"], peak.input, peak.axes.data
    skipping = _WITHOUT_NAN.find(compared)  # A NaN still reaches the sum, and so the whole row.
    if skipping and _is_lowest(skipping["y"].value):
        compared = skipping["x"].value
    moving = [axis for axis in axes if x.shape[axis] != 1] or axes[:1]
    if compared is not x.value or len(moving) != 1:
        return None
    return build(nn.SoftmaxOp, x, axis=moving[0])


def _maximum(value: SSAValue) -> nn.ReduceOp | None:
    """Find a reduction by max, which may start from the lowest finite number."""
    if bounded := producer(value, nn.MaxOp):
        rest = [x for x in bounded.operands if not _is_lowest(x)]
        return _maximum(rest[0]) if len(rest) == 1 else None
    peak = producer(value, nn.ReduceOp)
    return peak if peak is not None and peak.kind.data == "max" else None


def _is_lowest(value: SSAValue) -> bool:
    number = scalar_constant(value)
    return number is not None and number <= np.finfo(Tensor(value).dtype).min


@rewrite
def recognize_mean(op: nn.MulOp | nn.DivOp) -> Tensor | None:
    """sum(x) / n  ->  mean(x), where the sum has n terms."""
    for summed, other in either_order(op):
        total = producer(summed, nn.ReduceOp)
        if total is None or total.kind.data != "sum" or op.type.dtype.kind != "f":
            continue
        count = index.product(Tensor(total.input).shape[axis] for axis in total.axes.data)
        if isinstance(count, int) and count and isinstance(op, nn.MulOp):
            is_count = is_about(scalar_constant(other), 1 / count)
        else:
            is_count = isinstance(op, nn.DivOp) and _number(other) == count
        if is_count:
            return rebuild(total, Tensor(total.input), kind="mean")
    return None


def _number(value: SSAValue) -> object:
    """Give a scalar that is a constant, or a size that has been made a float."""
    cast = producer(value, nn.CastOp)
    stated = stated_value(cast.input) if cast and isinstance(cast.input.owner, nn.SizesOp) else None
    return stated.item() if stated is not None and stated.size == 1 else scalar_constant(value)


@rewrite
def merge_sign_casts(op: nn.CastOp) -> Tensor | None:
    """MLIR's integers have no sign, so an unsigned tensor is cast to signed and back again.

    The second cast moves above a pad, and cancels with the first or takes its place.
    """
    inner, x, dtype = op.input.owner, Tensor(op.input), op.type.dtype
    if {x.dtype.kind, dtype.kind} != {"i", "u"} or x.dtype.itemsize != dtype.itemsize:
        return None
    if isinstance(inner, nn.PadOp) and op.input.has_one_use():
        fill = np.array(inner.fill.data, x.dtype).astype(dtype).item()
        return rebuild(inner, Tensor(inner.input).cast(dtype), fill=fill)
    source = Tensor(inner.input) if isinstance(inner, nn.CastOp) else None
    return source.cast(dtype) if source and source.dtype.kind in "iu" else None


@rewrite
def pad_with_zero_point(conv: nn.ConvOp) -> Tensor | None:
    """An integer convolution with no padding takes the fill of a pad before it, to absorb that."""
    pad = producer(conv.input, nn.PadOp)
    if pad is None or conv.type.dtype != I32 or not conv.widening.data or any(conv.pads.data):
        return None
    fill = int(pad.fill.data)
    return None if fill == conv.fill.data else rebuild(conv, *map(Tensor, conv.operands), fill=fill)


IDIOMS = (recognize_mean, recognize_softmax, merge_sign_casts, pad_with_zero_point)
