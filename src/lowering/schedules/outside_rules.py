"""A schedule rule of the user's own, which is tried ahead of the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import loop
from nnopt.errors import ModelError, UsageError
from nnopt.lowering.machine_pass import MachinePass
from nnopt.lowering.schedules.choose import unscheduled_kernels
from nnopt.lowering.schedules.cpu.rules import CPU_RULES, plan_kernel
from nnopt.lowering.schedules.plan import CpuPlan, Draft, has_fixed_tiles
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.lowering.schedules.primitives.core import ScheduleState

if TYPE_CHECKING:
    from nnopt.lowering.schedules.gpu.plan import GpuPlan

Plan = TypeVar("Plan", bound=Draft)


class ScheduleRule(MachinePass):
    """Belongs before `schedule`, to which it leaves each kernel that it takes no loop of.

    It is a pass so that an artifact records it, and `-p` and `insert_pass` can place it.
    """

    def schedule(self, plan: CpuPlan, nest: loop.LoopOp) -> bool:
        """Take steps on an outermost loop and return True, or return False to decline."""
        return False

    def schedule_for_gpu(self, plan: GpuPlan, nest: loop.LoopOp) -> bool:
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = (cls.schedule, cls.schedule_for_gpu)
        if "name" in vars(cls) and own == (ScheduleRule.schedule, ScheduleRule.schedule_for_gpu):
            raise UsageError(f"{cls.__name__} needs a method schedule(self, plan, nest)")

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        for state in unscheduled_kernels(module):
            rule = _Strict(self.schedule)
            plan_kernel(state, machine, Preferences(), [rule])
            if rule.has_taken:  # Only now is it worth trying the built-in rules on other loops.
                plan = plan_kernel(state, machine, Preferences(), [rule, *CPU_RULES])
                state.kernel.schedule = loop.ScheduleAttr(tuple(plan.steps))

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        from nnopt.lowering.schedules.gpu.fallback import plan_launches
        from nnopt.lowering.schedules.gpu.plan import GpuPlan
        from nnopt.lowering.schedules.gpu.rules import GPU_RULES

        if type(self).schedule_for_gpu is ScheduleRule.schedule_for_gpu:
            return
        for state in unscheduled_kernels(module):
            rule = _Strict(self.schedule_for_gpu)
            draft = GpuPlan(ScheduleState(state.kernel.clone(), state.constants), machine)
            plan = plan_launches(draft, [rule, *GPU_RULES])
            if rule.has_taken:
                state.kernel.schedule = loop.ScheduleAttr(tuple(plan.steps))


@dataclass
class _Strict(Generic[Plan]):
    """Makes an illegal step an error. In a built-in rule it is only a warning to the user."""

    function: Callable[[Plan, loop.LoopOp], bool]
    has_taken: bool = False

    def __call__(self, plan: Plan, nest: loop.LoopOp) -> bool:
        try:
            takes = self.function(plan, nest)
            if takes:
                plan.kernel.verify_()
        except ModelError as error:
            raise UsageError(str(error)).with_traceback(error.__traceback__) from None
        except VerifyException as error:
            raise self._illegal(plan, str(error)) from None
        if not isinstance(takes, bool):
            raise UsageError(f"a rule must return True or False, not {takes!r}")
        if takes and not has_fixed_tiles(plan.kernel):
            raise self._illegal(plan, "another extent depends on an unroll or vector axis")
        self.has_taken |= takes
        return takes

    @staticmethod
    def _illegal(plan: Plan, reason: str) -> UsageError:
        steps = ", ".join(map(str, plan.steps))
        return UsageError(f"@{plan.kernel.sym_name.data}: [{steps}] is illegal: {reason}")
