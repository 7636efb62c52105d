"""Ops that make tensors, tell their shapes, or give them other shapes."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, constant, equal, full, iota, size_value, sizes, where
from nnopt.dialects.nn.decompositions.padding import pad_from_border
from nnopt.dialects.nn.decompositions.slicing import reshaped, tiled
from nnopt.errors import ModelError
from nnopt.importers.extents import counted, filled_around, squeezed, with_plain_sizes
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.arguments import Ints, one_int, one_size, paired_sizes
from nnopt.importers.tensorflow.registry import converts


@converts("Shape", takes=Takes.NARROW)
def shape_of(x: Tensor) -> Tensor:
    return sizes(x.shape)


@converts("ShapeN", takes=Takes.NARROW)
def shapes_of(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [sizes(x.shape) for x in inputs]


@converts("Size", takes=Takes.NARROW)
def size_of(x: Tensor) -> Tensor:
    return size_value(x.size)


@converts("Rank", takes=Takes.NARROW)
def rank_of(x: Tensor) -> Tensor:
    return size_value(x.rank)


@converts("BroadcastArgs")
def broadcast_shapes(node: Node, s0: Tensor, s1: Tensor) -> Tensor:
    shapes = (tuple(node.sizes(given, "shape")) for given in (s0, s1))
    return sizes(nn.Requirements().broadcast(*shapes))


@converts("Fill", takes=Takes.NARROW)
def fill(node: Node, dims: Tensor, value: Tensor) -> Tensor:
    return value.reshape(()).broadcast(node.sizes(dims, "shape"))


@converts("Empty", ignores=["init"])
def empty(node: Node, shape: Tensor, *, dtype: DType) -> Tensor:
    return full(node.sizes(shape, "shape"), 0, dtype)


@converts("ZerosLike", "OnesLike", takes=Takes.NARROW)
def fill_like(node: Node, x: Tensor) -> Tensor:
    return full(x.shape, int(node.op_type == "OnesLike"), x.dtype)


@converts("Range")
def arange(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return counted(node, start, limit, delta, start.dtype if start.dtype.kind == "f" else F64)


@converts("LinSpace")
def evenly_spaced(node: Node, start: Tensor, stop: Tensor, num: Tensor) -> Tensor:
    count = one_size(node, num, "number of values")
    start, stop = start.reshape(()), stop.reshape(())
    position, last = iota(count), size_value(index.maximum(count - 1, 1))
    values = start + (stop - start) / last.cast(start.dtype) * position.cast(start.dtype)
    return where(equal(position, last), stop, values)


@converts("Reshape", takes=Takes.NARROW)
def reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    entries = node.entries(shape, "shape")
    if x.size == 0 and 0 in entries and -1 in entries:  # The empty axes are left out of account.
        filled = index.product(size for size in x.shape if size != 0)
        stated = index.product(n for n in entries if not isinstance(n, Tensor) and n not in (0, -1))
        entries[entries.index(-1)] = filled // stated
    return reshaped(x, entries)


@converts("ExpandDims", takes=Takes.NARROW)
def expand_dims(node: Node, x: Tensor, dim: Tensor) -> Tensor:
    return x.unsqueeze([one_int(node, dim, "axis")])


@converts("Squeeze", takes=Takes.NARROW)
def squeeze(node: Node, x: Tensor, *, squeeze_dims: Ints) -> Tensor:
    if squeeze_dims:
        return x.squeeze(squeeze_dims)
    return squeezed(node, x)


@converts("Transpose", "ConjugateTranspose", takes=Takes.NARROW)
def transpose(node: Node, x: Tensor, perm: Tensor) -> Tensor:
    return x.transpose(map(x.axis, node.ints(perm, "order of the axes")))


@converts("BroadcastTo", takes=Takes.NARROW)
def broadcast_to(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(node.sizes(shape, "shape"))


@converts("Tile", takes=Takes.NARROW)
def tile(node: Node, x: Tensor, multiples: Tensor) -> Tensor:
    return tiled(x, node.sizes(multiples, "multiples"))


def _pads(node: Node, x: Tensor, paddings: Tensor) -> Shape:
    pads = paired_sizes(node, paddings, x.rank, "paddings")
    return with_plain_sizes(x, pads) if node.context.values[paddings.value] is None else pads


@converts("Pad", "PadV2")
def pad(node: Node, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    return filled_around(node, x, _pads(node, x, paddings), value or constant(0, x.dtype))


@converts("MirrorPad", takes=Takes.NARROW)
def mirror_pad(node: Node, x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    pads = _pads(node, x, paddings)
    for width, size in zip(pads, x.shape * 2, strict=True):
        if width != 0 and index.at_most(size + (mode == "SYMMETRIC"), width):
            raise ModelError(f"an axis of size {size} is too short to be mirrored by {width}")
    return pad_from_border(x, pads, "reflect" if mode == "REFLECT" else "symmetric")
