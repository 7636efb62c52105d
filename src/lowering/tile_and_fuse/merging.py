"""Tile and fuse on a CPU: each chain of kernels becomes one kernel, if the cost model agrees."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.regions import Region
from nnopt.lowering.tile_and_fuse.bands import banded_chains
from nnopt.lowering.tile_and_fuse.calls import CallGraph, key_of, links_of
from nnopt.lowering.tile_and_fuse.tiled_attention import merge_attention
from nnopt.lowering.tile_and_fuse.tiling import Chain, ChainTiling, best_tiling, cycles_alone

MAX_STAGES = 3


def merge_chains(module: ModuleOp, machine: loop.Machine) -> None:
    calls = CallGraph(module)
    merge_attention(calls, machine)
    chains = _Chains(calls, machine)
    for run in list(chains.runs(calls.program.calls)):
        parts = chains.partition(run)
        for chain in list(banded_chains(run, calls, machine)):
            if list(chain.calls) not in parts:
                parts = [part for part in parts if {*part}.isdisjoint(chain.calls)]
                chain.apply(calls)
        for part in parts:
            chains.merge(part)
    calls.erase_merged_kernels()


class _Chains:
    def __init__(self, calls: CallGraph, machine: loop.Machine) -> None:
        self.calls, self.machine = calls, machine
        self._tilings: dict[Hashable, ChainTiling | None] = {}

    def runs(self, calls: Sequence[loop.CallOp]) -> Iterator[list[loop.CallOp]]:
        """Yields sequences of calls in which only the next one reads each result."""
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
        """Cuts a run into the chains that make it fastest, by dynamic programming."""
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
        tiling = self._tiling(calls)
        assert tiling is not None
        self.calls.merge(calls, lambda name: _merged_kernel(name, tiling, links_of(calls)))

    def _feeders(self, call: loop.CallOp) -> Iterator[loop.CallOp]:
        """Leaves out the feeders whose results are small enough to stay in cache unfused."""
        feeders = self.calls.feeders(call)
        return (x for x in feeders if _bytes(x.args[-1]) >= self.machine.l2_bytes // 8)

    def _cycles(self, calls: Sequence[loop.CallOp]) -> float:
        if len(calls) == 1:
            stage = self.calls.stage(calls[0])
            assert stage is not None
            return cycles_alone(stage, self.machine)
        tiling = self._tiling(calls) if self.calls.may_run_together(calls) else None
        return float("inf") if tiling is None else tiling.cycles

    def _tiling(self, calls: Sequence[loop.CallOp]) -> ChainTiling | None:
        if (key := key_of(calls)) not in self._tilings:
            stages = [stage for call in calls if (stage := self.calls.stage(call))]
            self._tilings[key] = best_tiling(Chain(stages, links_of(calls)), self.machine)
        return self._tilings[key]


def _bytes(buffer: SSAValue) -> int:
    return index.size_hint(loop.buffer_type(buffer).bytes)


def _merged_kernel(name: str, tiling: ChainTiling, links: Sequence[int]) -> loop.KernelOp:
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
                body.add_op(alloc := loop.AllocOp.of(tile.buffer))
                buffers[arg], scratch[alloc.result] = alloc.result, tile.result
        earlier = buffers[tile.stage.kernel.args[-1]]
        tile.copy_loops(body, buffers, scratch, _fresh_names(list(tile.extents), used))
    outer.add_op(loop.ForOp.of(tiling.axes, body))
    return loop.KernelOp.of(name, outer)


def _fresh_names(names: Sequence[str], used: set[str]) -> dict[str, Index]:
    renamed: dict[str, Index] = {}
    for name in names:
        used.add(fresh := loop.unused_name(name, used))
        renamed[name] = index.variable(fresh)
    return renamed
