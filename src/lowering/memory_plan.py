"""Placing every intermediate buffer in one arena, and each kernel's own in a thread's scratch.

Buffers share slots. A slot is as large as its largest tenant and the slots lie end to end, so
the plan holds for every value of the symbols, and offsets are just index expressions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from nnopt.abi import ALIGNMENT
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.parameters import Dim
from nnopt.dialects.stages import Stage, StagePass


@dataclass(frozen=True)
class PlanMemoryPass(StagePass):
    """Give every buffer an offset in one arena, reusing memory whose contents are dead."""

    name = "plan-memory"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(PlaceBuffers(), apply_recursively=False).rewrite_module(op)


@dataclass(eq=False)
class _Slot:
    size: Index = 0
    tenants: list[loop.AllocOp] = field(default_factory=list)

    def admit(self, alloc: loop.AllocOp) -> _Slot:
        self.size = index.maximum(self.size, aligned_size(alloc))
        self.tenants.append(alloc)
        return self


class PlaceBuffers(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: loop.ProgramOp | loop.KernelOp, rewriter: PatternRewriter, /
    ) -> None:
        if isinstance(op, loop.ProgramOp):
            slots = _share_slots(op)
        else:
            slots = [_Slot().admit(alloc) for alloc in allocations(op)]
        offset: Index = 0
        for slot in slots:
            for alloc in slot.tenants:
                alloc.offset = Dim(offset)
                rewriter.notify_op_modified(alloc)
            offset += slot.size


def allocations(op: Operation) -> list[loop.AllocOp]:
    return [inner for inner in op.walk() if isinstance(inner, loop.AllocOp)]


def aligned_size(alloc: loop.AllocOp) -> Index:
    return index.ceil_div(loop.buffer_type(alloc.result).bytes, ALIGNMENT) * ALIGNMENT


def planned_size(allocs: Iterable[loop.AllocOp]) -> Index:
    """The bytes that planned buffers need in all."""
    size: Index = 0
    for alloc in allocs:
        assert alloc.offset is not None
        size = index.maximum(size, alloc.offset.data + aligned_size(alloc))
    return size


def _share_slots(program: loop.ProgramOp) -> list[_Slot]:
    last_use: dict[loop.AllocOp, Operation] = {alloc: alloc for alloc in allocations(program)}
    for call in program.calls:
        for arg in call.args:
            if isinstance(alloc := loop.underlying(arg).owner, loop.AllocOp):
                last_use[alloc] = call
    slots: list[_Slot] = []
    free: list[_Slot] = []
    freed_after: dict[Operation, list[_Slot]] = defaultdict(list)
    for op in program.body.block.ops:
        if isinstance(op, loop.AllocOp):
            if free:
                slot = _best_fit(free, index.nominal(aligned_size(op)))
                free.remove(slot)
            else:
                slots.append(slot := _Slot())
            freed_after[last_use[op]].append(slot.admit(op))
        free += freed_after.pop(op, [])
    return slots


def _best_fit(free: list[_Slot], size: int) -> _Slot:
    """The slot freed last that is large enough, as it is likeliest to be in cache."""
    large_enough = [slot for slot in free if index.nominal(slot.size) >= size]
    return large_enough[-1] if large_enough else max(free, key=lambda s: index.nominal(s.size))
