"""Answers the questions that PTX and OpenCL C both ask about a thread's loads, stores and sums."""

from __future__ import annotations

import numpy as np
from xdsl.ir import SSAValue

from nnopt.abi.gpu import VECTOR_BYTES
from nnopt.dialects import dtypes, gpux, index, loop
from nnopt.dialects.dtypes import Number
from nnopt.dialects.index import Extents, Index


def guards_of(access: loop.AccessOp, extents: Extents) -> list[tuple[Index, Index]]:
    """Lists the pairs for which `0 <= position < size` must hold if memory is to be touched.

    A failed check gives 0, which is outside too if the axis is empty.
    """
    shape = loop.buffer_type(access.buffer).shape
    doubtful = (
        (0 if position.index is None else position.index, size)
        for position, size in zip(access.at.data, shape, strict=True)
        if position.padded or position.index is None
    )
    return [(x, size) for x, size in doubtful if not is_inside(x, size, extents)]


def is_inside(position: Index, size: Index, extents: Extents) -> bool:
    return index.at_most(0, position, extents) and index.at_most(position + 1, size, extents)


def fill_of(load: loop.LoadOp) -> Number:
    """Returns what a load gives outside its buffer or, for a narrow type, that value's bits."""
    dtype, fill = loop.dtype_of(load.result), 0 if load.fill is None else load.fill.data
    if dtype not in dtypes.WIDER:
        return fill
    return int(np.array(fill).astype(dtype).view(dtypes.unsigned_like(dtype)))


def vector_width(access: loop.AccessOp, axis: loop.Axis) -> int:
    """How many iterations of an unrolled axis one aligned load or store can serve."""
    buffer = loop.buffer_type(access.buffer)
    if not axis.in_registers or not isinstance(axis.extent, int) or access.lookups:
        return 1
    if gpux.space_of(access.buffer) == "registers" or buffer.dtype == dtypes.BOOL:
        return 1
    moving: list[Index] = [access.offset]
    multiples: list[Index] = [axis.extent]
    for position, size in zip(access.at.data, buffer.shape, strict=True):
        if position.padded and position.index and axis.name in index.variables(position.index):
            moving.append(position.index)  # The padding must take whole vectors or none.
            multiples.append(size)
    if any(index.stride_along(x, axis.name) != 1 for x in moving):
        return 1
    multiples += [x - index.variable(axis.name) for x in moving]
    width = VECTOR_BYTES // buffer.dtype.itemsize
    while any(x % width != 0 for x in multiples):
        width //= 2
    return width


def running_total(reduce: loop.ReduceOp) -> tuple[SSAValue, SSAValue] | None:
    """Matches `total + reduction` for a total in registers, and returns it before and after.

    Starting from it saves an addition for each accumulator, and as many registers.
    """
    user = reduce.result.get_user_of_unique_use()
    if not isinstance(user, loop.ComputeOp) or user.function != reduce.function:
        return None
    (before,) = (arg for arg in user.args if arg is not reduce.result)
    load = before.owner
    if not isinstance(load, loop.LoadOp) or gpux.space_of(load.buffer) != "registers":
        return None
    if not load.parent is user.parent is reduce.parent or reduce.function.data == "fmax":
        return None
    return (before, user.result) if load.is_before_in_block(reduce) else None
