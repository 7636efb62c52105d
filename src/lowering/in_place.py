"""Decides by liveness which tensors may take over the memory of others, during bufferization.

Several tensors may live in one piece of memory, each as its first so many elements. An op may
overwrite that memory once all of them are dead. To append, it is enough that none of the live
ones reaches past the end of the tensor that is appended to.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue, Use

from nnopt.abi.assumptions import claim_in
from nnopt.dialects import index, loop, nn
from nnopt.dialects.nn.ties import overwrites


class _Read(NamedTuple):
    tensor: SSAValue
    use: Use
    is_later: bool
    """Whether it may come after the op in question, and is not just part of it."""


class Occupancy:
    """Tracks which tensors live in each writable buffer, as a graph is lowered in order."""

    def __init__(self, graph: nn.Graph) -> None:
        self._positions = {op: number for number, op in enumerate(graph.block.walk())}
        self._tenants: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        self._writable: set[SSAValue] = set()
        self._growable: set[SSAValue] = set()
        self._kept_until: dict[SSAValue, int] = {}

    def add_memory(self, buffer: SSAValue, growable: bool = False) -> None:
        self._writable.add(buffer)
        if growable:
            self._growable.add(buffer)

    def keep_for_guards(self, buffers: Iterable[SSAValue]) -> None:
        """A call that fails a guard is made again, so these must be unchanged until the last."""
        last, seen = -1, set[object]()
        for op, position in self._positions.items():
            if isinstance(op, nn.AssertOp | nn.RequireOp) and claim_in(op.message.data):
                condition = op.condition if isinstance(op, nn.AssertOp) else op.zero.data
                last = last if condition in seen else position
                if not isinstance(op.parent_op(), nn.ControlOp):
                    seen.add(condition)
        self._kept_until = dict.fromkeys(buffers, last)

    def add_tenant(self, tensor: SSAValue, buffer: SSAValue) -> None:
        self._tenants[loop.underlying(buffer)].append(tensor)

    def can_grow(self, buffer: SSAValue) -> bool:
        return loop.underlying(buffer) in self._growable

    def can_hold(self, buffer: SSAValue, tensor: SSAValue) -> bool:
        fits = self.can_grow(buffer) or loop.buffer_type(buffer).size == nn.type_of(tensor).size
        return fits and loop.underlying(buffer) in self._writable

    def is_free(self, buffer: SSAValue, op: Operation) -> bool:
        """Whether nothing in a buffer is read by an op, or after it."""
        return not self._is_kept(buffer, op) and not self._reads_from(op, buffer)

    def can_update(self, buffer: SSAValue, op: Operation, updater: nn.TensorOp) -> bool:
        """Whether an op or a group may work in the buffer of its tied operand."""
        if not self.can_hold(buffer, updater.result) or self._is_kept(buffer, op):
            return False
        if isinstance(updater, nn.SliceOp):  # A few rows are better copied than kept alive there.
            return self.can_grow(buffer) and not isinstance(updater.type.size, int)
        reads = self._reads_from(op, buffer)
        if overwrites(updater):
            return all((x.use.operation, x.use.index, x.is_later) == (updater, 0, 0) for x in reads)
        end = nn.type_of(updater.operands[0]).size
        return all(index.at_most(nn.type_of(x.tensor).size, end) for x in reads)

    def can_take_over(self, buffer: SSAValue, op: nn.ControlOp, result: SSAValue) -> bool:
        """Whether a result of a branch or a loop may live in a buffer that the op starts from."""
        reads = self._reads_from(op, buffer)
        if isinstance(op, nn.LoopOp) and any(x.use.operation is not op for x in reads):
            return False
        is_needed = self._is_kept(buffer, op) or any(x.is_later for x in reads)
        return self.can_hold(buffer, result) and not is_needed

    def _is_kept(self, buffer: SSAValue, op: Operation) -> bool:
        return self._positions[op] < self._kept_until.get(loop.underlying(buffer), -1)

    def _reads_from(self, op: Operation, buffer: SSAValue) -> list[_Read]:
        """Lists the reads of a buffer's tensors that may happen once an op has begun."""
        tenants, around = self._tenants[loop.underlying(buffer)], dict(_ancestry(op))
        reads = {tensor: list(self._reads_of(tensor, op, around)) for tensor in tenants}
        # What is dead in its own block stays dead. Dropping it keeps a long chain linear in time.
        tenants[:] = [
            x for x in tenants if reads[x] or _block_of(x) is not op.parent or x.owner is op
        ]
        return [read for found in reads.values() for read in found]

    def _reads_of(
        self, tensor: SSAValue, op: Operation, around: dict[Block, Operation]
    ) -> Iterator[_Read]:
        home = _block_of(tensor)
        if home not in around or around[home] is tensor.owner:
            return  # Its region has ended, or the op that gives it has not.
        blocks = list(around)[: list(around).index(home)]
        loops = (n for n, x in enumerate(blocks, 1) if isinstance(x.parent_op(), nn.LoopOp))
        repeated = blocks[: max(loops, default=0)]
        for use in tensor.uses:
            for block, user in _ancestry(use.operation):
                if block in around:
                    is_later = self._positions[user] > self._positions[around[block]]
                    if is_later or block in repeated or user is op:
                        yield _Read(tensor, use, is_later or block in repeated)
                    break


def _ancestry(op: Operation | None) -> Iterator[tuple[Block, Operation]]:
    """Yields each block around an op, innermost first, with its op that is or holds that one."""
    while op is not None and op.parent is not None:
        yield op.parent, op
        op = op.parent_op()


def _block_of(tensor: SSAValue) -> Block | None:
    return tensor.owner if isinstance(tensor.owner, Block) else tensor.owner.parent
