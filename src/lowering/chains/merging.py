"""The pass that finds chains in a program, and makes one kernel of each that is worth it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.chains.stages import Region, Stage, Tile
from nnopt.lowering.chains.tiling import Chain, Tiling, best_tiling, cycles_alone
from nnopt.lowering.machine_pass import MachinePass

MAX_STAGES = 3

MAX_DISTANCE = 64
"""In ops of the program, from the first call of a chain to the last."""

_HARMLESS = (loop.AllocOp, loop.CallOp, loop.ConstantOp, loop.RequireOp, loop.ViewOp)
"""The ops that a call can be moved past, if they leave its operands alone."""


@dataclass(frozen=True)
class ChainPass(MachinePass):
    """Run chains of kernels tile by tile, so that attention scores and the like stay in cache."""

    name = "chain"

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        program = loop.ProgramOp.within(module)
        chains = _Chains(module, machine)
        for run in list(chains.runs(program.calls)):
            for calls in chains.partition(run):
                chains.merge(calls)
        called = {call.callee.data for call in program.calls}
        for name in chains.merged_names - called:
            Rewriter.erase_op(chains.kernels[name])


class _Chains:
    def __init__(self, module: ModuleOp, machine: loop.Machine) -> None:
        self.machine = machine
        self.kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, loop.KernelOp)}
        self.merged_names: set[str] = set()
        self._stages: dict[str, Stage | None] = {}
        self._tilings: dict[Hashable, Tiling | None] = {}
        self._merged: dict[Hashable, str] = {}

    def runs(self, calls: Sequence[loop.CallOp]) -> Iterator[list[loop.CallOp]]:
        """Sequences of calls in which only the next one reads each result."""
        taken: set[loop.CallOp] = set()
        for last in reversed(calls):
            run = [] if last in taken else [last]
            while run and (feeders := [x for x in self._feeders(run[-1]) if x not in taken]):
                taken.add(run[-1])
                run.append(max(feeders, key=lambda call: _bytes(call.args[-1])))
            taken.update(run)
            if len(run) > 1:
                yield run[::-1]

    def partition(self, run: Sequence[loop.CallOp]) -> list[Sequence[loop.CallOp]]:
        """The chains that make a run fastest. The calls that are in none stay as they are."""
        best: list[tuple[float, int]] = [(0, 0)]  # For each prefix: cycles, its last part's start.
        for end in range(1, len(run) + 1):
            starts = range(max(end - MAX_STAGES, 0), end)
            best.append(min((best[x][0] + self._cycles(run[x:end]), x) for x in starts))
        parts, end = [], len(run)
        while end:
            parts.append(run[best[end][1] : end])
            end = best[end][1]
        return [part for part in parts if len(part) > 1]

    def merge(self, calls: Sequence[loop.CallOp]) -> None:
        key, tiling = _key(calls), self._tiling(calls)
        assert tiling is not None
        if key not in self._merged:
            name = self._merged[key] = self._name(calls)
            self.kernels[name] = _merged_kernel(name, tiling, _links(calls))
            Rewriter.insert_op(self.kernels[name], InsertPoint.before(tiling.tiles[0].stage.kernel))
            self.merged_names.update(call.callee.data for call in calls)
        between = [call.args[-1] for call in calls[:-1]]
        operands = [x for call in calls for x in call.args[:-1] if x not in between]
        ops = [op for call in calls for op in call.ops.value]
        merged = loop.CallOp.of(self._merged[key], [*operands, calls[-1].args[-1]], ops)
        Rewriter.insert_op(merged, InsertPoint.after(calls[-1]))
        for op in (*calls, *(buffer.owner for buffer in between)):
            assert isinstance(op, Operation)
            Rewriter.erase_op(op)

    def _name(self, calls: Sequence[loop.CallOp]) -> str:
        stem = "_then_".join(call.callee.data.rstrip("0123456789").rstrip("_") for call in calls)
        names = (f"{stem}_{number}" for number in range(len(self.kernels) + 1))
        return next(name for name in names if name not in self.kernels)

    def _stage(self, call: loop.CallOp) -> Stage | None:
        name = call.callee.data
        if name not in self._stages:
            self._stages[name] = Stage.of(self.kernels[name])
        return self._stages[name]

    def _feeders(self, call: loop.CallOp) -> Iterator[loop.CallOp]:
        for buffer in call.args[:-1]:
            if not isinstance(buffer.owner, loop.AllocOp):
                continue
            if _bytes(buffer) < self.machine.l2_bytes // 8:
                continue  # It stays in cache as it is.
            match [use.operation for use in buffer.uses if use.operation is not call]:
                case [loop.CallOp() as feeder] if feeder.args[-1] is buffer:
                    if (
                        call.args.count(buffer) == 1
                        and self._stage(call)
                        and self._may_feed(feeder)
                    ):
                        yield feeder

    def _may_feed(self, call: loop.CallOp) -> bool:
        """A feeder computes only what is read, so it could miss an index that is out of range."""
        stage = self._stage(call)
        return bool(stage and not any(isinstance(op, loop.CheckOp) for op in stage.kernel.walk()))

    def _may_run_together(self, calls: Sequence[loop.CallOp]) -> bool:
        """At the place of the last. Nothing that a call moves past may change its operands."""
        passed = _ops_between(calls[0], calls[-1])
        if passed is None or not all(isinstance(op, _HARMLESS) for op in passed):
            return False
        written_later = set(self._written_by(calls[-1]))
        for op in (calls[-1], *reversed(passed), calls[0]):
            if not isinstance(op, loop.CallOp):
                continue
            if op not in calls:
                written_later.update(self._written_by(op))
            elif not written_later.isdisjoint(map(loop.underlying, op.args[:-1])):
                return False
        return True

    def _written_by(self, call: loop.CallOp) -> Iterator[SSAValue]:
        for buffer, arg in zip(call.args, self.kernels[call.callee.data].args, strict=True):
            if any(isinstance(use.operation, loop.StoreOp) for use in arg.uses):
                yield loop.underlying(buffer)

    def _cycles(self, calls: Sequence[loop.CallOp]) -> float:
        if len(calls) == 1:
            stage = self._stage(calls[0])
            assert stage is not None
            return cycles_alone(stage, self.machine)
        tiling = self._tiling(calls) if self._may_run_together(calls) else None
        return float("inf") if tiling is None else tiling.cycles

    def _tiling(self, calls: Sequence[loop.CallOp]) -> Tiling | None:
        if (key := _key(calls)) not in self._tilings:
            stages = [stage for call in calls if (stage := self._stage(call))]
            self._tilings[key] = best_tiling(Chain(stages, _links(calls)), self.machine)
        return self._tilings[key]


def _ops_between(first: Operation, last: Operation) -> list[Operation] | None:
    """None unless `last` follows soon, in the same block."""
    ops: list[Operation] = []
    op = first.next_op
    while op is not None and op is not last and len(ops) < MAX_DISTANCE:
        ops.append(op)
        op = op.next_op
    return ops if op is last else None


def _bytes(buffer: SSAValue) -> int:
    return index.nominal(loop.buffer_type(buffer).bytes)


def _links(calls: Sequence[loop.CallOp]) -> list[int]:
    return [later.args.index(call.args[-1]) for call, later in pairwise(calls)]


def _key(calls: Sequence[loop.CallOp]) -> Hashable:
    return (*(call.callee.data for call in calls), *_links(calls))


def _merged_kernel(name: str, tiling: Tiling, links: Sequence[int]) -> loop.KernelOp:
    """One loop over the tiles, holding each stage's loops and the scratch memory between them."""
    outer, body = Block(), Block()
    used = {axis.name for axis in tiling.axes}
    scratch: dict[SSAValue, Region] = {}
    earlier = None
    for tile, link in zip(tiling.tiles, [None, *links], strict=True):
        buffers: dict[SSAValue, SSAValue] = {}
        for position, arg in enumerate(tile.stage.kernel.args):
            if earlier is not None and position == link:
                buffers[arg] = earlier
            elif arg is not tile.stage.kernel.args[-1] or tile is tiling.tiles[-1]:
                buffers[arg] = outer.insert_arg(arg.type, len(outer.args))
                buffers[arg].name_hint = arg.name_hint
            else:
                shape = [span.size for span in tile.result]
                alloc = loop.AllocOp.of(loop.BufferType.of(loop.buffer_type(arg).dtype, shape))
                body.add_op(alloc)
                buffers[arg], scratch[alloc.result] = alloc.result, tile.result
        earlier = buffers[tile.stage.kernel.args[-1]]
        names = _fresh_names(list(tile.extents), used)
        for original in tile.stage.kernel.body.block.ops:
            op = original.clone(buffers)
            _restrict(op, tile, scratch, names)
            body.add_op(op)
    outer.add_op(loop.ForOp.of(tiling.axes, body))
    return loop.KernelOp.of(name, outer)


def _fresh_names(names: Sequence[str], used: set[str]) -> dict[str, Index]:
    renamed: dict[str, Index] = {}
    for name in names:
        used.add(fresh := loop.unused_name(name, used))
        renamed[name] = index.variable(fresh)
    return renamed


def _restrict(
    root: Operation, tile: Tile, scratch: dict[SSAValue, Region], names: dict[str, Index]
) -> None:
    """Make a copy of a stage's loops run over its tile, under new names."""
    for op in root.walk():
        if not isinstance(op, loop.IndexedOp):
            continue
        op.map_indices(tile.shifted)
        if isinstance(op, loop.AccessOp) and op.buffer in scratch:
            places = zip(op.at.data, scratch[op.buffer], strict=True)
            op.at = loop.PositionsAttr(
                tuple(
                    p if p.index is None else replace(p, index=p.index - x.start) for p, x in places
                )
            )
        op.map_indices(lambda position: index.substitute(position, names))
        if isinstance(op, loop.LoopOp):
            op.set_axes([loop.Axis(str(names[name]), tile.extents[name]) for name in op.names])
