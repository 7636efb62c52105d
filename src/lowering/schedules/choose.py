"""The pass that chooses a schedule for each kernel, by the rules for a CPU or for a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index, loop
from nnopt.lowering.kernel_names import names_fallback
from nnopt.lowering.machine_pass import MachinePass
from nnopt.lowering.schedules import gpu as gpu  # A stored schedule may use its primitives.
from nnopt.lowering.schedules.ample_hints import ample_hints
from nnopt.lowering.schedules.apply import adopt, calls_by_kernel, constant_arguments
from nnopt.lowering.schedules.cpu.rules import plan_kernel
from nnopt.lowering.schedules.plan import Draft
from nnopt.lowering.schedules.preferences import COMPACT, Preferences
from nnopt.lowering.schedules.primitives.core import ScheduleState


@dataclass(frozen=True)
class SchedulePass(MachinePass):
    """Choose register tiles, cache blocks, packed weights and threads for each kernel."""

    name = "schedule"

    at_once: bool = False
    """Whether to keep the loops that the rules worked on, so that nothing is left to apply."""

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        choose_schedules(module, machine, {}, self.at_once)

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        choose_schedules(module, machine, {}, self.at_once)


def choose_schedules(
    module: ModuleOp,
    machine: loop.Machine | loop.GpuMachine,
    preferences: Mapping[str, Preferences],
    at_once: bool = False,
) -> None:
    calls = calls_by_kernel(module)
    for state in list(unscheduled_kernels(module)):
        plan: Draft
        kernel = state.kernel
        with index.using_hints(ample_hints(kernel, machine)):
            if isinstance(machine, loop.GpuMachine):
                from nnopt.lowering.schedules.gpu.fallback import plan_launches
                from nnopt.lowering.schedules.gpu.plan import GpuPlan
                from nnopt.lowering.schedules.gpu.rules import GPU_RULES

                draft = GpuPlan(ScheduleState(kernel.clone(), state.constants), machine)
                plan = plan_launches(draft, GPU_RULES)
            else:
                name = kernel.sym_name.data
                usual = COMPACT if names_fallback(name) else Preferences()
                plan = plan_kernel(state, machine, preferences.get(name, usual))
        if at_once:
            adopt(kernel, plan.state, plan.steps, calls[kernel.sym_name.data])
        else:
            kernel.schedule = loop.ScheduleAttr(tuple(plan.steps))


def unscheduled_kernels(module: ModuleOp) -> Iterator[ScheduleState]:
    """A kernel that has a schedule, or loops that were marked by hand, is left as it is."""
    calls, unmarked = calls_by_kernel(module), (loop.AxisKind.PLAIN, loop.AxisKind.ORDERED)
    for kernel in (op for op in module.ops if isinstance(op, loop.KernelOp)):
        marked = any(axis.kind not in unmarked for axis in kernel.axes.values())
        if not marked and kernel.schedule is None and kernel.scheduled is None:
            yield ScheduleState(kernel, constant_arguments(calls[kernel.sym_name.data]))
