"""Scaled dot-product attention and rotary positions, on [batch, heads, sequence, size]."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnopt.dialects import nn
from nnopt.dialects.dtypes import DType, widened
from nnopt.dialects.nn.builder import Tensor, build, constant, equal, size_value, sqrt, where
from nnopt.dialects.nn.decompositions.addressing import with_shape


@dataclass(frozen=True)
class Attention:
    """The result, and the scores at each stage on the way to it."""

    output: Tensor
    scaled: Tensor
    capped: Tensor
    biased: Tensor
    weights: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_dtype: DType | None = None,
    may_hide_all: bool = True,
) -> Attention:
    """The axes before the last two broadcast.

    A query whose `bias` is minus infinity for every key gets zeros. A caller who knows that there
    is no such query can spare the test.
    """
    factor = 1 / sqrt(size_value(q.shape[-1], q.dtype)) if scale is None else scale
    scaled = (q @ k.move_axis(-1, -2)) * factor
    capped = build(nn.TanhOp, scaled / softcap) * softcap if softcap > 0 else scaled
    biased = capped if bias is None else with_shape(capped + bias, capped.shape, "masked scores")
    logits = biased.cast(widened(softmax_dtype or q.dtype))
    weights = build(nn.SoftmaxOp, logits, axis=logits.rank - 1).cast(v.dtype)
    output = weights @ v
    if bias is not None and may_hide_all:
        # After the product, so that nothing stands between it and the softmax.
        hidden = equal(bias.reduce("max", [-1]), -math.inf)
        output, weights = where(hidden, 0, output), where(hidden, 0, weights)
    return Attention(output, scaled, capped, biased, weights)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the last axis, which are neighbours or else half the axis apart."""
    *lead, size = x.shape
    axis = -1 if interleaved else -2
    pairs = x.reshape([*lead, size // 2, 2] if interleaved else [*lead, 2, size // 2])
    signs = constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    partners = pairs.flip(pairs.axis(axis)) * signs
    return (pairs * cos.unsqueeze([axis]) + partners * sin.unsqueeze([axis])).reshape(x.shape)
