"""Ops that make or move elements."""

from __future__ import annotations

from functools import partial

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL, I32, I64
from nnopt.dialects.index import Index
from nnopt.errors import UnsupportedError
from nnopt.exporters.onnx.scalars import roomy
from nnopt.exporters.onnx.writer import GraphWriter, exports

_SCATTER_REDUCTIONS = {"replace": "none", "add": "add", "mul": "mul", "max": "max", "min": "min"}


@exports(nn.SizesOp)
def sizes(op: nn.SizesOp, g: GraphWriter) -> str:
    vector = g.sizes(op.values.data)
    return vector if len(op.shape.data) == 1 else g.reshape(vector, op.shape.data)


@exports(nn.IotaOp)
def iota(op: nn.IotaOp, g: GraphWriter) -> str:
    return g.range(op.count.data)


@exports(nn.ReshapeOp)
def reshape(op: nn.ReshapeOp, g: GraphWriter) -> str:
    return g.reshape(g[op.input], op.shape.data)


@exports(nn.TransposeOp)
def transpose(op: nn.TransposeOp, g: GraphWriter) -> str:
    return g.transpose(g[op.input], op.order.data)


@exports(nn.BroadcastOp)
def broadcast(op: nn.BroadcastOp, g: GraphWriter) -> str:
    return g.node("Expand", g[op.input], g.sizes(op.shape.data))


@exports(nn.SliceOp)
def slice_(op: nn.SliceOp, g: GraphWriter) -> str:
    x, shape = g[op.input], nn.type_of(op.input).shape
    cuts: list[tuple[Index, Index, int, int]] = []
    for axis, (start, size, step) in enumerate(
        zip(op.starts.data, op.sizes.data, op.steps.data, strict=True)
    ):
        end = start + size * step
        if (start, size, step) == (0, shape[axis], 1):
            continue
        if step > 0:
            cuts.append((start, end, axis, step))
        elif step < 0 and isinstance(end, int) and index.at_most(1, size):
            # A negative end would count from the back.
            cuts.append((start, end if end >= 0 else int(np.iinfo(I64).min), axis, step))
        elif step < 0:
            x = g.node("Gather", x, g.range(size, start, step), axis=axis)
        else:
            x = g.node("Gather", x, g.node("Expand", g.size(start), g.sizes([size])), axis=axis)
    return g.node("Slice", x, *map(g.sizes, zip(*cuts, strict=True))) if cuts else x


@exports(nn.PadOp)
def pad(op: nn.PadOp, g: GraphWriter) -> str:
    dtype = op.type.dtype
    wide = dtype if dtype.itemsize != 2 else roomy(dtype)
    return g.cast(g.pad(g.as_type(op.input, wide), op.pads.data, op.fill.data, wide), wide, dtype)


@exports(nn.ExtendOp)
def extend(op: nn.ExtendOp, g: GraphWriter) -> str:
    """ONNX's `Pad` has no symmetric mode, and runtimes limit how far it reflects."""
    x = g[op.input]
    for axis in op.padded_axes:
        positions = g.tabulate(op.type.shape[axis], partial(op.source_position, axis))
        x = g.node("Gather", x, positions, axis=axis)
    return x


@exports(nn.RepeatOp)
def repeat(op: nn.RepeatOp, g: GraphWriter) -> str:
    x = g[op.input]
    for axis, count in enumerate(op.counts.data):
        if count > 1:
            positions = g.node("Div", g.range(op.type.shape[axis]), g.size(count))
            x = g.node("Gather", x, positions, axis=axis)
    return x


@exports(nn.ConcatOp)
def concat(op: nn.ConcatOp, g: GraphWriter) -> str:
    return g.node("Concat", *(g[part] for part in op.inputs), axis=op.axis.data)


@exports(nn.GatherOp)
def gather(op: nn.GatherOp, g: GraphWriter) -> str:
    return g.node("Gather", g[op.input], g.as_type(op.positions, I64), axis=op.axis.data)


@exports(nn.ScatterOp)
def scatter(op: nn.ScatterOp, g: GraphWriter) -> str:
    combine, dtype = op.combine.data, op.type.dtype
    if combine not in _SCATTER_REDUCTIONS:
        raise UnsupportedError(f"ScatterND cannot combine with '{combine}'")
    wide = I32 if dtype == BOOL and combine != "replace" else dtype
    x, updates = (g.cast(g[value], dtype, wide) for value in (op.input, op.updates))
    rows = g.node("Unsqueeze", g.as_type(op.positions, I64), g.sizes([-1]))
    result = g.node("ScatterND", x, rows, updates, reduction=_SCATTER_REDUCTIONS[combine])
    return g.cast(result, wide, dtype)
