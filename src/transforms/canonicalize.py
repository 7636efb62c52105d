"""Canonicalisation: one plain spelling for each thing, and no work that changes nothing.

Every rule holds for NaN, infinities and negative zero, so `x * 0`, `x - x` and `x + 0.0` stay.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F64
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, equal, rebuild, sqrt, where
from nnopt.dialects.nn.decompositions.normalization import channel_moments
from nnopt.dialects.nn.known_values import constant_value, scalar_constant
from nnopt.transforms.appending import append_outermost
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.hoisting import hoist_projections
from nnopt.transforms.matching import either_order, producer
from nnopt.transforms.repeated_operands import broadcast_repeated_operand
from nnopt.transforms.rewriting import apply_rewrites, rewrite


@dataclass(frozen=True)
class CanonicalizePass(GraphPass):
    """Merge chains of views, drop ops that do nothing, and share equal ops."""

    name = "canonicalize"

    def transform(self, graph: nn.Graph) -> None:
        append_outermost(graph)
        apply_rewrites(graph, [merge_transposes])  # Before any of them becomes a reshape.
        arithmetic = [drop_neutral, expand_small_power, separate_statistics]
        layers = [unflatten_product, broadcast_repeated_operand, pad_in_conv, pad_in_max_pool]
        apply_rewrites(graph, [*VIEW_REWRITES, *arithmetic, *layers])
        hoist_projections(graph)
        cse(graph)


@rewrite
def drop_identity(
    op: nn.ReshapeOp | nn.BroadcastOp | nn.CastOp | nn.ConcatOp | nn.SliceOp | nn.PadOp,
) -> Tensor | None:
    """A view or cast that keeps the type of its only operand does nothing."""
    if isinstance(op, nn.SliceOp) and any(step != 1 for step in op.steps.data):
        return None
    if isinstance(op, nn.PadOp) and any(pad != 0 for pad in op.pads.data):
        return None
    return Tensor(op.operands[0]) if len(op.operands) == 1 else None


@rewrite
def merge_reshapes(op: nn.ReshapeOp) -> Tensor | None:
    inner = producer(op.input, nn.ReshapeOp)
    return Tensor(inner.input).reshape(op.shape.data) if inner else None


@rewrite
def merge_transposes(op: nn.TransposeOp) -> Tensor | None:
    inner = producer(op.input, nn.TransposeOp)
    if inner is None:
        return None
    return Tensor(inner.input).transpose(inner.order.data[a] for a in op.order.data)


@rewrite
def transpose_as_reshape(op: nn.TransposeOp) -> Tensor | None:
    """Moving only axes of size 1 leaves the elements in order."""
    x = Tensor(op.input)
    moved = [axis for axis in op.order.data if x.shape[axis] != 1]
    return x.reshape(op.type.shape) if moved == sorted(moved) else None


VIEW_REWRITES = (drop_identity, merge_reshapes, merge_transposes, transpose_as_reshape)


@rewrite
def drop_neutral(op: nn.AddOp | nn.SubOp | nn.MulOp | nn.DivOp) -> Tensor | None:
    """x * 1, x / 1, x - 0 and, for integers, x + 0  ->  x."""
    if isinstance(op, nn.AddOp) and op.type.dtype.kind == "f":
        return None
    neutral = 1 if isinstance(op, nn.MulOp | nn.DivOp) else 0
    for x, other in either_order(op):
        values = constant_value(other)
        if values is not None and (values == neutral).all() and not np.signbit(values).any():
            return Tensor(x)
    return None


@rewrite
def expand_small_power(op: nn.PowOp) -> Tensor | None:
    """pow(x, 2)  ->  x * x, and likewise for other small whole exponents and for square roots."""
    x = Tensor(op.lhs)
    match scalar_constant(op.rhs):
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            return (square := x * x) * square
        case -1:
            return 1 / x
        case -2:  # The square of x would overflow while the result is still a subnormal number.
            return (inverse := 1 / x) * inverse
        case 0.5:
            return _root_as_power(x)
        case -0.5:
            return 1 / _root_as_power(x)
    return None


def _root_as_power(x: Tensor) -> Tensor:
    """Unlike a square root, the power is positive at -0 and at minus infinity."""
    return abs(sqrt(where(equal(x, -math.inf), math.inf, x)))


@rewrite
def unflatten_product(op: nn.ReshapeOp) -> Tensor | None:
    """reshape(reshape(x) @ w)  ->  x @ w, so that what follows can be the product's epilogue."""
    product, shape = producer(op.input, nn.MatmulOp), op.type.shape
    if product is None or not op.input.has_one_use() or not producer(product.input, nn.ReshapeOp):
        return None
    rows, *others = map(Tensor, product.operands)
    if len(product.type.shape) != 2 or len(shape) <= 2 or shape[-1] != product.type.shape[-1]:
        return None
    return rebuild(product, rows.reshape([*shape[:-1], rows.shape[-1]]), *others)


@rewrite
def pad_in_conv(conv: nn.ConvOp) -> Tensor | None:
    """Zeros, or zero points, added around the spatial axes become the convolution's padding."""
    if (padded := _with_fill_around(conv, conv.fill.data)) is None:
        return None
    x, pads = padded
    return rebuild(conv, x, *map(Tensor, conv.operands[1:]), pads=pads)


@rewrite
def pad_in_max_pool(pool: nn.MaxPoolOp) -> Tensor | None:
    """Fold a zero pad into the max pool after it.

    This is valid after a ReLU, if every window covers a real element.
    """
    if (padded := _with_fill_around(pool, 0)) is None or set(pool.dilations.data) != {1}:
        return None
    x, pads = padded
    narrow = (index.at_most(pad + 1, n) for pad, n in zip(pads, pool.window.data * 2, strict=True))
    filled = (index.at_most(1, size) for size in pool.take_apart(x.shape)[2])
    if not producer(x.value, nn.ReluOp) or not all(narrow) or not all(filled):
        return None
    return rebuild(pool, x, pads=pads)


def _with_fill_around(op: nn.WindowOp, fill: int) -> tuple[Tensor, Shape] | None:
    """Return the unpadded image and the total padding, if the op's input is padded with `fill`."""
    pad = producer(op.input, nn.PadOp)
    if pad is None or pad.fill.data != fill or not all(index.at_most(0, n) for n in pad.pads.data):
        return None
    rank = len(pad.type.shape)
    starts, ends = op.take_apart(pad.pads.data[:rank]), op.take_apart(pad.pads.data[rank:])
    if (*starts[:2], *ends[:2]) != (0, 0, 0, 0):
        return None
    pads = tuple(a + b for a, b in zip(op.pads.data, starts[2] + ends[2], strict=True))
    return Tensor(pad.input), pads


@rewrite
def separate_statistics(op: nn.BatchNormOp) -> Tensor | None:
    """Run-time statistics become reductions of their own, which run in vectors in any layout."""
    if not op.measures_input:
        return None
    x, axis = Tensor(op.input), op.axis.data

    def per_channel(vector: SSAValue) -> Tensor:
        return Tensor(vector).cast(F64).reshape(mean.shape)

    mean, variance = channel_moments(x, axis)
    mean = mean if op.mean is None else per_channel(op.mean)
    variance = variance if op.variance is None else per_channel(op.variance)
    factor = per_channel(op.scale) / sqrt(variance + op.epsilon.data)
    # The shift makes up for the rounding error of a large mean.
    centre = mean.cast(x.dtype)
    shift = per_channel(op.bias) - (mean - centre.cast(F64)) * factor
    return (x - centre) * factor.cast(x.dtype) + shift.cast(x.dtype)


def cse(graph: nn.Graph) -> None:
    """Common subexpression elimination that keeps the source nodes of both ops."""
    for block in graph.blocks():
        earlier: dict[Hashable, nn.TensorOp] = {}
        for op in [op for op in block.ops if isinstance(op, nn.TensorOp)]:
            first = earlier.setdefault(_identity(op), op)
            if first is not op:
                if not isinstance(op, nn.ConstantOp):
                    first.location = provenance.merged(first, op)
                op.result.replace_all_uses_with(first.result)
                block.erase_op(op)


def _identity(op: nn.TensorOp) -> Hashable:
    if isinstance(op, nn.ConstantOp):
        blob = op.value.data
        return (op.type, blob.array.tobytes()) if blob.inline else blob
    return op.name, tuple(op.operands), op.parameters_text()
