"""Ops whose result has a size that an input gives, which may be a constant, symbolic or data."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, DType
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, iota, maximum, size_value
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.decompositions.addressing import checked_from_start
from nnopt.dialects.nn.decompositions.padding import pad_with
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node


def counted(node: Node, start: Tensor, limit: Tensor, delta: Tensor, real: DType) -> Tensor:
    """Build Python's `range`, for floats too. Its length is computed in the type `real`."""
    start, limit, delta = (x.reshape(()) for x in (start, limit, delta))
    known = [node.context.values[x.value] for x in (start, limit, delta)]
    first, last, step = (None if value is None else value.item() for value in known)
    if step == 0:
        raise ModelError("the step of a range cannot be 0")
    if (
        isinstance(step, int)
        and abs(step) <= MAX_ELEMENTS
        and first is not None
        and last is not None
    ):
        count = index.maximum(
            index.ceil_div(last - first if step > 0 else first - last, abs(step)), 0
        )
    else:
        steps = build(nn.CeilOp, (limit.cast(real) - start.cast(real)) / delta.cast(real))
        (count,) = node.sizes(maximum(steps, 0).cast(I64), "length")
    return iota(count).cast(start.dtype) * delta + start


def squeezed(node: Node, x: Tensor) -> Tensor:
    """Drop every axis of size 1. A size that depends on data is assumed to be another."""
    return x.reshape(
        size
        for axis, size in enumerate(x.shape)
        if not node.assume_zero(size - 1, f"axis {axis} has size 1", usually=False, is_guess=True)
    )


def count_up_to(node: Node, given: Tensor | Sequence[int], length: Index) -> Index:
    """Return the `k` of a top-k, checked against the length of the axis."""
    entries = node.entries(given, "k")
    if len(entries) != 1:
        raise ModelError("k must be a single number")
    (k,) = entries
    if isinstance(k, Tensor):
        return as_size(checked_from_start(k, length + 1), "k")
    if index.at_most(k, -1) or index.at_most(length + 1, k):
        raise ModelError(f"k is {k}, but the axis has {length} elements")
    return k


def filled_around(node: Node, x: Tensor, pads: Shape, fill: Tensor) -> Tensor:
    if index.at_most(2, fill.size):
        raise ModelError(f"the padding value must be a scalar, not of shape {listed(fill.shape)}")
    if (known := node.peek(fill)) is None:
        return pad_with(x, pads, fill.reshape(()))
    return build(nn.PadOp, x, pads=pads, fill=known.item())


def with_plain_sizes(x: Tensor, pads: Shape) -> Shape:
    """Rewrite pads so that each data-dependent size of the result is one symbol.

    As sums of many symbols, the sizes would multiply out to hundreds of terms.
    """

    def after(before: Index, length: Index, stated: Index) -> Index:
        if not index.symbols(before, stated):
            return stated
        return as_size(size_value(before + length + stated), "size") - before - length

    return (*pads[: x.rank], *map(after, pads, x.shape, pads[x.rank :]))
