"""The pass that fits a program into a small L1 and L2."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import ClassVar, Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import dots, loop
from nnopt.dialects.records import RecordAttr
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import UsageError
from nnopt.lowering.fixed_sizes import require_fixed_sizes
from nnopt.lowering.memory_plan import MEMORY_ATTRIBUTE, budget_of, place_buffers
from nnopt.lowering.schedules.apply import calls_by_kernel, constant_arguments, repack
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
    sums_last: bool = False
    """Whether integer weights lie along their sums, for a dot product across a vector."""

    def for_machine(self, machine: loop.Machine | loop.GpuMachine) -> Self:
        return replace(self, sums_last=True) if dots.across_dots_of(machine.dot) else self

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        budget = Memory.checked({"l1": self.l1, "l2": self.l2})
        if (earlier := budget_of(op)) not in (None, budget):
            raise UsageError(f"the module is tiled for {earlier} already; start from the model")
        l1_need = _tile_kernels(op, budget, self.sums_last) if earlier is None else None
        place_buffers(op)  # Only a memory plan can tell whether the activations fit L2.
        require_fit(op, budget, l1_need)


def _tile_kernels(module: ModuleOp, budget: Memory, sums_last: bool) -> tuple[int, str] | None:
    """If L1 is too small, returns the least that would do and the kernel that needs it."""
    require_fixed_sizes(loop.ProgramOp.within(module))
    calls = calls_by_kernel(module)
    kernels = {x.sym_name.data: x for x in module.ops if isinstance(x, loop.KernelOp)}

    def tiled(l1: int) -> dict[str, TiledKernel]:
        named = kernels.items()
        return {
            n: TiledKernel(x, constant_arguments(calls[n]), l1 - SLACK, sums_last) for n, x in named
        }

    versions = tiled(budget.l1)
    needs = ((x.shortfall + SLACK, name) for name, x in versions.items() if x.shortfall)
    if l1_need := max(needs, key=lambda need: need[0], default=None):
        # What moves to L2 depends on the tiles, and the advice must hold for both memories.
        versions = tiled(l1_need[0])
    for name, version in versions.items():
        version.kernel.verify()
        Rewriter.replace_op(kernels[name], version.kernel)
        repack(calls[name], version.packings)
        for call in calls[name] if version.spills else ():
            spills = [loop.AllocOp.of(buffer) for buffer in version.spills]
            Rewriter.insert_op(spills, InsertPoint.before(call))
            call.operands = [*call.args[:-1], *(x.result for x in spills), call.args[-1]]
    module.attributes[MEMORY_ATTRIBUTE] = RecordAttr.of(asdict(budget))
    return l1_need
