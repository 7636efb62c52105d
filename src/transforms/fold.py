"""Constant folding: doing at compile time what does not depend on the inputs' values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, Array
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant, rebuild
from nnopt.dialects.nn.exactness import feeds_sensitive_op, has_exact_sums
from nnopt.dialects.nn.known_values import (
    GROWTH_BUDGET,
    constant_fold,
    constant_value,
    scalar_constant,
    stated_value,
)
from nnopt.dialects.nn.narrow_weights import are_fixed
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.matching import either_order, producer
from nnopt.transforms.narrow_weights import decode_last, stays_narrow
from nnopt.transforms.rewriting import Rewrite, apply_rewrites, rewrite

Layer = nn.ConvOp | nn.MatmulOp
_View = nn.ReshapeOp | nn.TransposeOp


@dataclass(frozen=True)
class FoldPass(GraphPass):
    """Compute constants and shape arithmetic; fold batch norm, scales and shifts into weights."""

    name = "fold"

    widen: bool = False
    """Whether weights that are stored narrow, as float16 or as bytes, become float32 too."""

    def transform(self, graph: nn.Graph) -> None:
        into_weights = [expand_batch_norm, fold_scale, fold_shift, reshape_last]
        into_products = [scale_before_view, scale_smaller_factor, divide_product]
        folding = [constant_folding(graph, self.widen), decode_last]
        apply_rewrites(graph, [*folding, *into_weights, *into_products])


def constant_folding(graph: nn.Graph, widen: bool = False) -> Rewrite:
    """An op on constants, or on sizes, becomes its result.

    No result may outgrow the model's own constants, and all of them together may add only so
    much, or a small file could ask for any memory.
    """
    constants = (op for op in graph.block.walk() if isinstance(op, nn.ConstantOp))
    limit = sum(math.prod(op.value.data.shape) for op in constants)
    budget = limit + GROWTH_BUDGET

    def fold(op: nn.TensorOp) -> Tensor | None:
        nonlocal budget
        if not all(isinstance(x.owner, nn.ConstantOp | nn.SizesOp) for x in op.operands):
            return None
        if not widen and stays_narrow(op):
            return None
        freed = (nn.type_of(x).size for x in op.operands if x.has_one_use())
        growth = index.size_hint(op.type.size) - index.size_hint(index.total(freed))
        if growth > budget or (result := _fold_constants(op, limit)) is None:
            return None
        budget -= growth
        return result

    return Rewrite(fold, (nn.TensorOp,))


def _fold_constants(op: nn.TensorOp, limit: int) -> Tensor | None:
    if isinstance(op, nn.ConstantOp):
        return None
    if isinstance(op, nn.SizesOp):
        value = stated_value(op.result)
        return None if value is None or value.dtype == object else constant(value)
    known = [x for x in map(stated_value, op.operands) if x is not None]
    value = constant_fold(op, known, min(limit, sum(x.size for x in known)))
    if value is None:
        return None
    if value.dtype == object:
        return builder.sizes(value.ravel().tolist(), value.shape)
    return constant(value, name=_name_of(*op.operands))


@rewrite
def expand_batch_norm(op: nn.BatchNormOp) -> Tensor | None:
    """batch_norm(x)  ->  (x - mean) * factor + bias, which the rewrites below can absorb."""
    vectors = [array for x in op.operands[1:] if (array := constant_value(x)) is not None]
    if op.measures_input or len(vectors) < 4:
        return None
    scale, bias, mean, variance = vectors
    x = Tensor(op.input)

    def per_channel(values: Array, source: SSAValue) -> Tensor:
        shape = [-1] + [1] * (x.rank - op.axis.data - 1)
        return constant(values.reshape(shape), x.dtype, _name_of(source))

    with np.errstate(all="ignore"):
        factor = per_channel(scale / np.sqrt(variance.astype(F64) + op.epsilon.data), op.scale)
    return (x - per_channel(mean, op.statistics[0])) * factor + per_channel(bias, op.bias)


@rewrite
def fold_scale(op: nn.MulOp | nn.DivOp) -> Tensor | None:
    """layer(x, w, b) * s  ->  layer(x, w * s, b * s), for s that varies only along channels."""
    if (match := _layer_and_channel_constant(op)) is None:
        return None
    layer, scale, bias = match
    weights = constant_value(layer.weights)
    if weights is None:
        return None
    filters = weights if isinstance(layer, nn.ConvOp) else np.moveaxis(weights, -1, 0)
    if feeds_sensitive_op(op.result) and has_exact_sums(filters):
        return None  # Nine ninths of a mask must still make exactly 1.
    with np.errstate(all="ignore"):
        scale = (1 / scale if isinstance(op, nn.DivOp) else scale).astype(weights.dtype)
        trailing = weights.ndim - 1 if isinstance(layer, nn.ConvOp) else 0
        scaled = [weights * scale.reshape([-1] + [1] * trailing)]
        if layer.bias is not None:
            scaled.append((bias * scale).astype(weights.dtype))
    # An infinite weight would meet zeros, or terms of the other sign, and give NaN.
    if not all(np.isfinite(array).all() for array in scaled):
        return None
    names = [_name_of(x) for x in layer.operands[1:]]
    folded = [constant(array, name=name) for array, name in zip(scaled, names, strict=True)]
    return rebuild(layer, Tensor(layer.input), *folded)


@rewrite
def fold_shift(op: nn.AddOp | nn.SubOp) -> Tensor | None:
    """layer(x, w, b) + s  ->  layer(x, w, b + s), for s that varies only along channels."""
    if (match := _layer_and_channel_constant(op)) is None:
        return None
    layer, shift, bias = match
    with np.errstate(all="ignore"):
        total = bias - shift if isinstance(op, nn.SubOp) else bias + shift
        folded = constant(total, op.type.dtype, _name_of(*reversed(op.operands)))
    return rebuild(layer, Tensor(layer.input), Tensor(layer.weights), folded)


@rewrite
def reshape_last(op: nn.AddOp | nn.SubOp | nn.MulOp | nn.DivOp) -> Tensor | None:
    """reshape(layer) + s  ->  reshape(layer + s), and so on, for the rewrites above to absorb.

    The layer has its channels last, and `s` varies only along the axes that they become.
    """
    for result, other in either_order(op):
        view, values = producer(result, nn.ReshapeOp), constant_value(other)
        if view is None or values is None or view.type != op.type or not result.has_one_use():
            continue
        layer, shape = view.input.owner, op.type.shape
        if not isinstance(layer, Layer) or not layer.result.has_one_use():
            continue
        if layer.channel_axis != len(layer.type.shape) - 1 or not are_fixed(layer.weights):
            continue
        channels = layer.type.shape[-1]
        for tail in (shape[start:] for start in range(len(shape))):
            fits = not index.symbols(*tail) and index.product(tail) == channels
            if fits and values.size == math.prod(values.shape[-len(tail) :]):
                spread = np.broadcast_to(
                    values.reshape(values.shape[-len(tail) :]), [*map(index.static_size, tail)]
                )
                vector = constant(spread.ravel(), name=_name_of(other))
                return rebuild(op, Tensor(layer.result), vector).reshape(shape)
    return None


@rewrite
def scale_before_view(op: nn.MulOp) -> Tensor | None:
    """view(layer) * s  ->  view(layer * s), so that the weights absorb the scale of attention."""
    for x, other in either_order(op):
        view, scale = x.owner, scalar_constant(other)
        if scale is None or not isinstance(view, _View) or not _is_view_of_layer(x):
            continue
        if x.type == op.type and op.type.dtype.kind == "f" and view.parent is op.parent:
            return rebuild(view, Tensor(view.input) * scale)
    return None


def _is_view_of_layer(value: SSAValue) -> bool:
    """Tell whether a value is the only view of a layer that has constant weights."""
    op = value.owner
    if not value.has_one_use():
        return False
    if isinstance(op, _View):
        return _is_view_of_layer(op.input)
    return isinstance(op, Layer) and constant_value(op.weights) is not None


@rewrite
def scale_smaller_factor(op: nn.MatmulOp) -> Tensor | None:
    """a @ (b * s)  ->  (a * s) @ b, if `a` is no larger, as a query is beside its keys.

    The scale must shrink its factor moderately, so nothing overflows. It cannot move after the
    product, which might overflow without it.
    """
    a, b = Tensor(op.input), Tensor(op.weights)
    scaled = producer(b.value, nn.MulOp) if b.value.has_one_use() else None
    if scaled is None or a.dtype.kind != "f" or index.size_hint(a.size) > index.size_hint(b.size):
        return None
    for x, other in either_order(scaled):
        scale = scalar_constant(other)
        is_only_scale = x.type == b.value.type and not producer(x, nn.MulOp)
        if is_only_scale and _is_moderate(scale) and abs(scale) < 1:
            return rebuild(op, a * scale, Tensor(x), *map(Tensor, op.operands[2:]))
    return None


@rewrite
def divide_product(op: nn.DivOp) -> Tensor | None:
    """(a @ b) / s  ->  (a @ b) * (1 / s). Elsewhere a quotient may be relied on to be exact."""
    product, scale = producer(op.lhs, nn.MatmulOp), scalar_constant(op.rhs)
    if product is None or op.type.dtype.kind != "f" or not _is_moderate(scale):
        return None
    return None if are_fixed(product.weights) else Tensor(op.lhs) * (1 / scale)


def _is_moderate(scale: float | None) -> TypeGuard[float]:
    return scale is not None and 2**-8 <= abs(scale) <= 2**8


def _layer_and_channel_constant(op: nn.BinaryOp) -> tuple[Layer, Array, Array] | None:
    """Match a float layer that only `op` uses. Return it, the per-channel operand and its bias."""
    for result, other in either_order(op):
        layer, values = result.owner, constant_value(other)
        if not isinstance(layer, Layer) or values is None or not result.has_one_use():
            continue
        if layer.parent is not op.parent:
            continue  # The layer would move into a loop.
        channels = layer.type.shape[layer.channel_axis]
        if layer.type != op.type or op.type.dtype.kind != "f" or not isinstance(channels, int):
            continue
        shape = (1,) * (len(op.type.shape) - values.ndim) + values.shape
        bias = np.zeros(channels) if layer.bias is None else constant_value(layer.bias)
        if bias is not None and values.size == shape[layer.channel_axis]:
            return layer, np.broadcast_to(values.ravel().astype(F64), channels), bias
    return None


def _name_of(*values: SSAValue) -> str:
    """A folded constant is called after the largest constant that went into it."""
    blobs = [x.owner.value.data for x in values if isinstance(x.owner, nn.ConstantOp)]
    return max(blobs, key=lambda blob: blob.array.size).name if blobs else "constant"
