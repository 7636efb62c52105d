"""From loops over blocks and threads to the code of one thread.

Every thread runs what stands outside the `thread` loops, but for stores, which the first does
alone. A `thread` loop becomes its body at the thread's own id, under a guard if the loop is short.
An axis that is marked for a GPU but stands where it cannot be bound runs as a plain loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress, takewhile

from xdsl.dialects import gpu
from xdsl.ir import Block, Operation, Region
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.abi.gpu import FIRST_BLOCK, MAX_BLOCKS
from nnopt.dialects import gpux, index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.parameters import Word
from nnopt.errors import UnsupportedError
from nnopt.lowering.gpu.barriers import place_barriers
from nnopt.lowering.gpu.exchange import Exchange, ThreadGroup

MAX_PRIVATE_BYTES = 1 << 18

_FORKS = (AxisKind.TEAM, AxisKind.THREAD)
_BOUND = (*_FORKS, AxisKind.BLOCK, AxisKind.PARALLEL)


class ThreadProgram:
    """Rewrites the ops of one launch in place, in terms of the axes `block` and `thread`."""

    def __init__(self, body: Block, machine: loop.GpuMachine) -> None:
        self._machine = machine
        loops = (op for op in body.walk() if isinstance(op, loop.LoopOp))
        self._extents = {axis.name: axis.extent for op in loops for axis in op.axes.data}
        needed = self._threads_needed(body)
        if needed > machine.max_threads:
            raise UnsupportedError(f"a block can have {machine.max_threads} threads, not {needed}")
        threads = int(needed)
        self.thread = Axis(self._new_name("thread", threads), threads)
        self._exchange = Exchange(threads, machine.warp_size == gpux.WARP, self._new_name)
        self.block, self.blocks = self._bind_blocks(body)
        self._bind(
            body, ThreadGroup(threads, index.variable(self.thread.name) if threads > 1 else 0)
        )
        self._place_memory(body)
        self._drop_unit_axes(body)
        if threads > 1:
            place_barriers(body)
        self._tidy(body)

    def _new_name(self, stem: str, extent: Index) -> str:
        name = loop.unused_name(stem, self._extents)
        self._extents[name] = extent
        return name

    # Blocks

    def _bind_blocks(self, body: Block) -> tuple[Axis, Index]:
        nests = [op for op in body.ops if not op.results]
        nest, axes = nests[0], []
        if len(nests) == 1 and isinstance(nest, loop.ForOp) and not _rereads(body, nest):
            axes = list(takewhile(_is_grid_axis, nest.axes.data))
        count = index.product(axis.extent for axis in axes)
        at_once = index.minimum(count, MAX_BLOCKS)
        block = Axis(self._new_name("block", at_once), at_once)
        if axes and isinstance(nest, loop.ForOp):
            # A loop over the further blocks, in place of further launches, doubles the registers.
            first = 0 if at_once == count else index.symbol(FIRST_BLOCK)
            # A grid that is launched has no empty axis, so one of at most one step has just one.
            shape = tuple(1 if index.at_most(x.extent, 1) else x.extent for x in axes)
            values = index.delinearize(first + index.variable(block.name), shape)
            Rewriter.replace_op(nest, gpux.LetOp.of(axes, values, Region(_inside(nest, len(axes)))))
        return block, count

    # Threads

    def _largest(self, axis: Axis) -> float:
        return max(index.bounds(axis.extent, self._extents).high, 1)

    def _threads_needed(self, block: Block) -> float:
        return max((self._threads_for(op) for op in block.ops), default=1)

    def _threads_for(self, op: Operation) -> float:
        if isinstance(op, loop.ReduceOp):
            return max(map(self._largest, _thread_axes(op.axes.data)[:1]), default=1)
        if not isinstance(op, loop.ForOp):
            return 1
        count = 1.0
        for position, axis in enumerate(op.axes.data):
            if axis.kind == AxisKind.TEAM:
                count *= self._largest(axis)
            elif axis.kind == AxisKind.THREAD:
                for member in _thread_axes(op.axes.data[position:]):
                    count *= self._largest(member)
                return count
        return count * self._threads_needed(op.body.block)

    def _bind(self, block: Block, group: ThreadGroup) -> None:
        allocs = [op for op in block.ops if isinstance(op, loop.AllocOp)]
        for op in list(block.ops):
            if isinstance(op, gpux.LetOp):
                self._bind(op.body.block, group)
            elif isinstance(op, loop.ReduceOp) and _thread_axes(op.axes.data):
                self._bind_reduction(op, group)
            elif isinstance(op, loop.ForOp) and _forks(op):
                self._bind_loop(op, group)
            elif isinstance(op, loop.ForOp | loop.StoreOp):
                guard = gpux.GuardOp.of(group.lane, 1, [])
                block.insert_op_before(guard, op)
                guard.body.block.add_op(block.detach_op(op))
        for alloc in allocs:
            self._choose_space(alloc, group)

    def _bind_loop(self, op: loop.ForOp, group: ThreadGroup) -> None:
        axes = op.axes.data
        if threads := _thread_axes(axes):
            shape = tuple(int(self._largest(axis)) for axis in threads)
            at = dict(zip(op.names, index.delinearize(group.lane, shape), strict=False))
            self._substitute(op, at)
            body = _inside(op, len(threads))
            for axis in reversed(op.axes.data[: len(threads)]):
                body = Block([gpux.GuardOp.of(at[axis.name], axis.extent, Region(body))])
            Rewriter.replace_op(op, [body.detach_op(guard) for guard in list(body.ops)])
        elif axes and _divides_into_teams(axes[0], group):
            size = group.size // index.static_size(axes[0].extent)
            teams = gpux.LetOp.of(axes[:1], [group.lane // size], Region(_inside(op, 1)))
            Rewriter.replace_op(op, teams)
            self._bind(teams.body.block, ThreadGroup(size, group.lane % size, axes[0]))
        else:
            outer = [*axes[:1], *takewhile(lambda axis: axis.kind not in _FORKS, axes[1:])]
            op.body.add_block(_inside(op, len(outer)))
            op.set_axes([replace(x, kind=AxisKind.PLAIN) if x.in_registers else x for x in outer])
            self._bind(op.body.block, group)

    def _bind_reduction(self, op: loop.ReduceOp, group: ThreadGroup) -> None:
        axis = op.axes.data[0]
        self._substitute(op, {axis.name: group.lane})
        rest = op.axes.data[1:]
        if not index.at_most(group.lane + 1, axis.extent, self._extents):
            rest = (Axis(axis.name, index.minimum(1, axis.extent - group.lane)), *rest)
        op.set_axes(rest)
        uses = list(op.result.uses)
        if ops := self._exchange.combine(op.function.data, op.result, group):
            Rewriter.insert_op(ops, InsertPoint.after(op))
            for use in uses:
                use.operation.operands[use.index] = ops[-1].results[0]

    def _substitute(self, op: Operation, values: Mapping[str, Index]) -> None:
        extents = {self.thread.name: self.thread.extent}
        for inner in op.walk():
            if isinstance(inner, loop.IndexedOp) and index.variables(*inner.indices) & {*values}:
                inner.map_indices(lambda x: index.substitute(x, values, extents))

    # Memory

    def _choose_space(self, alloc: loop.AllocOp, group: ThreadGroup) -> None:
        """A group's buffer is in registers if each thread keeps to its own row, or else shared."""
        buffer, users = loop.buffer_type(alloc.result), [x.operation for x in alloc.result.uses]
        accesses = [op for op in users if isinstance(op, loop.AccessOp)]
        wanted = gpux.space_of(alloc.result) == "registers"
        ranks = (n for n in range(len(buffer.shape) + 1) if wanted or group.size == 1)
        own = next((n for n in ranks if all(_is_row(x, n, group.lane) for x in accesses)), None)
        added = [] if own is not None or group.team is None else [group.team]
        alloc.space = Word("shared" if own is None else "registers")
        shape = (*(axis.extent for axis in added), *buffer.shape[own:])
        front = tuple(loop.Position(index.variable(axis.name)) for axis in added)
        for access in accesses:
            access.at = loop.PositionsAttr(front + access.at.data[own:])
        Rewriter.replace_value_with_new_type(alloc.result, buffer.of(buffer.dtype, shape))

    def _place_memory(self, body: Block) -> None:
        """Shared memory is declared once for the whole kernel, ahead of all else."""
        shared: list[Operation] = list(self._exchange.buffers.values())
        for op in list(body.walk()):
            if isinstance(op, loop.PrefetchOp):
                Rewriter.erase_op(op)
            if not isinstance(op, loop.AllocOp) or op.parent is None:
                continue
            op.offset, size = None, loop.buffer_type(op.result).bytes
            if not isinstance(size, int) or size > MAX_PRIVATE_BYTES:
                raise UnsupportedError(
                    f"{loop.buffer_type(op.result).data} does not fit in a block or a thread; "
                    "allocate it outside the kernel's loops"
                )
            if gpux.space_of(op.result) == "registers" or _is_guarded(op):
                op.space = Word("registers")
            else:
                shared.append(op.parent.detach_op(op))
        total = sum(gpux.aligned_bytes(op.results[0]) for op in shared)
        if total > (limit := self._machine.shared_bytes):
            raise UnsupportedError(f"a block can have {limit} bytes of shared memory, not {total}")
        Rewriter.insert_op(shared, InsertPoint.at_start(body))

    def _drop_unit_axes(self, body: Block) -> None:
        """Replaces each axis of at most one iteration by a condition, or by nothing."""
        loops = [op for op in body.walk() if isinstance(op, loop.LoopOp)]
        axes = [axis for op in loops for axis in op.axes.data if self._largest(axis) == 1]
        for op in body.ops:
            self._substitute(op, dict.fromkeys((axis.name for axis in axes), 0))
        for op in loops:
            kept = [axis.extent != 1 for axis in op.axes.data]
            op.set_axes(list(compress(op.axes.data, kept)))
            if isinstance(op, gpux.LetOp):
                op.at = loop.PositionsAttr(tuple(compress(op.at.data, kept)))

    def _tidy(self, body: Block) -> None:
        for op in list(body.walk()):
            if isinstance(op, gpu.BarrierOp | gpux.ShuffleOp):
                self._check_uniform(op)
            elif isinstance(op, gpux.GuardOp):
                if index.at_most(op.position.data + 1, op.limit.data, self._extents):
                    _dissolve(op)
            elif isinstance(op, gpux.LetOp | loop.ForOp) and not op.names:
                _dissolve(op)
            elif isinstance(op, loop.LoopOp):
                axes = op.axes.data
                op.set_axes([Axis(x.name, x.extent) if x.kind in _BOUND else x for x in axes])

    def _check_uniform(self, meeting: Operation) -> None:
        """Threads that meet must all arrive, so the loops around cannot differ between teams."""
        used: set[str] = set()
        around = meeting.parent_op()
        while isinstance(around, loop.LoopOp):
            if not isinstance(around, gpux.LetOp):
                used |= index.variables(*around.indices)
            elif self.thread.name in index.variables(*around.values) and used & {*around.names}:
                raise UnsupportedError(f"threads meet in a loop that varies with {around.names[0]}")
            around = around.parent_op()


def _is_grid_axis(axis: Axis) -> bool:
    return axis.kind == AxisKind.BLOCK and not index.variables(axis.extent)


def _thread_axes(axes: Sequence[Axis]) -> list[Axis]:
    return list(takewhile(lambda axis: axis.kind == AxisKind.THREAD, axes))


def _forks(op: loop.ForOp) -> bool:
    loops = (inner for inner in op.walk() if isinstance(inner, loop.LoopOp))
    return any(axis.kind in _FORKS for inner in loops for axis in inner.axes.data)


def _divides_into_teams(axis: Axis, group: ThreadGroup) -> bool:
    if axis.kind != AxisKind.TEAM or group.team is not None:
        return False
    return isinstance(axis.extent, int) and axis.extent > 0 and group.size % axis.extent == 0


def _rereads(body: Block, nest: loop.ForOp) -> bool:
    """Whether what a nest stores is also read before it, which another block might do too late."""
    stored = {op.buffer for op in nest.walk() if isinstance(op, loop.StoreOp)}
    before = (inner for op in body.ops if op is not nest for inner in op.walk())
    return any(isinstance(op, loop.LoadOp) and op.buffer in stored for op in before)


def _inside(op: loop.ForOp, count: int) -> Block:
    """Detaches from a loop all that lies inside its first `count` axes."""
    body, rest = op.body.detach_block(0), op.axes.data[count:]
    return Block([loop.ForOp.of(rest, body)]) if rest else body


def _dissolve(op: loop.LoopOp) -> None:
    Rewriter.inline_block(op.body.block, InsertPoint.before(op))
    Rewriter.erase_op(op)


def _is_row(access: loop.AccessOp, rank: int, lane: Index) -> bool:
    leading = [p.index for p in access.at.data[:rank] if p.index is not None and not p.padded]
    shape = loop.buffer_type(access.buffer).shape[:rank]
    return len(leading) == rank and index.linearize(leading, shape) == lane


def _is_guarded(op: Operation) -> bool:
    return any(isinstance(x, gpux.GuardOp | loop.ReduceOp) for x in loop.ancestors(op))
