"""The stages that a module goes through, and the base of the passes that work on them."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import ClassVar, Self

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.dialects.func import Func
from xdsl.passes import ModulePass

from nnopt.dialects.loop import LOOP
from nnopt.dialects.nn import NN
from nnopt.machine import GpuMachine, Machine

_LATE_DIALECTS = {
    "gpu": "xdsl.dialects.gpu:GPU",
    "gpux": "nnopt.dialects.gpux:GPUX",
    "llvm": "nnopt.dialects.llvmx:LLVM",
}
"""These are slow to import, so a context loads each only when it is asked for one of its ops."""


class Stage(IntEnum):
    NN = 0
    LOOP = 1
    GPU = 2
    LLVM = 3

    def __str__(self) -> str:
        return self.name.lower()

    @staticmethod
    def of(module: ModuleOp) -> Stage:
        if "llvm.target_triple" in module.attributes:  # A GPU's program may have no kernel.
            return Stage.LLVM
        dialects = {op.dialect_name() for op in module.ops}
        own = (stage for stage in Stage if str(stage) in dialects)
        nested = (Stage.of(op) for op in module.ops if isinstance(op, ModuleOp))
        return max((*own, *nested), default=Stage.NN)


class StagePass(ModulePass):
    """A pass that says where it belongs. The first line of its docstring is its summary."""

    stage: ClassVar[Stage]
    converts: ClassVar[bool] = False
    """Whether it takes the module on to the next stage."""
    suits_export: ClassVar[bool] = True
    """Whether other runtimes still recognise the layers after it. An export's level needs that."""

    def requires(self) -> Sequence[StagePass]:
        """The passes that must run just before this one. The pass manager sees to that."""
        return ()

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        """Fill in the options that were not given and that depend on the processor."""
        return self


def new_context() -> Context:
    context = Context()
    for dialect in (Builtin, Func, NN, LOOP):
        context.load_dialect(dialect)
    for name, home in _LATE_DIALECTS.items():
        context.register_dialect(name, partial(pkgutil.resolve_name, home))
    return context
