"""The primitive that skips the cells of a window at which a whole tile reads only padding."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from xdsl.ir import BlockArgument

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.contractions import operand_loads
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require
from nnopt.lowering.schedules.primitives.editing import reduction_of


@primitive
def trim(state: ScheduleState, axis: str) -> None:
    """Narrow a side of a convolution's window to the cells inside the image.

    A cell stays if any point of the register tile needs it. If all the points need the same cells,
    the load no longer tests that index.
    """
    reduction, extent = reduction_of(state, axis), state.axis(axis).extent
    image = skippable_image(state, reduction)
    require(image is not None, "the padding must be known to add nothing to the result")
    assert image is not None
    places = [(at, size) for at, size in padded_places(image) if axis in index.variables(at)]
    require(len(places) == 1, f"one padded index must depend on {axis}")
    ((place, size),) = places
    step, axes = index.stride_along(place, axis), state.kernel.axes
    require(isinstance(step, int) and step > 0, f"the index must rise evenly along {axis}")
    later = reduction.names[reduction.names.index(axis) + 1 :]
    require(index.variables(place).isdisjoint(later), "the index must not depend on later axes")
    assert isinstance(step, int)

    low = high = index.substitute(place, {axis: 0})
    for name in (name for name in index.variables(place) if axes[name].in_registers):
        stride = index.stride_along(place, name)
        require(isinstance(stride, int) and stride > 0, f"the index must rise evenly along {name}")
        low = index.substitute(low, {name: 0})
        high = index.substitute(high, {name: axes[name].extent - 1})
    first = index.maximum(-(high // step), 0)
    end = index.minimum(extent, (size - 1 - low) // step + 1)
    kept = loop.Axis(axis, index.maximum(end - first, 0))
    if low == high:
        at = [replace(x, padded=x.padded and x.index != place) for x in image.at.data]
        image.at = loop.PositionsAttr(tuple(at))
        if not image.is_padded:
            image.fill = None
    state.replace_axes([axis], [kept], {axis: first + index.variable(axis)})


def skippable_image(state: ScheduleState, reduction: loop.ReduceOp) -> loop.LoadOp | None:
    """Gives the padded operand of a sum of products, if its padding adds nothing to the sum.

    Zero times an infinite weight is NaN, so the weights must be known.
    """
    loads = operand_loads(reduction)
    for image, weights in [loads, loads[::-1]] if loads else []:
        if not image.is_padded or image.fill is None or image.fill.data != 0:
            continue
        position = weights.buffer.index if isinstance(weights.buffer, BlockArgument) else -1
        arrays = [blob.array for blob in state.constants.get(position, ())]
        if arrays and all(x is not None and np.isfinite(x).all() for x in arrays):
            return image
    return None


def padded_places(load: loop.LoadOp) -> list[tuple[Index, Index]]:
    """Lists the indices that may fall into the padding, each with the size of its axis."""
    pairs = zip(load.at.data, loop.buffer_type(load.buffer).shape, strict=True)
    return [(at.index, size) for at, size in pairs if at.padded and at.index is not None]
