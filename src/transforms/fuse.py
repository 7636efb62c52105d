"""Fusion: grouping ops so that the values between them never reach memory.

A group grows backwards from its last op, and `fusion_probes.py` judges each producer. Nothing there
knows one op from another, so a new op fuses according to what its formula does:

- A view, whose formula is a bare read, is free wherever the addresses stay affine.
- Arithmetic joins if no element of it would be computed twice.
- An op with a reduction joins if the group has none yet and the ops after it use each of its
  elements exactly once. They become its epilogue, and the loops stay those of the reduction.
- A transpose stays apart from a reduction if the cost model prices two kernels below one.

The one exception is that quantizing stays with the layer whose sums it rounds, so that
bytes reach memory and not 32-bit sums.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.costs.formulas import DEFAULT_LANES, vector_lanes
from nnopt.dialects import index, nn
from nnopt.dialects.debug_info.flop_count import edge_key
from nnopt.dialects.debug_info.history import amend_history
from nnopt.dialects.nn.narrow_weights import are_fixed, is_decoder
from nnopt.dialects.nn.shared_buffers import shared_inputs
from nnopt.dialects.nn.ties import carried_origin, overwrites, updater
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import UsageError
from nnopt.machine import GpuMachine, Machine
from nnopt.support.memo import Memo
from nnopt.transforms.fusion_probes import MOVES_VECTORS, ProbedKernel

MAX_GROUP = 32
"""Longer chains are cut. That costs one trip through memory, and bounds the size of a kernel."""

_verdicts = Memo[ProbedKernel | str]()


@dataclass(frozen=True)
class CostedPass(StagePass):
    """A pass that asks the cost model."""

    lanes: int | None = None
    """A vector has this many lanes. By default the pipeline fills in the target's."""

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        return replace(self, lanes=vector_lanes(machine)) if self.lanes is None else self

    @property
    def known_lanes(self) -> int:
        if self.lanes is not None and self.lanes < 1:
            raise UsageError(f"the lanes of '{self.name}' must be positive, not {self.lanes}")
        return self.lanes or DEFAULT_LANES


@dataclass(frozen=True)
class FusePass(CostedPass):
    """Group ops into kernels: chains, producers of reductions, epilogues of conv and matmul."""

    name = "fuse"
    stage: ClassVar[Stage] = Stage.NN

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = nn.Graph.of(op)
        dissolve_groups(graph)
        graph.dce()
        form_groups(graph, self.known_lanes)


def form_groups(graph: nn.Graph, lanes: int = DEFAULT_LANES) -> None:
    obstacles: dict[Hashable, str] = {}
    _copy_decoders(graph)
    for members in fusion_groups(graph, obstacles, lanes):
        last = members[-1]
        place, uses = last.next_op, list(last.result.uses)
        assert place is not None and place.parent is not None
        for member in members:
            place.parent.detach_op(member)
        Rewriter.insert_op(group := nn.FusedOp.around(members), InsertPoint.before(place))
        for use in uses:
            use.operation.operands[use.index] = group.result
    amend_history(graph.function, obstacles=obstacles)


def _copy_decoders(graph: nn.Graph) -> None:
    """Give each reader of narrow weights a decoder of its own, which can then join its kernel."""
    for decoder in [op for op in graph.block.walk() if is_decoder(op)]:
        for use in list(decoder.result.uses):
            Rewriter.insert_op(copy := decoder.clone(), InsertPoint.before(use.operation))
            use.operation.operands[use.index] = copy.result
        Rewriter.erase_op(decoder)


def fusion_groups(
    graph: nn.Graph, obstacles: dict[Hashable, str], lanes: int = DEFAULT_LANES
) -> list[list[nn.TensorOp]]:
    """Chooses the groups of two or more ops in a flat graph, without changing the graph.

    `obstacles` receives the reason why each producer was turned away, for `nnopt inspect`.
    """
    positions = {op: position for position, op in enumerate(graph.block.walk())}
    updates = _CarriedUpdates(positions, {*shared_inputs(graph).values()})
    groups, taken = [], set[Operation]()
    for op in reversed(positions):
        # A reshape on its own costs nothing, so it would only spoil its producer's loops.
        leads = isinstance(op, nn.TensorOp) and not isinstance(op, nn.ConstantOp | nn.ReshapeOp)
        if leads and op not in taken:
            assert isinstance(op, nn.TensorOp)
            groups.append(_grow_group(op, positions, updates, obstacles, lanes))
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
    """The updates of loop-carried tensors and shared inputs, which are to happen in place."""

    def __init__(self, positions: Mapping[Operation, int], shared: set[SSAValue]) -> None:
        self._positions, self._origin = positions, partial(carried_origin, shared=shared)
        self._tied: dict[Operation, SSAValue] = {}
        self._overwrites: dict[SSAValue | None, list[int]] = defaultdict(list)
        for op, position in positions.items():
            may_update = isinstance(op.parent_op(), nn.ControlOp) or shared
            if may_update and (last := updater(op)) and (origin := self._origin(last.operands[0])):
                self._tied[op] = last.operands[0]
                self._overwrites[origin] += [position] * overwrites(last)

    def obstacle(self, op: nn.TensorOp, last: nn.TensorOp) -> str | None:
        """An update needs its operand in memory, and no read of the old value may be put off."""
        delay = range(self._positions[op] + 1, self._positions[last] + 1)
        origins = map(self._origin, op.operands if any(self._overwrites.values()) else ())
        is_late = any(n in delay for origin in origins for n in self._overwrites.get(origin, ()))
        if is_late or self._tied.get(last) is op.result:
            return "a tensor that is carried along could then not be updated in place"
        return None


def _grow_group(
    last: nn.TensorOp,
    positions: Mapping[Operation, int],
    updates: _CarriedUpdates,
    obstacles: dict[Hashable, str],
    lanes: int,
    reserved: frozenset[Operation] = frozenset(),
) -> list[nn.TensorOp]:
    """Returns an op and every producer that may join it, in the graph's order.

    The `reserved` ops are the epilogue of a reduction that has been turned away.
    """
    # Latest first, so that all the readers of a candidate have been decided before it.
    group = _Group(last, lanes)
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
        obstacle = MOVES_VECTORS if candidate in reserved else updates.obstacle(candidate, last)
        if (obstacle := obstacle or group.take(candidate)) is None:
            queue_producers(candidate)
        elif obstacle == MOVES_VECTORS and (epilogue := _epilogue(candidate, group.members[1:])):
            return _grow_group(last, positions, updates, obstacles, lanes, reserved | epilogue)
        elif not isinstance(candidate, nn.ConstantOp):
            obstacles[edge_key(candidate, last)] = obstacle
    return group.members[::-1]


def _epilogue(op: nn.TensorOp, members: Sequence[nn.TensorOp]) -> set[Operation]:
    """Returns the elementwise members that follow an op before any other kind of op does."""
    found: set[Operation] = {op}
    for member in reversed(members):
        if isinstance(member, nn.ElementwiseOp) and any(x.owner in found for x in member.operands):
            found.add(member)
    return found - {op}


def _layer_behind(op: nn.TensorOp) -> nn.TensorOp | None:
    """Return the convolution or matrix product whose result an op quantizes, if any."""
    if not isinstance(op, nn.RequantizeOp | nn.RescaleOp | nn.QuantizeOp):
        return None
    value = op.operands[0]
    while value.has_one_use() and isinstance(value.owner, nn.ElementwiseOp):
        value = value.owner.operands[0]
    is_layer = value.has_one_use() and isinstance(value.owner, nn.ConvOp | nn.MatmulOp)
    return value.owner if is_layer and isinstance(value.owner, nn.TensorOp) else None


def _ends_a_layer(op: nn.TensorOp, last: nn.TensorOp) -> bool:
    """Whether a piece of a concat is the elementwise epilogue of a convolution or a product."""
    if not isinstance(last, nn.ConcatOp) or op.result not in last.inputs:
        return False
    members: dict[Operation, None] = {}
    pending: list[object] = [op]
    while pending and len(members) < MAX_GROUP:
        if isinstance(member := pending.pop(0), nn.ElementwiseOp) and member not in members:
            members[member] = None
            pending += [x.owner for x in member.operands]
    operands = {x for member in members for x in member.operands if x.type == op.result.type}
    layers = (x for x in operands if isinstance(x.owner, nn.ConvOp | nn.MatmulOp))
    return any(all(use.operation in members for use in x.uses) for x in layers)


class _Group:
    def __init__(self, last: nn.TensorOp, lanes: int) -> None:
        self.members, self._lanes = [last], lanes
        self._awaited = _layer_behind(last)
        """The group quantizes this layer's result, so the layer is to become its reduction."""
        self._numbers: dict[SSAValue, int] = {}
        self._kernel: ProbedKernel | None = None

    def take(self, op: nn.TensorOp) -> str | None:
        """Let `op` join, or return why it cannot."""
        if len(self.members) >= MAX_GROUP:
            return f"the kernel has reached the limit of {MAX_GROUP} ops"
        if not op.has_element_formula():
            return "it is not computed element by element"
        if op.parent is not self.members[0].parent:
            return "it stands outside the loop or branch"
        if any(use.operation not in self.members for use in op.result.uses):
            return "its result is needed elsewhere too"
        if _ends_a_layer(op, self.members[0]):
            return "it stays with its layer, which can then write straight into the concat"
        kernel = self._kernel or self._probe(None, self.members[0])
        assert isinstance(kernel, ProbedKernel)
        self._kernel = kernel
        if (layer := _layer_behind(op)) and (
            kernel.has_reduction or self._awaited not in (None, layer)
        ):
            return "its quantized result takes less memory than the sums that it is made from"
        if isinstance(verdict := self._probe(kernel, op), str):
            return verdict
        self.members.append(op)
        self._kernel, self._awaited = verdict, self._awaited or layer
        return None

    def _probe(self, kernel: ProbedKernel | None, op: nn.TensorOp) -> ProbedKernel | str:
        """Probe an op as a part of a kernel, or as the last op of a new one."""
        numbers = self._numbers
        wiring = [numbers.setdefault(x, len(numbers)) for x in (*op.results, *op.operands)]
        facts = (
            *wiring,
            *map(are_fixed, (op.result, *op.operands)),
            self._lanes,
            index.hints_in_force(),
        )
        key = (signature := op.signature) and (kernel, signature, *facts)
        probe = kernel.joined if kernel else partial(ProbedKernel.of, lanes=self._lanes)
        return _verdicts.recall(key, lambda: probe(op, numbers))
