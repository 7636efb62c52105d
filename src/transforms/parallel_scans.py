"""Scans that a GPU's threads can share. As `nn.cumulative` states it, one thread takes a whole row.

The axis is cut into chunks. Each is scanned by a thread, the chunks' totals are scanned in the
same way, and each element is then combined with the total of the chunks before its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, I32, I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, equal, iota, located, maximum, minimum, where
from nnopt.dialects.nn.control_builder import repeat
from nnopt.dialects.nn.decompositions.addressing import coordinate, running
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import apply_rewrites, rewrite

COMBINERS: dict[str, type[nn.TensorOp]] = {
    "add": nn.AddOp,
    "mul": nn.MulOp,
    "max": nn.MaxOp,
    "min": nn.MinOp,
}

SHORT_ROW = 256
"""A thread takes this many steps in the time of the launches that would share them."""

MANY_ROWS = 1 << 14
"""With a thread for each of this many rows, the device is busy as it is."""

CHUNK = 32
DYNAMIC_LEVELS = 3
"""A dynamic length is cut this many times, which leaves one thread a step for 32,768 elements."""


@dataclass(frozen=True)
class ParallelScansPass(GraphPass):
    """Cut each long scan of few rows into chunks, for a GPU's threads."""

    name = "parallel-scans"
    suits_export = False

    def transform(self, graph: nn.Graph) -> None:
        apply_rewrites(graph, [share_scan], repeat=False)


@rewrite
def share_scan(op: nn.CumulativeOp) -> Tensor | None:
    x, combine, axis = Tensor(op.input), op.combine.data, op.axis.data
    rows = index.product(nn.replaced(x.shape, axis))
    if index.at_most(x.shape[axis], SHORT_ROW) or index.at_most(MANY_ROWS, rows):
        return None
    with located(op.location):
        if combine == "mul" and x.dtype.kind == "f":
            return _running_product(x, axis)
        if combine == "add" and x.dtype.kind == "f":
            return _running_sum(x, axis)
        return _in_chunks(x, combine, axis, DYNAMIC_LEVELS) if combine in COMBINERS else None


def _running_sum(terms: Tensor, axis: int) -> Tensor:
    """A part of a row may overflow although no prefix does, as in `-3e38 + (3e38 + 3e38)`.

    It is the difference of two prefixes, so a quarter of it is finite. Quarters lose the last bits
    of subnormal terms, so both are summed, side by side, and they serve only where they must.
    """
    x = terms if terms.dtype == F64 else terms.cast(F32)
    both = x.unsqueeze([0]).broadcast((2, *x.shape))
    both = where(coordinate(both.shape, 0) > 0, both * 0.25, both)
    sums = _in_chunks(both, "add", axis + 1, DYNAMIC_LEVELS)
    whole, quarter = (sums.narrow(0, n, 1).reshape(x.shape) for n in range(2))
    return where(abs(whole) < np.inf, whole, quarter * 4).cast(terms.dtype)


def _in_chunks(x: Tensor, combine: str, axis: int, levels: int) -> Tensor:
    length = x.shape[axis]
    if index.at_most(length, 2 * CHUNK) or (levels <= 0 and not isinstance(length, int)):
        return running(x, combine, axis)
    count = index.ceil_div(length, CHUNK)
    whole = pad_axis(x, axis, 0, count * CHUNK - length)  # No element comes after the padding.
    own = running(whole.reshape(nn.replaced(x.shape, axis, count, CHUNK)), combine, axis + 1)
    totals = _in_chunks(own.narrow(axis + 1, CHUNK - 1, 1), combine, axis, levels - 1)
    combined = build(COMBINERS[combine], pad_axis(totals, axis, 1, -1), own)
    result = where(coordinate(own.shape, axis) > 0, combined, own)
    return result.reshape(whole.shape).narrow(axis, 0, length)


def digits_below(limit: Index, bits: int) -> Index:
    """The digits of `bits` bits that the numbers below `limit` have. No tensor has 2^48 rows."""
    largest = index.maximum(limit - 1, 0)
    return index.total(index.minimum(1, largest // (1 << shift)) for shift in range(0, 48, bits))


def running_in_runs(x: Tensor, combine: str, labels: Tensor) -> Tensor:
    """A segmented scan of axis 0, which starts afresh wherever the sorted `labels` change."""
    if combine == "mul" and x.dtype.kind == "f":
        return _running_product(x, 0, labels)

    def step(paired: Tensor, partners: Tensor, totals: Tensor) -> list[Tensor]:
        return [where(paired, build(COMBINERS[combine], totals.take(partners), totals), totals)]

    return _by_doubling([x], 0, labels, step)[0]


def _by_doubling(
    initial: Sequence[Tensor],
    axis: int,
    labels: Tensor | None,
    step: Callable[..., Sequence[Tensor]],
) -> list[Tensor]:
    """The scan of Hillis and Steele, in which each step looks twice as far back as the one before.

    `step` is given whether each element has a partner, the partner's position, and the tensors.
    """
    length, rank = initial[0].shape[axis], initial[0].rank

    def body(number: Tensor, *carried: Tensor) -> Sequence[Tensor]:
        back = iota(length) - build(nn.ShlOp, 1, number)
        paired, partners = back >= 0, maximum(back, 0)
        if labels is not None:
            paired = paired & equal(labels.take(partners), labels)
        return step(paired.along(axis, rank), partners, *carried)

    return repeat(digits_below(length, 1), initial, body)


def _running_product(factors: Tensor, axis: int, labels: Tensor | None = None) -> Tensor:
    """Exponents are added apart, as a part of a row may overflow although no prefix of it does."""

    def step(paired: Tensor, partners: Tensor, mantissa: Tensor, exponent: Tensor) -> list[Tensor]:
        mantissa, carry = _split(where(paired, mantissa.take(partners, axis) * mantissa, mantissa))
        return [mantissa, where(paired, exponent.take(partners, axis), 0) + exponent + carry]

    x = factors if factors.dtype == F64 else factors.cast(F32)
    info = np.finfo(x.dtype)
    is_subnormal = abs(x) < float(info.smallest_normal)
    mantissa, exponent = _split(where(is_subnormal, x * 2.0**info.nmant, x))
    exponent = where(is_subnormal, exponent - info.nmant, exponent)
    mantissa, exponent = _by_doubling([mantissa, exponent], axis, labels, step)
    exponent = minimum(maximum(exponent, 2 * info.minexp), -2 * info.minexp)
    for half in (exponent / 2, exponent - exponent / 2):
        bits = (half + (info.maxexp - 1)).cast(I32 if x.dtype == F32 else I64) << info.nmant
        mantissa = mantissa * bits.bitcast(x.dtype)
    return mantissa.cast(factors.dtype)


def _split(x: Tensor) -> list[Tensor]:
    """Gives a mantissa in [1, 2) and an exponent. A number that is not normal stays whole."""
    info, bits = np.finfo(x.dtype), x.bitcast(I32 if x.dtype == F32 else I64)
    field = bits >> info.nmant & (1 << info.nexp) - 1
    exponent = where((field > 0) & (field < (1 << info.nexp) - 1), field - (info.maxexp - 1), 0)
    return [(bits - exponent * (1 << info.nmant)).bitcast(x.dtype), exponent.cast(I64)]
