"""The base of the loop passes whose choices depend on the processor."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import ModelError, UnsupportedError

MACHINE_ATTRIBUTE = "loop.machine"


class MachinePass(StagePass):
    stage: ClassVar[Stage] = Stage.LOOP

    @abstractmethod
    def transform(self, module: ModuleOp, machine: loop.Machine) -> None: ...

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        """A pass that has nothing to offer a GPU leaves the module as it is."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if isinstance(machine := machine_for(self, op), loop.GpuMachine):
            self.transform_for_gpu(op, machine)
        else:
            self.transform(op, machine)


def machine_for(step: StagePass, module: ModuleOp) -> loop.Machine | loop.GpuMachine:
    machine = module.attributes.get(MACHINE_ATTRIBUTE)
    if not isinstance(machine, loop.MachineAttr):
        raise ModelError(f"'{step.name}' needs the module attribute {MACHINE_ATTRIBUTE}")
    if isinstance(machine.data, loop.GpuMachine) and loop.has_let(module):
        raise UnsupportedError("loop.let runs only on a CPU; compile the model's source for a GPU")
    return machine.data
