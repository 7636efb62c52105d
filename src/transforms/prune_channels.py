"""Dead channel elimination: removing the channels that cannot affect a model's results.

Training with weight decay often leaves filters that are all zero, or so faint that all their sums
round alike. Such a filter gives a constant, which can move into the biases of the layers that read
it. An integer channel is also dead if those layers have only zeros for it. Each removal may uncover
more, in both directions.

In floats, zero times an infinity or a NaN is NaN. So only constant channels go, and one of them
stays to carry any NaN on: it has one wherever the others would, and spoils the same sums.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, I32, I64, WIDER, Array, DType
from nnopt.dialects.nn.builder import Tensor, building, constant, located, rebuild
from nnopt.dialects.nn.known_values import KnownValues, constant_name, constant_value
from nnopt.machine import GpuMachine, Machine
from nnopt.transforms.channel_groups import (
    ChannelGroup,
    Layer,
    channel_axis,
    has_axis,
    is_dense,
    weight_axes,
)
from nnopt.transforms.fuse import CostedPass
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.insertion import building_before
from nnopt.transforms.integer.sum_ranges import sum_range

LEAST_GRAIN = 4
"""Channels stay in whole vectors, and at least in whole words of bytes."""

GPU_GRAIN = 16
"""A GPU's threads are scalar, but its tiles and its tensor cores take channels by this many."""

PROBED = 4
"""Nearly every filter shows within this many channels that it is not all zero."""

FAINT = 2.0**-14
"""A filter with a larger multiplier seldom rounds to one value, so its sums are not worked out."""

_KEEP_NAN = (
    *(nn.AddOp, nn.SubOp, nn.MulOp, nn.DivOp, nn.MaxOp, nn.MinOp, nn.NegOp, nn.AbsOp),
    *(nn.ReluOp, nn.SigmoidOp, nn.TanhOp, nn.GeluOp),
)


@dataclass(frozen=True)
class PruneChannelsPass(GraphPass, CostedPass):
    """Remove the channels that filters of zeros make constant, and those that nothing reads."""

    name = "prune-channels"

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        is_gpu = self.lanes is None and isinstance(machine, GpuMachine)
        return replace(self, lanes=GPU_GRAIN) if is_gpu else super().for_machine(machine)

    def transform(self, graph: nn.Graph) -> None:
        order = {op: place for place, op in enumerate(graph.block.walk())}
        pending = [*filter(is_dense, order)]
        tried: set[SSAValue] = set()
        grain = max(self.known_lanes, LEAST_GRAIN)
        while pending:
            layer = pending.pop()
            for value in _suspects(layer, grain) if layer.parent else ():
                if value in tried:
                    continue
                group = ChannelGroup.around(value, channel_axis(layer))
                if group.is_closed and (rebuilt := _prune(group, grain, order)):
                    pending += rebuilt
                    tried.clear()
                    break
                tried.update(group.axes)


def _suspects(layer: Layer, grain: int) -> Iterator[SSAValue]:
    """Yields the layer's result and its input, if enough of their channels look dead from here."""
    weights, (filters, channels) = _array(layer.weights), weight_axes(layer)
    if not weights.size or weights.dtype in WIDER:
        return

    def saves_a_grain(dead: Array) -> bool:
        return dead.size > grain and int(dead.sum()) > (dead.size - 1) % grain

    idle = _zeros_along(weights, filters)
    for faint in (_faint_filters(use.operation) for use in layer.result.uses):
        idle = idle if faint is None else idle | faint
    if saves_a_grain(idle):
        yield layer.result
    if not _is_real(layer.result) and saves_a_grain(_zeros_along(weights, channels)):
        yield layer.input


def _zeros_along(weights: Array, axis: int) -> Array:
    """Marks the positions on an axis at which all the weights are zero."""
    rows, others = np.moveaxis(weights, axis, 0), tuple(range(1, weights.ndim))
    zeros, end = np.asarray(~rows[:, :PROBED].any(others)), PROBED
    while end < rows.shape[1] and zeros.any():  # Sparse filters take longer to show.
        zeros[zeros] = ~rows[zeros, end : PROBED * end].any(others)
        end *= PROBED
    return zeros


@dataclass(frozen=True, eq=False)
class _Constants:
    """The channels of a tensor that have one value everywhere, and those values."""

    known: Array
    values: Array

    def or_else(self, other: _Constants) -> _Constants:
        return _Constants(self.known | other.known, np.where(self.known, self.values, other.values))


def _prune(group: ChannelGroup, grain: int, order: dict[Operation, int]) -> list[Layer]:
    """Removes what it can from a closed group, and returns the dense layers that it rebuilt.

    A rebuilt op takes the old one's place in `order`.
    """
    members = {x.owner for x in group.axes if isinstance(x.owner, nn.TensorOp)}
    ops = sorted(members.union(group.readers), key=lambda op: order[op])
    constants: dict[SSAValue, _Constants] = {}
    for op in (op for op in ops if op.result in group.axes):
        if (found := _constants_of(op, group.axes[op.result], constants)) is not None:
            constants[op.result] = found
    has_floats = any(map(_is_real, group.axes))
    idle = [_idle_channels(op, constants.get(op.input), has_floats) for op in group.readers]
    if not idle:
        return []
    dead = np.flatnonzero(np.logical_and.reduce(idle))
    live = len(idle[0]) - len(dead)
    spared = math.ceil(max(live + has_floats, 1) / grain) * grain - live
    if not len(dead := dead[spared:]):
        return []

    narrowed: dict[SSAValue, Tensor] = {}
    for op in ops:
        with building_before(op), located(op.location):
            narrowed[op.result] = _without(dead, op, group, narrowed, constants)
    for op in reversed(ops):
        new, sources = narrowed[op.result].value, {x.owner for x in op.operands}
        assert isinstance(new.owner, Operation)
        order[new.owner] = order.pop(op)
        op.result.replace_all_uses_with(new)
        Rewriter.erase_op(op)
        for unused in (x for x in sources if isinstance(x, nn.ConstantOp) and not x.result.uses):
            Rewriter.erase_op(unused)
    return [*filter(is_dense, (x.producer for x in narrowed.values()))]


def _idle_channels(reader: Layer, constants: _Constants | None, has_floats: bool) -> Array:
    """Marks the channels that add nothing to a layer's sums but what its bias can hold."""
    weights = _array(reader.weights)
    unread = _zeros_along(weights, weight_axes(reader)[1])
    if constants is None or not np.isfinite(weights).all():
        return unread & (not has_floats)
    foldable = constants.known & (unread | _is_like_padding(reader, constants.values))
    return np.asarray(foldable if has_floats else foldable | unread)


def _is_like_padding(op: nn.TensorOp, values: Array) -> Array:
    """Marks the constants for which every window holds the same, even at the image's border."""
    if not isinstance(op, nn.WindowOp | nn.PadOp) or all(x == 0 for x in op.pads.data):
        return np.ones(values.shape, bool)
    if isinstance(op, nn.ConvOp | nn.PadOp):
        return np.asarray(values == op.fill.data)
    return np.zeros(values.shape, bool)


@np.errstate(all="ignore")
def _constants_of(
    op: nn.TensorOp, axis: int, earlier: Mapping[SSAValue, _Constants]
) -> _Constants | None:
    if is_dense(op):
        known = _zeros_along(_array(op.weights), weight_axes(op)[0])
        found: _Constants | None = _Constants(known, _bias(op))
    elif isinstance(op, nn.ElementwiseOp):
        found = _elementwise(op, axis, earlier)
        if (flat := _rounded_flat(op)) is not None:
            found = flat if found is None else found.or_else(flat)
    else:
        found = (given := earlier.get(op.operands[0])) and _channelwise(op, given)
    if found is None or op.type.dtype in WIDER:
        return None
    values = found.values.astype(op.type.dtype)
    return _Constants(found.known & np.isfinite(values), values)


def _elementwise(
    op: nn.ElementwiseOp, axis: int, earlier: Mapping[SSAValue, _Constants]
) -> _Constants | None:
    if any(map(_is_real, op.operands)) and not isinstance(op, (*_KEEP_NAN, nn.RequantizeOp)):
        return None
    given = {x: earlier[x] for x in op.operands if x in earlier}
    values = _by_channel(op, axis, {x: found.values for x, found in given.items()})
    known = np.logical_and.reduce([x.known for x in given.values()])
    return None if values is None else _Constants(np.asarray(known), values)


def _by_channel(op: nn.ElementwiseOp, axis: int, given: Mapping[SSAValue, Array]) -> Array | None:
    """Evaluates an op on one value for each channel. Its other operands must have only one too."""
    vectors = []
    for operand in op.operands:
        channels = nn.type_of(operand).shape[axis] if has_axis(operand, axis) else 1
        if (array := given.get(operand, constant_value(operand))) is None or array.size != channels:
            return None
        vectors.append(array.ravel())
    with building(lambda _: None):
        return KnownValues()[rebuild(op, *map(constant, vectors)).value]


def _faint_filters(op: object) -> Array | None:
    """Marks the tiny multipliers of an op that requantizes a layer's sums."""
    if not isinstance(op, nn.RequantizeOp) or not isinstance(layer := op.input.owner, Layer):
        return None
    multiplier = constant_value(op.multiplier)
    shift = np.zeros(()) if op.shift is None else constant_value(op.shift)
    if multiplier is None or shift is None or op.type.shape != layer.type.shape:
        return None
    faint = ((abs(multiplier * 2.0**-shift) < FAINT) & (op.shift is None or shift > 31)).ravel()
    return faint if faint.size in (1, layer.type.shape[layer.channel_axis]) else None


def _rounded_flat(op: nn.ElementwiseOp) -> _Constants | None:
    """Finds the faint filters all of whose sums round to one value."""
    if (faint := _faint_filters(op)) is None or not faint.any():
        return None
    layer = op.operands[0].owner
    if not isinstance(layer, Layer) or (ends := sum_range(layer)) is None:
        return None
    low, high = (_by_channel(op, channel_axis(layer), {layer.result: x.astype(I32)}) for x in ends)
    return None if low is None or high is None else _Constants(faint & (low == high), low)


def _channelwise(op: nn.TensorOp, given: _Constants) -> _Constants | None:
    known, values = given.known & _is_like_padding(op, given.values), given.values
    count: index.Index = 1
    match op:
        case nn.ConvOp():
            wide = _wide(op.type.dtype)
            sums = _array(op.weights).reshape(len(values), -1).sum(1, wide)
            return _Constants(known, values * sums + _bias(op))
        case nn.LookupOp():
            table = constant_value(op.table)
            return None if table is None else _Constants(known, table[values.view(np.uint8)])
        case nn.AveragePoolOp():
            count = math.prod(op.window.data)
        case nn.ReduceOp() if op.kind.data in ("sum", "mean"):
            count = index.product(nn.type_of(op.input).shape[x] for x in op.axes.data)
        case nn.ReduceOp():
            return None
    if not isinstance(count, int) or count == 0:
        return None
    total = (values.astype(_wide(values.dtype)) * count).astype(values.dtype)
    is_sum = isinstance(op, nn.ReduceOp) and op.kind.data == "sum"
    fits = np.isfinite(total) if _is_real(op.result) else total // count == values
    return _Constants(known & fits, total if is_sum else values)


def _without(
    dead: Array,
    op: nn.TensorOp,
    group: ChannelGroup,
    narrowed: Mapping[SSAValue, Tensor],
    constants: Mapping[SSAValue, _Constants],
) -> Tensor:
    """Builds an op again, less the dead channels of its operands and of its result."""
    axis = group.axes.get(op.result, 0)
    operands = [narrowed.get(x, Tensor(x)) for x in op.operands]
    if isinstance(op, Layer):
        weights, bias = _array(op.weights), _bias(op)
        if op in group.readers:
            if (given := constants.get(op.input)) is not None:
                bias = bias + _contribution(op, dead, given)
            weights = np.delete(weights, dead, weight_axes(op)[1])
        if axis:
            weights, bias = np.delete(weights, dead, weight_axes(op)[0]), np.delete(bias, dead)
        name = constant_name(op.weights)
        operands[1:] = [constant(weights, name=name)]
        if op.bias is not None or bias.any():
            name = f"{name}.bias" if op.bias is None else constant_name(op.bias)
            operands.append(constant(bias.astype(op.type.dtype), name=name))
        return rebuild(op, *operands, **{} if is_dense(op) else {"groups": len(bias)})
    if isinstance(op, nn.ReshapeOp):
        shape = op.type.shape
        return rebuild(
            op, *operands, shape=nn.replaced(shape, len(shape) + axis, shape[axis] - len(dead))
        )
    for position, x in enumerate(op.operands if isinstance(op, nn.ElementwiseOp) else ()):
        if x not in group.axes and has_axis(x, axis):
            operands[position] = constant(np.delete(_array(x), dead, axis), name=constant_name(x))
    return rebuild(op, *operands)


def _contribution(layer: Layer, dead: Array, given: _Constants) -> Array:
    """Sums what the dead channels add to each filter. Those of unknown value meet only zeros."""
    wide, dead = _wide(layer.type.dtype), dead[given.known[dead]]
    weights = np.moveaxis(_array(layer.weights), weight_axes(layer), (0, 1))[:, dead]
    columns = weights.sum(tuple(range(2, weights.ndim)), wide)
    return np.asarray(columns @ given.values[dead].astype(wide))


def _bias(layer: Layer) -> Array:
    filters = _array(layer.weights).shape[weight_axes(layer)[0]]
    return np.zeros(filters, layer.type.dtype) if layer.bias is None else _array(layer.bias)


def _array(value: SSAValue) -> Array:
    array = constant_value(value)
    assert array is not None
    return array


def _is_real(value: SSAValue) -> bool:
    return nn.type_of(value).dtype.kind not in "iub"


def _wide(dtype: DType) -> DType:
    """NumPy would add a ui64 to an i64 in floats."""
    return F64 if dtype.kind == "f" else dtype if dtype.itemsize == I64.itemsize else I64
