"""Operators that read, write or mask elements by their position."""

from __future__ import annotations

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL, F64, I64, Number, widened
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    iota,
    size_value,
    where,
)
from nnopt.dialects.nn.decompositions.addressing import (
    accumulated,
    addressed_slices,
    checked,
    coordinate,
    diagonal_numbers,
    offsets_along,
    put_rows,
    reversed_prefixes,
    scatter,
    scatter_mean,
    take_along,
    with_shape,
)
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.tensors import element_type

_COMBINERS_OF_BOOLEANS = {"add": "max", "mul": "min", "max": "max", "min": "min"}


@converts("GatherElements", takes=Takes.NARROW)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take_along(data, indices, axis)


def _addressed_slices(
    node: OnnxNode, data: Tensor, indices: Tensor, batch_dims: int = 0
) -> tuple[Tensor, Tensor]:
    """`data` as a list of slices, and the place in that list that each tuple of `indices` names."""
    if not 0 <= batch_dims < indices.rank:
        raise ModelError(f"the indices must have a rank above batch_dims, which is {batch_dims}")
    (length,) = node.static(indices.shape[-1:], "length of an index tuple")
    return addressed_slices(data, indices, length, batch_dims, checked)


@converts("GatherND", takes=Takes.NARROW)
def gather_nd(node: OnnxNode, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    slices, places = _addressed_slices(node, data, indices, batch_dims)
    return slices.take(places)


def _update(slices: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return scatter(slices, places, updates)
    if reduction not in (*_COMBINERS_OF_BOOLEANS, "mean"):
        raise ModelError(f"there is no reduction '{reduction}'")
    if updates.dtype != slices.dtype:
        raise ModelError("the data and the updates must have one element type")
    if slices.dtype == BOOL:
        if reduction == "mean":
            raise ModelError("booleans have no mean")
        reduction = _COMBINERS_OF_BOOLEANS[reduction]
    wide, updates = (x.cast(widened(x.dtype)) for x in (slices, updates))
    if reduction == "mean":
        return scatter_mean(wide, places, updates).declared_as(slices.dtype)
    return scatter(wide, places, updates, reduction).declared_as(slices.dtype)


@converts("ScatterElements", "Scatter", takes=Takes.NARROW)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = offsets_along(indices, data.shape, data.axis(axis))
    return _update(data.reshape([data.size]), places, updates, reduction).reshape(data.shape)


@converts("ScatterND", takes=Takes.NARROW)
def scatter_nd(
    node: OnnxNode, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    slices, places = _addressed_slices(node, data, indices)
    return _update(slices, places, updates, reduction).reshape(data.shape)


@converts("TensorScatter", takes=Takes.NARROW)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = cache.axis(axis)
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    if mode not in ("linear", "circular"):
        raise ModelError(f"there is no mode '{mode}'")
    length = update.shape[update.axis(axis)]
    update = with_shape(update, nn.replaced(cache.shape, axis, length), "update")
    capacity, step = size_value(cache.shape[axis]), coordinate(update.shape[: axis + 1], axis)
    if write_indices is not None:
        starts = with_shape(write_indices, cache.shape[:1], "write indices").cast(I64)
        step = step + (starts % capacity if mode == "circular" else starts).along(0, axis + 1)
    if mode == "linear":
        return put_rows(cache, update, step, axis, distinct=True)
    fits = index.at_most(length, cache.shape[axis])
    return put_rows(cache, update, step % capacity, axis, distinct=fits)


@converts("ReverseSequence", takes=Takes.NARROW)
def reverse_sequence(
    x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ModelError("the batch and time axes must be the input's first two, in either order")
    return reversed_prefixes(x, sequence_lens, time_axis)


@converts("CumSum", "CumProd")
def accumulate(
    node: OnnxNode, x: Tensor, axis_input: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axes = node.ints(axis_input, "axis")
    if len(axes) != 1:
        raise ModelError("the axis must be a single number")
    combine = "add" if node.op_type == "CumSum" else "mul"
    return accumulated(x, combine, x.axis(axes[0]), bool(exclusive), bool(reverse))


@converts("Trilu", takes=Takes.NARROW)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ModelError("the input must have a rank of at least 2")
    limit: Tensor | Number = 0 if k is None else k.reshape(()).cast(I64)
    diagonal = diagonal_numbers(x.shape[-2:])
    return where(diagonal >= limit if upper else diagonal <= limit, x, 0)


@converts("EyeLike", takes=Takes.NARROW)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ModelError("the input must be a matrix")
    on_diagonal = equal(diagonal_numbers(x.shape), k)
    return on_diagonal.cast(x.dtype if dtype is None else element_type(dtype))


@converts("OneHot", takes=Takes.NARROW)
def one_hot(
    node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    (classes,) = node.sizes(depth.reshape([1]).cast(I64), "depth")
    if indices.dtype.kind == "u":  # A huge one must not turn into a negative one.
        indices = build(nn.MinOp, indices.cast(F64), size_value(classes, F64))
    chosen = indices.cast(I64).unsqueeze([axis])
    chosen = where(chosen < 0, chosen + size_value(classes), chosen)
    hot = equal(chosen, iota(classes).along(chosen.axis(axis), chosen.rank))
    off, on = (with_shape(values, [2], "values").take(constant(n, I64)) for n in (0, 1))
    return where(hot, on, off)
