"""The scheduling primitives. Each checks that it is legal, and rewrites a kernel in place.

They only rename and rearrange axes and substitute index expressions, so a scheduled kernel has
about as many ops as it had before.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache as cache_result
from typing import TypeVar, get_type_hints

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.blob import Blob
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.errors import ModelError
from nnopt.lowering.schedules.primitives.packing import Packing, Repacking
from nnopt.support import plugins

Function = TypeVar("Function", bound=Callable[..., None])

CACHE_LINE = 64

PREFETCHING_ROWS = 16
"""Multiplying a panel by so many rows takes longer than fetching the next one from L3."""


@dataclass
class ScheduleState:
    """A kernel that is being scheduled."""

    kernel: loop.KernelOp
    constants: Mapping[int, Sequence[Blob]]
    """The arguments that are constants at every call, and their values."""
    packings: dict[int, Repacking] = field(default_factory=dict)
    """How the callers must rearrange those constants."""

    def apply(self, step: loop.Step) -> None:
        try:
            self.step(step.primitive, *step.args)
        except ModelError as error:
            raise ModelError(f"@{self.kernel.sym_name.data}: {step}: {error}") from None

    def step(self, primitive: str, *args: str | int) -> None:
        """Apply one primitive as a part of another."""
        _checked_primitive(loop.Step(primitive, args))(self, *args)

    def loop_of(self, name: str) -> loop.LoopOp:
        for candidate in self.kernel.loops():
            if name in candidate.names:
                return candidate
        known = dict.fromkeys(axis for x in self.kernel.loops() for axis in x.names)
        raise ModelError(f"there is no axis {name}; the kernel has {', '.join(known) or 'none'}")

    def axis(self, name: str) -> Axis:
        """An axis that may still be changed."""
        owner = self.loop_of(name)
        axis = owner.axes.data[owner.names.index(name)]
        require(axis.kind == AxisKind.PLAIN, f"{name} is marked {axis.kind}")
        return axis

    def replace_axes(
        self, old: Sequence[str], new: Sequence[Axis], values: Mapping[str, Index] | None = None
    ) -> None:
        """Put `new` in place of neighbouring axes, whose variables then stand for `values`."""
        owner = self.loop_of(old[0])
        start = owner.names.index(old[0])
        require(owner.names[start : start + len(old)] == list(old), "the axes must be neighbours")
        names = [*(name for name in self.kernel.axes if name not in old), *(a.name for a in new)]
        require(len(set(names)) == len(names), "an axis of that name exists already")
        owner.set_axes([*owner.axes.data[:start], *new, *owner.axes.data[start + len(old) :]])
        if values:
            extents = self.kernel.extents
            map_indices(owner, lambda i: index.rejoin(index.substitute(i, values, extents)))

    def loads_of(self, argument: int) -> list[loop.LoadOp]:
        require(0 <= argument < len(self.kernel.args), f"there is no argument {argument}")
        users = [use.operation for use in self.kernel.args[argument].uses]
        require(not any(isinstance(op, loop.StoreOp) for op in users), "the argument is written")
        return [op for op in users if isinstance(op, loop.LoadOp)]

    def largest_extent(self, name: str) -> Index:
        """The extent of an axis in a full tile."""
        self.loop_of(name)
        extents = self.kernel.extents
        if (bound := index.bounds(extents[name], extents).high) < float("inf"):
            return int(bound)
        require(not index.variables(extents[name]), f"the extent of {name} has no bound")
        return extents[name]


PRIMITIVES: dict[str, Callable[..., None]] = {}


def primitive(function: Function) -> Function:
    assert function.__name__ not in PRIMITIVES, f"two primitives are called {function.__name__}"
    PRIMITIVES[function.__name__] = function
    return function


def _checked_primitive(step: loop.Step) -> Callable[..., None]:
    outside = plugins.registry().primitives
    function = PRIMITIVES.get(step.primitive) or outside.get(step.primitive)
    if function is None:
        raise ModelError(
            f"the primitives are {', '.join([*PRIMITIVES, *outside])}; "
            "if a plugin defines this one, load that with --plugin"
        )
    if not _accepts(function, tuple(map(type, step.args))):
        names = list(parameters_of(function)[0].parameters)[1:]
        raise ModelError(f"expected {step.primitive}({', '.join(names)})")
    return function


@cache_result
def _accepts(function: Callable[..., None], kinds: tuple[type, ...]) -> bool:
    signature, types = parameters_of(function)
    try:
        _, *given = signature.bind(None, *kinds).arguments.items()
    except TypeError:
        return False
    return all(
        issubclass(kind, types[name])
        for name, value in given
        for kind in (value if isinstance(value, tuple) else (value,))
    )


@cache_result
def parameters_of(function: Callable[..., None]) -> tuple[inspect.Signature, dict[str, type]]:
    return inspect.signature(function), get_type_hints(function)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)


@primitive
def split(state: ScheduleState, axis: str, factor: int, outer: str, inner: str) -> None:
    """Cut an axis into tiles of `factor`. The last tile is shorter if need be."""
    require(factor > 0, "the factor must be positive")
    extent = state.axis(axis).extent
    start = factor * index.variable(outer)
    count = index.ceil_div(extent, factor)
    if isinstance(extent, int) and extent <= factor:
        length: Index = extent
    else:
        length = factor if extent % factor == 0 else index.minimum(factor, extent - start)
    tiles = [Axis(outer, count), Axis(inner, length)]
    state.replace_axes([axis], tiles, {axis: start + index.variable(inner)})


@primitive
def divide(state: ScheduleState, axis: str, parts: int, most: int, outer: str, inner: str) -> None:
    """Like `split`, but each run works out a factor, up to `most`, that gives `parts` tiles."""
    require(parts > 0 and most > 0, "the count and the limit must be positive")
    extent = state.axis(axis).extent
    require(not index.variables(extent), "the extent must not depend on other axes")
    factor = index.minimum(most, index.ceil_div(extent, parts))
    start = factor * index.variable(outer)
    count = index.ceil_div(extent, index.maximum(factor, 1))
    tiles = [Axis(outer, count), Axis(inner, index.minimum(factor, extent - start))]
    state.replace_axes([axis], tiles, {axis: start + index.variable(inner)})


@primitive
def overlap(state: ScheduleState, axis: str, factor: int, outer: str, inner: str) -> None:
    """Like `split`, but the last tile moves back to be full, and computes some results again.

    That halves the code, as no short tile needs a version of its own. A dynamic axis that turns
    out shorter than `factor` is one short tile.
    """
    owner, extent = state.loop_of(axis), state.axis(axis).extent
    may_fill = not isinstance(extent, int) or factor <= extent
    require(factor > 0 and may_fill, "the axis must hold one full tile")
    require(can_repeat(owner), "an iteration cannot safely run twice")
    length = index.minimum(factor, extent)
    start = index.minimum(factor * index.variable(outer), extent - length)
    tiles = [Axis(outer, index.ceil_div(extent, factor)), Axis(inner, length)]
    state.replace_axes([axis], tiles, {axis: start + index.variable(inner)})


@primitive
def clamp(state: ScheduleState, axis: str, factor: int, least: int, outer: str, inner: str) -> None:
    """Like `split`, but the last tile repeats the axis's last iteration until it is full.

    Unlike `overlap`, that also fills a tile from a dynamic axis that turns out shorter than
    `factor`. Only one that is shorter than `least` stays a short tile.
    """
    owner, extent = state.loop_of(axis), state.axis(axis).extent
    require(0 < least <= factor, "the least length must lie between 1 and the factor")
    require(can_repeat(owner), "an iteration cannot safely run twice")
    length = index.minimum(factor, extent + factor * (extent // least))
    position = index.minimum(factor * index.variable(outer) + index.variable(inner), extent - 1)
    tiles = [Axis(outer, index.ceil_div(extent, factor)), Axis(inner, length)]
    state.replace_axes([axis], tiles, {axis: position})


def can_repeat(nest: loop.LoopOp) -> bool:
    """Tells whether running an iteration twice leaves the same results."""
    stored = {op.buffer for op in nest.walk() if isinstance(op, loop.StoreOp)}
    rereads = any(isinstance(op, loop.LoadOp) and op.buffer in stored for op in nest.walk())
    return isinstance(nest, loop.ForOp) and not rereads


@primitive
def merge(state: ScheduleState, outer: str, inner: str, merged: str) -> None:
    """Make one axis of two neighbours."""
    extents = (state.axis(outer).extent, state.axis(inner).extent)
    require(not index.variables(*extents), "the extents must not depend on other axes")
    parts = index.delinearize(index.variable(merged), extents)
    values = dict(zip((outer, inner), parts, strict=True))
    state.replace_axes([outer, inner], [Axis(merged, index.product(extents))], values)


@primitive
def reorder(state: ScheduleState, first: str, *others: str) -> None:
    """Put axes of one loop into the given order, in the places that they occupy now."""
    owner, wanted = state.loop_of(first), [first, *others]
    require(sorted(wanted) == sorted({*wanted} & {*owner.names}), "name axes of one loop, once")
    moved = iter([state.axis(name) for name in wanted])
    owner.set_axes([next(moved) if axis.name in wanted else axis for axis in owner.axes.data])


@primitive
def innermost(state: ScheduleState, axis: str) -> None:
    """Make an axis the last of its loop. Its iterations then take each ordered step together."""
    owner, moved = state.loop_of(axis), state.axis(axis)
    owner.set_axes([*(other for other in owner.axes.data if other.name != axis), moved])


@primitive
def parallel(state: ScheduleState, *axes: str) -> None:
    """Share the leading axes of an outermost loop among the threads."""
    for name in axes:
        state.replace_axes([name], [replace(state.axis(name), kind=AxisKind.PARALLEL)])


@primitive
def unroll(state: ScheduleState, *axes: str) -> None:
    """Run a loop's iterations side by side, or a reduction's one after another with no branch."""
    for name in axes:
        state.replace_axes([name], [replace(state.axis(name), kind=AxisKind.UNROLL)])


@primitive
def vectorize(state: ScheduleState, axis: str, lanes: int) -> None:
    """Hold all the iterations in as many vector registers of `lanes` as they need."""
    kind = AxisKind.UNROLL if lanes == 1 else AxisKind.VECTOR
    state.replace_axes([axis], [replace(state.axis(axis), kind=kind, lanes=lanes)])


@primitive
def pack(state: ScheduleState, argument: int, *axes: str) -> None:
    """Rearrange a constant argument at compile time, so that `axes` index it directly."""
    loads = state.loads_of(argument)
    require(argument in state.constants, "the argument is not a constant")
    require(argument not in state.packings, "the argument is packed already")
    require(len(loads) == 1 and _is_plain(loads[0]), "the argument must have one plain load")
    (load,) = loads
    require(index.variables(load.offset) <= {*axes}, "list every axis that the load depends on")
    shape = tuple(state.largest_extent(name) for name in axes)
    require(not index.symbols(load.offset, *shape), "the load depends on a symbol")
    state.packings[argument] = Packing(load.offset, axes, tuple(map(index.static_size, shape)))
    packed = loop.BufferType.of(loop.buffer_type(load.buffer).dtype, shape)
    _redirect(load, Rewriter.replace_value_with_new_type(load.buffer, packed), axes)


@primitive
def cache(state: ScheduleState, argument: int, within: str, *axes: str) -> None:
    """In each iteration of `within`, copy what `axes` will read of an argument into scratch."""
    loads = [op for op in state.loads_of(argument) if {*axes} <= index.variables(*op.indices)]
    require(len(loads) == 1 and not loads[0].lookups, "exactly one load must use these axes")
    (load,) = loads
    shape = [state.largest_extent(name) for name in axes]
    owner = state.loop_of(within)
    require(isinstance(owner, loop.ForOp), "a copy cannot be made inside a reduction")
    require(owner.is_ancestor(load), f"the load must lie inside {within}")
    inner = cut_after(owner, within)

    copies = {name: index.variable(f"{name}_copy{argument}") for name in axes}
    extents = state.kernel.extents
    scratch = loop.AllocOp.of(loop.BufferType.of(loop.buffer_type(load.buffer).dtype, shape))
    source = load.clone()
    single = {name: 0 for name, extent in extents.items() if extent == 1}
    source.map_indices(lambda i: index.substitute(i, {**single, **copies}))
    store = loop.StoreOp.of(source.result, scratch.result, list(copies.values()))
    loops = [Axis(str(copies[name]), index.substitute(extents[name], copies)) for name in axes]
    Rewriter.insert_op([scratch, loop.ForOp.of(loops, Block([source, store]))], inner)
    _redirect(load, scratch.result, axes)


def renamed(nest: loop.LoopOp, suffix: str) -> loop.LoopOp:
    names = {name: index.variable(f"{name}_{suffix}") for name in nest.names}
    nest.set_axes([replace(axis, name=str(names[axis.name])) for axis in nest.axes.data])
    map_indices(nest, lambda i: index.substitute(i, names))
    return nest


def map_indices(root: Operation, change: Callable[[Index], Index]) -> None:
    change = cache_result(change)  # A kernel has many accesses, and few different indices.
    for op in root.walk():
        if isinstance(op, loop.IndexedOp):
            op.map_indices(change)


@primitive
def prefetch(state: ScheduleState, argument: int, panel: str, *passes: str) -> None:
    """While the axes `passes` go over one panel of a packed argument, fetch the next panel.

    Each pass fetches its share, a little at every step of the reduction, so that the memory
    bus is busy all the time and never in a burst. A dynamic number of passes may be far below its
    limit, so then the first few share the whole panel, and later ones only repeat their hints.
    """
    loads = state.loads_of(argument)
    require(len(loads) == 1, "the argument must have one load")
    (load,) = loads
    reduction = load.parent_op()
    require(isinstance(reduction, loop.ReduceOp), "the load must be part of a reduction")
    assert isinstance(reduction, loop.ReduceOp)
    panel_size = index.stride_along(load.offset, panel)
    require(isinstance(panel_size, int) and panel_size > 0, f"{panel} does not step over panels")
    assert isinstance(panel_size, int)

    around = [op for op in state.kernel.loops() if op.is_ancestor(load)]
    summed = (x for op in around if isinstance(op, loop.ReduceOp) for x in op.axes.data)
    names = [*passes, *(axis.name for axis in summed if not axis.in_registers)]
    at: list[Index] = [*map(index.variable, names)]
    extents = [*map(state.largest_extent, names)]
    distance: Index = panel_size
    if len(passes) == 1 and index.symbols(count := state.kernel.extents[passes[0]]):
        tile = (x for op in around if isinstance(op, loop.ForOp) for x in op.axes.data)
        rows = (state.largest_extent(x.name) for x in tile if x.kind == AxisKind.UNROLL)
        few = math.ceil(PREFETCHING_ROWS / max(index.size_hint(index.product(rows)), 1))
        if few < index.size_hint(extents[0]):
            at[0], extents[0] = at[0] % few, few
        # A single pass is limited by the bus already, and a second stream would slow it down.
        distance = panel_size * index.minimum(count - 1, 1)
    step = index.linearize(at, tuple(extents))
    share = index.ceil_div(panel_size, max(index.size_hint(index.product(extents)), 1))
    inside = dict.fromkeys(state.kernel.axes.keys() - _outer_names(state, panel), 0)
    start = index.substitute(load.offset, inside) + distance + share * step
    line = CACHE_LINE // loop.buffer_type(load.buffer).dtype.itemsize
    hints = [
        loop.PrefetchOp.of(load.buffer, start + at) for at in range(0, index.size_hint(share), line)
    ]
    Rewriter.insert_op(hints, InsertPoint.before(load))


def _outer_names(state: ScheduleState, name: str) -> list[str]:
    """The axis and those before it in the kernel."""
    names = list(state.kernel.axes)
    return names[: names.index(name) + 1]


def _is_plain(load: loop.LoadOp) -> bool:
    return not load.lookups and not load.is_padded


def _redirect(load: loop.LoadOp, buffer: SSAValue, axes: Sequence[str]) -> None:
    Rewriter.replace_op(load, loop.LoadOp.of(buffer, [index.variable(name) for name in axes]))


def cut_after(owner: loop.LoopOp, name: str) -> InsertPoint:
    """Make `name` the last axis of its loop, and give the start of that loop's body."""
    count = owner.names.index(name) + 1
    if rest := owner.axes.data[count:]:
        body = owner.body.detach_block(0)
        owner.body.add_block(Block([loop.ForOp.of(rest, body)]))
        owner.set_axes(owner.axes.data[:count])
    return InsertPoint.at_start(owner.body.block)
