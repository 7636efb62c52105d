"""Winograd's transforms, as a product with a small matrix along each axis, and their guard."""

from __future__ import annotations

import itertools

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import BOOL, I32, Array, DType
from nnopt.dialects.index import Index
from nnopt.exporters.onnx.writer import GraphWriter, exports


def _input_matrix(tile: int, whole: bool) -> Array:
    """A point's row is the polynomial that vanishes at all the others."""
    points = nn.winograd_points(tile, whole)
    finite = [[*np.poly([q for q in points if q != p])[::-1], 0] for p in points]
    return np.array([*finite, np.poly(points)[::-1]])


def _output_matrix(tile: int, whole: bool) -> Array:
    points, last = nn.winograd_points(tile, whole), nn.winograd_integer_scales(tile)[1] ** whole
    return np.array([[*(p**i for p in points), last * (i == tile - 1)] for i in range(tile)])


def _working_type(op: nn.WinogradOp) -> DType:
    return op.type.dtype if op.type.dtype.kind == "f" else I32


def _transformed(op: nn.WinogradOp, x: str, matrix: Array, rank: int, g: GraphWriter) -> str:
    """`x` ends in cells and channels."""
    left = g.constant(matrix, _working_type(op))
    if rank == 1:
        return g.node("MatMul", left, x)
    axes = len(nn.type_of(op.input).shape if isinstance(op, nn.WinogradOutputOp) else op.type.shape)
    swapped = [*range(axes - 3), axes - 2, axes - 3, axes - 1]
    return g.node(
        "MatMul", left, g.transpose(g.node("MatMul", left, g.transpose(x, swapped)), swapped)
    )


@exports(nn.WinogradInputOp)
def winograd_input(op: nn.WinogradInputOp, g: GraphWriter) -> str:
    tile, rank = op.tile.data, len(op.pads.data) // 2
    space, tiles = nn.type_of(op.input).shape[1:-1], op.type.shape[1 : 1 + rank]
    before = op.pads.data[:rank]
    after = [n * tile + 2 - size - pad for n, size, pad in zip(tiles, space, before, strict=True)]
    dtype = _working_type(op)
    x = g.as_type(op.input, dtype)
    x = g.pad(x, [0, *before, 0, 0, *after, 0], op.fill.data, dtype)
    for axis in reversed(range(rank)):
        corners = g.reshape(g.range(tiles[axis], step=tile), (tiles[axis], 1))
        x = g.node("Gather", x, g.node("Add", corners, g.sizes(range(tile + 2))), axis=1 + axis)
    if rank == 2:
        x = g.transpose(x, [0, 1, 3, 2, 4, 5])
    x = _transformed(op, x, _input_matrix(tile, dtype == I32), rank, g)
    return g.cast(x, dtype, op.type.dtype)


@exports(nn.WinogradFilterOp)
def winograd_filter(op: nn.WinogradFilterOp, g: GraphWriter) -> str:
    weights = g.as_type(op.input, I32)
    matrix = nn.winograd_filter_matrix(op.tile.data, whole=True)
    return g.cast(_transformed(op, weights, matrix, 2, g), I32, op.type.dtype)


@exports(nn.WinogradOutputOp)
def winograd_output(op: nn.WinogradOutputOp, g: GraphWriter) -> str:
    tile, sizes, shape = op.tile.data, op.sizes.data, nn.type_of(op.input).shape
    y = _transformed(op, g[op.input], _output_matrix(tile, op.type.dtype == I32), len(sizes), g)
    if op.type.dtype == I32:
        inverse, power = op.integer_divisors()
        y = g.node("Div", g.node("Mul", y, g.constant(inverse, I32)), g.constant(power, I32))
    if len(sizes) == 2:
        y = g.transpose(y, [0, 1, 3, 2, 4, 5])
    whole: tuple[Index, ...] = tuple(n * tile for n in shape[1 : 1 + len(sizes)])
    y = g.reshape(y, (shape[0], *whole, shape[-1]))
    if whole == sizes:
        return y
    axes = range(1, 1 + len(sizes))
    return g.node("Slice", y, g.sizes([0] * len(sizes)), g.sizes(sizes), g.sizes(axes))


@exports(nn.BlockEnergyOp)
def block_energy(op: nn.BlockEnergyOp, g: GraphWriter) -> str:
    return _block_sums(op, g, "ReduceSumSquare")


@exports(nn.BlockFloorOp)
def block_floor(op: nn.BlockFloorOp, g: GraphWriter) -> str:
    energy, dtype = g[op.energy], op.type.dtype
    one_channel = g.node("Sqrt", g.node("Mul", energy, g.constant(op.cell_count, dtype)))
    spread = g.node("Relu", g.node("Sub", _block_sums(op, g, "ReduceL1"), one_channel))
    spread = g.node("Mul", spread, g.constant(op.gain.data, dtype))
    return g.node("Min", energy, g.node("Mul", spread, spread))


def _block_sums(op: nn.BlockEnergyOp | nn.BlockFloorOp, g: GraphWriter, reduction: str) -> str:
    batch, *space, _ = nn.type_of(op.input).shape
    scaled = g.node("Mul", g[op.input], g[op.scales])
    sums = g.node(reduction, scaled, g.sizes([-1]), keepdims=0)
    blocks = zip(space, op.starts.data, op.counts.data, strict=True)
    for axis, (size, start, count) in enumerate(blocks, start=1):
        cells = g.node("Clip", g.range(nn.BLOCK * count, -start), g.size(0), g.size(size - 1))
        sums = g.node("Gather", sums, cells, axis=axis)
    split = [batch, *(size for count in op.counts.data for size in (count, nn.BLOCK))]
    within_blocks = g.sizes(range(2, len(split), 2))
    return g.node("ReduceSum", g.reshape(sums, split), within_blocks, keepdims=0)


@exports(nn.RangeCheckOp)
def range_check(op: nn.RangeCheckOp, g: GraphWriter) -> str:
    """ONNX's Max may skip NaN, so each cell of the window is compared by itself."""
    x, window = nn.type_of(op.upper), op.window.data

    def windows(name: str) -> str:
        space, cells = x.shape[1:], []
        for starts in itertools.product(range(window), repeat=len(space)):
            ends = [start + size - window + 1 for start, size in zip(starts, space, strict=True)]
            bounds = map(g.sizes, (starts, ends, range(1, len(x.shape))))
            cells.append(g.node("Unsqueeze", g.node("Slice", name, *bounds), g.sizes([0])))
        return g.node("Concat", *cells, axis=0)

    stacked = windows(g[op.upper])
    lowest = stacked if op.lower is op.upper else windows(g[op.lower])
    lowest = g.node("ReduceMin", lowest, g.sizes([0]))
    highest = g.node("Mul", lowest, g.constant(op.ratio.data, x.dtype))
    highest = g.node("Min", highest, g.constant(op.limit.data, x.dtype))
    failures = g.cast(g.node("Not", g.node("LessOrEqual", stacked, highest)), BOOL, x.dtype)
    return g.node("Equal", g.node("ReduceSum", failures, keepdims=0), g.constant(0, x.dtype))
