"""Convolutions and pools. ONNX has them only channels-first, and only with constant pads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import DType, Number, lowest
from nnopt.dialects.index import Index
from nnopt.errors import UnsupportedError
from nnopt.exporters.onnx.scalars import primitive, roomy
from nnopt.exporters.onnx.writer import GraphWriter, exports


def channels_first(op: nn.WindowOp, x: str, g: GraphWriter) -> str:
    last = len(op.type.shape) - 1
    return g.transpose(x, [0, last, *range(1, last)]) if op.channels_last.data else x


def own_layout(op: nn.WindowOp, y: str, g: GraphWriter) -> str:
    """The reverse of `channels_first`."""
    return g.transpose(y, [0, *range(2, len(op.type.shape)), 1]) if op.channels_last.data else y


def padded(x: str, pads: Sequence[Index], fill: Number, dtype: DType, g: GraphWriter) -> str:
    """A channels-first image, with pads on its spatial axes."""
    half = len(pads) // 2
    return g.pad(x, [0, 0, *pads[:half], 0, 0, *pads[half:]], fill, dtype)


def _geometry(op: nn.WindowOp) -> dict[str, object]:
    return {"strides": op.strides.data, "dilations": op.dilations.data}


def _taps(op: nn.WindowOp, image: str, window: Sequence[int], g: GraphWriter) -> list[str]:
    """List, for each cell of the window, the part of a padded image that passes under it."""
    space, strides = op.take_apart(op.type.shape)[2], op.strides.data
    axes, taps = g.sizes(range(2, 2 + len(space))), []
    for cell in itertools.product(*map(range, window)):
        starts = [offset * step for offset, step in zip(cell, op.dilations.data, strict=True)]
        ends = [start + n * step for start, n, step in zip(starts, space, strides, strict=True)]
        taps.append(g.node("Slice", image, g.sizes(starts), g.sizes(ends), axes, g.sizes(strides)))
    return taps


@exports(nn.ConvOp)
def conv(op: nn.ConvOp, g: GraphWriter) -> str:
    if op.type.dtype.kind != "f":
        return own_layout(op, _integer_conv(op, g), g)
    x, *rest = (g.as_type(value, op.type.dtype) for value in op.operands)
    x, pads = channels_first(op, x, g), op.pads.data
    if index.symbols(*pads):
        x, pads = padded(x, pads, 0, op.type.dtype, g), (0,) * len(pads)
    y = g.node("Conv", x, *rest, pads=pads, group=op.groups.data, **_geometry(op))
    return own_layout(op, y, g)


def _integer_conv(op: nn.ConvOp, g: GraphWriter) -> str:
    """`Conv` takes only floats and `ConvInteger` only bytes, but `MatMul` takes wide integers."""
    wide, groups = roomy(op.type.dtype), op.groups.data
    x, weights, *bias = (g.as_type(value, wide) for value in op.operands)
    filters, depth, *sizes = nn.type_of(op.weights).shape
    if index.symbols(*sizes):
        raise UnsupportedError("an integer convolution needs a window of fixed size; use --shape")
    window = [index.static_size(size) for size in sizes]
    batch, _, space = op.take_apart(op.type.shape)
    taps = _taps(
        op, padded(channels_first(op, x, g), op.pads.data, op.fill.data, wide, g), window, g
    )
    stacked = g.node("Concat", *(g.node("Unsqueeze", tap, g.sizes([2])) for tap in taps), axis=2)
    terms = depth * math.prod(window)
    columns = g.reshape(stacked, (batch, groups, terms, index.product(space)))
    product = g.node("MatMul", g.reshape(weights, (groups, filters // groups, terms)), columns)
    y = g.reshape(product, (batch, filters, *space))
    for vector in bias:
        y = g.node("Add", y, g.reshape(vector, (filters, *[1] * len(space))))
    return g.cast(y, wide, op.type.dtype)


def _takes_pads(op: nn.PoolOp) -> bool:
    """Runtimes refuse a pad that is as large as the window."""
    pairs = zip(op.pads.data, op.window.data * 2, strict=True)
    return all(isinstance(pad, int) and pad < size for pad, size in pairs)


def _pool(kind: str, op: nn.PoolOp, x: str, g: GraphWriter, **attributes: object) -> str:
    return g.node(kind, x, kernel_shape=op.window.data, **_geometry(op), **attributes)


@exports(nn.MaxPoolOp)
def max_pool(op: nn.MaxPoolOp, g: GraphWriter) -> str:
    x, dtype = channels_first(op, g[op.input], g), op.type.dtype
    has_operator = dtype.kind == "f" or dtype.itemsize == 1
    if has_operator and _takes_pads(op):
        return own_layout(op, _pool("MaxPool", op, x, g, pads=op.pads.data), g)
    wide = dtype if has_operator else roomy(dtype)
    x = padded(g.cast(x, dtype, wide), op.pads.data, lowest(dtype), wide, g)
    if has_operator:
        return own_layout(op, _pool("MaxPool", op, x, g), g)
    return own_layout(op, g.cast(g.node("Max", *_taps(op, x, op.window.data, g)), wide, dtype), g)


@exports(nn.AveragePoolOp)
def average_pool(op: nn.AveragePoolOp, g: GraphWriter) -> str:
    x, dtype, pads = channels_first(op, g[op.input], g), op.type.dtype, op.pads.data
    counted = tuple(map(index.minimum, op.counted_pads.data, pads))
    if dtype.kind == "f" and _takes_pads(op) and counted in (pads, (0,) * len(pads)):
        y = _pool("AveragePool", op, x, g, pads=pads, count_include_pad=int(counted == pads))
        return own_layout(op, y, g)
    wide = roomy(dtype)

    def pooled(image: str) -> str:
        """A mean or a sum over the whole window. The quotient of two is the same for either."""
        if dtype.kind == "f":
            return _pool("AveragePool", op, image, g)
        return g.cast(g.chain("Add", _taps(op, image, op.window.data, g)), wide, dtype)

    space = op.take_apart(nn.type_of(op.input).shape)[2]
    counting = [counted[axis] + n + counted[len(space) + axis] for axis, n in enumerate(space)]
    ones = g.node("Expand", g.constant(1, wide), g.sizes([1, 1, *counting]))
    cells = pooled(padded(ones, [a - b for a, b in zip(pads, counted, strict=True)], 0, wide, g))
    total = pooled(padded(g.cast(x, dtype, wide), pads, 0, wide, g))
    return own_layout(op, primitive(g, "div", dtype, total, cells), g)
