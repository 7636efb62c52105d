"""The pass that fits a program into a small L1 and L2."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from nnopt.dialects import loop
from nnopt.dialects.records import RecordAttr
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import UsageError
from nnopt.lowering.fixed_sizes import require_fixed_sizes
from nnopt.lowering.memory_plan import MEMORY_ATTRIBUTE, budget_of, place_buffers
from nnopt.lowering.schedules.apply import Calls, calls_by_kernel, constant_arguments, repack
from nnopt.lowering.scratchpad.budget import SLACK, require_fit
from nnopt.lowering.scratchpad.kernels import TiledKernel
from nnopt.machine import Memory


@dataclass(frozen=True)
class TileMemoryPass(StagePass):
    """Cut kernels into tiles that fit L1 and move double-buffered, and plan activations in L2."""

    name = "tile-memory"
    stage: ClassVar[Stage] = Stage.LOOP

    l1: int = 64 << 10
    l2: int = 512 << 10

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        budget = Memory.checked({"l1": self.l1, "l2": self.l2})
        if (earlier := budget_of(op)) is not None:
            if earlier != budget:
                raise UsageError(f"the module is tiled for {earlier} already; start from the model")
            place_buffers(op)
            require_fit(op, budget)
            return
        require_fixed_sizes(loop.ProgramOp.within(op))
        calls = calls_by_kernel(op)
        kernels = [x for x in op.ops if isinstance(x, loop.KernelOp)]

        def tiled(l1: int) -> dict[str, TiledKernel]:
            named = ((kernel.sym_name.data, kernel) for kernel in kernels)
            return {n: TiledKernel(x, constant_arguments(calls[n]), l1 - SLACK) for n, x in named}

        versions = tiled(budget.l1)
        needs = ((x.shortfall + SLACK, name) for name, x in versions.items() if x.shortfall)
        if l1_need := max(needs, key=lambda need: need[0], default=None):
            # What moves to L2 depends on the tiles, and the advice must hold for both memories.
            versions = tiled(l1_need[0])
        pattern = UseTiledKernel(versions, calls)
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)
        op.attributes[MEMORY_ATTRIBUTE] = RecordAttr.of(asdict(budget))
        place_buffers(op)
        require_fit(op, budget, l1_need)


@dataclass
class UseTiledKernel(RewritePattern):
    versions: dict[str, TiledKernel]
    calls: Calls

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: loop.KernelOp, rewriter: PatternRewriter, /) -> None:
        tiled, calls = self.versions[kernel.sym_name.data], self.calls[kernel.sym_name.data]
        tiled.kernel.verify()
        rewriter.replace(kernel, tiled.kernel)
        repack(calls, tiled.packings, rewriter)
        for call in calls if tiled.spills else ():
            spills = [loop.AllocOp.of(buffer) for buffer in tiled.spills]
            rewriter.insert(spills, InsertPoint.before(call))
            call.operands = [*call.args[:-1], *(x.result for x in spills), call.args[-1]]
