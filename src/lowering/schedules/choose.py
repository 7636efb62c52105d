"""The pass that chooses a schedule for each kernel, by the rules for a CPU or for a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.lowering.kernel_stream import StreamingPass, exhaust, kernels_of
from nnopt.lowering.machine_pass import MachinePass, machine_for
from nnopt.lowering.schedules import gpu as gpu  # A stored schedule may use its primitives.
from nnopt.lowering.schedules.apply import adopt, calls_by_kernel, constant_arguments
from nnopt.lowering.schedules.cpu.rules import plan_kernel
from nnopt.lowering.schedules.plan import Draft
from nnopt.lowering.schedules.preferences import COMPACT, Preferences
from nnopt.lowering.schedules.primitives.core import ScheduleState


@dataclass(frozen=True)
class SchedulePass(MachinePass, StreamingPass):
    """Choose register tiles, cache blocks, packed weights and threads for each kernel."""

    name = "schedule"

    at_once: bool = False
    """Whether to keep the loops that the rules worked on, so that nothing is left to apply."""

    def transform(self, module: ModuleOp, machine: loop.Machine | loop.GpuMachine) -> None:
        exhaust(self.stream(module, kernels_of(module)))

    transform_for_gpu = transform

    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        machine, calls = machine_for(self, module), calls_by_kernel(module)
        for kernel in kernels:
            own = calls[kernel.sym_name.data]
            if not _is_unscheduled(kernel):
                yield kernel
            elif self.at_once:
                plan = _plan(kernel, own, machine)
                yield adopt(kernel, plan.state, plan.steps, own)
            else:
                kernel.schedule = loop.ScheduleAttr(tuple(_plan(kernel, own, machine).steps))
                yield kernel


def choose_schedules(
    module: ModuleOp, machine: loop.Machine, preferences: Mapping[str, Preferences]
) -> None:
    """Do what the pass does, but with these preferences for the kernels that they name."""
    calls = calls_by_kernel(module)
    for kernel in filter(_is_unscheduled, kernels_of(module)):
        name = kernel.sym_name.data
        plan = _plan(kernel, calls[name], machine, preferences.get(name))
        kernel.schedule = loop.ScheduleAttr(tuple(plan.steps))


def _plan(
    kernel: loop.KernelOp,
    calls: list[loop.CallOp],
    machine: loop.Machine | loop.GpuMachine,
    preferences: Preferences | None = None,
) -> Draft:
    constants = constant_arguments(calls)
    if isinstance(machine, loop.GpuMachine):
        from nnopt.lowering.schedules.gpu.fallback import plan_launches
        from nnopt.lowering.schedules.gpu.plan import GpuPlan
        from nnopt.lowering.schedules.gpu.rules import GPU_RULES

        draft = GpuPlan(ScheduleState(kernel.clone(), constants), machine)
        return plan_launches(draft, GPU_RULES)
    usual = COMPACT if kernel.cold else Preferences()
    return plan_kernel(ScheduleState(kernel, constants), machine, preferences or usual)


def unscheduled_kernels(module: ModuleOp) -> Iterator[ScheduleState]:
    calls = calls_by_kernel(module)
    for kernel in filter(_is_unscheduled, kernels_of(module)):
        yield ScheduleState(kernel, constant_arguments(calls[kernel.sym_name.data]))


def _is_unscheduled(kernel: loop.KernelOp) -> bool:
    """A kernel that has a schedule, or loops that were marked by hand, is left as it is."""
    unmarked = loop.AxisKind.PLAIN, loop.AxisKind.ORDERED
    is_marked = any(axis.kind not in unmarked for axis in kernel.axes.values())
    return not is_marked and kernel.schedule is None and kernel.scheduled is None
