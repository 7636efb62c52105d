"""The base of the passes that look at one kernel at a time."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import KernelCall
from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.schedules.apply import calls_by_kernel
from nnopt.lowering.schedules.primitives.editing import erase_unused


class KernelPass(StagePass):
    """Analyses or rewrites each kernel in place. Ops that it leaves unused are erased."""

    stage: ClassVar[Stage] = Stage.LOOP

    @abstractmethod
    def transform(self, kernel: loop.KernelOp, calls: Sequence[KernelCall]) -> None:
        """Identical layers share a kernel, so it may have several calls."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        calls = calls_by_kernel(op)
        for kernel in [x for x in op.ops if isinstance(x, loop.KernelOp)]:
            name = kernel.sym_name.data
            self.transform(kernel, [KernelCall(name, tuple(x.ops.value)) for x in calls[name]])
            erase_unused(kernel)
