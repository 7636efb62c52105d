"""The schedule that is correct for any kernel: a thread for each independent outer iteration."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import takewhile

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.loop import AxisKind
from nnopt.lowering.schedules.ample_hints import ample_hints
from nnopt.lowering.schedules.apply import record_steps
from nnopt.lowering.schedules.gpu.binding import can_hoist
from nnopt.lowering.schedules.gpu.limits import can_run
from nnopt.lowering.schedules.gpu.plan import GpuPlan
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState

Rule = Callable[[GpuPlan, loop.LoopOp], bool]

PRIVATE_BYTES = 1024
"""A GPU sets private memory aside for every thread that it could hold, so it must be small."""


def bind_threads(module: ModuleOp, machine: loop.GpuMachine) -> None:
    """Apply the fallback to each kernel that has no blocks or threads yet."""
    for kernel in [op for op in module.ops if isinstance(op, loop.KernelOp)]:
        if not is_bound(kernel):
            plan = plan_launches(GpuPlan(ScheduleState(kernel, {}), machine), [])
            record_steps(plan.kernel, plan.steps)
            if plan.kernel is not kernel:
                Rewriter.replace_op(kernel, plan.kernel)


def is_bound(kernel: loop.KernelOp) -> bool:
    return any(axis.kind in (AxisKind.BLOCK, AxisKind.THREAD) for axis in kernel.axes.values())


def plan_launches(plan: GpuPlan, rules: Sequence[Rule]) -> GpuPlan:
    """Make a launch of each outermost loop, by the first rule that takes it or by the fallback."""
    if any(map(_is_marked, plan.kernel.walk())):
        plan.step("unmark")
    if not all(map(_stands_alone, plan.kernel.body.block.ops)):
        plan.step("enclose", plan.unused("whole"))
    names = [op.names[0] for op in plan.kernel.body.block.ops if isinstance(op, loop.ForOp)]
    with ample_hints(plan.kernel, plan.machine):
        for name in names:
            plan = plan.attempt([*map(_within_limits, rules), schedule_anything], name)
    return plan


def _within_limits(rule: Rule) -> Rule:
    return wraps(rule)(lambda plan, nest: rule(plan, nest) and can_run(plan.kernel, plan.machine))


def _is_marked(op: Operation) -> bool:
    if isinstance(op, loop.LoopOp):
        return any(axis.kind not in (AxisKind.PLAIN, AxisKind.ORDERED) for axis in op.axes.data)
    return isinstance(op, loop.PrefetchOp) or (isinstance(op, loop.AllocOp) and bool(op.space))


def _stands_alone(op: Operation) -> bool:
    """Whether an op outside all loops is a launch, or something that each launch can repeat."""
    if isinstance(op, loop.LoadOp):
        return not editing.is_written(op.buffer)
    if isinstance(op, loop.ForOp):
        return bool(op.names)
    return not isinstance(op, loop.ReduceOp | loop.StoreOp)


def schedule_anything(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    """Everything inside the independent axes runs as written. With none, one thread runs it all."""
    before = [*takewhile(lambda axis: axis.kind != AxisKind.ORDERED, nest.axes.data)]
    for axis in nest.axes.data[len(before) :]:
        if axis.kind == AxisKind.PLAIN and can_hoist(nest, axis):
            plan.step("hoist", axis.name)
            before.append(axis)
    names = [axis.name for axis in before if not index.variables(axis.extent)]
    if not names:
        return True
    plan.reorder([*names, *(axis.name for axis in before if axis.name not in names)])
    flat = plan.merge(names, "flat")
    sizes = [
        loop.buffer_type(op.result).bytes for op in nest.walk() if isinstance(op, loop.AllocOp)
    ]
    if not index.at_most(index.total(sizes), PRIVATE_BYTES):
        plan.step("expand", flat)
    plan.launch(flat)
    return True
