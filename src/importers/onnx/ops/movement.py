"""Operators that make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, I64, Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions.slicing import sliced, split_into, tiled
from nnopt.errors import ModelError
from nnopt.importers.assumptions import one_if_zero
from nnopt.importers.extents import counted, squeezed
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts

Ints = Sequence[int]

_ENDLESS = (2**31 - 1, 2**63 - 1)


@converts("Constant")
def literal(
    node: OnnxNode,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
    sparse_value: Array | None = None,
) -> Tensor:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, F32),
        (value_floats, F32),
        (value_int, I64),
        (value_ints, I64),
        (value_string, np.dtype(object)),
        (value_strings, np.dtype(object)),
    ]
    for given, dtype in forms:
        if given is not None:
            return node.vocabulary.constant(np.asarray(given, dtype), node.outputs[0])
    raise ModelError("the constant has no value")


@converts("ConstantOfShape", takes=Takes.NARROW)
def constant_of_shape(node: OnnxNode, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = constant(0, F32) if value is None else constant(value).reshape(())
    return fill.broadcast(node.sizes(shape, "shape"))


@converts("Range")
def arange(
    node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    return counted(node, start, limit, delta, F64)


@converts("Shape", takes=Takes.NARROW)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return builder.sizes(x.shape[start:end])


@converts("Size", takes=Takes.NARROW)
def size_of(x: Tensor) -> Tensor:
    return builder.sizes([x.size], ())


@converts("Flatten", takes=Takes.NARROW)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    cut = x.rank if axis == x.rank else x.axis(axis)
    return x.reshape([index.product(x.shape[:cut]), index.product(x.shape[cut:])])


@converts("Squeeze", takes=Takes.NARROW)
def squeeze(
    node: OnnxNode, x: Tensor, axes_input: Tensor | None = None, *, axes: Ints = ()
) -> Tensor:
    if chosen := node.ints(axes_input or axes, "axes"):
        return x.squeeze(chosen)
    return squeezed(node, x)


@converts("Unsqueeze", takes=Takes.NARROW)
def unsqueeze(
    node: OnnxNode, x: Tensor, axes_input: Tensor | None = None, *, axes: Ints = ()
) -> Tensor:
    return x.unsqueeze(node.ints(axes_input or axes, "axes"))


@converts("Transpose", takes=Takes.NARROW)
def transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return x.transpose(map(x.axis, perm) if perm else reversed(range(x.rank)))


@converts("Expand", takes=Takes.NARROW)
def expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(nn.Requirements().broadcast(x.shape, tuple(node.sizes(shape, "shape"))))


@converts("Tile", takes=Takes.NARROW)
def tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Tensor:
    return tiled(x, node.sizes(repeats, "repeats"))


@converts("Concat", takes=Takes.NARROW)
def concat(node: OnnxNode, first: Tensor, *rest: Tensor, axis: int) -> Tensor:
    """As in onnxruntime, a part that adds nothing to the axis may have any other sizes."""
    parts, axis = [first, *rest], first.axis(axis)
    others = [nn.replaced(x.shape, axis) for x in parts]
    if len(set(others)) > 1 and all(x.rank == first.rank for x in rest):
        gaps = {a - b for shape in others for a, b in zip(others[0], shape, strict=True)}
        differ = 1 - one_if_zero(index.total(index.maximum(gap, -gap) for gap in gaps))
        parts = [
            x
            for n, x in enumerate(parts)
            if x.shape[axis] != 0
            and node.assume_zero(differ * one_if_zero(x.shape[axis]), f"input {n} is joined")
        ]
    return builder.concat(parts or [first], axis)


@converts("Split", takes=Takes.NARROW)
def split_up(
    node: OnnxNode,
    x: Tensor,
    split_input: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    split: Ints = (),
) -> list[Tensor]:
    axis, count = x.axis(axis), node.output_count
    length, sizes = x.shape[axis], node.sizes(split_input or split, "split")
    if not sizes:
        share = index.ceil_div(length, count)
        sizes = [share] * (count - 1) + [length - share * (count - 1)]
    return split_into(x, axis, sizes, count)


@converts("Gather", takes=Takes.NARROW)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return build(nn.GatherOp, x, indices, axis=x.axis(axis))


@converts("Slice", takes=Takes.NARROW)
def slice_by_attributes(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints = ()) -> Tensor:
    return sliced(x, starts, ends, axes, ())


@converts("Slice", since=10, takes=Takes.NARROW)
def slice_by_inputs(
    node: OnnxNode,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    strides = node.ints(steps or (), "steps")
    firsts = node.sizes(starts, "starts", signed=True)
    lasts = node.sizes(_open_backwards(node, ends, strides), "ends", signed=True)
    return sliced(x, firsts, lasts, node.ints(axes or (), "axes"), strides)


def _open_backwards(node: OnnxNode, ends: Tensor, steps: Ints) -> Tensor:
    """In onnxruntime, the largest int32 or int64 means "to the end" whatever the step's sign."""
    if min(steps, default=1) > 0 or len(entries := node.entries(ends, "ends")) != len(steps):
        return ends

    def opened(end: Index | Tensor, step: int) -> Tensor:
        if not isinstance(end, Tensor):
            return builder.sizes([-_ENDLESS[1] if step < 0 and end in _ENDLESS else end])
        is_endless = builder.equal(end, _ENDLESS[0]) | builder.equal(end, _ENDLESS[1])
        return (builder.where(is_endless, -_ENDLESS[1], end) if step < 0 else end).reshape([1])

    return builder.concat(list(map(opened, entries, steps)), 0)
