"""The base of the passes that can hand on each kernel before they look at the next.

A run of such passes is a chain of generators. Its first kernel can then be with LLVM, in another
process, while its last is still to be scheduled.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass


class StreamingPass(StagePass):
    stage: ClassVar[Stage] = Stage.LOOP

    @abstractmethod
    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        """Yield each kernel, or what has taken its place, once this pass is done with it.

        Earlier passes may be at work on the program and on other kernels until `kernels` ends.
        """

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        exhaust(self.stream(op, kernels_of(op)))


def kernels_of(module: ModuleOp) -> list[loop.KernelOp]:
    return [op for op in module.ops if isinstance(op, loop.KernelOp)]


def exhaust(kernels: Iterable[loop.KernelOp]) -> None:
    deque(kernels, maxlen=0)
