"""Fusion: grouping ops so that the values between them never reach memory.

A group grows backwards from its last op. To judge a producer, we run the formulas of the members
that read it and look at the indices they ask for and at how often they ask. Nothing here knows
one op from another, so a new op fuses according to what its formula does:

- A view, whose formula is a bare read, is free wherever the addresses stay affine.
- Arithmetic joins if no element of it would be computed twice.
- An op with a reduction joins if the group has none yet and the ops after it use each of its
  elements exactly once. They become its epilogue, and the loops stay those of the reduction.

The one exception is that quantizing stays with the layer whose sums it rounds, so that
bytes reach memory and not 32-bit sums.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import formula, index, nn
from nnopt.dialects.debug_info.flop_count import edge_key
from nnopt.dialects.debug_info.history import amend_history
from nnopt.dialects.dots import DOT_TYPES, I16
from nnopt.dialects.formula import Axes, Binder, Checked, Padding, Read, Scalar
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.ties import carried_origin, overwrites, updater
from nnopt.dialects.stages import Stage, StagePass

MAX_GROUP = 32
"""Longer chains are cut. That costs one trip through memory, and bounds the size of a kernel."""

MANY_READS = 256
"""A kernel that reads each element fewer times than this takes its operand in any layout."""

WORD_READS = 16
"""This is the limit for small integers, of which one instruction could sum up to four."""

LARGE = 1 << 14
"""A tensor of this many elements pays for a kernel of its own."""


@dataclass(frozen=True)
class FusePass(StagePass):
    """Group ops into kernels: chains, producers of reductions, epilogues of conv and matmul."""

    name = "fuse"
    stage: ClassVar[Stage] = Stage.NN

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = nn.Graph.of(op)
        dissolve_groups(graph)
        graph.dce()
        form_groups(graph)


def form_groups(graph: nn.Graph) -> None:
    obstacles: dict[Hashable, str] = {}
    for members in fusion_groups(graph, obstacles):
        last = members[-1]
        place, uses = last.next_op, list(last.result.uses)
        assert place is not None and place.parent is not None
        for member in members:
            place.parent.detach_op(member)
        Rewriter.insert_op(group := nn.FusedOp.around(members), InsertPoint.before(place))
        for use in uses:
            use.operation.operands[use.index] = group.result
    amend_history(graph.function, obstacles=obstacles)


def fusion_groups(graph: nn.Graph, obstacles: dict[Hashable, str]) -> list[list[nn.TensorOp]]:
    """Chooses the groups of two or more ops in a flat graph, without changing the graph.

    `obstacles` receives the reason why each producer was turned away, for `nnopt inspect`.
    """
    positions = {op: position for position, op in enumerate(graph.block.walk())}
    groups, taken, updates = [], set[Operation](), _CarriedUpdates(positions)
    for op in reversed(positions):
        # A reshape on its own costs nothing, so it would only spoil its producer's loops.
        leads = isinstance(op, nn.TensorOp) and not isinstance(op, nn.ConstantOp | nn.ReshapeOp)
        if leads and op not in taken:
            assert isinstance(op, nn.TensorOp)
            groups.append(_grow_group(op, positions, updates, obstacles))
            taken.update(groups[-1])
    return [members for members in groups if len(members) > 1]


def dissolve_groups(graph: nn.Graph) -> bool:
    """Put the members of every group back in the graph, and say whether there were any."""
    groups = [op for block in graph.blocks() for op in block.ops if isinstance(op, nn.FusedOp)]
    for group in groups:
        members = group.members
        for member in members:
            group.body.block.detach_op(member)
        Rewriter.insert_op(members, InsertPoint.before(group))
        group.result.replace_all_uses_with(members[-1].result)
        Rewriter.erase_op(group)
    return bool(groups)


class _CarriedUpdates:
    """The updates of loop-carried tensors, which fusion must leave free to happen in place."""

    def __init__(self, positions: Mapping[Operation, int]) -> None:
        self._positions = positions
        self._tied: dict[Operation, SSAValue] = {}
        self._overwrites: dict[SSAValue | None, list[int]] = defaultdict(list)
        for op, position in positions.items():
            in_region = isinstance(op, nn.TensorOp) and isinstance(op.parent_op(), nn.ControlOp)
            if in_region and (last := updater(op)) and (origin := carried_origin(last.operands[0])):
                self._tied[op] = last.operands[0]
                self._overwrites[origin] += [position] * overwrites(last)

    def obstacle(self, op: nn.TensorOp, last: nn.TensorOp) -> str | None:
        """An update needs its operand in memory, and no read of the old value may be put off."""
        delay = range(self._positions[op] + 1, self._positions[last] + 1)
        origins = map(carried_origin, op.operands if any(self._overwrites.values()) else ())
        is_late = any(n in delay for origin in origins for n in self._overwrites.get(origin, ()))
        if is_late or self._tied.get(last) is op.result:
            return "a tensor that the loop carries could then not be updated in place"
        return None


def _grow_group(
    last: nn.TensorOp,
    positions: Mapping[Operation, int],
    updates: _CarriedUpdates,
    obstacles: dict[Hashable, str],
) -> list[nn.TensorOp]:
    """Returns an op and every producer that may join it, in the graph's order."""
    # Latest first, so that all the readers of a candidate have been decided before it.
    group = _Group(last)
    queue: list[tuple[int, nn.TensorOp]] = []
    queued: set[Operation] = set()

    def queue_producers(op: nn.TensorOp) -> None:
        for producer in (operand.owner for operand in op.operands):
            if isinstance(producer, nn.TensorOp) and producer not in queued:
                queued.add(producer)
                heapq.heappush(queue, (-positions[producer], producer))

    queue_producers(last)
    while queue:
        _, candidate = heapq.heappop(queue)
        if (obstacle := updates.obstacle(candidate, last) or group.obstacle(candidate)) is None:
            group.add(candidate)
            queue_producers(candidate)
        elif not isinstance(candidate, nn.ConstantOp):
            obstacles[edge_key(candidate, last)] = obstacle
    return group.members[::-1]


@dataclass(frozen=True, eq=False)
class _Probe(Scalar):
    """Stands for an operand's element, whether it will be read or computed in place."""

    read: Read

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.read.children

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.read.variables


class _Probing(formula.Source):
    def __init__(self, value: SSAValue) -> None:
        self.value, self.dtype, self.shape = value, nn.type_of(value).dtype, nn.type_of(value).shape

    def read(self, at: Sequence[Index | Checked], padding: Padding | None = None) -> Scalar:
        return _Probe(self.dtype, Read(self.dtype, self.value, self.shape, tuple(at), padding))


@dataclass(frozen=True)
class _Demand:
    """The group needs this element inside these loops."""

    read: Read
    loops: Axes


def _demands(root: Scalar, loops: Axes) -> Iterator[_Demand]:
    seen: set[Scalar] = set()
    pending = [(root, loops)]
    while pending:
        node, around = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, _Probe):
            yield _Demand(node.read, around)
        if isinstance(node, Binder):
            around = {name: n for name, n in around.items() if name in node.variables} | node.axes
        pending += [(child, around) for child in node.children]


def _reduces(root: Scalar) -> bool:
    """Tell whether an op reduces. A choice counts: it too is fast only in loops of its own."""
    return _has(root, Binder, formula.Choice)


def _has(root: Scalar, *kinds: type[Scalar]) -> bool:
    return any(isinstance(node, kinds) for node in formula.nodes(root))


def _layer_behind(op: nn.TensorOp) -> nn.TensorOp | None:
    """Return the convolution or matrix product whose result an op quantizes, if any."""
    if not isinstance(op, nn.RequantizeOp | nn.QuantizeOp):
        return None
    value = op.operands[0]
    while value.has_one_use() and isinstance(value.owner, nn.ElementwiseOp):
        value = value.owner.operands[0]
    is_layer = value.has_one_use() and isinstance(value.owner, nn.ConvOp | nn.MatmulOp)
    return value.owner if is_layer and isinstance(value.owner, nn.TensorOp) else None


class _Group:
    def __init__(self, last: nn.TensorOp) -> None:
        self.members = [last]
        self.writes = last.writes(
            [_Probing(operand) for operand in last.operands], last.axis_names()
        )
        self.has_reduction = self.keeps_rows = False
        self.awaited = _layer_behind(last)
        """The group quantizes this layer's result, so the layer is to become its reduction."""
        self.demands: dict[SSAValue, dict[object, _Demand]] = defaultdict(dict)
        self._formulas: dict[nn.TensorOp, list[tuple[Scalar, Axes]]] = {}
        self._note([(root, write.axes) for write in self.writes for root in write.roots])

    def add(self, op: nn.TensorOp) -> None:
        self.members.append(op)
        self.awaited = self.awaited or _layer_behind(op)
        self._note(self._formulas[op])

    def obstacle(self, op: nn.TensorOp) -> str | None:
        """Return why `op` cannot join, or None if it can."""
        if len(self.members) >= MAX_GROUP:
            return f"the kernel has reached the limit of {MAX_GROUP} ops"
        if not op.has_element_formula():
            return "it is not computed element by element"
        if op.parent is not self.members[0].parent:
            return "it stands outside the loop or branch"
        if any(use.operation not in self.members for use in op.result.uses):
            return "its result is needed elsewhere too"
        if (layer := _layer_behind(op)) and (
            self.has_reduction or self.awaited not in (None, layer)
        ):
            return "its quantized result takes less memory than the sums that it is made from"
        wanted = [(d.read.plain_indices, d.loops) for d in self.demands[op.result].values()]
        places = [(at, loops) for at, loops in wanted if at is not None]
        if not places or len(places) < len(wanted):
            return "it is read with padding, or at positions that depend on data"
        operands = [_Probing(operand) for operand in op.operands]
        formulas = self._formulas[op] = [(op.element(at, operands), loops) for at, loops in places]
        first = formulas[0][0]
        if _reduces(first):
            if self.has_reduction:
                return "the kernel has a reduction already"
            if len(places) > 1 or not self._is_visited_once(places[0][0], op.type.shape):
                return "the ops after it do not use each of its elements once"
            if _has(first, formula.Choice) and str(places[0][0][-1]) != self._column:
                return "its vectors run along an axis that the ops after it move"
            return None
        reads = [d.read for value, loops in formulas for d in _demands(value, loops)]
        if not all(map(self._steps_evenly, reads)):
            return "its operands would be read at uneven steps"
        is_view = isinstance(first, _Probe) and first.read.plain_indices is not None
        work = sum(index.size_hint(index.product(loops.values())) for _, loops in places)
        if not is_view and work > index.size_hint(op.type.size):
            return "its elements would be computed more than once"
        return self._spoils_vectors(op, reads[0], work) if is_view else None

    def _steps_evenly(self, read: Read) -> bool:
        """A sum of i16 may also go through pairs that lie side by side, as `pmaddwd` reads them."""
        offset, pair = _offset(read), index.variable("#")
        if read.dtype == I16 and len(summed := self._summed(offset)) == 1:
            in_pairs = {name: 2 * index.variable(name) + pair for name in summed}
            offset = index.substitute(offset, in_pairs, {str(pair): 2})
        return index.is_affine(offset)

    def _summed(self, offset: Index) -> frozenset[str]:
        return index.variables(offset).difference(*(write.axes for write in self.writes))

    def _spoils_vectors(self, view: nn.TensorOp, source: Read, work: int) -> str | None:
        """A view is free to follow, but its operand may lie badly for a kernel that cares."""
        size = index.size_hint(view.type.size)
        seen = _offset(next(iter(self.demands[view.result].values())).read)
        along = [name for name in index.variables(seen) if index.stride_along(seen, name) == 1]
        moves = index.variables(seen - _offset(source))
        if self._column in along and moves and work >= MANY_READS * size:
            return "it is read so often that it is better rearranged in memory once"
        scatters = any(index.stride_along(_offset(source), name) not in (0, 1) for name in along)
        is_summed = self._summed(seen).issuperset(along)
        if scatters and is_summed and view.type.dtype in DOT_TYPES and work >= WORD_READS * size:
            return "a dot instruction needs the neighbours along the sum side by side"
        if self.keeps_rows and scatters and size >= LARGE:
            return "its rows would have to be gathered, which is slower than transposing it"
        return None

    @property
    def _column(self) -> str | None:
        return next(reversed(self.writes[0].axes), None)

    def _note(self, formulas: Sequence[tuple[Scalar, Axes]]) -> None:
        for value, loops in formulas:
            self.has_reduction |= _reduces(value)
            self.keeps_rows |= _has(value, formula.Row)
            for demand in _demands(value, loops):
                self.demands[demand.read.tensor][demand.read.at, demand.read.padding] = demand

    def _is_visited_once(self, at: Shape, shape: Shape) -> bool:
        """Tell whether the group's loops are those of `shape`, in some order."""
        visited = [(position, size) for position, size in zip(at, shape, strict=True) if size != 1]
        loops = [(index.variable(name), size) for name, size in self.writes[0].axes.items()]
        return len(self.writes) == 1 and len(visited) == len(loops) and {*visited} == {*loops}


def _offset(read: Read) -> Index:
    direct = (0 if isinstance(position, Checked) else position for position in read.at)
    return index.linearize(direct, read.shape)
