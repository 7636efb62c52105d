"""Facts about a kernel's values that decide when, and how many times, each op is emitted."""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import index, loop

Place = tuple[loop.BufferType, tuple[loop.Position, ...]]


class Dataflow:
    def __init__(self, kernel: loop.KernelOp) -> None:
        self.extents = kernel.extents
        self._written = {
            (around, op.tile if isinstance(op, loop.FetchOp) else op.buffer)
            for op in kernel.walk()
            if isinstance(op, loop.StoreOp | loop.FetchOp)
            for around in loop.ancestors(op)
        }
        self._settled: dict[loop.LoadOp, Operation | None] = {}
        self._places: dict[loop.AccessOp, Place] = {}
        self._axes: dict[Operation | Block, frozenset[str]] = {kernel.body.block: frozenset()}
        for op in kernel.body.walk(region_first=True):
            if op.prev_op is None and isinstance(around := op.parent_op(), loop.IterateOp):
                self._axes[around.body.block] = self._axes_carried(around)
            sources = [op.term] if isinstance(op, loop.ReduceOp) else op.operands
            sources = [op.carried] if isinstance(op, loop.IterateOp) else sources
            axes = index.variables(*op.indices) if isinstance(op, loop.IndexedOp) else frozenset()
            axes = axes.union(*(self._axes[value.owner] for value in sources))
            self._axes[op] = axes.difference(op.names) if isinstance(op, loop.LoopOp) else axes

    def _axes_carried(self, op: loop.IterateOp) -> frozenset[str]:
        """The carried value depends on all that any step depends on."""
        indices = (i for x in op.body.ops if isinstance(x, loop.IndexedOp) for i in x.indices)
        sources = (self._axes[x.owner] for x in (op.initial, *self.captures(op)))
        return index.variables(*indices).union(*sources)

    def axes_of(self, op: Operation | Block) -> frozenset[str]:
        """The loop axes that an op's value, or a store's effect, depends on."""
        return self._axes[op]

    def place_of(self, op: loop.AccessOp) -> Place:
        """Returns the buffer and the positions in it, flattened if that cancels their divisions.

        Merging axes leaves `i floordiv n` and `i mod n`. They must be rejoined here, as they no
        longer cancel once lanes and unrolled steps have been substituted for `i`.
        """
        if op not in self._places:
            buffer, at = loop.buffer_type(op.buffer), op.at.data
            if _divides(*op.indices) and not op.lookups and not op.is_padded:
                offset = index.rejoin_within(op.offset, self.extents)
                if not _divides(offset):
                    buffer, at = buffer.of(buffer.dtype, [buffer.size]), (loop.Position(offset),)
            self._places[op] = buffer, at
        return self._places[op]

    def settled_within(self, load: loop.LoadOp) -> Operation | None:
        """Returns the outermost op around a load in which nothing stores to its buffer.

        Within that op, the load may be delayed and reused. With none, it must keep its place.
        """
        if load not in self._settled:
            quiet = [op for op in loop.ancestors(load) if (op, load.buffer) not in self._written]
            self._settled[load] = quiet[-1] if quiet else None
        return self._settled[load]

    @staticmethod
    def captures(op: loop.LoopOp | loop.IterateOp) -> list[SSAValue]:
        """Lists the values from outside that a loop uses, except literals, which cost nothing."""
        inside: set[SSAValue] = {result for inner in op.body.walk() for result in inner.results}
        inside |= {x.carried for x in op.walk() if isinstance(x, loop.IterateOp)}
        used = dict.fromkeys(value for inner in op.body.walk() for value in inner.operands)
        return [x for x in used if x not in inside and not isinstance(x.owner, loop.LiteralOp)]


def _divides(*indices: index.Index) -> bool:
    atoms = (atom for expression in indices for atom in index.atoms(expression))
    return any(atom.kind in ("floordiv", "mod") and atom.variables for atom in atoms)
